"""Keeping a rollout's feature maps, so that neither the next step nor the update computes them again."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.compute.batching import aligned_empty, handed_over
from acktr.policies.cpu.differences import differentiate_by_differences
from acktr.policies.cpu.incremental import Change, IncrementalPass, Maps
from acktr.policies.cpu.inference import Result
from acktr.policies.networks import Heads

_MOST_MAP_BYTES = 256e6  # of a batch's feature maps. Beyond that, the update convolves again.


class _Map(NamedTuple):
    """A layer's output for a batch is `table[index]`."""

    index: Any  # [N, rows, columns], or [N] for a dense layer
    table: Any  # [entries, filters]

    def in_place_of(self, preactivation: tf.Tensor, *, relu: bool) -> tf.Tensor:
        """Nothing reads the value of `preactivation`, so TensorFlow prunes the product that makes it."""
        output = tf.gather(self.table, self.index)

        def gradient(signal: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.ReluGrad(gradients=signal, features=output) if relu else signal

        return tf.custom_gradient(lambda _: (tf.identity(output), gradient))(preactivation)


class CachedMaps(NamedTuple):
    """A batch's feature maps, as the built-in trunk's `cache`. Only their gradients then cost anything."""

    towers: list[list[_Map]]  # by image and depth, and last the dense layer that reads them

    def convolved(self, image: int, depth: int, biased: tf.Tensor, pixels: tf.Tensor, scaling: Any) -> tf.Tensor:
        if not depth:
            differentiate_by_differences(biased.op.inputs[0].op, pixels, *scaling.mean_and_scale(image))
        return self.towers[image][depth].in_place_of(biased, relu=True)

    def first_dense(self, preactivation: tf.Tensor) -> tf.Tensor:
        return self.towers[-1][0].in_place_of(preactivation, relu=False)


class _MapLog:
    """One layer's output, as [T, N, ..., filters]. What did not change is not stored again."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._index = np.empty(shape[:-1], np.int32)
        # With a row to spare it is never as long as the batch, and so the optimiser does not cut it up.
        self._table = aligned_empty((self._index.size + 1, shape[-1]), np.float32)
        self._ends: dict[int, int] = {}  # of what each group has written, by its first environment

    def add(self, t: int, rows: slice, change: Change) -> None:
        start = self._ends[rows.start] if t else self._index[:, : rows.start].size
        end = self._ends[rows.start] = start + len(change.values)
        self._table[start:end] = change.values
        self._index[t, rows] = self._index[t - 1, rows]
        self._index[t, rows].reshape(-1)[change.places] = np.arange(start, end)

    def finish(self) -> _Map:
        return _Map(self._index.reshape(-1, *self._index.shape[2:]), handed_over(self._table))


@dataclass
class _LastStep:
    """Of one group of environments."""

    incremental: Callable[[], IncrementalPass] | None  # until a step changes too much for it
    inputs: Sequence[np.ndarray] = ()
    maps: Maps = field(default_factory=list)

    def follow(self, inputs: Sequence[np.ndarray]) -> Heads | None:
        if not (self.maps and self.incremental):
            return None
        heads = self.incremental()(inputs, self.inputs, self.maps)
        self.incremental = heads and self.incremental
        return heads


class FeatureCache:
    """Runs a policy through `length` steps of `size` environments. Without convolutions it only calls `act`."""

    def __init__(
        self,
        act: Callable[[Sequence[np.ndarray], np.ndarray | None], Result],
        incremental: Callable[[], IncrementalPass] | None,
        length: int,
        size: int,
        keep_for_update: bool,
    ) -> None:
        self._act, self._incremental, self._shape, self._keep = act, incremental, (length, size), keep_for_update
        self._last: dict[int, _LastStep] = {}  # by the group's first environment
        self._logs: list[list[_MapLog]] = []
        self._lock = threading.Lock()  # whichever group comes first makes the logs

    def act(self, t: int, rows: slice, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> Result:
        last = self._last.get(rows.start)
        heads = last.follow(inputs) if last else None
        if last is None or heads is None:
            heads, state = self._act(inputs, state)
            if not heads.maps:
                return heads, state
            last = self._last.setdefault(rows.start, _LastStep(self._incremental))
            last.maps = heads.maps
            heads = heads._replace(maps=[[Change.whole(array) for array in tower] for tower in heads.maps])
        last.inputs = inputs
        if not t:
            self._make_logs(last.maps)
        for logs, tower in zip(self._logs, heads.maps, strict=False):
            for log, change in zip(logs, tower, strict=True):
                log.add(t, rows, change)
        return heads._replace(maps=None), state

    def last_values(self, rows: slice, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> np.ndarray:
        """Return the values of what a group's last step led to."""
        last = self._last.get(rows.start)
        return ((last and last.follow(inputs)) or self._act(inputs, state)[0]).values

    def finish(self) -> CachedMaps | None:
        """Return what the update can pass to the network as `cache`, if anything was kept."""
        return CachedMaps([[log.finish() for log in tower] for tower in self._logs]) if self._logs else None

    def _make_logs(self, maps: Maps) -> None:
        shapes = [[(*self._shape, *array.shape[1:]) for array in tower] for tower in maps]
        fits = 4 * sum(math.prod(shape) for tower in shapes for shape in tower) <= _MOST_MAP_BYTES
        with self._lock:
            if self._keep and fits and not self._logs:
                self._logs = [list(map(_MapLog, tower)) for tower in shapes]
