"""The patch of its input that a convolution reads for each output location, in any number of dimensions."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Geometry:
    """How a convolution reads its channels-last input. A 1-D one is 2-D with a height of 1."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, ...], ...]  # "SAME", "VALID", or (before, after) for each axis
    dilations: tuple[int, ...]
    transposed: bool = False


def patches(images: tf.Tensor, outputs: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """Return [images, locations, kernel positions, channels], with zeros where the kernel meets no pixel.

    A transposed convolution is a plain one on an input with zeros between its pixels.
    """
    rank, channels = len(geometry.kernel), images.shape[-1]
    index, inside, pixels = tf.zeros([1, 1], tf.int32), tf.ones([1, 1], tf.bool), 1
    for axis, (size, locations) in enumerate(zip(_lengths(images, rank), _lengths(outputs, rank), strict=True)):
        position, valid = _positions(geometry, axis, size, locations)
        shape = [tf.shape(index)[0] * locations, -1]
        index = tf.reshape(index[:, None, :, None] * size + position[None, :, None], shape)
        inside = tf.reshape(inside[:, None, :, None] & valid[None, :, None], shape)
        pixels *= size
    with_zero_pixel = tf.pad(tf.reshape(images, [-1, pixels, channels]), [[0, 0], [0, 1], [0, 0]])
    return tf.gather(with_zero_pixel, tf.where(inside, index, pixels), axis=1)


def _positions(geometry: Geometry, axis: int, size: Any, locations: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Return, along one axis, the pixel under each [location, kernel position], and whether there is one."""
    stride, offsets = geometry.strides[axis], tf.range(geometry.kernel[axis]) * geometry.dilations[axis]
    fine, coarse = (locations, size) if geometry.transposed else (size, locations)
    if geometry.padding == "SAME":
        before = tf.maximum((coarse - 1) * stride + offsets[-1] + 1 - fine, 0) // 2
    else:
        before = 0 if geometry.padding == "VALID" else geometry.padding[axis][0]
    if not geometry.transposed:
        position = tf.range(locations)[:, None] * stride + offsets - before
        return position, (position >= 0) & (position < size)
    spread = tf.range(locations)[:, None] + before - offsets
    return spread // stride, (spread >= 0) & (spread < size * stride) & (spread % stride == 0)


def _lengths(images: tf.Tensor, rank: int) -> list[Any]:
    lengths = [images.shape[axis] or tf.shape(images)[axis] for axis in range(1, images.shape.rank - 1)]
    return [1] * (rank - len(lengths)) + lengths
