"""Arrays that TensorFlow can take over as they are. It copies any other twice."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # bytes


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def handed_over(array: np.ndarray) -> tf.Tensor:
    """Return a tensor on the memory of an array from `aligned_empty`, which must not be written to again."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
