"""Each kind of block against the dense Fisher, in a case where its approximation is exact.

A Kronecker block is exact when the layer's output goes through a fixed linear map, the same at each location
and use, into a unit normal.
"""

import functools

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
from hypothesis import assume, example, given
from hypothesis import strategies as st

from acktr import kfac
from common.dense import normal_fisher, series_fisher
from common.probing import DAMPING, assert_solves, blocks_of, normal, random_variable, solved

sizes = st.integers(1, 4)
F64 = {"dtype": "float64", "bias_initializer": "random_normal"}


def mixed(outputs):
    return tf.tensordot(outputs, normal(outputs.shape[-1], 2), 1)


def check(function, variables, x, expected_blocks, keep=lambda fisher: fisher, **settings):
    gradient, step, optimizer = solved(lambda _, x: function(x), variables, x, **{"strict": True, **settings})
    assert blocks_of(optimizer) == expected_blocks
    outputs = tf.function(lambda: function(tf.constant(x)), autograph=False)  # it is called twice for each weight
    assert_solves(keep(normal_fisher(outputs, variables, len(x))), gradient, step)
    return optimizer


def check_layer(layer, x, block, **options):
    layer.build(x.shape)
    return check(
        lambda x: mixed(layer(x)), layer.trainable_variables, x, [block] * len(layer.trainable_variables), **options
    )


def diagonal(fisher):
    return np.diag(np.diag(fisher))


def parted_at(index):
    return lambda fisher: scipy.linalg.block_diag(fisher[:index, :index], fisher[index:, index:])


@given(sizes, sizes, sizes, st.booleans())
def test_dense(size, inputs, outputs, bias):
    check_layer(keras.layers.Dense(outputs, use_bias=bias, **F64), normal(size, inputs), "dense kron")


@given(sizes, st.integers(2, 4), sizes)
def test_dense_on_rank_three(size, steps, inputs):
    optimizer = check_layer(keras.layers.Dense(3, **F64), normal(size, steps, inputs), "repeated_dense kron_indep")
    assert f"{steps} uses" in optimizer.summary()


def test_dense_used_twice():
    layer = keras.layers.Dense(2, **F64)
    layer.build((None, 3))
    twice = lambda x: mixed(tf.stack([layer(x), layer(tf.sin(x))], 1))
    check(twice, layer.weights, normal(5, 3), ["repeated_dense kron_indep"] * 2)


def test_einsum():
    kernel, bias = random_variable(2, 3, 2, 2), random_variable(2, 2)
    function = lambda x: mixed(tf.reshape(tf.einsum("ntab,abcd->ntcd", x, kernel) + bias, [-1, 2, 4]))
    check(function, [kernel, bias], normal(5, 2, 2, 3), ["repeated_dense kron_indep"] * 2)


@given(
    st.tuples(st.integers(5, 7), st.integers(5, 7)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.tuples(st.integers(1, 3), st.integers(1, 2)),
    st.sampled_from(["same", "valid"]),
    st.integers(1, 2),
)
@example((6, 7), (3, 2), (1, 1), "same", 1)
@example((6, 7), (3, 2), (1, 1), "valid", 1)
@example((6, 7), (3, 2), (2, 2), "same", 1)
@example((6, 7), (3, 2), (2, 2), "valid", 1)
@example((6, 7), (2, 3), (1, 1), "same", 2)
@example((6, 7), (3, 2), (1, 1), "valid", 2)
def test_conv2d(image, kernel, strides, padding, dilation):
    layer = keras.layers.Conv2D(2, kernel, strides if dilation == 1 else 1, padding, dilation_rate=dilation, **F64)
    check_layer(layer, normal(3, *image, 2), "conv kron")


@given(
    st.integers(6, 9),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from(["same", "valid", "causal"]),
    st.integers(1, 2),
)
def test_conv1d(length, kernel, stride, padding, dilation):
    assume(stride == 1 or dilation == 1)
    layer = keras.layers.Conv1D(2, kernel, stride, padding, dilation_rate=dilation, **F64)
    check_layer(layer, normal(3, length, 2), "conv kron")


def test_conv_with_explicit_padding():
    kernel = random_variable(2, 2, 1, 2)
    function = lambda x: mixed(tf.nn.conv2d(x, kernel, 1, [[0, 0], [2, 0], [0, 1], [0, 0]]))
    check(function, [kernel], normal(3, 4, 4, 1), ["conv kron"])


@pytest.mark.parametrize("folded", [False, True])
def test_conv_used_several_times(folded):
    layer = keras.layers.Conv2D(2, 2, **F64)
    layer.build((None, 3, 4, 1))

    def function(x):
        return mixed(layer(tf.reshape(x, [-1, 3, 4, 1])) if folded else tf.stack([layer(x[:, 0]), layer(x[:, 1])], 1))

    check(function, layer.weights, normal(3, 2, 3, 4, 1), ["repeated_conv kron_indep"] * 2)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (keras.layers.Conv2DTranspose(2, (3, 2), (2, 3), "same", **F64), (3, 2, 3)),
        (keras.layers.Conv2DTranspose(2, (3, 2), (2, 1), "valid", output_padding=(1, 0), **F64), (2, 3, 1)),
        (keras.layers.Conv1DTranspose(2, 4, 2, "same", **F64), (3, 3)),
        (keras.layers.Conv3DTranspose(2, (1, 2, 3), 2, "same", **F64), (2, 2, 2, 1)),
        (keras.layers.Conv3D(2, (2, 1, 3), (1, 2, 2), "same", **F64), (3, 3, 4, 2)),
        (keras.layers.Conv3D(1, 2, dilation_rate=(2, 1, 2), **F64), (4, 3, 4, 2)),
    ],
)
def test_transposed_and_3d_convolutions(layer, shape):
    check_layer(layer, normal(3, *shape), "conv kron")


