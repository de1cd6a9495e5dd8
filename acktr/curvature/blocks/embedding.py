"""Embeddings: a dense layer on one-hot rows, whose input factor is therefore diagonal."""

from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.kind import Moment
from acktr.curvature.blocks.linear import Linear
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.layers import LinearUse, Operand, UnsupportedOp


class Embedding(Linear):
    approximations: ClassVar = {"embedding": ("kron_in_diag", "kron_both_diag")}

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        if op.type not in ("GatherV2", "ResourceGather") or op.inputs[0] is not operand.tensor or not operand.plain:
            return None
        ids, outputs, shape = op.inputs[1], op.outputs[0], operand.variable.shape
        axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
        if axis != 0 or op.get_attr("batch_dims") or len(shape) != 2 or outputs.shape[-1] != shape[1]:
            return None
        if ids.shape.rank not in (1, 2):
            raise UnsupportedOp(f"a lookup with ids of rank {ids.shape.rank}. Reshape them to [N] or [N, T]")
        return LinearUse(ids, outputs, count_steps_outside(ids, batch_size))

    def input_moment(self, uses: list[Any], examples: Examples, ones: bool, total: Any) -> Moment:
        """Count how often each id is looked up."""
        ids = tf.concat([examples.rows(use.inputs, 1, use.steps_outside) for use in uses], 1)
        weights = tf.reshape(examples.masked(tf.ones_like(ids, examples.dtype)), [-1])
        return tf.math.unsorted_segment_sum(weights, tf.reshape(ids, [-1]), self.height), examples.count_rows(ids)
