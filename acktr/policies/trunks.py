"""What turns encoded observations into features: the built-in layers, or the user's own Keras model."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr.config.settings import Settings
from acktr.envs.spaces import nest
from acktr.errors import InputError
from acktr.policies.centering import PixelScaling
from acktr.policies.observations import ObservationCodec

_PAPER_CONVOLUTIONS = ((8, 4), (4, 2), (3, 1))  # size, stride

FeatureMaps = list[list[tf.Tensor]]  # by image, then by depth


def dense(
    units: int, gain: float, initializer: str, rng: np.random.Generator, name: str, activation: str | None = None
) -> Any:
    kernel = _orthogonal(gain, rng) if initializer == "orthogonal" else _columns(gain, rng)
    return keras.layers.Dense(units, activation, kernel_initializer=kernel, name=name, dtype="float32")


def _columns(norm: float, rng: np.random.Generator) -> Any:
    """Each unit's weights point in a random direction, and have the given norm."""

    def initialize(shape: Sequence[int], dtype: Any = None) -> np.ndarray:
        kernel = rng.standard_normal(shape)
        return (norm * kernel / np.linalg.norm(kernel, axis=0)).astype(np.float32)

    return initialize


def _orthogonal(gain: float, rng: np.random.Generator) -> Any:
    return keras.initializers.Orthogonal(gain, seed=int(rng.integers(1, 2**31)))


def _convolutions(side: int, filters: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return the paper's layers, more for a larger image, or smaller ones for an image that they do not fit."""
    if side < 36:
        return [(16, 3, 1 if side < 16 else 2), (16, 3, 2)]
    layers = [(count, *shape) for count, shape in zip(filters, _PAPER_CONVOLUTIONS, strict=True)]
    return [*layers, *[(filters[-1], 3, 2)] * max(0, math.ceil(math.log2(side / 128)))]


class BuiltInTrunk:
    """Convolutions on each image, then dense layers on all the features."""

    def __init__(
        self, codec: ObservationCodec, scaling: PixelScaling, settings: Settings, rng: np.random.Generator, name: str
    ) -> None:
        self._scaling = scaling
        self._towers = [
            [
                keras.layers.Conv2D(
                    *shape,
                    kernel_initializer=_orthogonal(math.sqrt(2), rng),
                    name=f"{name}_conv{image}_{depth}",
                    dtype="float32",
                )
                for depth, shape in enumerate(_convolutions(min(part.shape[:2]), settings.conv_filters))
            ]
            for image, part in enumerate(codec.images)
        ]
        gain = 1.0 if settings.activation == "tanh" or settings.initializer == "columns" else math.sqrt(2)
        self.dense_layers = [
            dense(units, gain, settings.initializer, rng, f"{name}_dense{depth}", settings.activation)
            for depth, units in enumerate(settings.hidden_sizes)
        ]
        self.layers = [*(layer for tower in self._towers for layer in tower), *self.dense_layers]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return self.from_maps(inputs, self.feature_maps(inputs))

    def feature_maps(self, inputs: Sequence[tf.Tensor], known: FeatureMaps | None = None) -> FeatureMaps:
        """Return every convolution's output. If they are `known` already, only their gradients cost anything."""
        maps: FeatureMaps = []
        images = self._scaling(inputs)[len(inputs) - len(self._towers) :]
        for index, (hidden, tower) in enumerate(zip(images, self._towers, strict=True)):
            maps.append([])
            for depth, layer in enumerate(tower):
                hidden = _known_relu(layer(hidden), known[index][depth]) if known else tf.nn.relu(layer(hidden))
                maps[-1].append(hidden)
        return maps

    def from_maps(self, inputs: Sequence[tf.Tensor], maps: FeatureMaps) -> tf.Tensor:
        hidden = tf.concat([*inputs[: len(inputs) - len(maps)], *(_flattened(tower[-1]) for tower in maps)], 1)
        for layer in self.dense_layers:
            hidden = layer(hidden)
        return hidden


def _known_relu(preactivation: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Nothing reads the value of `preactivation`, so TensorFlow prunes the convolution that makes it."""

    @tf.custom_gradient
    def relu(_: tf.Tensor) -> Any:
        return tf.identity(output), lambda signal: tf.raw_ops.ReluGrad(gradients=signal, features=output)

    return relu(preactivation)


class CustomTrunk:
    """Gives a Keras model float32 observations, nested as their space is, and flattens what it returns."""

    def __init__(self, codec: ObservationCodec, scaling: PixelScaling, model: Any) -> None:
        if not isinstance(model, keras.Layer):
            raise InputError(f"network must be a Keras model or a function that makes one, not {type(model).__name__}.")
        self._codec, self._scaling, self.layers = codec, scaling, [model]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        parts, floats = self._codec.parts, self._scaling(inputs)
        sizes = [part.size for part in parts if not part.is_image]
        vectors, images = iter(tf.split(floats[0], sizes, 1) if sizes else []), iter(floats[bool(sizes) :])
        tensors = [next(images) if part.is_image else tf.reshape(next(vectors), [-1, *part.shape]) for part in parts]
        try:
            # Never in training mode: the policy that is updated must be the one that acted.
            features = self.layers[0](nest(self._codec.space, tensors))
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            shapes = nest(self._codec.space, [str(part.shape) for part in parts])
            raise InputError(
                f"The network does not take observations of shape {shapes}, images channels last: {error}"
            ) from None
        if not tf.is_tensor(features):
            raise InputError("The network must return one tensor of features. The agent adds the heads.")
        return _flattened(tf.cast(features, tf.float32))


def _flattened(features: tf.Tensor) -> tf.Tensor:
    return tf.reshape(features, [-1, features.shape[1:].num_elements()])


def custom_models(network: Any, count: int) -> list[Any]:
    """Return `count` models with weights of their own, from a model, a function that makes one, or a list."""
    if isinstance(network, list):
        return network
    if not isinstance(network, keras.Layer):
        return [network() if callable(network) else network for _ in range(count)]
    try:
        clone: Callable[[Any], Any] = lambda layer: type(layer).from_config(layer.get_config())  # noqa: E731
        clone = keras.models.clone_model if isinstance(network, keras.Model) else clone
        return [network, *(clone(network) for _ in range(count - 1))]
    except (ValueError, TypeError, NotImplementedError):
        raise InputError(
            "The critic needs its own copy of the network, and Keras cannot copy this one. "
            "Pass a function that makes it, or shared_trunk=True."
        ) from None


@contextmanager
def seeded_initializers(rng: np.random.Generator) -> Iterator[None]:
    """Keras seeds its initialisers from Python's global generator. Borrow that, and put it back as it was."""
    state = random.getstate()
    random.seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        random.setstate(state)
