"""From registered layers to blocks, and from one batch's tensors to their factors' statistics."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, key_of, size_of
from acktr.curvature import moments
from acktr.curvature.blocks import Block, Factor
from acktr.curvature.graph.examples import Examples
from acktr.curvature.graph.layers import Layer, LinearUse
from acktr.curvature.graph.patterns import RESHAPES, output_width
from acktr.curvature.series import SeriesBlock
from acktr.curvature.settings import KfacSettings

# The signal of one backward pass at a layer's output, or at a variable.
Signals = Callable[[Any], tf.Tensor]
# A sum over examples or rows, and how many of them there were.
Moment = tuple[tf.Tensor, tf.Tensor]
# One tower's share of a statistic, from its uses, its examples and each backward pass.
Measure = Callable[[list[Any], Examples, Sequence[Signals]], Moment]


class Plan:
    """The blocks of one trace of the objective, and how to measure their factors in that trace."""

    def __init__(self, layers: Sequence[Layer], variables: Sequence[Variable], settings: KfacSettings) -> None:
        self._settings = settings
        self._index = {key_of(variable): index for index, variable in enumerate(variables)}
        self._shared: dict[Hashable, Factor] = {}
        self._measures: dict[str, tuple[Layer, Measure]] = {}
        self.blocks = [block for layer in layers for block in self._blocks_of(layer)]

    def measure(self, towers: Sequence[Examples], passes: Sequence[Sequence[Signals]]) -> dict[str, Moment]:
        """Return every statistic, summed over towers. `passes` has the backward passes of each tower."""
        statistics = {}
        for name, (layer, measure) in self._measures.items():
            sums, counts = zip(*map(measure, layer.towers, towers, passes), strict=True)
            statistics[name] = (tf.add_n(sums), tf.add_n(counts))
        return statistics

    def _blocks_of(self, layer: Layer) -> Iterator[Block]:
        uses = layer.towers[0]
        indices = tuple(self._index[key_of(variable)] for variable in layer.variables)
        op_type = uses[0].outputs.op.type if uses else ""
        block = Block(indices, (), layer.kind, layer.approximation, layer.reason, op_type, layer.num_uses)
        if layer.approximation in ("diagonal", "full"):
            yield self._single_factor_block(layer, block)
        else:
            yield from self._kronecker_blocks(layer, block)

    def _factor(self, layer: Layer, role: str, size: int, diagonal: bool, measure: Measure) -> Factor:
        factor = Factor(f"{self._index[key_of(layer.variables[0])]}.{role}", size, diagonal)
        self._measures[factor.name] = (layer, measure)
        return factor

    def _single_factor_block(self, layer: Layer, block: Block) -> Block:
        size = sum(size_of(variable) for variable in layer.variables)
        if layer.approximation == "full" and size > self._settings.max_factor_size:
            block = replace(block, approximation="diagonal", reason=self._too_wide("a full block", size))
        diagonal = block.approximation == "diagonal"

        def measure(uses: list[Any], examples: Examples, passes: Sequence[Signals]) -> Moment:
            return tf.add_n([_own_moment(layer, uses, examples, s, diagonal) for s in passes]), examples.count()

        return replace(block, factors=(self._factor(layer, "gradient", size, diagonal, measure),))

    def _kronecker_blocks(self, layer: Layer, block: Block) -> Iterator[Block]:
        limit, use = self._settings.max_factor_size, layer.towers[0][0]
        height, width = _kernel_shape(layer)
        has_bias = len(layer.variables) > 1
        reduce_in = layer.approximation in ("kron_in_diag", "kron_both_diag")
        reduce_out = layer.approximation in ("kron_out_diag", "kron_both_diag")
        reasons = []
        if width > limit and not reduce_out:
            reduce_out = True
            reasons.append(self._too_wide("the output factor", width))

        too_wide = height > limit and not reduce_in
        if too_wide:
            reasons.append(self._too_wide("the input factor", height))
        channels = _channels(use, height)
        asked = self._settings.channel_factorization and not reduce_in and _reads_whole_map(use)
        split = channels is not None and (asked or too_wide) and max(channels, height // channels) <= limit
        reduce_in = reduce_in or (too_wide and not split)

        series = layer.approximation.startswith("kron_series")
        if series and (reduce_in or reduce_out or split):
            series, block = False, replace(block, approximation="kron_indep")
        if reduce_in or reduce_out:
            side = "both" if reduce_in and reduce_out else "in" if reduce_in else "out"
            block = replace(block, approximation=f"kron_{side}_diag")
        own_bias = has_bias and (split or self._settings.separate_bias)
        if split and channels is not None:
            inputs = self._channel_factors(layer, height, channels)
            block = replace(block, approximation="kron_channels")
        else:
            inputs = (self._input_factor(layer, height, has_bias and not own_bias, reduce_in, series),)
        output = self._output_factor(layer, width, reduce_out, series)
        block = replace(block, factors=(*inputs, output), reason="; ".join(reasons))
        kernel = replace(block, variables=block.variables[:1]) if own_bias else block
        yield SeriesBlock(**vars(kernel)) if series else kernel
        if own_bias:
            approximation = "diagonal" if reduce_out else "full"
            yield Block(block.variables[1:], (output,), "bias", approximation, "", block.op_type, block.num_uses)

    def _too_wide(self, what: str, size: int) -> str:
        return f"{what} would be {size:,} wide, over max_factor_size ({self._settings.max_factor_size:,})"

    def _input_rows(self, uses: list[LinearUse], height: int, examples: Examples) -> tuple[tf.Tensor, Examples]:
        # A convolution has many patches in each example, so a few examples can be enough.
        first = None if _reads_whole_map(uses[0]) else self._settings.conv_stats_examples
        return moments.input_rows(uses, height, examples, first), examples.head(first)

    def _input_factor(self, layer: Layer, height: int, ones: bool, diagonal: bool, series: bool) -> Factor:
        """A: the mean of a aᵀ over examples, uses and locations."""

        def measure(uses: list[Any], examples: Examples, passes: Sequence[Signals], lag: bool = False) -> Moment:
            if layer.kind == "embedding":
                ids = moments.input_rows(uses, 1, examples)
                return moments.lookup_counts(ids, height, examples), examples.count_rows(ids)
            rows, examples = self._input_rows(uses, height, examples)
            rows = examples.masked(moments.with_ones(rows) if ones else rows)
            total = moments.lagged_outer_sum(rows) if lag else moments.outer_sum(rows, diagonal)
            return total, examples.count_rows(rows)

        read = tuple((_origin(use.inputs).ref(), use.geometry) for uses in layer.towers for use in uses)
        key = (read, height, ones, diagonal)
        if key not in self._shared:
            self._shared[key] = self._factor(layer, "input", height + ones, diagonal, measure)
        if series:
            self._measures[f"{self._shared[key].name}.lag"] = (layer, partial(measure, lag=True))
        return self._shared[key]

    def _channel_factors(self, layer: Layer, height: int, channels: int) -> tuple[Factor, ...]:
        """With each input as a K × C matrix X: the means of X Xᵀ and of Xᵀ X."""

        def measure(uses: list[Any], examples: Examples, passes: Sequence[Signals], spatial: bool = False) -> Moment:
            rows, examples = self._input_rows(uses, height, examples)
            maps = tf.reshape(examples.masked(rows), [-1, height // channels, channels])
            return moments.outer_sum(tf.transpose(maps, [0, 2, 1]) if spatial else maps, False), examples.count_rows(
                rows
            )

        spatial = self._factor(layer, "spatial", height // channels, False, partial(measure, spatial=True))
        return replace(spatial, unit_trace=True), self._factor(layer, "channel", channels, False, measure)

    def _output_factor(self, layer: Layer, width: int, diagonal: bool, series: bool) -> Factor:
        """G: the mean over examples of the sum of δ δᵀ over uses and locations."""

        def measure(uses: list[Any], examples: Examples, passes: Sequence[Signals], lag: bool = False) -> Moment:
            rows = [_signal_rows(uses, width, examples, signals) for signals in passes]
            totals = [moments.lagged_outer_sum(r) if lag else moments.outer_sum(r, diagonal) for r in rows]
            return tf.add_n(totals), examples.count()

        factor = self._factor(layer, "output", width, diagonal, measure)
        if series:
            self._measures[f"{factor.name}.lag"] = (layer, partial(measure, lag=True))
        return factor


def _own_moment(layer: Layer, uses: list[Any], examples: Examples, signals: Signals, diagonal: bool) -> tf.Tensor:
    """Return Σₙ jₙ jₙᵀ, or its diagonal, where jₙ is example n's gradient of the layer's variables."""
    variables = layer.variables
    if layer.kind == "generic":
        # Only Σₙ jₙ is known. Its square has the right mean when the signals are sampled.
        gradients = tf.concat([tf.reshape(tf.cast(signals(v), examples.dtype), [1, -1]) for v in variables], 1)
    elif layer.kind == "scale_shift":
        parts = [
            [moments.broadcast_gradients(u, signals(u.outputs), size_of(v), examples) for u in uses if u.variable is v]
            for v in variables
        ]
        gradients = tf.concat([tf.add_n(part) for part in parts], 1)
    else:
        height, width = _kernel_shape(layer)
        inputs, rows = moments.input_rows(uses, height, examples), _signal_rows(uses, width, examples, signals)
        if layer.kind != "depthwise":
            return moments.kernel_diagonal(moments.with_ones(inputs) if len(variables) > 1 else inputs, rows)
        gradients = moments.depthwise_gradients(inputs, rows, uses[0].inputs.shape[-1], len(variables) > 1)
    return moments.outer_sum(gradients, diagonal)


def _signal_rows(uses: list[LinearUse], width: int, examples: Examples, signals: Signals) -> tf.Tensor:
    return examples.masked(tf.concat([examples.rows(signals(u.outputs), width, u.steps_outside) for u in uses], 1))


def _kernel_shape(layer: Layer) -> tuple[int, int]:
    """Return the numbers of input and output features."""
    use = layer.towers[0][0]
    width = output_width(use)
    if use.geometry is None:
        return size_of(layer.variables[0]) // width, width
    return use.geometry.kernel[0] * use.geometry.kernel[1] * use.inputs.shape[-1], width


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in RESHAPES - {"ReadVariableOp"}:
        tensor = tensor.op.inputs[0]
    return tensor


def _reads_whole_map(use: LinearUse) -> bool:
    return use.geometry is None or use.outputs.shape[1:-1].num_elements() == 1


def _channels(use: LinearUse, height: int) -> int | None:
    """Return C if the layer's input is a K × C feature map with both over 1, flattened or as a patch."""
    tensor = use.inputs
    while use.geometry is None and tensor.shape[-1] == height and tensor.op.type in RESHAPES - {"ReadVariableOp"}:
        tensor = tensor.op.inputs[0]
    channels = tensor.shape[-1] if tensor.shape.rank >= 3 else None
    return channels if channels and 1 < channels < height and height % channels == 0 else None
