"""The built-in network on images that have hardly changed, in NumPy.

From one frame of a game to the next only a few things move. Each convolution is computed again at the places whose
window holds a changed pixel, and keeps its last output everywhere else.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from acktr.policies.networks import BuiltInTrunk, Heads, Network
from acktr.policies.pixel_scaling import PixelScaling

Maps = list[list[np.ndarray]]  # `FeatureMaps`, on the host
_MOST_CHANGED = 0.45  # of a first convolution's places. Beyond that, TensorFlow is faster at computing all.


class Change(NamedTuple):
    """What is new in a map, taken as [N × places, filters]."""

    places: np.ndarray | slice
    values: np.ndarray

    @classmethod
    def whole(cls, outputs: np.ndarray) -> "Change":
        return cls(slice(None), outputs.reshape(-1, outputs.shape[-1]))


class _Windows:
    """Where a convolution without padding reads. Pixels and places are numbered through the whole batch."""

    def __init__(self, height: int, width: int, size: int, stride: int) -> None:
        self.run = math.gcd(width, size, stride)  # so many pixels of a row are always read together
        runs = np.arange(height * width).reshape(height, width) // self.run
        windows = np.lib.stride_tricks.sliding_window_view(runs, (size, size))[::stride, ::stride, :, :: self.run]
        self.shape, self.places = windows.shape[:2], math.prod(windows.shape[:2])
        self._read = windows.reshape(self.places, -1)  # the runs of each place
        # The places of each run, padded with one that does not exist. Windows that overlap get different columns.
        overlap = -(-size // stride)
        row, column = np.indices(self.shape).reshape(2, -1, 1) % overlap
        self._fed = np.full((runs.size // self.run, overlap**2), self.places)
        self._fed[self._read, row * overlap + column] = np.arange(self.places)[:, None]

    def reached(self, pixels: np.ndarray, count: int) -> np.ndarray:
        """Return the places that read any of the pixels, in a batch of `count`."""
        image, run = _divided(pixels // self.run, len(self._fed))
        hit = np.zeros((count, self.places + 1), bool)
        hit.reshape(-1)[self._fed.take(run, 0).T + image * hit.shape[1]] = True
        return np.flatnonzero(hit[:, :-1])

    def read(self, images: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return one row of numbers for each place."""
        image, place = _divided(places, self.places)
        runs = self._read.take(place, 0) + (image * len(self._fed))[:, None]
        numbers = images.reshape(-1, self.run * images.shape[-1]).take(runs, 0)
        return numbers.reshape(-1, math.prod(numbers.shape[1:])).astype(np.float32, copy=False)


_windows = functools.cache(_Windows)


def _divided(numbers: np.ndarray, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    quotients = numbers // divisor  # several times faster than np.divmod
    return quotients, numbers - quotients * divisor


def _changed_pixels(images: np.ndarray, before: np.ndarray, run: int) -> np.ndarray:
    """Return at least one pixel of each run that differs. Words compare faster than bytes."""
    pixel = images[0, 0, 0].nbytes
    word = math.gcd(run * pixel, 8)
    now, then = (array.reshape(-1).view(f"u{word}") for array in (images, before))
    return np.flatnonzero(now != then) * word // pixel


class _Convolution:
    """With its ReLU, on inputs whose height and width are `shape`."""

    def __init__(self, kernel: np.ndarray, bias: np.ndarray, stride: int, shape: Sequence[int]) -> None:
        self.windows = _windows(*shape, len(kernel), stride)
        self._kernel, self._bias = kernel.reshape(-1, len(bias)), bias

    def absorb(self, mean: np.ndarray, scale: float) -> None:
        """From now on take x where it took (x − mean) × scale. That gives each place a bias of its own."""
        self._kernel = self._kernel * scale
        self._bias = self._bias - self.windows.read(mean, np.arange(self.windows.places)) @ self._kernel

    def __call__(self, inputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        summed = self.windows.read(inputs, places) @ self._kernel
        summed += self._bias if self._bias.ndim == 1 else self._bias.take(_divided(places, len(self._bias))[1], 0)
        return np.maximum(summed, 0, out=summed)


class IncrementalPass:
    """`weights` are the values of the scaling's variables, and then of the network's."""

    def __init__(self, network: Network, scaling: PixelScaling, weights: Iterator[np.ndarray]) -> None:
        assert isinstance(network.trunk, BuiltInTrunk)
        self._towers: list[list[_Convolution]] = []
        for layers, (mean, scale) in zip(network.trunk.towers, scaling.on_host(weights), strict=True):
            tower: list[_Convolution] = []
            for layer in layers:
                shape = tower[-1].windows.shape if tower else mean.shape[:2]
                tower.append(_Convolution(next(weights), next(weights), layer.strides[0], shape))
            tower[0].absorb(mean, scale)
            self._towers.append(tower)
        self._dense = [layer.on_host(weights) for layer in network.trunk.dense_layers[:1]]
        self._finish = network.on_host(weights, start=1)

    def __call__(self, inputs: Sequence[np.ndarray], before: Sequence[np.ndarray], maps: Maps) -> Heads | None:
        """Turn the convolutions' `maps` of the inputs `before` into those of `inputs`.

        The result's own `maps` are a `Change` for each. If too much has changed, do nothing and return None.
        """
        maps = maps[: len(self._towers)]
        count, vectors, images = len(inputs[0]), inputs[: -len(maps)], inputs[-len(maps) :]
        reached = []
        for (first, *_), image, earlier in zip(self._towers, images, before[len(vectors) :], strict=True):
            reached.append(first.windows.reached(_changed_pixels(image, earlier, first.windows.run), count))
            if len(reached[-1]) > _MOST_CHANGED * count * first.windows.places:
                return None
        changes: list[list[Change]] = []
        for tower, hidden, places, outputs in zip(self._towers, images, reached, maps, strict=True):
            changes.append([])
            for depth, layer in enumerate(tower):
                places = layer.windows.reached(places, count) if depth else places
                changes[-1].append(Change(places, values := layer(hidden, places)))
                hidden = outputs[depth] = np.require(outputs[depth], None, ["C", "W"])  # TensorFlow's are read-only
                _as_items(hidden)[places] = _as_items(values)
        features = np.concatenate([*vectors, *(outputs[-1].reshape(count, -1) for outputs in maps)], 1)
        for dense in self._dense:
            changes.append([Change.whole(features := dense(features))])
        return self._finish(features)._replace(maps=changes)


def _as_items(array: np.ndarray) -> np.ndarray:
    """Return a flat view in which the last axis is one item, since NumPy copies those faster than rows."""
    return array.reshape(-1).view(f"V{array.shape[-1] * array.itemsize}")
