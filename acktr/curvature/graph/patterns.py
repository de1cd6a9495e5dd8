"""Following a variable through the graph to the ops that some kind of layer recognises."""

from dataclasses import dataclass, field, replace

import tensorflow as tf

from acktr.compute.variables import Variable, handle_in, name_of
from acktr.curvature.blocks import KINDS
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.layers import ARITHMETIC, RESHAPES, BroadcastUse, LinearUse, Operand, UnsupportedOp

_ELEMENTWISE = ARITHMETIC | {
    *("Exp", "Softplus", "Sigmoid", "Tanh", "Relu", "Elu", "Square", "Sqrt", "Rsqrt", "Log", "Log1p", "Neg", "Abs"),
    *("Maximum", "Minimum", "ClipByValue", "Reciprocal", "BroadcastTo"),
}
_LOOP_HINT = "a loop hides its ops; for a Keras RNN, pass unroll=True"
_FUNCTION_HINT = "a nested tf.function hides its ops, as in Keras's grouped and channels-first convolutions"
_HINTS = {
    "While": _LOOP_HINT,
    "StatelessWhile": _LOOP_HINT,
    "PartitionedCall": _FUNCTION_HINT,
    "StatefulPartitionedCall": _FUNCTION_HINT,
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
    matches = Matches()
    pending, seen = [Operand(variable, handle_in(subgraph.graph, variable))], set()
    while pending:
        path = pending.pop()
        if path.tensor.ref() in seen:
            continue
        seen.add(path.tensor.ref())
        for op in subgraph.consumers(path.tensor):
            try:
                pending += _follow(op, path, batch_size, matches)
            except UnsupportedOp as error:
                matches.unsupported.append(f"{name_of(variable)} is used by {error}")
    matches.linear.sort(key=lambda match: subgraph.position(match[1].outputs.op))
    matches.broadcast.sort(key=lambda use: subgraph.position(use.outputs.op))
    return matches


def _follow(op: tf.Operation, path: Operand, batch_size: int | None, matches: Matches) -> list[Operand]:
    """Note what the op does with the operand, and return what it makes of it that has yet to meet the batch."""
    for kind in KINDS:
        if isinstance(use := kind.match(op, path, batch_size), LinearUse):
            matches.linear.append((next(iter(kind.approximations)), use))
        elif use is not None:
            matches.broadcast.append(use)
        if use is not None:
            return []
    if not (further := _carry_on(op, path)):
        matches.unknown.append(_HINTS.get(op.type, f"it feeds a {op.type} op, which is no known layer"))
    return further


def _carry_on(op: tf.Operation, path: Operand) -> list[Operand]:
    size = path.tensor.shape.num_elements()
    if not op.outputs or not op.outputs[0].shape.is_fully_defined():
        return []
    output = op.outputs[0]
    if op.type in RESHAPES | {"ReadVariableOp"}:
        return [replace(path, tensor=output, source=output if op.type == "ReadVariableOp" else path.source)]
    if op.type in _ELEMENTWISE and output.shape.num_elements() == size:
        return [replace(path, tensor=output, plain=False)]
    if (op.type == "Unpack" and op.get_attr("axis") == 0) or (
        op.type == "Split" and tf.get_static_value(op.inputs[0]) == 0
    ):
        part = output.shape.num_elements()
        return [
            replace(path, tensor=piece, offset=path.offset + i * part, plain=False)
            for i, piece in enumerate(op.outputs)
        ]
    return []
