"""Following a variable through the graph to the ops that some kind of layer recognises."""

from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from acktr.compute.private import body_of
from acktr.compute.variables import Variable, handle_in, name_of
from acktr.curvature.blocks import KINDS
from acktr.curvature.blocks.scale_shift import SPREADS, spread_over_batch
from acktr.curvature.examples import count_steps_outside
from acktr.curvature.graph.loops import LONGEST
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.layers import ARITHMETIC, RESHAPES, BroadcastUse, LinearUse, Operand, UnsupportedOp

_ELEMENTWISE = ARITHMETIC | {
    *("Exp", "Softplus", "Sigmoid", "Tanh", "Relu", "Elu", "Square", "Sqrt", "Rsqrt", "Log", "Log1p", "Neg", "Abs"),
    *("Maximum", "Minimum", "ClipByValue", "Reciprocal", "BroadcastTo"),
}
_LOOP_HINT = f"a loop hides its ops, and only Keras's RNNs of up to {LONGEST:,} steps are unrolled"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_HINTS = {
    **dict.fromkeys(("While", "StatelessWhile"), _LOOP_HINT),
    **dict.fromkeys(_CALLS, "a nested tf.function hides its ops, as in Keras's channels-first convolutions"),
}


@dataclass
class Matches:
    """Every use of one variable in one tower."""

    linear: list[tuple[str, LinearUse]] = field(default_factory=list)
    broadcast: list[BroadcastUse] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)  # errors to the strict calls
    unknown: list[str] = field(default_factory=list)  # reasons for a generic block


def match_variable(variable: Variable, subgraph: SubGraph, batch_size: int | None) -> Matches:
    """Follow the variable forwards until it meets the batch."""
    return _match(Operand(variable, handle_in(subgraph.graph, variable)), subgraph, batch_size)


def _match(start: Operand, subgraph: SubGraph, batch_size: int | None) -> Matches:
    matches, pending, seen = Matches(), [start], set()
    while pending:
        path = pending.pop()
        if path.tensor.ref() in seen:
            continue
        seen.add(path.tensor.ref())
        for op in subgraph.consumers(path.tensor):
            try:
                pending += _follow(op, path, batch_size, matches)
            except UnsupportedOp as error:
                matches.unsupported.append(f"{name_of(start.variable)} is used by {error}")
    matches.linear.sort(key=lambda match: subgraph.position(match[1].outputs.op))
    matches.broadcast.sort(key=lambda use: subgraph.position(use.outputs.op))
    return matches


def _follow(op: tf.Operation, path: Operand, batch_size: int | None, matches: Matches) -> list[Operand]:
    """Note what the op does with the operand, and return what it makes of it that has yet to meet the batch."""
    for kind in KINDS:
        if isinstance(use := kind.match(op, path, batch_size), LinearUse):
            if use.outputs.op.type not in SPREADS and spread_over_batch(use.inputs, use.outputs, batch_size):
                matches.unknown.append("its layer is applied once for all examples")
            matches.linear.append((next(iter(kind.approximations)), use))
        elif use is not None:
            matches.broadcast.append(use)
        if use is not None:
            return []
    if op.type in _CALLS and path.plain and (nested := _nested_layer(op, path, batch_size)):
        matches.linear.append(nested)
        return []
    if not (further := _carry_on(op, path)):
        matches.unknown.append(_HINTS.get(op.type, f"it feeds a {op.type} op, which is no known layer"))
    return further


def _nested_layer(call: tf.Operation, path: Operand, batch_size: int | None) -> tuple[str, LinearUse] | None:
    """Match a nested function that is nothing but one convolution of its arguments, as Keras's grouped ones are."""
    body = body_of(call)
    outside = dict(zip((tensor.ref() for tensor in body.inputs), call.inputs, strict=False))
    kernels = [inner.deref() for inner, outer in outside.items() if outer is path.tensor]
    if len(kernels) != 1 or len(body.outputs) != 1:
        return None
    inner = _match(replace(path, tensor=kernels[0]), SubGraph(body.outputs), None)
    if len(inner.linear) != 1 or inner.broadcast or inner.unknown or inner.unsupported:
        return None
    kind, use = inner.linear[0]
    source, same = _unexpanded(use.inputs).ref(), _unexpanded(body.outputs[0]) is use.outputs
    if not (use.geometry and same and source in outside):
        return None
    steps = count_steps_outside(outside[source], batch_size)
    return kind, replace(use, inputs=outside[source], outputs=call.outputs[0], steps_outside=steps)


def _unexpanded(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in ("Identity", "ExpandDims", "Squeeze"):
        tensor = tensor.op.inputs[0]
    return tensor


def _first_of_slice(op: tf.Operation) -> int | None:
    """Return where a slice begins in its flattened input, if it is one unbroken run of elements."""
    bounds = [tf.get_static_value(tensor) for tensor in op.inputs[1:]]
    if any(bound is None for bound in bounds):
        return None
    sliced, shape = op.type == "Slice", op.inputs[0].shape
    masks = {name: op.get_attr(name) for name in op.node_def.attr if name.endswith("_mask")}
    with tf.init_scope():
        positions = tf.reshape(tf.range(shape.num_elements()), shape)
        taken = np.ravel((tf.slice if sliced else tf.strided_slice)(positions, *bounds, **masks))
    return int(taken[0]) if taken.size and (np.diff(taken) == 1).all() else None


def _carry_on(op: tf.Operation, path: Operand) -> list[Operand]:
    size = path.tensor.shape.num_elements()
    if not op.outputs or not op.outputs[0].shape.is_fully_defined():
        return []
    output = op.outputs[0]
    if op.type in RESHAPES | {"ReadVariableOp"}:
        return [replace(path, tensor=output, source=output if op.type == "ReadVariableOp" else path.source)]
    if op.type in _ELEMENTWISE and output.shape.num_elements() == size:
        return [replace(path, tensor=output, plain=False)]
    if op.type in ("Slice", "StridedSlice") and (first := _first_of_slice(op)) is not None:
        return [replace(path, tensor=output, offset=path.offset + first, plain=False)]
    if (op.type == "Unpack" and op.get_attr("axis") == 0) or (
        op.type == "Split" and tf.get_static_value(op.inputs[0]) == 0
    ):
        part = output.shape.num_elements()
        return [
            replace(path, tensor=piece, offset=path.offset + i * part, plain=False)
            for i, piece in enumerate(op.outputs)
        ]
    return []
