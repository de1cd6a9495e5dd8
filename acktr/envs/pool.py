"""Gymnasium's MuJoCo tasks on EnvPool, where that gives the same task."""

import importlib.util
from collections.abc import Iterable

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from acktr.compute.chatter import without_chatter
from acktr.compute.cores import usable_cores
from acktr.envs.vector import VectorEnvs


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
