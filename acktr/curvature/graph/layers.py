"""Layers as the optimiser sees them: variables, and the tensors at each place where they are used."""

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, names_of
from acktr.errors import check_choice

_REDUCED = ("kron_in_diag", "kron_out_diag", "kron_both_diag")
# The approximations of each kind of layer, the default first.
APPROXIMATIONS: dict[str, tuple[str, ...]] = {
    "dense": ("kron", *_REDUCED, "diagonal"),
    "repeated_dense": ("kron_indep", "kron_series_1", "kron_series_2", *_REDUCED, "diagonal"),
    "conv": ("kron", *_REDUCED, "diagonal"),
    "repeated_conv": ("kron_indep", *_REDUCED, "diagonal"),
    "embedding": ("kron_in_diag", "kron_both_diag"),
    "depthwise": ("diagonal",),
    "scale_shift": ("diagonal", "full"),
    "generic": ("diagonal", "full"),
}


class AmbiguousRegistrationError(Exception):
    """The graph allows several registrations, or too little is known to choose one."""


def check_approximation(kind: str, approximation: str, owner: str = "") -> None:
    check_choice("A kind of layer", kind, APPROXIMATIONS)
    check_choice(f"The approximation for {owner or kind}", approximation, APPROXIMATIONS[kind])


@dataclass(frozen=True)
class Geometry:
    """How a 2-D convolution reads its channels-last input. A 1-D one has a height of 1."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]  # "SAME", "VALID" or ((top, bottom), (left, right))
    dilations: tuple[int, ...] = (1, 1)


@dataclass(frozen=True, eq=False)
class LinearUse:
    """One application of a kernel. The features are in the trailing axes of both tensors."""

    inputs: tf.Tensor
    outputs: tf.Tensor
    steps_outside: int = 1  # T if time is outside the batch axis
    geometry: Geometry | None = None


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
