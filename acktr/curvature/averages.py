"""Debiased running averages of the statistics, in the host's memory."""

from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np

from acktr.curvature.blocks.block import Arrays


class RunningAverages:
    """S ← γS + X and W ← γW + 1, both from zero. What is kept is the estimate S/W, so the first is X itself."""

    def __init__(self) -> None:
        self.estimates: Arrays = {}
        self.weights: dict[str, float] = {}

    def update(self, statistics: Mapping[str, tuple[np.ndarray, float]], decay: float) -> None:
        """Add one batch's sums with their counts. A statistic with no examples stays as it is."""
        self.estimates, self.weights = dict(self.estimates), dict(self.weights)
        for name, (total, count) in statistics.items():
            if name not in self.estimates:
                self.estimates[name], self.weights[name] = np.zeros_like(total), 0.0
            if count > 0:
                weight = self.weights[name] = decay * self.weights[name] + 1
                # A new array, so that a decomposition under way or a restore point can keep the old one.
                estimate = self.estimates[name] * (1 - 1 / weight)
                estimate += total * (1 / (weight * count))
                self.estimates[name] = estimate

    def restore(self, estimates: Arrays, weights: Mapping[str, SupportsFloat]) -> None:
        self.estimates, self.weights = estimates, {name: float(weights[name]) for name in estimates}

    def snapshot(self) -> Arrays:
        return {name: estimate.copy() for name, estimate in self.estimates.items()}
