"""Which rows of a tensor belong to which example, and which examples count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf


def check_folding(tensor: tf.Tensor, batch_size: int | None, owner: str) -> int:
    """Return how many entries of the leading axis each example has: T if time is folded in, else 1."""
    leading = tensor.shape[0] if tensor.shape.rank else 1
    if batch_size is None or leading is None or _has_time_axis_first(tensor, batch_size):
        return 1
    if leading < batch_size:
        raise ValueError(
            f"{owner} acts on {leading} rows, fewer than the batch size {batch_size}. "
            "Give the batch size of one replica and tower, not the global one."
        )
    if leading % batch_size:
        raise ValueError(
            f"{owner} acts on {leading} rows, which is no multiple of the batch size {batch_size}. "
            "Fold time into the batch with equally long sequences, or register the variables as generic."
        )
    return leading // batch_size


def _has_time_axis_first(tensor: tf.Tensor, batch_size: int) -> bool:
    """Whether the shape is [T, N, ...]."""
    shape = tensor.shape
    rank = 2 if tensor.dtype.is_integer else 3
    if (shape.rank or 0) < rank or not shape[1] == batch_size != shape[0]:
        return False
    return shape.rank == rank or bool(shape[0] % batch_size)  # otherwise folded images that happen to be N high


def count_steps_outside(tensor: tf.Tensor, batch_size: int | None) -> int:
    """Return T if time is outside the batch axis, as in [T, N, d] or a [T·N, d] made from it. Otherwise 1.

    A folded tensor is followed back to where it was folded. If that is not in the graph, time is outermost.
    """
    if batch_size is None:
        return 1
    while tensor.shape.rank and tensor.shape[0] not in (None, batch_size):
        source = tensor.op.inputs[0] if tensor.op.type == "Reshape" else _source_with_leading(tensor, 1)
        if source is None or _swaps_leading_axes(tensor.op):
            return tensor.shape[0] // (1 if _has_time_axis_first(tensor, batch_size) else batch_size)
        tensor = source
    # If T happens to equal N, the shape says nothing, so count the transposes since the steps were given or stacked.
    swapped = False
    while (tensor.shape.rank or 0) >= 2 and tensor.shape[0] == tensor.shape[1] == batch_size:
        swapped ^= _swaps_leading_axes(tensor.op) or (tensor.op.type == "Pack" and tensor.op.get_attr("axis") == 0)
        if tensor.op.type in ("Pack", "Unpack", "MatMul") or (tensor := _source_with_leading(tensor, 2)) is None:
            break
    return batch_size if swapped else 1


def _source_with_leading(tensor: tf.Tensor, axes: int) -> tf.Tensor | None:
    """Return the first input of the tensor's op that has the same leading axes."""
    inputs = tensor.op.inputs[:1] if tensor.op.type == "Transpose" else tensor.op.inputs
    data = [t for t in inputs if t.shape.rank and t.op.type not in ("Const", "ReadVariableOp")]
    return next((t for t in data if t.shape[:axes] == tensor.shape[:axes]), None)


def _swaps_leading_axes(op: tf.Operation) -> bool:
    order = tf.get_static_value(op.inputs[1]) if op.type == "Transpose" else None
    return order is not None and order[0] == 1


@dataclass(frozen=True)
class Examples:
    """The N examples of one tower. `mask` is None, [N] or [N, T], with 0 for what is left out."""

    size: int
    dtype: tf.DType
    mask: tf.Tensor | None = None
    lots: tf.Tensor | None = None  # a random number for each example, unless they are in random order already

    def rows(self, tensor: tf.Tensor, width: int, steps_outside: int) -> tf.Tensor:
        """Return the tensor as [N, rows per example, width], with the rows in order of time."""
        if tensor.dtype.is_floating:
            tensor = tf.cast(tensor, self.dtype)
        if steps_outside > 1:
            tensor = tf.transpose(tf.reshape(tensor, [steps_outside, self.size, -1]), [1, 0, 2])
        return tf.reshape(tensor, [self.size, -1, width])

    def joined(self, tensors: Sequence[tuple[tf.Tensor, Any]], width: int) -> tf.Tensor:
        """Return the rows of several (tensor, use) pairs, one use after another."""
        return tf.concat([self.rows(tensor, width, use.steps_outside) for tensor, use in tensors], 1)

    def from_rows(self, rows: tf.Tensor, like: tf.Tensor, steps_outside: int) -> tf.Tensor:
        """Undo `rows`."""
        if steps_outside > 1:
            rows = tf.transpose(tf.reshape(rows, [self.size, steps_outside, -1]), [1, 0, 2])
        return tf.cast(tf.reshape(rows, tf.shape(like)), like.dtype)

    def weights(self, rows: int | None) -> tf.Tensor:
        """Return 1 for each row that counts and 0 for the others, as [N, rows or 1, 1]."""
        if self.mask is None:
            return tf.ones([self.size, 1, 1], self.dtype)
        mask = tf.cast(tf.cast(tf.reshape(self.mask, [self.size, -1, 1]), tf.bool), self.dtype)
        steps = mask.shape[1]
        if steps > 1 and rows is not None and rows % steps == 0:
            return tf.repeat(mask, rows // steps, axis=1)
        return tf.reduce_max(mask, axis=1, keepdims=True)

    def masked(self, rows: tf.Tensor) -> tf.Tensor:
        return rows if self.mask is None else rows * self.weights(rows.shape[1])

    def count(self) -> tf.Tensor:
        """Return the number of examples that count."""
        return tf.reduce_sum(self.weights(None))

    def count_rows(self, rows: tf.Tensor) -> tf.Tensor:
        weights = self.weights(rows.shape[1])
        return tf.reduce_sum(weights) * tf.cast(tf.shape(rows)[1] // tf.shape(weights)[1], self.dtype)

    def reached(self, signals: Sequence[tf.Tensor]) -> "Examples":
        """Return these examples without the rows at which every signal is zero, as it is at padding."""
        mask = tf.reduce_any([tf.reduce_any(self.masked(rows) != 0, 2) for rows in signals], 0)
        return replace(self, mask=mask if mask.shape[1] else tf.reduce_any(mask, 1))

    def sample(self, size: int) -> tuple["Examples", tf.Tensor]:
        """Return `size` random examples, and their positions."""
        chosen = tf.range(size) if self.lots is None else tf.math.top_k(self.lots, size).indices
        return Examples(size, self.dtype, None if self.mask is None else tf.gather(self.mask, chosen)), chosen
