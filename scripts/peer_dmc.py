"""SBX's side of the benchmark of score against minutes. It runs in a virtual environment without acktr.

It trains SAC on one of EnvPool's DeepMind Control tasks for so many seconds, and writes a monitor file.
"""

import functools
import sys
import time
from typing import Any

import envpool
import gymnasium
import numpy as np
import sbx
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

ENVIRONMENTS = 8


class Task(gymnasium.Env[np.ndarray, np.ndarray]):
    def __init__(self, env_id: str, action_repeat: int, seed: int) -> None:
        self._pool, self._repeat = envpool.make_gymnasium(env_id, num_envs=1, seed=seed), action_repeat
        self.action_space = gymnasium.spaces.Box(-1, 1, self._pool.action_space.shape)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return _flat(self._pool.reset()[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._repeat):
            observation, reward, terminated, truncated, _ = self._pool.step(action[None].astype(float))
            total += float(reward[0])
            if terminated[0] or truncated[0]:
                break
        return _flat(observation), total, bool(terminated[0]), bool(truncated[0]), {}


def _flat(observation: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in observation.values()], dtype=np.float32)


def main() -> None:
    env_id, action_repeat, seed, seconds, monitor = sys.argv[1:]
    seeds = range(int(seed) * ENVIRONMENTS, (int(seed) + 1) * ENVIRONMENTS)
    envs = DummyVecEnv([functools.partial(Task, env_id, int(action_repeat), each) for each in seeds])
    # Its defaults, and a gradient step for each step, but many in a call, which is faster.
    agent = sbx.SAC("MlpPolicy", envs, train_freq=8, gradient_steps=8 * ENVIRONMENTS, seed=int(seed))
    agent.set_env(VecMonitor(envs, monitor))  # now, since that starts the clock
    end = time.time() + float(seconds)

    def goes_on(step: dict[str, Any], _: Any) -> bool:  # to the end of the episodes, so that the curve is long enough
        return time.time() < end or not step["dones"].any()

    agent.learn(10**9, goes_on)


if __name__ == "__main__":
    main()
