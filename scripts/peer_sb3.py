"""Stable-Baselines3's and SBX's side of the speed benchmark. It runs in a virtual environment without acktr.

It warms up and then, for each line on stdin, trains for a round and prints the steps a second.
"""

import sys
import time
from importlib.metadata import version
from typing import Any

import ale_py
import gymnasium
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

ENVIRONMENTS = 16


def build(algorithm: str, env_id: str, vector_env: str) -> Any:
    """Return the agent with the library's defaults, and on Atari those of its zoo that bear on speed."""
    options: dict[str, Any] = {"vec_env_cls": DummyVecEnv}
    if vector_env == "subproc":
        options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if algorithm == "SAC":  # on one environment, so that it takes its usual gradient step for each step
        return sb3.SAC("MlpPolicy", env_id)
    if algorithm == "SBX SAC":  # also one gradient step for each step, but many in a call, which is its fastest
        import sbx

        return sbx.SAC("MlpPolicy", make_vec_env(env_id, ENVIRONMENTS, **options), train_freq=4, gradient_steps=64)
    if "NoFrameskip" not in env_id:
        return getattr(sb3, algorithm)("MlpPolicy", VecNormalize(make_vec_env(env_id, ENVIRONMENTS, **options)))
    gymnasium.register_envs(ale_py)
    if algorithm == "A2C":
        return sb3.A2C("CnnPolicy", VecFrameStack(make_atari_env(env_id, ENVIRONMENTS, **options), 4))
    envs = VecFrameStack(make_atari_env(env_id, 8, **options), 4)
    return sb3.PPO("CnnPolicy", envs, n_steps=128, n_epochs=4, batch_size=256)


def main() -> None:
    algorithm, env_id, vector_env, steps = sys.argv[1:]
    agent = build(algorithm, env_id, vector_env)
    is_sbx = algorithm.startswith("SBX")
    agent.learn(getattr(agent, "learning_starts", 0) + (256 if is_sbx else 2))  # which compiles
    name = f"SBX {version('sbx-rl')} SAC" if is_sbx else f"Stable-Baselines3 {sb3.__version__} {algorithm}"
    print(name, flush=True)
    for _ in sys.stdin:
        before, start = agent.num_timesteps, time.perf_counter()
        agent.learn(int(steps), reset_num_timesteps=False)
        print((agent.num_timesteps - before) / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
