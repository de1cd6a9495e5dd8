"""Dense layers: a matmul or an einsum of inputs × kernel, used once or many times."""

from typing import ClassVar

import tensorflow as tf

from acktr.curvature.blocks.linear import CHEAPER, Linear
from acktr.curvature.examples import count_steps_outside
from acktr.curvature.layers import RESHAPES, LinearUse, Operand, UnsupportedOp, einsum_axes

_OPS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"})


class Dense(Linear):
    approximations: ClassVar = {
        "dense": ("kron", *CHEAPER),
        "repeated_dense": ("kron_indep", "kron_series_1", "kron_series_2", *CHEAPER),
    }

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        if op.type not in _OPS or not operand.plain:
            return None
        _check(op, operand.tensor)
        return LinearUse(op.inputs[0], op.outputs[0], count_steps_outside(op.inputs[0], batch_size))

    def feature_map(self) -> tf.Tensor:
        tensor = self.use.inputs
        while tensor.shape[-1] == self.height and tensor.op.type in RESHAPES:
            tensor = tensor.op.inputs[0]
        return tensor


def _check(op: tf.Operation, kernel: tf.Tensor) -> None:
    if len(op.inputs) != 2 or op.inputs[1] is not kernel or op.inputs[0] is kernel:
        raise UnsupportedOp(f"a {op.type} as its first operand. Write the layer as inputs @ kernel")
    if op.type == "Einsum":
        if einsum_axes(op) is None:
            raise UnsupportedOp(f"the einsum {op.get_attr('equation').decode()}. Contract the kernel's leading axes")
        return
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    if any(op.get_attr(flag) for flag in flags):
        raise UnsupportedOp("a matmul with a transpose flag. Store the kernel as inputs × outputs")
    if kernel.shape.num_elements() != kernel.shape[-2] * kernel.shape[-1]:
        raise UnsupportedOp("a matmul with a batch of kernels. Use one variable for each kernel")
    if op.inputs[0].shape.rank > 3:
        raise UnsupportedOp(f"a matmul on an input of rank {op.inputs[0].shape.rank}. Reshape it to [N, T, d]")
