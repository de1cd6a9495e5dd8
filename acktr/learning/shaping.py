"""Giving a batch the shape that the optimiser runs. Padding has weight 0, and the weights keep their mean."""

from typing import Any

import numpy as np
import tensorflow as tf


def padded_to_common_size(data: dict[str, Any]) -> dict[str, Any]:
    """Pad [examples, ...] arrays by at most a quarter, so that batches of changing length need few traces."""
    size = len(data["weights"])
    unit = 1 << max(size.bit_length() - 3, 0)
    return _padded(data, -(-size // unit) * unit)


def as_sequences(data: dict[str, Any], shape: tuple[int, ...], longest: int) -> dict[str, Any]:
    """Cut [T·N, ...] arrays into equally long [sequences, steps, ...]."""
    length, size = shape
    pieces = -(-length // longest)
    steps = -(-length // pieces)

    def cut(array: np.ndarray) -> np.ndarray:
        rest = array.shape[1:]
        return array.reshape(pieces, steps, size, *rest).swapaxes(1, 2).reshape(pieces * size, steps, *rest)

    return tf.nest.map_structure(cut, _padded(data, pieces * steps * size))


def _padded(data: dict[str, Any], size: int) -> dict[str, Any]:
    old = len(data["weights"])
    if size == old:
        return data
    padded = tf.nest.map_structure(lambda a: np.concatenate([a, np.zeros((size - old, *a.shape[1:]), a.dtype)]), data)
    return {**padded, "weights": padded["weights"] * (size / old)}