@pytest.mark.parametrize(
    ("layer", "shape", "block"),
    [
        (keras.layers.Conv2D(4, 2, 2, "same", groups=2, **F64), (3, 4, 6), "conv kron"),
        (keras.layers.Conv1D(4, 2, dilation_rate=2, groups=2, **F64), (5, 4), "conv kron"),
        (keras.layers.DepthwiseConv2D(2, 2, "same", depth_multiplier=2, **F64), (3, 4, 2), "depthwise kron"),
        (keras.layers.DepthwiseConv1D(2, dilation_rate=2, depth_multiplier=2, **F64), (5, 2), "depthwise kron"),
    ],
)
def test_each_group_of_a_convolution_has_a_kronecker_block(layer, shape, block):
    layer.build((None, *shape))
    within_groups = scipy.linalg.block_diag(normal(2, 3), normal(2, 2))
    check(lambda x: tf.tensordot(layer(x), within_groups, 1), layer.weights, normal(3, *shape), [block] * 2)


def test_separable_convolution():
    layer = keras.layers.SeparableConv2D(2, 2, **F64)
    layer.build((None, 3, 3, 2))
    layer.pointwise_kernel.assign(np.diag([2.0, -1.0])[None, None])  # so that the channels do not mix
    check(layer, layer.weights, normal(3, 3, 3, 2), ["depthwise kron", "conv kron", "conv kron"], parted_at(8))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: tf.matmul(x, w, transpose_b=True),
        lambda x, w: keras.ops.matmul(x, keras.ops.transpose(w)),
        lambda x, w: tf.einsum("nta,ba->ntb", x, w),
    ],
)
def test_a_kernel_stored_as_outputs_by_inputs(product):
    kernel, bias = random_variable(2, 3), random_variable(2)
    check(
        lambda x: mixed(product(x, kernel) + bias), [kernel, bias], normal(4, 2, 3), ["repeated_dense kron_indep"] * 2
    )


def test_tied_embedding():
    layer = keras.layers.ReversibleEmbedding(3, 2, dtype="float64")
    layer.build((None, 2))
    ids = np.array([[0, 1], [2, 0], [1, 2]])  # equally common, so that both terms have the same vocabulary factor

    def function(ids):
        logits = layer(tf.gather(normal(3, 2), ids), reverse=True)
        return tf.concat([mixed(layer(ids)), 3 * logits], -1)

    check(function, layer.weights, ids, ["tied_embedding kron_in_diag"])


@pytest.mark.parametrize("size", [1, 2, 4, 7])
def test_positions_get_one_block_at_any_batch_size(size):
    layer = keras.layers.Embedding(5, 3, dtype="float64")
    layer.build((4,))
    check(lambda x: mixed(x + layer(tf.range(4))), layer.weights, normal(size, 4, 3), ["embedding kron_in_diag"])


def test_positions_that_are_a_slice_of_a_table():
    table = random_variable(5, 2)
    function = lambda x: tf.tanh(x + table[1:4])
    check(function, [table], normal(3, 3, 2), ["scale_shift full"], approximations={"scale_shift": "full"})


