"""What the learner needs of a way to learn."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from acktr.compute.undo import Undo
from acktr.learning.experience import Experience
from acktr.learning.memory import Memory
from acktr.learning.optimizers import Optimizer
from acktr.learning.report import Figures
from acktr.policies.policy import Policy, Query
from acktr.runners.batch import Batch
from acktr.runners.rollout import Rollout

Lesson = TypeVar("Lesson")  # what `prepare` hands to `fit`


class Fitted(NamedTuple):
    figures: Figures
    rest: Callable[[], object] | None = None  # steps for the learner's thread to take during the next rollout


class Method(Protocol[Lesson]):
    policy: Policy
    optimizers: Mapping[str, Optimizer]
    memory: Memory | None
    is_warm: bool  # whether it has the experience that it needs before its first step

    def complete(self, rollout: Rollout, keep_forward_pass: bool, wait: Callable[[], None]) -> Batch:
        """Return the rollout as a batch. Call `wait` before reading what the last update's `rest` changes."""

    def prepare(self, experience: Experience) -> Lesson:
        """Make the examples, from this experience or from a memory of it."""

    def fit(self, lesson: Lesson, overlap: bool) -> Fitted:
        """Take the steps. With `overlap`, some may be left as the `rest`."""

    def values_of(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        """Return the critic's values for a user, in the units of the rewards."""

    def restart(self, state: Mapping[str, np.ndarray] | None) -> None:
        """The weights have been replaced. Of the `state` saved with them, take only what they depend on."""

    def restore_point(self) -> Undo:
        """For whatever it keeps beside the policy and the optimisers, as are `get_state` and `set_state`."""

    def get_state(self) -> dict[str, np.ndarray]: ...

    def set_state(self, state: Mapping[str, np.ndarray]) -> None: ...
