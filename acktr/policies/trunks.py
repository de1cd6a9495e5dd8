"""What turns encoded observations into features: the built-in layers, or the user's own Keras model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr.config.specs import NetworkSpec
from acktr.envs.spaces import nest
from acktr.errors import InputError
from acktr.policies.centering import PixelScaling
from acktr.policies.custom import reading_variables
from acktr.policies.differences import differentiate_by_differences
from acktr.policies.layers import Layer, hidden_layers, orthogonal
from acktr.policies.observations import ObservationCodec

LARGE_IMAGE = 36  # the shortest side that the paper's convolutions fit
_PAPER_CONVOLUTIONS = ((8, 4), (4, 2), (3, 1))  # size, stride

# The costly outputs: the convolutions' by image and then by depth, and last that of the dense layer that reads them.
FeatureMaps = list[list[tf.Tensor]]


class KnownMap(NamedTuple):
    """A layer's output for a batch is `table[index]`."""

    index: Any  # [N, rows, columns], or [N] for a dense layer
    table: Any  # [entries, filters]


KnownMaps = list[list[KnownMap]]


def _convolutions(side: int, filters: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return the paper's layers, more for a larger image, or smaller ones for an image that they do not fit."""
    if side < LARGE_IMAGE:
        return [(16, 3, 1 if side < 16 else 2), (16, 3, 2)]
    layers = [(count, *shape) for count, shape in zip(filters, _PAPER_CONVOLUTIONS, strict=True)]
    return [*layers, *[(filters[-1], 3, 2)] * max(0, math.ceil(math.log2(side / 128)))]


class BuiltInTrunk:
    """Convolutions on each image, then dense layers on all the features."""

    def __init__(
        self, codec: ObservationCodec, scaling: PixelScaling, spec: NetworkSpec, rng: np.random.Generator
    ) -> None:
        assert spec.trunk is not None
        self._scaling = scaling
        self.towers = [
            [
                keras.layers.Conv2D(
                    *shape,
                    kernel_initializer=orthogonal(math.sqrt(2), rng),
                    name=f"{spec.name}_conv{image}_{depth}",
                    data_format="channels_last",  # whatever Keras is configured for
                    dtype="float32",
                )
                for depth, shape in enumerate(_convolutions(min(part.shape[:2]), spec.trunk.conv_filters))
            ]
            for image, part in enumerate(codec.images)
        ]
        self.dense_layers = hidden_layers(spec.trunk, spec.initializer, rng, spec.name)
        self.layers = [*(layer for tower in self.towers for layer in tower), *self.dense_layers]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return self.with_maps(inputs)[0]

    def with_maps(self, inputs: Sequence[tf.Tensor], known: KnownMaps | None = None) -> tuple[tf.Tensor, FeatureMaps]:
        """Return the features and the maps. If those are `known` already, only their gradients cost anything."""
        maps = self._convolved(inputs, known)
        hidden = tf.concat([*inputs[: len(inputs) - len(maps)], *(_flattened(tower[-1]) for tower in maps)], 1)
        for depth, layer in enumerate(self.dense_layers):
            hidden = layer(hidden)
            if maps and not depth:
                hidden = _looked_up(hidden, known[-1][0], relu=False) if known else hidden
                maps.append([hidden])
        return hidden, maps

    def _convolved(self, inputs: Sequence[tf.Tensor], known: KnownMaps | None) -> FeatureMaps:
        maps: FeatureMaps = []
        first = len(inputs) - len(self.towers)
        images = self._scaling(inputs)[first:]
        for index, (hidden, tower) in enumerate(zip(images, self.towers, strict=True)):
            maps.append([])
            for depth, layer in enumerate(tower):
                biased = layer(hidden)
                if known and not depth:  # and so on a processor
                    scaling = self._scaling.mean_and_scale(index)
                    differentiate_by_differences(biased.op.inputs[0].op, inputs[first + index], *scaling)
                hidden = _looked_up(biased, known[index][depth], relu=True) if known else tf.nn.relu(biased)
                maps[-1].append(hidden)
        return maps


def _looked_up(preactivation: tf.Tensor, known: KnownMap, *, relu: bool) -> tf.Tensor:
    """Nothing reads the value of `preactivation`, so TensorFlow prunes the product that makes it."""
    output = tf.gather(known.table, known.index)

    def gradient(signal: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.ReluGrad(gradients=signal, features=output) if relu else signal

    return tf.custom_gradient(lambda _: (tf.identity(output), gradient))(preactivation)


class CustomTrunk:
    """Gives a Keras model float32 observations, nested as their space is, and flattens what it returns.

    Any `extra` features after the observation's pass it by, and go through the `joining` layers with its features.
    """

    def __init__(
        self, codec: ObservationCodec, scaling: PixelScaling, model: Any, extra: int = 0, joining: Sequence[Layer] = ()
    ) -> None:
        if not isinstance(model, keras.Layer):
            raise InputError(f"network must be a Keras model or a function that makes one, not {type(model).__name__}.")
        self._codec, self._scaling, self._extra = codec, scaling, extra
        self.layers: list[Any] = [model, *joining]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        if not self._extra:
            return self._features(inputs)
        own, extra = tf.split(inputs[0], [self._codec.features, self._extra], 1)
        hidden = tf.concat([self._features([*[own] * bool(self._codec.features), *inputs[1:]]), extra], 1)
        for layer in self.layers[1:]:
            hidden = layer(hidden)
        return hidden

    def _features(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        parts, floats = self._codec.parts, self._scaling(inputs)
        sizes = [part.size for part in parts if not part.is_image]
        vectors, images = iter(tf.split(floats[0], sizes, 1) if sizes else []), iter(floats[bool(sizes) :])
        tensors = [next(images) if part.is_image else tf.reshape(next(vectors), [-1, *part.shape]) for part in parts]
        try:
            # Never in training mode: the policy that is updated must be the one that acted.
            with reading_variables(self.layers[0]):
                features = self.layers[0](nest(self._codec.space, tensors), training=False)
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
