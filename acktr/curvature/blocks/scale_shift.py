"""Variables that are spread over the batch: scales, shifts, lone biases, a policy's log σ."""

from collections.abc import Callable
from typing import Any, ClassVar

import tensorflow as tf

from acktr.compute.variables import size_of
from acktr.curvature.blocks.kind import Kind, Signals
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.layers import ADDS, ARITHMETIC, RESHAPES, BroadcastUse, Operand

SPREADS = ADDS | {"BroadcastTo", "Tile"}  # each copy of their operand has the signal of their output
_FURTHEST = 6  # ops between a layer and the batch: enough for a bias, an activation and reshapes


class ScaleShift(Kind):
    approximations: ClassVar = {"scale_shift": ("diagonal", "full")}

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> BroadcastUse | None:
        if not meets_batch(op, operand.tensor, batch_size):
            return None
        outputs, (left, right) = op.outputs[0], op.inputs
        multipliers: dict[tuple[str, bool], Callable[[], tf.Tensor]] = {
            ("Mul", True): lambda: right,
            ("Mul", False): lambda: left,
            ("Sub", False): lambda: -tf.ones([], outputs.dtype),
            ("RealDiv", True): lambda: 1 / right,
            ("RealDiv", False): lambda: -outputs / right,
        }
        return BroadcastUse(
            operand.variable,
            tuple(operand.tensor.shape),
            outputs,
            count_steps_outside(outputs, batch_size),
            multipliers.get((op.type, left is operand.tensor)),
            operand=operand.tensor,
            source=None if operand.plain else operand.source,
            offset=operand.offset,
        )

    def gradients(self, uses: list[Any], examples: Examples, signals: Signals) -> tf.Tensor:
        parts = [
            [
                _gradients(use, signals(use.outputs), size_of(variable), examples)
                for use in uses
                if use.variable is variable
            ]
            for variable in self.layer.variables
        ]
        return tf.concat([tf.add_n(part) for part in parts], 1)


def meets_batch(op: tf.Operation, operand: tf.Tensor, batch_size: int | None) -> bool:
    if op.type not in ARITHMETIC | {"BroadcastTo", "Tile"} or not operand.shape.is_fully_defined():
        return False
    shape = op.outputs[0].shape
    if not shape.rank or (op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC"):
        return False
    if op.type == "Tile" and any(a not in (1, b) for a, b in zip(operand.shape, shape, strict=True)):
        return False
    if shape.num_elements() != operand.shape.num_elements():
        return operand.shape.rank < shape.rank or operand.shape[0] == 1
    # With one example, nothing grows when it meets the batch.
    other_is_data = op.type not in ARITHMETIC or all(tf.get_static_value(t) is None for t in op.inputs)
    return batch_size == 1 and shape[0] == 1 and other_is_data


def spread_over_batch(
    inputs: tf.Tensor, outputs: tf.Tensor, batch_size: int | None
) -> tuple[tf.Operation, tf.Tensor | None] | None:
    """If a layer is applied once for all examples, return the op at which its result meets the batch.

    With it comes the result as that op reads it, if it is only reshaped and then added or repeated.
    """
    pending = [(outputs, True, 0)]
    for tensor, unchanged, depth in pending:
        readers = [op for op in tensor.consumers() if op.type != "Shape"]
        unchanged = unchanged and len(readers) == 1
        for op in readers:
            if meets_batch(op, tensor, batch_size):
                same_width = tensor.shape[-1] == op.outputs[0].shape[-1] == outputs.shape[-1]
                direct = unchanged and same_width and op.type in SPREADS
                return None if _depends_on_batch(inputs) else (op, tensor if direct else None)
            if depth < _FURTHEST and op.outputs and op.outputs[0].shape.num_elements() == tensor.shape.num_elements():
                pending.append((op.outputs[0], unchanged and op.type in RESHAPES, depth + 1))
    return None


def _depends_on_batch(tensor: tf.Tensor) -> bool:
    captured = {capture.op for capture in tensor.graph.internal_captures}
    pending, seen = [tensor.op], set()
    while pending:
        op = pending.pop()
        if (op.type == "Placeholder" and op not in captured) or "Random" in op.type:
            return True
        if op not in seen and op.type != "Shape":
            seen.add(op)
            pending += [source.op for source in op.inputs]
    return False


def _gradients(use: BroadcastUse, signal: tf.Tensor, size: int, examples: Examples) -> tf.Tensor:
    """Return each example's gradient, [N, size], of a broadcast variable through one use."""
    if use.multiplier is not None:
        signal = signal * use.multiplier()
    shape = (1,) * (signal.shape.rank - len(use.operand_shape)) + use.operand_shape
    # The leading axes hold the examples, so they are summed only after the rows are sorted by example.
    varying = [axis for axis, length in enumerate(shape) if length > 1]
    spread = [axis for axis, length in enumerate(shape) if length == 1 and varying and axis > varying[0]]
    elements = tf.TensorShape(shape).num_elements()
    rows = examples.rows(tf.reduce_sum(signal, spread) if spread else signal, elements, use.steps_outside)
    gradients = tf.reduce_sum(examples.masked(rows), 1)
    if use.source is None:
        return gradients
    # The operand is elementwise in the variable, so its Jacobian is the gradient of its sum.
    slope = tf.reshape(tf.cast(tf.gradients(use.operand, use.source)[0], examples.dtype), [-1])
    return tf.pad(gradients, [[0, 0], [use.offset, size - use.offset - elements]]) * slope
