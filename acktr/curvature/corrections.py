"""EKFAC (George et al., 2018): the Kronecker eigenbases, with eigenvalues that are measured in them."""

from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np
import tensorflow as tf

from acktr.curvature.averages import RunningAverages
from acktr.curvature.blocks.block import Arrays


class Corrections(RunningAverages):
    """Running averages of each example's squared gradient in the basis in use. A new basis starts them afresh."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self.on_device: dict[str, tf.Tensor] = {}

    def update(self, statistics: Mapping[str, tuple[np.ndarray, float]], decay: float) -> None:
        super().update(
            {name: pair for name, pair in statistics.items() if pair[1] and np.isfinite(pair[0]).all()}, decay
        )
        self.restore(self.estimates, self.weights)

    def restore(self, estimates: Arrays, weights: Mapping[str, SupportsFloat]) -> None:
        super().restore(estimates, weights)
        with tf.device(self._device):
            self.on_device = {name: tf.identity(array) for name, array in estimates.items()}
