"""The last few observations as one, for environments that are stepped outside Python and take no wrappers."""

import numpy as np
from gymnasium.vector.utils import batch_space

from acktr.envs.base import Envs, Step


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
