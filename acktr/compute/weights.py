"""Reading and moving all of a network's variables in one call. One by one, each costs as much as the whole call."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from acktr.compute.compiled import Compiled
from acktr.compute.variables import Variable, backing


class Weights:
    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = [backing(variable) for variable in variables]
        self.read = Compiled(lambda: [variable.read_value() for variable in self._variables])
        self._shorten = Compiled(self._move_back)

    def shorten(self, start: list[tf.Tensor], share: float) -> None:
        """Keep only `share` of the way that the variables have come since `read` returned `start`."""
        self._shorten(start, np.array(share, np.float32))

    def _move_back(self, start: list[tf.Tensor], share: tf.Tensor) -> None:
        for variable, old in zip(self._variables, start, strict=True):
            variable.assign(old + tf.cast(share, old.dtype) * (variable.read_value() - old))
