"""The block that each Keras layer gets, unmodified."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from acktr import kfac
from common.probing import blocks_of

DENSE, REPEATED, CONV = "dense kron", "repeated_dense kron_indep", "conv kron"
SHIFT, GENERIC = "scale_shift diagonal", "generic diagonal"


def trained(model, x, **settings):
    """Take a few steps, check that every variable moves and the loss falls, and return the optimiser."""
    target = np.random.default_rng(1).normal(size=model(x).shape).astype(np.float32)

    def objective(x, y):
        outputs = tf.cast(model(x, training=True), tf.float32)
        return tf.reduce_sum((outputs - y) ** 2) / (2 * len(x)), kfac.Normal(outputs)

    before = [variable.numpy() for variable in model.trainable_variables]
    with kfac.KfacOptimizer(
        objective, model.trainable_variables, learning_rate=0.01, cold_steps=0, **settings
    ) as optimizer:
        losses = [optimizer.step(x, target).loss for _ in range(5)]
    assert losses[-1] < losses[0]
    for old, variable in zip(before, model.trainable_variables, strict=True):
        assert "key/bias" in variable.path or not np.array_equal(old, variable.numpy())  # a softmax ignores that one
    return optimizer


def normal(*shape):
    return np.random.default_rng(0).normal(size=(6, *shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("make", "x", "blocks"),
    [
        (lambda: layers.Dense(2), normal(3), [DENSE] * 2),
        (lambda: layers.Dense(2), normal(4, 3), [REPEATED] * 2),
        (lambda: layers.Dense(2, dtype="mixed_float16"), normal(3), [DENSE] * 2),
        (lambda: layers.Dense(2, dtype="mixed_bfloat16"), normal(4, 3), [REPEATED] * 2),
        (lambda: layers.Conv1D(2, 3), normal(5, 3), [CONV] * 2),
        (lambda: layers.Conv2D(1, 3), normal(5, 5, 3), [CONV] * 2),
        (lambda: layers.Conv2D(2, 2, dilation_rate=2), normal(5, 5, 3), [CONV] * 2),
        (lambda: layers.DepthwiseConv2D(2), normal(5, 5, 3), ["depthwise kron"] * 2),
        (lambda: layers.SeparableConv2D(2, 2), normal(5, 5, 3), ["depthwise kron", CONV, CONV]),
        (lambda: layers.Embedding(5, 2), np.arange(12).reshape(6, 2) % 5, ["embedding kron_in_diag"]),
        (layers.LayerNormalization, normal(4, 3), [SHIFT] * 2),
        (layers.BatchNormalization, normal(4, 4, 3), [SHIFT] * 2),
        (lambda: layers.GroupNormalization(2), normal(3, 3, 4), [SHIFT] * 2),
        (lambda: layers.LSTM(2), normal(4, 3), [REPEATED, REPEATED, SHIFT]),
        (lambda: layers.GRU(2), normal(4, 3), [REPEATED, REPEATED, SHIFT]),
        (lambda: layers.SimpleRNN(2, unroll=True), normal(4, 3), [REPEATED] * 3),
        (lambda: layers.Conv2DTranspose(2, 2), normal(3, 3, 3), [CONV] * 2),
    ],
)
def test_block_of_layer(make, x, blocks):
    keras.utils.set_random_seed(0)
    assert blocks_of(trained(make(), x)) == blocks


def test_transformer_block():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4, 6))
    attended = layers.LayerNormalization()(inputs + layers.MultiHeadAttention(2, 3, name="attention")(inputs, inputs))
    hidden = layers.EinsumDense("abc,cd->abd", (None, 5), "relu", bias_axes="d")(attended)
    optimizer = trained(keras.Model(inputs, layers.Dense(6)(hidden)), normal(4, 6), strict=True)
    assert blocks_of(optimizer) == [REPEATED] * 8 + [SHIFT] * 2 + [REPEATED] * 4
    stats = optimizer.get_stats()
    assert stats["attention/query/kernel"].fprop[0] is stats["attention/value/kernel"].fprop[0]


def test_an_rnn_is_left_as_it_was_and_one_too_long_to_unroll_says_so(monkeypatch):
    monkeypatch.setattr("acktr.curvature.graph.loops.LONGEST", 3)
    keras.utils.set_random_seed(0)
    first, second = layers.SimpleRNN(2, return_sequences=True), layers.SimpleRNN(2)
    optimizer = trained(keras.Sequential([first, layers.UpSampling1D(2), second]), normal(2, 3))
    assert blocks_of(optimizer) == [REPEATED] * 3 + [GENERIC] * 3
    assert "a loop hides its ops" in optimizer.summary()
    assert not first.unroll


def residual(x):
    y = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same", use_bias=False)(x))
    return layers.GlobalAveragePooling2D()(layers.ReLU()(y + layers.Conv2D(4, 1)(layers.AveragePooling2D(2)(x))))


def u_net(x):
    down = layers.Conv2D(3, 3, padding="same", activation="relu")(x)
    up = layers.Conv2DTranspose(3, 2, 2)(layers.MaxPooling2D()(down))
    return layers.Conv2D(1, 1)(layers.Concatenate()([down, up]))


def mobile(x):
    y = layers.DepthwiseConv2D(3, padding="same", use_bias=False)(layers.Conv2D(4, 1)(x))
    return x + layers.Conv2D(2, 1, groups=2)(layers.ReLU(6)(layers.BatchNormalization()(y)))


@pytest.mark.parametrize("network", [residual, u_net, mobile])
def test_well_known_networks_have_no_generic_block(network):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4, 4, 2))
    assert "generic" not in trained(keras.Model(inputs, network(inputs)), normal(4, 4, 2)).summary()


def test_conv_layer_norm_dense_and_a_bare_scale():
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential(
                [layers.Conv2D(3, 2), layers.LayerNormalization(), layers.Flatten(), layers.Dense(2)]
            )
            self.scale = self.add_weight(shape=(), initializer="ones")

        def call(self, x):
            return self.scale * self.body(x)

    keras.utils.set_random_seed(0)
    assert blocks_of(trained(Scaled(), normal(3, 3, 1))) == [SHIFT, CONV, CONV, SHIFT, SHIFT, DENSE, DENSE]
