"""Keras variables and TensorFlow variables, treated alike, and many of them read in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from acktr.compute.compiled import Compiled

Variable = Any  # a tf.Variable or a keras.Variable


def check_backend() -> None:
    if (name := keras.backend.backend()) != "tensorflow":
        raise ValueError(f"Keras runs on {name}, and K-FAC needs TensorFlow. Set KERAS_BACKEND=tensorflow.")


def backing(variable: Variable) -> tf.Variable:
    """Return the tf.Variable that holds the values."""
    if isinstance(variable, keras.Variable):
        check_backend()
        return variable.value
    if isinstance(variable, tf.Variable):
        return variable
    raise ValueError(f"Expected a tf.Variable or a Keras variable, but got {type(variable).__name__}.")


def is_host(device: str) -> bool:
    """Whether a device's full name is a CPU's, whose memory NumPy can read."""
    return "/device:CPU:" in device


def name_of(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name.removesuffix(":0")


def names_of(variables: Iterable[Variable]) -> str:
    return ", ".join(name_of(variable) for variable in variables)


def size_of(variable: Variable) -> int:
    return backing(variable).shape.num_elements()


def key_of(variable: Variable) -> int:
    """Return a hashable identity that a Keras variable shares with its tf.Variable."""
    return id(backing(variable))


def keys_of(variables: Iterable[Variable]) -> frozenset[int]:
    return frozenset(key_of(variable) for variable in variables)


def as_tuple(variables: Any) -> tuple[Variable, ...]:
    """Return one variable, or a sequence of them that may hold None, as a checked tuple."""
    group = variables if isinstance(variables, list | tuple) else [variables]
    present = tuple(variable for variable in group if variable is not None)
    for variable in present:
        backing(variable)
    return present


def handle_in(graph: tf.Graph, variable: Variable) -> tf.Tensor:
    """Return the tensor that stands for the variable in a traced graph."""
    # Reading it is the one public route that also finds the right copy of a mirrored variable.
    with graph.as_default():
        tensor = backing(variable).read_value()
    while tensor.dtype != tf.resource:
        tensor = tensor.op.inputs[0]
    return tensor


def checked_variables(variables: Iterable[Variable]) -> tuple[Variable, ...]:
    """Return the variables to optimise, each once."""
    distinct = tuple({key_of(variable): variable for variable in variables}.values())
    if not distinct:
        raise ValueError("There are no variables to optimise. Build the model first, or unfreeze a layer.")
    for variable in distinct:
        if not backing(variable).dtype.is_floating:
            raise ValueError(f"{name_of(variable)} is {variable.dtype}, which has no gradient. Leave it out.")
    return distinct


class Weights:
    """What `read` returns shares the variables' memory until they change, so it is a snapshot that costs no copy."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._variables = [backing(variable) for variable in variables]
        self.read = Compiled(lambda: [variable.read_value() for variable in self._variables])

    def write(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(tf.cast(value, variable.dtype))
