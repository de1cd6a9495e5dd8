"""What the kinds with a kernel share: the Kronecker block A ⊗ G, and its cheaper forms.

Rows are [N, R, d]: N examples, each with R uses or locations. A subclass says what the input rows are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from acktr.compute.variables import size_of
from acktr.curvature.blocks.block import Block, Factor
from acktr.curvature.blocks.kind import Kind, Moment, Plan, Signals, outer_sum
from acktr.curvature.blocks.series import SeriesBlock, lagged_outer_sum
from acktr.curvature.examples import Examples
from acktr.curvature.layers import RESHAPES, Layer, LinearUse

CHEAPER = ("kron_in_diag", "kron_out_diag", "kron_both_diag", "diagonal")


class Linear(Kind):
    """A kernel of `height` inputs × `width` outputs, and perhaps a bias."""

    def __init__(self, layer: Layer, plan: Plan) -> None:
        super().__init__(layer, plan)
        self.use: LinearUse = layer.towers[0][0]
        self.has_bias = len(layer.variables) > 1
        self.width = self.use.width
        self.height = size_of(layer.variables[0]) // self.width

    def input_rows(self, use: LinearUse, examples: Examples) -> tf.Tensor:
        """Return what the kernel is multiplied with."""
        return examples.rows(use.inputs, self.height, use.steps_outside)

    def feature_map(self) -> tf.Tensor:
        """Return the input, with its channels in the last axis if it has any."""
        return self.use.inputs

    def reads_whole_map(self) -> bool:
        return True

    def inputs(self, uses: list[LinearUse], examples: Examples) -> tf.Tensor:
        return tf.concat([self.input_rows(use, examples) for use in uses], 1)

    def signals(self, uses: list[LinearUse], examples: Examples, signals: Signals) -> tf.Tensor:
        rows = [examples.rows(signals(use.outputs), self.width, use.steps_outside) for use in uses]
        return examples.masked(tf.concat(rows, 1))

    def moment(self, uses: list[Any], examples: Examples, signals: Signals, diagonal: bool) -> tf.Tensor:
        """Return Σₙ (Σᵣ a δᵀ)², elementwise and flattened: the true diagonal."""
        inputs, rows = self.inputs(uses, examples), self.signals(uses, examples, signals)
        inputs = with_ones(inputs) if self.has_bias else inputs
        if inputs.shape[1] == 1:
            squares = tf.matmul(tf.square(inputs[:, 0]), tf.square(rows[:, 0]), transpose_a=True)
        else:
            squares = tf.reduce_sum(tf.square(tf.matmul(inputs, rows, transpose_a=True)), 0)
        return tf.reshape(squares, [-1])

    def blocks(self) -> Iterator[Block]:
        if self.layer.approximation == "diagonal":
            yield from super().blocks()
            return
        block, diagonal_in, diagonal_out, channels = self._affordable()
        series = block.approximation.startswith("kron_series")
        own_bias = self.has_bias and bool(channels or self.settings.separate_bias)
        if channels:
            inputs = self._channel_factors(channels)
        else:
            inputs = (self._input_factor(self.has_bias and not own_bias, diagonal_in, series),)
        output = self._output_factor(diagonal_out, series)
        kernel = replace(block, factors=(*inputs, output), variables=block.variables[: 1 if own_bias else 2])
        yield SeriesBlock(**vars(kernel)) if series else kernel
        if own_bias:
            approximation = "diagonal" if diagonal_out else "full"
            yield Block(block.variables[1:], (output,), "bias", approximation, "", block.op_type, block.num_uses)

    def _affordable(self) -> tuple[Block, bool, bool, int]:
        """Return the block within max_factor_size, whether A and G are diagonal, and the channels if A is split."""
        limit, approximation = self.settings.max_factor_size, self.layer.approximation
        diagonal_in = approximation in ("kron_in_diag", "kron_both_diag")
        diagonal_out = approximation in ("kron_out_diag", "kron_both_diag")
        wide_in, wide_out = self.height > limit and not diagonal_in, self.width > limit and not diagonal_out
        reasons = [self.too_wide("the output factor", self.width)] * wide_out
        reasons += [self.too_wide("the input factor", self.height)] * wide_in

        shape = self.feature_map().shape
        channels = (shape.rank >= 3 and shape[-1]) or 1
        asked = self.settings.channel_factorization and not diagonal_in and self.reads_whole_map()
        split = (asked or wide_in) and 1 < channels < self.height and self.height % channels == 0
        split = split and max(channels, self.height // channels) <= limit
        diagonal_in, diagonal_out = diagonal_in or (wide_in and not split), diagonal_out or wide_out
        if split:
            approximation = "kron_channels"
        elif diagonal_in or diagonal_out:
            approximation = f"kron_{'both' if diagonal_in and diagonal_out else 'in' if diagonal_in else 'out'}_diag"
        block = replace(self.bare, approximation=approximation, reason="; ".join(reasons))
        return block, diagonal_in, diagonal_out, channels if split else 0

    def sampled_inputs(self, uses: list[LinearUse], examples: Examples) -> tuple[tf.Tensor, Examples]:
        """Return the rows from which A is taken, and their examples."""
        return self.inputs(uses, examples), examples

    def input_moment(self, uses: list[Any], examples: Examples, ones: bool, total: Any) -> Moment:
        rows, examples = self.sampled_inputs(uses, examples)
        rows = examples.masked(with_ones(rows) if ones else rows)
        return total(rows), examples.count_rows(rows)

    def _input_factor(self, ones: bool, diagonal: bool, series: bool) -> Factor:
        """A: the mean of a aᵀ over examples, uses and locations."""

        def measure(total: Any, uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            return self.input_moment(uses, examples, ones, total)

        read = tuple((_origin(use.inputs).ref(), use.geometry) for uses in self.layer.towers for use in uses)
        key, shared = (read, self.height, ones, diagonal), self.plan.shared
        if key not in shared:
            total = partial(outer_sum, diagonal=diagonal)
            shared[key] = self.factor("input", self.height + ones, diagonal, partial(measure, total))
        if series:
            self.track(f"{shared[key].name}.lag", partial(measure, lagged_outer_sum))
        return shared[key]

    def _channel_factors(self, channels: int) -> tuple[Factor, ...]:
        """With each input as a K × C matrix X: the means of X Xᵀ and of Xᵀ X."""

        def measure(spatial: bool, uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            def total(rows: tf.Tensor) -> tf.Tensor:
                maps = tf.reshape(rows, [-1, self.height // channels, channels])
                return outer_sum(tf.transpose(maps, [0, 2, 1]) if spatial else maps, False)

            return self.input_moment(uses, examples, False, total)

        spatial = self.factor("spatial", self.height // channels, False, partial(measure, True))
        return replace(spatial, unit_trace=True), self.factor("channel", channels, False, partial(measure, False))

    def _output_factor(self, diagonal: bool, series: bool) -> Factor:
        """G: the mean over examples of the sum of δ δᵀ over uses and locations."""

        def measure(total: Any, uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            return tf.add_n([total(self.signals(uses, examples, signals)) for signals in passes]), examples.count()

        factor = self.factor("output", self.width, diagonal, partial(measure, partial(outer_sum, diagonal=diagonal)))
        if series:
            self.track(f"{factor.name}.lag", partial(measure, lagged_outer_sum))
        return factor


def with_ones(rows: tf.Tensor) -> tf.Tensor:
    """Append the homogeneous coordinate, which stands for the bias."""
    return tf.pad(rows, [[0, 0], [0, 0], [0, 1]], constant_values=1)


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in RESHAPES:
        tensor = tensor.op.inputs[0]
    return tensor
