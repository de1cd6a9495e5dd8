"""Steps whose mean points up the mean return, however skewed the rewards are.

Standardised advantages and the KL clip make every step about as long as any other. That shrinks just the batches that
hold a rare, large reward, and the agent learns what is best on most steps instead of what is best on average. So where
batches differ, each gets a step in proportion to its gradient. docs/mathematics.md has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

_SHORT_MEMORY, _LONG_MEMORY = 5, 30  # batches
_MEMORY_GROWTH = 0.25  # with each batch. A fixed memory would forget any event that is rare enough
_STEADY_SPREAD = 2.5  # the largest of steady batches' deviations over the smallest, in one dimension
_USUAL_RISE = 2  # a size counts as usual up to this many times the usual size
_LEAST_STEP = 0.1  # of a plain step. Less is not worth a further gradient step
_NEGLIGIBLE = 0.01  # of the usual size, for an excess


class RecentBatches(NamedTuple):
    """What tells whether a batch stands out from the last few. The newest come last."""

    deviations: tuple[float, ...] = ()  # of the advantages, in the rewards' own units
    dimensions: tuple[float, ...] = ()  # N gᵀF⁻¹g for standardised advantages: how many directions the noise fills

    def with_deviation(self, deviation: float) -> "RecentBatches":
        return self._replace(deviations=(*self.deviations[-_SHORT_MEMORY:], deviation))

    def with_dimension(self, dimension: float) -> "RecentBatches":
        return self._replace(dimensions=(*self.dimensions, dimension)[-_SHORT_MEMORY:])

    @property
    def are_steady(self) -> bool:
        """Whether none stands out from the noise, so that steps of one length are best.

        An event that makes a gradient s times as long adds about s / √d along any one of its d directions. Below
        that, counting it in full only drowns the other batches: BipedalWalker then never learns to walk.
        """
        spread = _STEADY_SPREAD * math.sqrt(max(min(self.dimensions, default=1), 1))
        return max(self.deviations, default=0) <= spread * min(self.deviations, default=0)

    @property
    def usual_share(self) -> float:
        """The earlier batches' median deviation over the newest, or 1 while they are steady."""
        return 1.0 if self.are_steady else float(np.median(self.deviations[:-1])) / self.deviations[-1]


class StepScale:
    """The size of gradient that is worth one plain step: the usual size, plus what rare batches have added to it.

    A gradient's size is all that a plain step divides it by. The usual size follows a trend within a few batches. The
    excess over it is remembered for long, and never less than lets the largest batch fit in `most_steps`.
    """

    def __init__(self, most_steps: int, steps_per_batch: int = 1) -> None:
        self._most_steps, self._steps_per_batch = most_steps, steps_per_batch
        self._count = self._usual = self._excess = 0.0

    @classmethod
    def for_trust_region(cls, max_kl: float, steps_per_batch: int) -> "StepScale":
        # Four of the mujoco preset's long steps on one fall can make Hopper forget how to stand.
        return cls(4 if max_kl <= 0.02 else 2, steps_per_batch)

    def plan(self, size: float, steady: bool) -> tuple[int, float]:
        """After one plain step on a gradient of this size, return how many more to take, and the last one's share."""
        further, owed = 0, self._worth(size, steady)
        while owed > 1 + _LEAST_STEP:
            further, owed = further + 1, owed - 1
        return further, min(owed, 1.0)

    def is_plain(self, steady: bool) -> bool:
        """Whether each of the next gradients is worth one plain step, whatever its size."""
        return steady and self._excess <= _NEGLIGIBLE * self._usual

    def _worth(self, size: float, steady: bool) -> float:
        if not 0 < size < math.inf:
            return 1.0
        usual = self._usual or size
        counted = usual if steady else size
        scale = max(usual + self._excess, counted / self._most_steps)
        self._count += 1
        short = min(self._count, _SHORT_MEMORY * self._steps_per_batch)
        long = _LONG_MEMORY * self._steps_per_batch + _MEMORY_GROWTH * self._count
        excess = self._excess + (max(counted - _USUAL_RISE * usual, 0) - self._excess) / long
        self._excess = max(excess, counted / self._most_steps - usual)
        self._usual = usual + (min(size, _USUAL_RISE * usual) - usual) / short
        return counted / scale

    def get_state(self) -> np.ndarray:
        return np.array([self._count, self._usual, self._excess])

    def set_state(self, state: np.ndarray | None) -> None:
        self._count, self._usual, self._excess = (0.0, 0.0, 0.0) if state is None else map(float, state)
