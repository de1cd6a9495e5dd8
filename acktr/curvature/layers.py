"""Layers as the optimiser sees them: variables, and the tensors at each place where they are used."""

import math
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, names_of

# These keep the elements and their row-major order.
RESHAPES = frozenset({"Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"})
ADDS = frozenset({"Add", "AddV2", "BiasAdd"})
ARITHMETIC = ADDS | {"Sub", "Mul", "RealDiv"}


class AmbiguousRegistrationError(Exception):
    """The graph allows several registrations, or too little is known to choose one."""


class UnsupportedOp(ValueError):
    """A linear op uses the variable in a way that has no Kronecker block."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor made from a variable, with no batch axis yet."""

    variable: Variable
    tensor: tf.Tensor
    source: tf.Tensor | None = None  # the variable as read
    offset: int = 0
    plain: bool = True  # whether it is the whole variable, at most cast and reshaped


@dataclass(frozen=True, eq=False)
class LinearUse:
    """One application of a kernel. The features are in the trailing axes of both tensors."""

    inputs: tf.Tensor
    outputs: tf.Tensor
    steps_outside: int = 1  # T if time is outside the batch axis
    geometry: Any = None  # of a convolution
    groups: int = 1  # equal parts of the inputs and outputs that do not mix
    swapped: tuple[int, int] | None = None  # the kernel's last two axes, if they are outputs × inputs

    @property
    def width(self) -> int:
        """The number of output features, which an einsum may spread over several axes."""
        op = self.outputs.op
        if op.type != "Einsum" or (axes := einsum_axes(op)) is None:
            return self.outputs.shape[-1]
        return math.prod(op.inputs[1].shape[axes:])


def einsum_axes(op: tf.Operation) -> int | None:
    """Return how many axes are contracted, if the equation is (rows, in) × (in, out) → (rows, out)."""
    operands, result = op.get_attr("equation").decode().split("->")
    data, _, kernel = operands.partition(",")
    for axes in range(1, len(kernel)):
        if data.endswith(kernel[:axes]) and result == data[:-axes] + kernel[axes:]:
            return axes
    return None


@dataclass(frozen=True, eq=False)
class BroadcastUse:
    """One place where a variable, or an elementwise function `operand` of it, is spread over the batch.

    `outputs` is `operand` plus something, or times `multiplier`. `source` is the variable as read, if the
    operand is not simply that. The operand stands for the variable's elements from `offset` on.
    """

    variable: Variable
    operand_shape: tuple[int, ...]
    outputs: tf.Tensor
    steps_outside: int = 1  # T if time is outside the batch axis
    multiplier: Any = None  # a function of no arguments that returns ∂outputs/∂operand
    operand: tf.Tensor | None = None
    source: tf.Tensor | None = None
    offset: int = 0


@dataclass(eq=False)
class Layer:
    """Variables that share one block of the curvature.

    Gradients add up over the uses within a tower. Towers are further examples, so their statistics are averaged.
    """

    kind: str
    variables: tuple[Variable, ...]
    approximation: str
    towers: list[list[Any]] = field(default_factory=list)
    num_uses: int = 1
    batch_size: int | None = None
    reason: str = ""
    by_hand: bool = True

    @property
    def num_towers(self) -> int:
        return len(self.towers)

    def __repr__(self) -> str:
        return f"Layer({self.kind} [{names_of(self.variables)}], {self.approximation}, {self.num_uses} uses)"
