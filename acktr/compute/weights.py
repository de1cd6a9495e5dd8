"""Reading and writing many variables in one call. One by one, each costs as much as the whole call."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from acktr.compute.compiled import Compiled
from acktr.compute.variables import Variable, backing


class Weights:
    """What `read` returns shares the variables' memory until they change, so it is a snapshot that costs no copy."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = [backing(variable) for variable in variables]
        self.read = Compiled(lambda: [variable.read_value() for variable in self._variables])

    def write(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(tf.cast(value, variable.dtype))
