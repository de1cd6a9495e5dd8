"""Embeddings: a dense layer on one-hot rows, whose input factor is therefore diagonal."""

from typing import Any, ClassVar

import tensorflow as tf

from acktr.curvature.blocks.kind import Moment
from acktr.curvature.blocks.linear import Linear
from acktr.curvature.blocks.scale_shift import spread_over_batch
from acktr.curvature.examples import Examples, count_steps_outside
from acktr.curvature.layers import LinearUse, Operand, UnsupportedOp


class Embedding(Linear):
    approximations: ClassVar = {"embedding": ("kron_in_diag", "kron_both_diag")}
    corrects = False  # each example's gradient would be as large as the table

    @classmethod
    def match(cls, op: tf.Operation, operand: Operand, batch_size: int | None) -> LinearUse | None:
        if op.type not in ("GatherV2", "ResourceGather") or op.inputs[0] is not operand.tensor or not operand.plain:
            return None
        ids, outputs, shape = op.inputs[1], op.outputs[0], operand.variable.shape
        axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
        if axis != 0 or op.get_attr("batch_dims") or len(shape) != 2 or outputs.shape[-1] != shape[1]:
            return None
        if (spread := spread_over_batch(ids, outputs, batch_size)) and spread[1] is not None:
            # Positions: the same lookups for every example. What they are added to has each example's own signal.
            sums = spread[0].outputs[0]
            ids = tf.broadcast_to(tf.reshape(ids, spread[1].shape[:-1]), tf.shape(sums)[:-1])
            return LinearUse(tf.ensure_shape(ids, sums.shape[:-1]), sums, count_steps_outside(sums, batch_size))
        if ids.shape.rank not in (1, 2):
            raise UnsupportedOp(f"a lookup with ids of rank {ids.shape.rank}. Reshape them to [N] or [N, T]")
        return LinearUse(ids, outputs, count_steps_outside(ids, batch_size))

    def input_moment(self, uses: list[Any], examples: Examples, ones: bool, total: Any) -> Moment:
        ids = examples.joined([(use.inputs, use) for use in uses], 1)
        return lookup_counts(ids, self.height, examples), examples.count_rows(ids)


def lookup_counts(ids: tf.Tensor, vocabulary: int, examples: Examples) -> tf.Tensor:
    """Return how often each id is looked up: the diagonal of Σ a aᵀ for one-hot a."""
    weights = examples.masked(tf.ones_like(ids, examples.dtype))
    return tf.math.unsorted_segment_sum(tf.reshape(weights, [-1]), tf.reshape(ids, [-1]), vocabulary)
