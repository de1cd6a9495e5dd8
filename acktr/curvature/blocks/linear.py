"""What the kinds with a kernel share: the Kronecker block A ⊗ G, and its cheaper forms.

Rows are [N, R, d]: N examples, each with R uses or locations. In a grouped layer d holds one group after another.
A subclass says what the input rows are.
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
    """A kernel of `height` inputs × `width` outputs in each of `groups`, and perhaps a bias."""

    corrects = True  # whether `eigenvalue_correction` applies

    def __init__(self, layer: Layer, plan: Plan) -> None:
        super().__init__(layer, plan)
        self.use: LinearUse = layer.towers[0][0]
        self.has_bias = len(layer.variables) > 1
        self.groups = self.use.groups
        self.height, self.width = size_of(layer.variables[0]) // self.use.width, self.use.width // self.groups
        self.reduces = layer.approximation == "kron_reduce"
        outputs = sum(use.outputs.shape.num_elements() or 0 for uses in layer.towers for use in uses)
        self.bare = replace(self.bare, rows=outputs // self.use.width, swapped=self.use.swapped)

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
        return examples.masked(examples.joined([(signals(use.outputs), use) for use in uses], self.use.width))

    def moment(self, uses: list[Any], examples: Examples, signals: Signals, diagonal: bool) -> tf.Tensor:
        """Return the true diagonal, flattened."""
        inputs = self._with_ones(self.inputs(uses, examples), self.has_bias)
        squares = _squared_gradients(*map(self._by_group, (inputs, self.signals(uses, examples, signals))))
        return tf.reshape(tf.transpose(squares, [1, 0, 2]), [-1])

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
        if self.corrects and not series:
            self.plan.corrections[kernel.corrected] = (self.layer, partial(self._corrected_values, kernel))
        if own_bias:
            approximation = "diagonal" if diagonal_out else "full"
            described = ("bias", approximation, "", block.op_type, block.num_uses)
            yield Block(block.variables[1:], (output,), *described, output_damping=block.output_damping)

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
        split = split and self.groups == 1 and max(channels, self.height // channels) <= limit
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
        rows = examples.masked(self._with_ones(rows, ones))
        if not self.reduces:
            return total(rows), examples.count_rows(rows)
        counts = tf.reduce_sum(examples.masked(tf.ones_like(rows[..., :1])), 1, keepdims=True)
        return total(tf.math.divide_no_nan(tf.reduce_sum(rows, 1, keepdims=True), counts)), examples.count()

    def _measure_input(self, ones: bool, total: Any, uses: list[Any], examples: Examples, passes: Any) -> Moment:
        if self.settings.skip_padding:
            examples = examples.reached([self.signals(uses, examples, signals) for signals in passes])
        return self.input_moment(uses, examples, ones, total)

    def _input_factor(self, ones: bool, diagonal: bool, series: bool) -> Factor:
        """A: the mean of a aᵀ over examples, uses and locations. With `kron_reduce`, a is each example's mean."""
        read = tuple(
            (_origin(use.inputs).ref(), use.geometry, use.geometry and tuple(use.outputs.shape[1:-1]))
            for uses in self.layer.towers
            for use in uses
        )
        # Which rows are padding is told by each layer's own signals.
        key = self if self.settings.skip_padding else (read, self.height, self.groups, ones, diagonal, self.reduces)
        if key not in self.plan.shared:
            measure = partial(self._measure_input, ones, partial(outer_sum, diagonal=diagonal, groups=self.groups))
            self.plan.shared[key] = self.factor("input", self.height + ones, diagonal, measure, self.groups)
        if series:
            self.track(f"{self.plan.shared[key].name}.lag", partial(self._measure_input, ones, lagged_outer_sum))
        return self.plan.shared[key]

    def _channel_factors(self, channels: int) -> tuple[Factor, ...]:
        """With each input as a K × C matrix X: the means of X Xᵀ and of Xᵀ X."""

        def total(spatial: bool, rows: tf.Tensor) -> tf.Tensor:
            maps = tf.reshape(rows, [-1, self.height // channels, channels])
            return outer_sum(tf.transpose(maps, [0, 2, 1]) if spatial else maps, False)

        over_space, over_channels = (partial(self._measure_input, False, partial(total, s)) for s in (True, False))
        spatial = self.factor("spatial", self.height // channels, False, over_space)
        return replace(spatial, unit_trace=True), self.factor("channel", channels, False, over_channels)

    def _output_factor(self, diagonal: bool, series: bool) -> Factor:
        """G: the mean over examples of Σ δ δᵀ over uses and locations. With `kron_reduce`, δ is each example's sum."""

        def measure(total: Any, uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            rows = [self.signals(uses, examples, signals) for signals in passes]
            return tf.add_n([total(tf.reduce_sum(r, 1) if self.reduces else r) for r in rows]), examples.count()

        total = partial(outer_sum, diagonal=diagonal, groups=self.groups)
        factor = self.factor("output", self.width, diagonal, partial(measure, total), self.groups)
        if series:
            self.track(f"{factor.name}.lag", partial(measure, lagged_outer_sum))
        return factor

    def _corrected_values(self, block: Block, basis: Any, uses: list[Any], examples: Examples, passes: Any) -> Moment:
        """Each example's gradient, turned into the block's eigenbasis and squared."""
        inputs = self._by_group(self._with_ones(self.inputs(uses, examples), len(block.variables) > 1))
        inputs = _turned(inputs, block.factors[:-1], basis)
        rows = [self._by_group(self.signals(uses, examples, signals)) for signals in passes]
        squares = [_squared_gradients(inputs, _turned(r, block.factors[-1:], basis)) for r in rows]
        return tf.add_n(squares), examples.count()

    def _with_ones(self, rows: tf.Tensor, wanted: bool) -> tf.Tensor:
        """Give each group the homogeneous coordinate, which stands for the bias."""
        if not wanted:
            return rows
        padded = tf.pad(tf.reshape(rows, [-1, self.height]), [[0, 0], [0, 1]], constant_values=1)
        return tf.reshape(padded, [rows.shape[0], -1, self.groups * (self.height + 1)])

    def _by_group(self, rows: tf.Tensor) -> tf.Tensor:
        """Return [groups, N, R, d]."""
        parts = tf.reshape(rows, [rows.shape[0], -1, self.groups, rows.shape[-1] // self.groups])
        return tf.transpose(parts, [2, 0, 1, 3])


def _squared_gradients(inputs: tf.Tensor, signals: tf.Tensor) -> tf.Tensor:
    """Return Σₙ (Σᵣ a δᵀ)², elementwise, for each group."""
    if inputs.shape[2] == 1:
        return tf.matmul(tf.square(inputs[:, :, 0]), tf.square(signals[:, :, 0]), transpose_a=True)
    return tf.reduce_sum(tf.square(tf.matmul(inputs, signals, transpose_a=True)), 1)


def _turned(rows: tf.Tensor, factors: Sequence[Factor], basis: Any) -> tf.Tensor:
    """Return [groups, N, R, d] in the eigenbasis of one factor, or of the product of a spatial and a channel one."""
    *spatial, last = factors
    if last.diagonal:
        return rows
    turned = tf.reshape(rows, [last.groups, -1, last.size]) @ basis[f"{last.name}.vectors"]
    for factor in spatial:
        maps = tf.reshape(turned, [-1, factor.size, last.size])
        turned = tf.matmul(basis[f"{factor.name}.vectors"], maps, transpose_a=True)
    return tf.reshape(turned, tf.shape(rows))


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in RESHAPES:
        tensor = tensor.op.inputs[0]
    return tensor
