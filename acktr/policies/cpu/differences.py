"""A first convolution's gradient, at a cost that grows only with how much the images of a batch differ.

A game's frames are mostly one background. The gradient is linear in the images, so with x₀ the batch's first it is
g(x₀, Σ δₙ) + Σ g(xₙ − x₀, δₙ). The kernel is twice its stride, so an image falls into square cells that each feed four
outputs, and a cell that is the same as in x₀ drops out of the second sum.
"""

import numpy as np
import tensorflow as tf

from acktr.compute.private import is_compiled_by_xla, replace_gradient

_MOST_CHANGED = 0.25  # of the cells. Beyond that, the plain gradient is faster.
_TRIED = 8  # images from which that share is judged


def differentiate_by_differences(
    convolution: tf.Operation, images: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor
) -> None:
    """Take over the gradient of an unpadded Conv2D of (images − mean) × scale, if it is of a kind that gains.

    The op itself stays in the graph, for the optimiser to find.
    """
    kernel, strides = convolution.inputs[1], convolution.get_attr("strides")
    stride = strides[1]
    if images.dtype != tf.uint8 or kernel.shape[0] != 2 * stride or is_compiled_by_xla():  # XLA needs fixed shapes
        return

    def gradients(_: tf.Operation, signal: tf.Tensor) -> tuple[None, tf.Tensor]:
        def plain() -> tf.Tensor:
            centred = tf.cast(images, tf.float32) - mean
            return tf.compat.v1.nn.conv2d_backprop_filter(centred, kernel.shape, signal, strides, "VALID")

        def sparse() -> tf.Tensor:
            return _kernel_gradient(_cropped(images, stride), _cropped(mean[None], stride), signal, stride)

        share = tf.reduce_mean(tf.cast(_changed(_cropped(images[:_TRIED], stride), stride), tf.float32))
        return None, scale * tf.cond(share < _MOST_CHANGED, sparse, plain)

    replace_gradient(convolution, gradients)


def _kernel_gradient(images: tf.Tensor, mean: tf.Tensor, signal: tf.Tensor, stride: int) -> tf.Tensor:
    (_, rows, columns, filters), line = signal.shape, stride * images.shape[-1]
    row, column = np.indices([rows + 1, columns + 1], np.int32).reshape(2, -1, 1)
    lines = (row * stride + np.arange(stride, dtype=np.int32)) * (columns + 1) + column  # of each cell, in an image
    row, column = row - np.array([0, 0, 1, 1], np.int32), column - np.array([0, 1, 0, 1], np.int32)
    inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
    fed, inside = (row * columns + column) * inside, inside[..., None].astype(np.float32)  # [cells, 4]

    def cells(source: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(tf.gather(tf.reshape(source, [-1, line]), at), [-1, stride * line]), tf.float32)

    def product(pixels: tf.Tensor, signals: tf.Tensor, at: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        taps = tf.gather(tf.reshape(signals, [-1, filters]), at) * weights
        return tf.matmul(pixels, tf.reshape(taps, [-1, 4 * filters]), transpose_a=True)

    found = tf.cast(tf.where(_changed(images, stride)), tf.int32)
    image, cell, first = found[:, :1], found[:, 1], cells(images, lines)
    changes = cells(images, tf.gather(lines, cell) + image * lines.size) - tf.gather(first, cell)
    quarters = product(first - cells(mean, lines), tf.reduce_sum(signal, 0), fed, inside)
    quarters += product(changes, signal, tf.gather(fed, cell) + image * (rows * columns), tf.gather(inside, cell))
    kernel = tf.transpose(tf.reshape(quarters, [stride, line, 2, 2, filters]), [2, 0, 3, 1, 4])
    return tf.reshape(kernel, [2 * stride, 2 * stride, -1, filters])


def _changed(images: tf.Tensor, stride: int) -> tf.Tensor:
    """Return [N, cells]: whether each differs from the first image's. Words compare faster than bytes."""
    _, height, width, channels = images.shape
    word = next(dtype for dtype in (tf.int64, tf.int32, tf.int8) if stride * channels % dtype.size == 0)
    words = tf.bitcast(tf.reshape(images, [-1, height * width * channels // word.size, word.size]), word)
    differing = tf.reduce_any(tf.reshape(words != words[:1], [-1, stride, width * channels // word.size]), 1)
    differing = tf.reduce_any(tf.reshape(differing, [-1, stride * channels // word.size]), 1)
    return tf.reshape(differing, [-1, height * width // stride**2])


def _cropped(images: tf.Tensor, stride: int) -> tf.Tensor:
    """Without the edge that no window reaches."""
    _, height, width, _ = images.shape
    return images[:, : height - height % stride, : width - width % stride]