@pytest.mark.parametrize("size", [2, 3])
def test_the_rows_of_a_layer_that_all_examples_share_do_not_pass_for_examples(size):
    kernel = random_variable(3, 2)
    predict = lambda _, x: x + tf.tanh(normal(4, 3) @ kernel)
    assert blocks_of(solved(predict, [kernel], normal(size, 4, 2))[2]) == ["generic diagonal"]


@pytest.mark.parametrize("kind", [keras.layers.LSTM, keras.layers.GRU])
def test_an_rnn_with_a_loop_has_the_true_diagonal_and_the_factors_of_an_unrolled_one(kind):
    x, (layer, unrolled) = normal(3, 2, 2), (kind(1, unroll=unroll, **F64) for unroll in (False, True))
    layer.build(x.shape)
    unrolled.build(x.shape)
    unrolled.set_weights(layer.get_weights())
    blocks = ["repeated_dense diagonal"] * 2 + ["scale_shift diagonal"]
    check(layer, layer.weights, x, blocks, diagonal, approximations={"repeated_dense": "diagonal"})
    steps = [solved(lambda _, x, each=each: each(x), each.weights, x)[1] for each in (layer, unrolled)]
    np.testing.assert_allclose(*steps)


@pytest.mark.parametrize(
    ("layer", "shape", "kind"),
    [
        (keras.layers.Dense(3, **F64), (5, 4, 2), "repeated_dense"),
        (keras.layers.Conv1D(3, 2, **F64), (5, 4, 2), "conv"),
    ],
)
def test_reduce_is_exact_when_positions_are_averaged(layer, shape, kind):
    layer.build(shape)
    function = lambda x: mixed(tf.reduce_mean(layer(x), 1))
    check(function, layer.weights, normal(*shape), [f"{kind} kron_reduce"] * 2, approximations={kind: "kron_reduce"})


@pytest.mark.parametrize(
    ("layer", "shape", "settings"),
    [
        (keras.layers.Dense(2, "tanh", **F64), (6, 3), {}),
        (keras.layers.Conv2D(2, 2, activation="tanh", **F64), (4, 3, 3, 2), {}),
        (
            keras.layers.Conv2D(2, 2, activation="tanh", use_bias=False, **F64),
            (6, 2, 2, 3),
            {"channel_factorization": True},
        ),
        (keras.layers.DepthwiseConv1D(2, depth_multiplier=2, activation="tanh", **F64), (4, 4, 2), {}),
    ],
)
def test_corrected_eigenvalues_are_the_dense_matrixs_diagonal_in_the_kronecker_basis(layer, shape, settings):
    layer.build(shape)
    x, function = normal(*shape), lambda x: mixed(layer(x))
    gradient, step, optimizer = solved(
        lambda _, x: function(x), layer.weights, x, eigenvalue_correction=True, **settings
    )
    stats = next(iter(optimizer.get_stats().values()))
    vectors = [np.linalg.eigh(factor)[1] for factor in (*stats.fprop, stats.bprop)]
    if stats.kind == "depthwise":  # the variables' order is (row, group, output)
        basis = np.einsum("gia,gob,gh->igoahb", *vectors, np.eye(2)).reshape(len(step), -1)
    else:
        basis = functools.reduce(np.kron, vectors)
    fisher = normal_fisher(lambda: function(tf.constant(x)), layer.weights, len(x))
    assert_solves(basis @ diagonal(basis.T @ fisher @ basis) @ basis.T, gradient, step)


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_embedding(shape):
    ids = np.random.default_rng(0).integers(4, size=shape)  # id 4 is never looked up
    check_layer(keras.layers.Embedding(5, 3, dtype="float64"), ids, "embedding kron_in_diag")


def test_embedding_in_plain_tensorflow():
    table = random_variable(4, 2)
    check(
        lambda ids: mixed(tf.nn.embedding_lookup(table, ids)), [table], np.array([0, 2, 2]), ["embedding kron_in_diag"]
    )


@pytest.mark.parametrize(
    ("layer", "shape", "kind"),
    [
        (keras.layers.Dense(2, "tanh", **F64), (5, 3), "dense"),
        (keras.layers.Dense(2, "tanh", **F64), (5, 2, 3), "repeated_dense"),
        (keras.layers.Conv2D(2, 2, 2, "same", activation="tanh", **F64), (3, 3, 4, 2), "conv"),
        (keras.layers.Conv2DTranspose(2, 2, activation="tanh", **F64), (3, 2, 2, 3), "conv"),
        (keras.layers.DepthwiseConv2D(2, depth_multiplier=2, activation="tanh", **F64), (3, 3, 4, 2), "depthwise"),
    ],
)
def test_diagonal_blocks_are_the_true_diagonal(layer, shape, kind):
    check_layer(layer, normal(*shape), f"{kind} diagonal", keep=diagonal, approximations={kind: "diagonal"})


