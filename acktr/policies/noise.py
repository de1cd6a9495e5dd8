"""The random numbers behind exploration."""

from typing import Protocol

import numpy as np


class Noise(Protocol):
    """What sampling actions needs of a NumPy generator. The first axis is the batch's."""

    def gumbel(self, *, size: tuple[int, ...]) -> np.ndarray: ...

    def standard_normal(self, size: tuple[int, ...], /) -> np.ndarray: ...


class CorrelatedNoise:
    """For the successive steps of some environments: n ← ρn + √(1 − ρ²) ε, so that each draw is still a unit normal.

    A body with inertia averages independent draws away. Noise that lasts takes it as far with a smaller σ.
    """

    def __init__(self, rng: np.random.Generator, correlation: float, environments: int) -> None:
        self._rng, self._correlation = rng, correlation
        self._last, self._kept = np.zeros((environments, 1)), np.zeros((environments, 1))

    def gumbel(self, *, size: tuple[int, ...]) -> np.ndarray:
        return self._rng.gumbel(size=size)

    def standard_normal(self, size: tuple[int, ...], /) -> np.ndarray:
        self._last = self._kept * self._last + np.sqrt(1 - self._kept**2) * self._rng.standard_normal(size)
        self._kept.fill(self._correlation)
        return self._last

    def forget(self, rows: np.ndarray) -> None:
        """Make the next draw of these environments independent of those before."""
        self._kept[rows] = 0
