"""Turning 8-bit images into floats, on the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr.policies.observations import Part

_DEVIATION = 0.5  # of a centred image, over all its pixels
_LEAST_SPREAD = 4.0  # grey levels. A picture that hardly changes is not magnified beyond this.


class PixelScaling:
    """Maps 0–255 to 0–1, or for an image with a `background`, subtracts the mean image and rescales.

    A background that fills most of the picture makes all of a convolution's locations act alike. K-FAC takes them to be
    independent, and then underrates the curvature many times over. All pixels share one scale, since a pixel's own
    deviation would make whatever is rare there enormous.
    """

    def __init__(self, images: Sequence[Part]) -> None:
        self._images = images
        self._centres = {
            index: (_constant(np.zeros(part.shape)), _constant(1 / 255))
            for index, part in enumerate(images)
            if part.background is not None
        }
        self.weights = [variable for pair in self._centres.values() for variable in pair]
        self.variables = [variable.value for variable in self.weights]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return a network's inputs, which end with the images, as float32."""
        first = len(inputs) - len(self._images)
        return [*inputs[:first], *(self._floats(index, image) for index, image in enumerate(inputs[first:]))]

    def sync(self) -> None:
        """Copy the running moments to the device."""
        for index, (mean, scale) in self._centres.items():
            moments = self._images[index].background
            assert moments is not None
            if moments.count:
                mean.assign(moments.mean.astype(np.float32))
                scale.assign(np.float32(_DEVIATION / max(np.sqrt(moments.variance.mean()), _LEAST_SPREAD)))

    def mean_and_scale(self, index: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Return what is subtracted from an image, and what the rest is multiplied by."""
        mean, scale = self._centres.get(index, _uncentred(self._images[index]))
        return tf.convert_to_tensor(mean), tf.convert_to_tensor(scale)

    def on_host(self, weights: Iterator[np.ndarray]) -> list[tuple[np.ndarray, Any]]:
        """Return every image's mean and scale. It takes the values of its own variables, in order, off `weights`."""
        return [
            (next(weights), next(weights)) if index in self._centres else _uncentred(part)
            for index, part in enumerate(self._images)
        ]

    def _floats(self, index: int, image: tf.Tensor) -> tf.Tensor:
        if index in self._centres:
            mean, scale = self._centres[index]
            return (tf.cast(image, tf.float32) - mean) * scale
        return tf.cast(image, tf.float32) * (1 / 255) if image.dtype == tf.uint8 else image


def _uncentred(part: Part) -> tuple[np.ndarray, float]:
    return np.zeros(part.shape, np.float32), 1 / 255 if part.is_pixels else 1.0


def _constant(value: np.ndarray | float) -> keras.Variable:
    return keras.Variable(np.array(value, np.float32), trainable=False)