@pytest.mark.parametrize("side", ["in", "out", "both"])
def test_reduced_factors(side):
    kernel, x, mix = random_variable(3, 2), normal(5, 3), normal(2, 2)
    gradient, step, _ = solved(
        lambda _, x: x @ kernel @ mix, [kernel], x, approximations={"dense": f"kron_{side}_diag"}
    )
    a, g = x.T @ x / 5, mix @ mix.T
    assert_solves(np.kron(a if side == "out" else diagonal(a), g if side == "in" else diagonal(g)), gradient, step)


@pytest.mark.parametrize("approximation", ["full", "diagonal"])
@pytest.mark.parametrize("kind", [keras.layers.LayerNormalization, keras.layers.BatchNormalization])
def test_normalisation_layers(kind, approximation):
    layer, x = kind(dtype="float64", gamma_initializer="random_normal"), normal(4, 2, 3)
    layer.build(x.shape)
    function = lambda x: tf.tanh(mixed(layer(x, training=True)))
    keep = diagonal if approximation == "diagonal" else lambda fisher: fisher
    blocks = [f"scale_shift {approximation}"] * 2
    check(function, layer.trainable_variables, x, blocks, keep, approximations={"scale_shift": approximation})


@pytest.mark.parametrize("missing", ["scale", "center"])
def test_batch_norm_may_lack_a_variable(missing):
    layer = keras.layers.BatchNormalization(dtype="float64", **{missing: False})
    check_layer(layer, normal(4, 3), "scale_shift full", approximations={"scale_shift": "full"})


@given(
    st.sampled_from([(), (3,), (2, 1), (1, 2, 3), (1, 1, 1)]), st.sampled_from(["mul", "div", "rdiv", "rsub", "exp"])
)
def test_broadcast_variable(shape, how):
    v = random_variable(*shape)
    ways = {
        "mul": lambda x: x * v + tf.sin(v * x),
        "div": lambda x: x / (3 + tf.square(v)),
        "rdiv": lambda x: v / (2 + x * x),
        "rsub": lambda x: x - v,
        "exp": lambda x: x * tf.exp(v),
    }
    function = lambda x: tf.tanh(ways[how](x))
    check(function, [v], normal(4, 2, 3), ["scale_shift full"], approximations={"scale_shift": "full"})


def test_split_bias():
    bias = random_variable(2, 3)
    function = lambda x: tf.tanh(x + tf.unstack(bias)[0]) * tf.sin(x + tf.unstack(bias)[1])
    check(function, [bias], normal(4, 3), ["scale_shift full"], approximations={"scale_shift": "full"})


@pytest.mark.parametrize(("mode", "size", "tolerance"), [("exact", 5, 1e-9), ("sampled", 40_000, 0.15)])
def test_fisher_in_log_stddev_is_two(mode, size, tolerance):
    log_std = random_variable(3)
    _, _, optimizer = solved(
        lambda _, x: kfac.Normal(x, tf.exp(log_std)), [log_std], normal(size, 3), estimation_mode=mode
    )
    (stats,) = optimizer.get_stats().values()
    np.testing.assert_allclose(stats.bprop, 2, atol=tolerance)


@pytest.mark.parametrize("approximation", ["full", "diagonal"])
def test_generic_is_exact_on_one_example(approximation):
    v, x = random_variable(3), normal(1, 3)
    function = lambda x: tf.tanh(x * tf.cumsum(v))
    keep = diagonal if approximation == "diagonal" else lambda fisher: fisher
    check(function, [v], x, [f"generic {approximation}"], keep, strict=False, approximations={"generic": approximation})


def test_generic_is_unbiased_when_sampled():
    v, x = random_variable(3), normal(6, 3)
    function = lambda x: x * tf.cumsum(v)
    settings = {"estimation_mode": "sampled", "stats_decay": 1.0, "learning_rate": 0.0, "refresh_period": 10**6}
    _, _, optimizer = solved(lambda _, x: function(x), [v], x, **settings)
    for _ in range(600):
        optimizer.step(x)
    (stats,) = optimizer.get_stats().values()
    np.testing.assert_allclose(stats.bprop, np.diag(normal_fisher(lambda: function(x), [v], 6)), rtol=0.2)


