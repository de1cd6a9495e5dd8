"""A rollout's large arrays, of which each lane fills its own environments' part. Joining them would cost a copy."""

import math
import threading

import numpy as np

from acktr.compute.aligned import aligned_empty, handed_over
from acktr.policies.incremental import Change, Maps
from acktr.policies.trunks import KnownMap, KnownMaps

_MOST_MAP_BYTES = 256e6  # of a batch's feature maps. Beyond that, the update convolves again.


class _MapLog:
    """One layer's output, as [T, N, ..., filters]. What did not change is not stored again."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._index = np.empty(shape[:-1], np.int32)
        # With a row to spare it is never as long as the batch, and so the optimiser does not cut it up.
        self._table = aligned_empty((self._index.size + 1, shape[-1]), np.float32)
        self._ends: dict[int, int] = {}  # of what each lane has written, by its first environment

    def add(self, t: int, rows: slice, change: Change) -> None:
        start = self._ends[rows.start] if t else self._index[:, : rows.start].size
        end = self._ends[rows.start] = start + len(change.values)
        self._table[start:end] = change.values
        self._index[t, rows] = self._index[t - 1, rows]
        self._index[t, rows].reshape(-1)[change.places] = np.arange(start, end)

    def finish(self) -> KnownMap:
        return KnownMap(_flat(self._index), handed_over(self._table))


class Store:
    """For `length` steps of `size` environments."""

    def __init__(self, length: int, size: int, keep_maps: bool) -> None:
        self.length, self._size, self._keep_maps = length, size, keep_maps
        self._lock = threading.Lock()  # whichever lane comes first makes the arrays
        self.observations: list[np.ndarray] = []  # the raw leaves, [T, N, ...]
        self._inputs: list[np.ndarray] = []
        self._logs: list[list[_MapLog]] = []

    def add_observations(self, t: int, rows: slice, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return the copies, which no environment will write to."""
        self._add(self.observations, t, rows, arrays)
        return [buffer[t, rows] for buffer in self.observations]

    def add_inputs(self, t: int, rows: slice, arrays: list[np.ndarray]) -> None:
        self._add(self._inputs, t, rows, arrays)

    def add_maps(self, t: int, rows: slice, maps: Maps, changes: list[list[Change]]) -> None:
        if not t:
            shapes = [[(self.length, self._size, *array.shape[1:]) for array in tower] for tower in maps]
            fits = 4 * sum(math.prod(shape) for tower in shapes for shape in tower) <= _MOST_MAP_BYTES
            with self._lock:
                if self._keep_maps and fits and not self._logs:
                    self._logs = [list(map(_MapLog, tower)) for tower in shapes]
        for logs, tower in zip(self._logs, changes, strict=False):
            for log, change in zip(logs, tower, strict=True):
                log.add(t, rows, change)

    @property
    def inputs(self) -> list[np.ndarray]:
        """The encoded observations, as [T·N, ...]."""
        return list(map(_flat, self._inputs))

    @property
    def maps(self) -> KnownMaps | None:
        """The actor's feature maps of those, if they were kept."""
        return [[log.finish() for log in tower] for tower in self._logs] or None

    def _add(self, buffers: list[np.ndarray], t: int, rows: slice, arrays: list[np.ndarray]) -> None:
        if not t:
            with self._lock:
                buffers[:] = buffers or [np.empty((self.length, self._size, *a.shape[1:]), a.dtype) for a in arrays]
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer[t, rows] = array


def _flat(buffer: np.ndarray) -> np.ndarray:
    return buffer.reshape(-1, *buffer.shape[2:])
