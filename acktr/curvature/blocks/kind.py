"""What every kind of layer provides: how it is matched, what it measures, and the blocks that precondition it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import tensorflow as tf

from acktr.compute.variables import Variable, key_of, size_of
from acktr.curvature.blocks.block import Block, Factor
from acktr.curvature.examples import Examples
from acktr.curvature.layers import Layer, Operand
from acktr.curvature.settings import KfacSettings

# The signal of one backward pass at a layer's output, or at a variable.
Signals = Callable[[Any], tf.Tensor]
# A sum of any shape over examples or rows, and how many of them there were.
Moment = tuple[tf.Tensor, tf.Tensor]
# One tower's share of a statistic, from its uses, its examples and each backward pass.
Measure = Callable[[list[Any], Examples, Sequence[Signals]], Moment]


class Plan:
    """The blocks of one trace of the objective, and how to measure their factors in that trace."""

    def __init__(self, variables: Sequence[Variable], settings: KfacSettings) -> None:
        self.settings = settings
        self.index = {key_of(variable): index for index, variable in enumerate(variables)}
        self.blocks: list[Block] = []
        self.shared: dict[Hashable, Factor] = {}  # input factors, by what they read
        self.measures: dict[str, tuple[Layer, Measure]] = {}
        self.corrections: dict[str, tuple[Layer, Callable[..., Moment]]] = {}  # measures that first take the basis

    def measure(
        self, towers: Sequence[Examples], passes: Sequence[Sequence[Signals]], basis: Any = None
    ) -> dict[str, Moment]:
        """Return every statistic, or with a basis every corrected spectrum, summed over towers.

        `passes` has the backward passes of each tower.
        """
        statistics = {}
        for name, (layer, measure) in (self.corrections if basis else self.measures).items():
            own = partial(measure, basis) if basis else measure
            sums, counts = zip(*map(own, layer.towers, towers, passes), strict=True)
            statistics[name] = (tf.add_n(sums), tf.add_n(counts))
        return statistics


class Kind:
    """One layer of some kind, in one trace.

    A subclass names its `approximations`, recognises its op in `match`, and gives each example's `gradients`.
    That is enough for a diagonal or a full block. For any other it also overrides `blocks`.
    """

    # By each name under which users know the kind, the default first.
    approximations: ClassVar[dict[str, tuple[str, ...]]]

    def __init__(self, layer: Layer, plan: Plan) -> None:
        self.layer, self.plan, self.settings = layer, plan, plan.settings
        indices = tuple(plan.index[key_of(variable)] for variable in layer.variables)
        op_type = layer.towers[0][0].outputs.op.type if layer.towers[0] else ""
        described = (layer.kind, layer.approximation, layer.reason, op_type, layer.num_uses)
        self.bare = Block(indices, (), *described, output_damping=plan.settings.output_damping)

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> Any:
        """Return the use that `op` makes of the operand, or None if that is not of this kind."""
        return None

    def gradients(self, uses: list[Any], examples: Examples, signals: Signals) -> tf.Tensor:
        """Return each example's gradient jₙ of the layer's variables, flattened and joined, as [N, parameters]."""
        raise NotImplementedError

    def blocks(self) -> Iterator[Block]:
        """Yield blocks that cover the layer's variables. This one has the single factor meanₙ jₙ jₙᵀ."""
        block, size = self.bare, sum(size_of(variable) for variable in self.layer.variables)
        if block.approximation == "full" and size > self.settings.max_factor_size:
            block = replace(block, approximation="diagonal", reason=self.too_wide("a full block", size))
        diagonal = block.approximation == "diagonal"

        def measure(uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            return tf.add_n([self.moment(uses, examples, signals, diagonal) for signals in passes]), examples.count()

        yield replace(block, factors=(self.factor("gradient", size, diagonal, measure),))

    def moment(self, uses: list[Any], examples: Examples, signals: Signals, diagonal: bool) -> tf.Tensor:
        """Return Σₙ jₙ jₙᵀ, or its diagonal."""
        return outer_sum(self.gradients(uses, examples, signals), diagonal)

    def factor(self, role: str, size: int, diagonal: bool, measure: Measure, groups: int = 1) -> Factor:
        """Return a new factor, which is the running average of what `measure` returns."""
        factor = Factor(f"{self.bare.variables[0]}.{role}", size, diagonal, groups=groups)
        self.track(factor.name, measure)
        return factor

    def track(self, name: str, measure: Measure) -> None:
        self.plan.measures[name] = (self.layer, measure)

    def too_wide(self, what: str, size: int) -> str:
        return f"{what} would be {size:,} wide, over max_factor_size ({self.settings.max_factor_size:,})"


def outer_sum(rows: tf.Tensor, diagonal: bool, groups: int = 1) -> tf.Tensor:
    """Return Σ x xᵀ over all rows x, or only its diagonal. With groups, that of each equal part of x."""
    size = rows.shape[-1] // groups
    matrix = (
        tf.reshape(rows, [-1, size]) if groups == 1 else tf.transpose(tf.reshape(rows, [-1, groups, size]), [1, 0, 2])
    )
    return tf.reduce_sum(tf.square(matrix), -2) if diagonal else tf.matmul(matrix, matrix, transpose_a=True)
