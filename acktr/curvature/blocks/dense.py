"""Dense layers: a matmul or an einsum of inputs × kernel, used once or many times."""

import math
from typing import ClassVar

import tensorflow as tf

from acktr.curvature.blocks.linear import CHEAPER, Linear
from acktr.curvature.examples import count_steps_outside
from acktr.curvature.layers import RESHAPES, LinearUse, Operand, UnsupportedOp, einsum_axes

_OPS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"})


class Dense(Linear):
    approximations: ClassVar = {
        "dense": ("kron", *CHEAPER),
        "repeated_dense": ("kron_indep", "kron_reduce", "kron_series_1", "kron_series_2", *CHEAPER),
    }

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        kernel, transposed = operand.tensor, False
        if op.type == "Transpose" and kernel.shape.rank == 2 and tf.get_static_value(op.inputs[1]) is not None:
            transposed = tf.get_static_value(op.inputs[1])[0] == 1
            while op.type in RESHAPES | {"Transpose"} and len(op.outputs[0].consumers()) == 1:
                if kernel is not operand.tensor and (
                    op.type == "Transpose" or op.outputs[0].shape[-2:] != kernel.shape[-2:]
                ):
                    return None
                kernel, op = op.outputs[0], op.outputs[0].consumers()[0]
        if op.type not in _OPS or not operand.plain:
            return None
        if len(op.inputs) != 2 or op.inputs[1] is not kernel or op.inputs[0] is kernel:
            raise UnsupportedOp(f"a {op.type} as its first operand. Write the layer as inputs @ kernel")
        transposed ^= _einsum_transposes(op) if op.type == "Einsum" else _matmul_transposes(op)
        inputs, outputs = op.inputs[0], op.outputs[0]
        swapped = (outputs.shape[-1], math.prod(kernel.shape) // outputs.shape[-1]) if transposed else None
        return LinearUse(inputs, outputs, count_steps_outside(inputs, batch_size), swapped=swapped)

    def feature_map(self) -> tf.Tensor:
        tensor = self.use.inputs
        while tensor.shape[-1] == self.height and tensor.op.type in RESHAPES:
            tensor = tensor.op.inputs[0]
        return tensor


def _einsum_transposes(op: tf.Operation) -> bool:
    equation = op.get_attr("equation").decode()
    data, kernel, result = equation.replace("->", ",").split(",")
    if len(kernel) == 2 and data.endswith(kernel[1]) and result == data[:-1] + kernel[0]:
        return True
    if einsum_axes(op) is None:
        raise UnsupportedOp(f"the einsum {equation}. Contract the kernel's leading axes")
    return False


def _matmul_transposes(op: tf.Operation) -> bool:
    inputs, kernel = op.inputs
    first, second = map(op.get_attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    if first:
        raise UnsupportedOp("a matmul with a transpose flag on its input. Put the features in the last axis")
    if kernel.shape.num_elements() != kernel.shape[-2] * kernel.shape[-1]:
        raise UnsupportedOp("a matmul with a batch of kernels. Use one variable for each kernel")
    if inputs.shape.rank > 3:
        raise UnsupportedOp(f"a matmul on an input of rank {inputs.shape.rank}. Reshape it to [N, T, d]")
    return second
