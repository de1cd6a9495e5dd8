"""Recognising the ops that use a variable: a linear op, or a broadcast over the batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import tensorflow as tf

from acktr.compute.variables import Variable, handle_in, name_of
from acktr.curvature.graph.examples import count_steps_outside
from acktr.curvature.graph.layers import BroadcastUse, Geometry, LinearUse
from acktr.curvature.graph.subgraph import SubGraph

# These keep the elements and their row-major order.
RESHAPES = frozenset({"Identity", "ReadVariableOp", "Cast", "Reshape", "ExpandDims", "Squeeze"})
ADDS = frozenset({"Add", "AddV2", "BiasAdd"})
ARITHMETIC = ADDS | {"Sub", "Mul", "RealDiv"}
_ELEMENTWISE = ARITHMETIC | {
    *("Exp", "Softplus", "Sigmoid", "Tanh", "Relu", "Elu", "Square", "Sqrt", "Rsqrt", "Log", "Log1p", "Neg", "Abs"),
    *("Maximum", "Minimum", "ClipByValue", "Reciprocal", "BroadcastTo"),
}
_MATMULS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"})
_CONVOLUTIONS = {"Conv2D": "conv", "DepthwiseConv2dNative": "depthwise"}
_LOOP_HINT = "a loop hides its ops; for a Keras RNN, pass unroll=True"
_FUNCTION_HINT = "a nested tf.function hides its ops, as in Keras's grouped and channels-first convolutions"
_HINTS = {
    "While": _LOOP_HINT,
    "StatelessWhile": _LOOP_HINT,
    "PartitionedCall": _FUNCTION_HINT,
    "StatefulPartitionedCall": _FUNCTION_HINT,
}


class UnsupportedOp(ValueError):
    """A linear op uses the variable in a way that has no Kronecker block."""


@dataclass
class Matches:
    """Every use of one variable in one tower."""

    linear: list[tuple[str, LinearUse]] = field(default_factory=list)
    broadcast: list[BroadcastUse] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)  # errors to the strict calls
    unknown: list[str] = field(default_factory=list)  # reasons for a generic block


@dataclass(frozen=True)
class _Path:
    """A tensor made from a variable, with no batch axis yet."""

    tensor: tf.Tensor
    source: tf.Tensor | None = None  # the variable as read
    offset: int = 0
    plain: bool = True  # whether it is the whole variable, at most cast and reshaped


def match_variable(variable: Variable, subgraph: SubGraph, batch_size: int | None) -> Matches:
    """Follow the variable forwards until it meets the batch."""
    matches = Matches()
    pending, seen = [_Path(handle_in(subgraph.graph, variable))], set()
    while pending:
        path = pending.pop()
        if path.tensor.ref() in seen:
            continue
        seen.add(path.tensor.ref())
        for op in subgraph.consumers(path.tensor):
            try:
                if path.plain and (linear := _linear_use(op, path.tensor, variable, batch_size)):
                    matches.linear.append(linear)
                elif _meets_batch(op, path.tensor, batch_size):
                    matches.broadcast.append(_broadcast_use(op, path, variable, batch_size))
                elif further := _carry_on(op, path):
                    pending += further
                else:
                    matches.unknown.append(_HINTS.get(op.type, f"it feeds a {op.type} op, which is no known layer"))
            except UnsupportedOp as error:
                matches.unsupported.append(f"{name_of(variable)} is used by {error}")
    matches.linear.sort(key=lambda match: subgraph.position(match[1].outputs.op))
    matches.broadcast.sort(key=lambda use: subgraph.position(use.outputs.op))
    return matches


def _carry_on(op: tf.Operation, path: _Path) -> list[_Path]:
    size = path.tensor.shape.num_elements()
    if not op.outputs or not op.outputs[0].shape.is_fully_defined():
        return []
    output = op.outputs[0]
    if op.type in RESHAPES:
        return [replace(path, tensor=output, source=output if op.type == "ReadVariableOp" else path.source)]
    if op.type in _ELEMENTWISE and output.shape.num_elements() == size:
        return [replace(path, tensor=output, plain=False)]
    if (op.type == "Unpack" and op.get_attr("axis") == 0) or (
        op.type == "Split" and tf.get_static_value(op.inputs[0]) == 0
    ):
        part = output.shape.num_elements()
        return [_Path(piece, path.source, path.offset + i * part, False) for i, piece in enumerate(op.outputs)]
    return []


def _meets_batch(op: tf.Operation, operand: tf.Tensor, batch_size: int | None) -> bool:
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


def _broadcast_use(op: tf.Operation, path: _Path, variable: Variable, batch_size: int | None) -> BroadcastUse:
    outputs, first = op.outputs[0], op.inputs[0] is path.tensor
    left, right = op.inputs
    multipliers: dict[tuple[str, bool], Callable[[], tf.Tensor]] = {
        ("Mul", True): lambda: right,
        ("Mul", False): lambda: left,
        ("Sub", False): lambda: -tf.ones([], outputs.dtype),
        ("RealDiv", True): lambda: 1 / right,
        ("RealDiv", False): lambda: -outputs / right,
    }
    return BroadcastUse(
        variable,
        tuple(path.tensor.shape),
        outputs,
        count_steps_outside(outputs, batch_size),
        multipliers.get((op.type, first)),
        operand=path.tensor,
        source=None if path.plain else path.source,
        offset=path.offset,
    )


def _linear_use(
    op: tf.Operation, kernel: tf.Tensor, variable: Variable, batch_size: int | None
) -> tuple[str, LinearUse] | None:
    geometry = None
    if op.type in ("GatherV2", "ResourceGather") and op.inputs[0] is kernel:
        kind, inputs, outputs = "embedding", op.inputs[1], op.outputs[0]
        axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
        if axis != 0 or op.get_attr("batch_dims") or len(variable.shape) != 2 or outputs.shape[-1] != variable.shape[1]:
            return None
        if inputs.shape.rank not in (1, 2):
            raise UnsupportedOp(f"a lookup with ids of rank {inputs.shape.rank}. Reshape them to [N] or [N, T]")
    elif op.type in _MATMULS | {"Einsum"}:
        _check_dense(op, kernel)
        kind, inputs, outputs = "dense", op.inputs[0], op.outputs[0]
    elif op.type in _CONVOLUTIONS and op.inputs[1] is kernel:
        kind, (inputs, outputs, geometry) = _CONVOLUTIONS[op.type], _convolution(op)
    else:
        return None
    return kind, LinearUse(inputs, outputs, count_steps_outside(inputs, batch_size), geometry)


def output_width(use: LinearUse) -> int:
    """Return the number of output features, which an einsum may spread over several axes."""
    op = use.outputs.op
    if op.type != "Einsum" or (axes := _einsum_axes(op)) is None:
        return use.outputs.shape[-1]
    return math.prod(op.inputs[1].shape[axes:])


def _einsum_axes(op: tf.Operation) -> int | None:
    """Return how many axes are contracted, if the equation is (rows, in) × (in, out) → (rows, out)."""
    operands, result = op.get_attr("equation").decode().split("->")
    data, _, kernel = operands.partition(",")
    for axes in range(1, len(kernel)):
        if data.endswith(kernel[:axes]) and result == data[:-axes] + kernel[axes:]:
            return axes
    return None


def _check_dense(op: tf.Operation, kernel: tf.Tensor) -> None:
    if len(op.inputs) != 2 or op.inputs[1] is not kernel or op.inputs[0] is kernel:
        raise UnsupportedOp(f"a {op.type} as its first operand. Write the layer as inputs @ kernel")
    if op.type == "Einsum":
        if _einsum_axes(op) is None:
            raise UnsupportedOp(f"the einsum {op.get_attr('equation').decode()}. Contract the kernel's leading axes")
        return
    if any(
        op.get_attr(flag) for flag in (("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    ):
        raise UnsupportedOp("a matmul with a transpose flag. Store the kernel as inputs × outputs")
    if kernel.shape.num_elements() != kernel.shape[-2] * kernel.shape[-1]:
        raise UnsupportedOp("a matmul with a batch of kernels. Use one variable for each kernel")
    if op.inputs[0].shape.rank > 3:
        raise UnsupportedOp(f"a matmul on an input of rank {op.inputs[0].shape.rank}. Reshape it to [N, T, d]")


def _convolution(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor, Geometry]:
    inputs, kernel = op.inputs
    if op.get_attr("data_format") != b"NHWC":
        raise UnsupportedOp("a channels-first convolution. Use channels last")
    if inputs.shape[-1] != kernel.shape[2]:
        raise UnsupportedOp("a grouped convolution. Use one convolution for each group")
    padding = op.get_attr("padding").decode()
    if padding == "EXPLICIT":
        amounts = op.get_attr("explicit_paddings")
        padding = (tuple(amounts[2:4]), tuple(amounts[4:6]))
    strides, dilations = (tuple(op.get_attr(name)[1:3]) for name in ("strides", "dilations"))
    geometry = Geometry(tuple(kernel.shape[:2]), strides, padding, dilations)

    # TensorFlow writes a dilated convolution as a plain one between SpaceToBatchND and BatchToSpaceND.
    before = inputs.op.inputs[0].op if inputs.op.type == "ExpandDims" else inputs.op
    if before.type != "SpaceToBatchND":
        return inputs, op.outputs[0], geometry
    after = op.outputs[0].consumers()[0]
    after = after.outputs[0].consumers()[0] if after.type == "Squeeze" else after
    rates = tf.get_static_value(before.inputs[1])
    if after.type != "BatchToSpaceND" or rates is None:
        raise UnsupportedOp("a convolution after SpaceToBatchND that is not a dilation. Pass `dilations` instead")
    inputs, outputs = before.inputs[0], after.outputs[0]
    padding = "SAME" if inputs.shape[1:-1] == outputs.shape[1:-1] else "VALID"
    return inputs, outputs, replace(geometry, padding=padding, dilations=(1, *map(int, rates))[-2:])