def test_separate_bias():
    layer = keras.layers.Conv2D(2, 2, **F64)
    layer.build((None, 3, 3, 1))
    blocks = ["conv kron", "bias full"]
    check(lambda x: mixed(layer(x)), layer.weights, normal(4, 3, 3, 1), blocks, parted_at(8), separate_bias=True)


def product_maps():
    """Every pairing of three spatial patterns with two channel patterns, so that A is a Kronecker product."""
    return np.einsum("ihw,jc->ijhwc", normal(3, 2, 2), normal(2, 3)).reshape(6, 2, 2, 3)


@pytest.mark.parametrize("kind", ["conv", "dense"])
@pytest.mark.parametrize("settings", [{"channel_factorization": True}, {"max_factor_size": 11}])
def test_channel_factorisation(kind, settings):
    layers = (
        [keras.layers.Conv2D(2, 2, **F64)]
        if kind == "conv"
        else [keras.layers.Flatten(dtype="float64"), keras.layers.Dense(2, **F64)]
    )
    model = keras.Sequential([keras.Input((2, 2, 3), dtype="float64"), *layers])
    blocks = [f"{kind} kron_channels", "bias full"]
    optimizer = check(lambda x: mixed(model(x)), model.weights, product_maps(), blocks, parted_at(24), **settings)
    assert "4 ⊗ 3 ⊗ 2" in optimizer.summary()


def test_factored_damping_of_three_factors():
    kernel, x, mix = random_variable(2, 2, 3, 2), normal(7, 2, 2, 3), normal(2, 2)
    predict = lambda _, x: mixed(tf.nn.conv2d(x, kernel, 1, "VALID"))
    gradient, step, _ = solved(predict, [kernel], x, channel_factorization=True, damping_mode="factored")
    maps = x.reshape(7, 4, 3)
    spatial = np.einsum("nkc,nlc->kl", maps, maps)
    factors = [spatial / spatial.trace(), np.einsum("nkc,nkd->cd", maps, maps) / 7, mix @ mix.T]
    means = np.array([factor.trace() / len(factor) for factor in factors])
    s, h, g = (f + np.cbrt(DAMPING / means.prod()) * t * np.eye(len(f)) for f, t in zip(factors, means, strict=True))
    assert_solves(np.kron(np.kron(s, h), g), gradient, step, damping=0)


@given(st.integers(1, 2), st.integers(2, 5), st.sampled_from([-0.9, 0.5]), st.sampled_from(["list", "batch", "time"]))
@example(1, 4, -0.9, "list")
@example(2, 4, -0.9, "time")
@example(2, 3, 0.5, "time")
@example(2, 7, 0.5, "time")
@example(2, 7, 0.5, "batch")
def test_series(option, steps, correlation, layout):
    kernel, readout, x = random_variable(3, 2), normal(steps, 2, 3), normal(7, steps, 3)
    for t in range(1, steps):
        x[:, t] += correlation * x[:, t - 1]

    def predict(_, x):
        if layout == "list":
            outputs = tf.stack([step @ kernel for step in tf.unstack(x, axis=1)], 1)
        elif layout == "batch":
            outputs = tf.reshape(tf.reshape(x, [-1, 3]) @ kernel, [7, steps, 2])
        else:
            outputs = tf.reshape(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3]) @ kernel, [steps, 7, 2])
            outputs = tf.transpose(outputs, [1, 0, 2])
        return tf.einsum("ntk,tkp->np", outputs, readout)

    gradient, step, _ = solved(predict, [kernel], x, approximations={"repeated_dense": f"kron_series_{option}"})
    signals = np.broadcast_to(readout.transpose(2, 0, 1)[:, None], (3, 7, steps, 2))
    assert_solves(series_fisher(x, signals, DAMPING, option), gradient, step, damping=0)


@pytest.mark.parametrize("option", [1, 2])
def test_series_is_the_true_fisher_when_steps_are_uncorrelated(option):
    kernel, x = random_variable(3, 2), normal(6, 3, 3)
    settings = {"approximations": {"repeated_dense": f"kron_series_{option}"}, "damping": 1e-18}
    gradient, step, _ = solved(lambda _, x: mixed(x @ kernel), [kernel], x, **settings)
    assert_solves(normal_fisher(lambda: mixed(x @ kernel), [kernel], 6), gradient, step, damping=0)
