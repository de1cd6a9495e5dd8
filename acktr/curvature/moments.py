"""Second moments of one batch. Rows are [N, R, d]: N examples, each with R uses or locations."""

import tensorflow as tf

from acktr.curvature.graph.examples import Examples
from acktr.curvature.graph.layers import BroadcastUse, Geometry, LinearUse


def outer_sum(rows: tf.Tensor, diagonal: bool) -> tf.Tensor:
    """Return Σ x xᵀ over all rows x, or only its diagonal."""
    matrix = tf.reshape(rows, [-1, rows.shape[-1]])
    return tf.reduce_sum(tf.square(matrix), 0) if diagonal else tf.matmul(matrix, matrix, transpose_a=True)


def lagged_outer_sum(rows: tf.Tensor) -> tf.Tensor:
    """Return Σₙ Σₜ x_{t+1} x_tᵀ, with the later step on the left."""
    later, earlier = (tf.reshape(part, [-1, rows.shape[-1]]) for part in (rows[:, 1:], rows[:, :-1]))
    return tf.matmul(later, earlier, transpose_a=True)


def with_ones(rows: tf.Tensor) -> tf.Tensor:
    """Append the homogeneous coordinate, which stands for the bias."""
    return tf.pad(rows, [[0, 0], [0, 0], [0, 1]], constant_values=1)


def patches(images: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """Return the patch under each output location, ordered (row, column, channel), padding zeros included."""
    if images.shape.rank == 3:
        images = images[:, None]
    padding = geometry.padding
    if not isinstance(padding, str):
        images, padding = tf.pad(images, [(0, 0), *padding, (0, 0)]), "VALID"
    sizes, strides, rates = ([1, *pair, 1] for pair in (geometry.kernel, geometry.strides, geometry.dilations))
    return tf.image.extract_patches(images, sizes, strides, rates, padding)


def input_rows(uses: list[LinearUse], width: int, examples: Examples, first: int | None = None) -> tf.Tensor:
    """Return what the kernel is multiplied with, for the `first` examples or for all."""
    kept, parts = examples.head(first), []
    for use in uses:
        inputs, steps = use.inputs, use.steps_outside
        if kept.size < examples.size:
            # Cut before taking patches, which is where the time goes.
            per_example = examples.rows(inputs, 1, steps)[: kept.size]
            inputs, steps = tf.reshape(per_example, tf.concat([[-1], tf.shape(inputs)[1:]], 0)), 1
        parts.append(kept.rows(patches(inputs, use.geometry) if use.geometry else inputs, width, steps))
    return tf.concat(parts, 1)


def lookup_counts(ids: tf.Tensor, vocabulary: int, examples: Examples) -> tf.Tensor:
    """Return how often each id is looked up: the diagonal of Σ a aᵀ for one-hot a."""
    weights = examples.masked(tf.ones_like(ids, examples.dtype))
    return tf.math.unsorted_segment_sum(tf.reshape(weights, [-1]), tf.reshape(ids, [-1]), vocabulary)


def kernel_diagonal(inputs: tf.Tensor, signals: tf.Tensor) -> tf.Tensor:
    """Return Σₙ (Σᵣ a δᵀ)², elementwise and flattened: the true diagonal."""
    if inputs.shape[1] == 1:
        squares = tf.matmul(tf.square(inputs[:, 0]), tf.square(signals[:, 0]), transpose_a=True)
    else:
        squares = tf.reduce_sum(tf.square(tf.matmul(inputs, signals, transpose_a=True)), 0)
    return tf.reshape(squares, [-1])


def depthwise_gradients(inputs: tf.Tensor, signals: tf.Tensor, channels: int, bias: bool) -> tf.Tensor:
    """Return each example's gradient of a depthwise kernel, then of its bias, as [N, parameters]."""
    size = inputs.shape[0]
    by_channel = tf.reshape(inputs, [size, -1, inputs.shape[-1] // channels, channels])
    by_filter = tf.reshape(signals, [size, -1, channels, signals.shape[-1] // channels])
    kernel = tf.reshape(tf.einsum("nlkc,nlcm->nkcm", by_channel, by_filter), [size, -1])
    return tf.concat([kernel, tf.reduce_sum(signals, 1)], 1) if bias else kernel


def broadcast_gradients(use: BroadcastUse, signal: tf.Tensor, size: int, examples: Examples) -> tf.Tensor:
    """Return each example's gradient, [N, size], of a broadcast variable through one use."""
    if use.multiplier is not None:
        signal = signal * use.multiplier()
    shape = (1,) * (signal.shape.rank - len(use.operand_shape)) + use.operand_shape
    # The leading axes hold the examples, so they are summed only after the rows are sorted by example.
    varying = [axis for axis, length in enumerate(shape) if length > 1]
    spread = [axis for axis, length in enumerate(shape) if length == 1 and varying and axis > varying[0]]
    elements = tf.TensorShape(shape).num_elements()
    rows = examples.rows(tf.reduce_sum(signal, spread) if spread else signal, elements, use.steps_outside)
    gradients = tf.reduce_sum(examples.masked(rows), 1)
    if use.source is None:
        return gradients
    # The operand is elementwise in the variable, so its Jacobian is the gradient of its sum.
    slope = tf.reshape(tf.cast(tf.gradients(use.operand, use.source)[0], examples.dtype), [-1])
    return tf.pad(gradients, [[0, 0], [use.offset, size - use.offset - elements]]) * slope
