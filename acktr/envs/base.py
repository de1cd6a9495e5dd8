"""The interface that the runner sees."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space


class Step(NamedTuple):
    """One step of N environments. Observations and actions are batched as in Gymnasium's vector environments."""

    observations: Any  # to act on next
    masks: np.ndarray | None  # the legal actions for them
    rewards: np.ndarray
    terminated: np.ndarray  # the return ends here
    truncated: np.ndarray  # the episode was cut, so the return goes on from the final observation
    final_observations: dict[int, Any]  # of the truncated environments
    episode_over: np.ndarray  # for the log: a lost life ends the return, but not the episode
    valid: np.ndarray | None = None  # False where the step only reset the environment


class Envs(ABC):
    """N environments that start a new episode by themselves."""

    num_envs: int
    observation_space: Space
    action_space: Space
    current: int | None = None  # the one being stepped, if they take turns

    @abstractmethod
    def reset(self, seed: int) -> tuple[Any, np.ndarray | None]:
        """Return the first observations and their masks. Environment i gets `seed + i`."""

    @abstractmethod
    def step(self, actions: Any) -> Step: ...

    @abstractmethod
    def close(self) -> None: ...
