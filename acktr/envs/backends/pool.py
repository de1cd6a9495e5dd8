"""Gymnasium's MuJoCo tasks on EnvPool, where that gives the same task, and the frame stacking that it lacks."""

import importlib.util
from collections.abc import Iterable

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import batch_space

from acktr.compute.chatter import without_chatter
from acktr.compute.cores import usable_cores
from acktr.envs.backends.vector import VectorEnvs
from acktr.envs.base import Envs, Step


def has_task(spec: EnvSpec) -> bool:
    if not importlib.util.find_spec("envpool"):
        return False
    import envpool

    return spec.id in envpool.list_all_envs()


def reports(spec: EnvSpec, info_keys: Iterable[str]) -> bool:
    """Whether EnvPool's `info` has these keys. It lacks some of Gymnasium's."""
    import envpool

    return all(f"info:{key}" in envpool.make_spec(spec.id).state_array_spec for key in info_keys)


def open_pool(spec: EnvSpec, count: int, seed: int) -> VectorEnvs:
    import envpool

    with without_chatter():
        pool = envpool.make_gymnasium(
            spec.id,
            num_envs=count,
            num_threads=min(count, len(usable_cores())),
            seed=seed,
            max_episode_steps=spec.max_episode_steps or 2**31 - 1,
            post_constraint=True,  # or the contact forces of the -v4 tasks are zero, unlike Gymnasium's
        )
    envs = VectorEnvs(pool, owned=True)
    # As in Gymnasium's own version of the task, on which the agent is evaluated.
    box = envs.action_space
    assert isinstance(box, spaces.Box)
    envs.action_space = spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))
    return envs


class StackedEnvs(Envs):
    """As Gymnasium's `FrameStackObservation`: the oldest comes first, and a new episode repeats its first.

    The inner environments give one array, and reset on the step after an episode's last.
    """

    def __init__(self, inner: Envs, depth: int) -> None:
        self._inner, self._depth = inner, depth
        self.num_envs, self.action_space = inner.num_envs, inner.action_space
        self.facts = inner.facts
        self.observation_space = batch_space(inner.observation_space, depth)

    def reset(self, seed: int) -> tuple[np.ndarray, np.ndarray | None]:
        observations, masks = self._inner.reset(seed)
        self._stacks = np.repeat(observations[:, None], self._depth, 1)
        return self._stacks, masks

    def step(self, actions: np.ndarray) -> Step:
        step = self._inner.step(actions)
        assert step.valid is not None
        newest = step.observations[:, None]
        stacks = self._stacks = np.concatenate([self._stacks[:, 1:], newest], 1)
        stacks[~step.valid] = newest[~step.valid]
        return step._replace(observations=stacks, final_observations={i: stacks[i] for i in step.final_observations})

    def close(self) -> None:
        self._inner.close()
