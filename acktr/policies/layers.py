"""The built-in dense layers. Each has two forward passes: a call for TensorFlow, and `on_host` for NumPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

HostPass = Callable[[np.ndarray], np.ndarray]
_EPSILON = 1e-6

ACTIVATIONS: dict[str, HostPass] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),  # np.where takes several times as long
}


class Layer(Protocol):
    weights: Sequence[Any]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor: ...

    def on_host(self, weights: Iterator[np.ndarray]) -> HostPass:
        """Return the layer as a NumPy function. It takes its own weights, in order, off `weights`."""


class Dense(keras.layers.Dense):
    def __init__(self, units: int, gain: float, initializer: str, rng: np.random.Generator, name: str) -> None:
        kernel = orthogonal(gain, rng) if initializer == "orthogonal" else _columns(gain, rng)
        super().__init__(units, kernel_initializer=kernel, name=name, dtype="float32")
        self._gain = gain

    def on_host(self, weights: Iterator[np.ndarray]) -> HostPass:
        kernel, bias = next(weights), next(weights)
        return lambda x: x @ kernel + bias

    def renormalize(self) -> None:
        """Give the kernel, with the bias, the length of an orthogonal one.

        One scale for the whole layer leaves what follows an `RmsNorm` as it is. One for each unit would not.
        """
        squares = tf.reduce_sum(tf.square(self.kernel)) + tf.reduce_sum(tf.square(self.bias))
        scale = self._gain * math.sqrt(min(self.kernel.shape)) * tf.math.rsqrt(squares + _EPSILON)
        self.kernel.assign(self.kernel * scale)
        self.bias.assign(self.bias * scale)


class Activation:
    weights: Sequence[Any] = ()

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return getattr(tf.nn, self._name)(inputs)

    def on_host(self, weights: Iterator[np.ndarray]) -> HostPass:
        return ACTIVATIONS[self._name]


class RmsNorm:
    """x / √(mean x² + ε) over the features, with no scale or shift."""

    weights: Sequence[Any] = ()

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return _rms_norm(inputs)

    def on_host(self, weights: Iterator[np.ndarray]) -> HostPass:
        return lambda x: x / np.sqrt(np.einsum("ni,ni->n", x, x)[:, None] / x.shape[1] + np.float32(_EPSILON))


@tf.custom_gradient
def _rms_norm(x: tf.Tensor) -> Any:
    """TensorFlow's own gradient of this takes twice the ops, and a small network's time goes on their number."""
    scale = tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + _EPSILON)
    y = x * scale
    return y, lambda signal: scale * (signal - y * tf.reduce_mean(signal * y, -1, keepdims=True))


def orthogonal(gain: float, rng: np.random.Generator) -> Any:
    return keras.initializers.Orthogonal(gain, seed=int(rng.integers(1, 2**31)))


def _columns(norm: float, rng: np.random.Generator) -> Any:
    """Each unit's weights point in a random direction, and have the given norm."""

    def initialize(shape: Sequence[int], dtype: Any = None) -> np.ndarray:
        kernel = rng.standard_normal(shape)
        return (norm * kernel / np.linalg.norm(kernel, axis=0)).astype(np.float32)

    return initialize
