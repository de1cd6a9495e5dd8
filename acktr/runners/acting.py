"""Running the actor through one rollout, and keeping what the next step and the update can use again."""

import numpy as np

from acktr.compute.aligned import aligned_empty, handed_over
from acktr.policies.incremental import Change, Maps
from acktr.policies.inference import Result
from acktr.policies.network import Heads
from acktr.policies.snapshot import Snapshot
from acktr.policies.trunks import KnownMap, KnownMaps

_MOST_MAP_BYTES = 256e6  # of a batch's feature maps. Beyond that, the update convolves again.


class _MapLog:
    """One convolution's output at every step. A place that did not change is not stored again."""

    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        self._index = np.empty((length, *shape[:-1]), np.int32)
        # With a row to spare it is never as long as the batch, and so the optimiser does not cut it up.
        self._table, self._used = aligned_empty((self._index.size + 1, shape[-1]), np.float32), 0

    def add(self, t: int, change: Change) -> None:
        start, self._used = self._used, self._used + len(change.values)
        self._table[start : self._used] = change.values
        self._index[t] = self._index[t - 1]
        self._index[t].reshape(-1)[change.places] = np.arange(start, self._used)

    def finish(self) -> KnownMap:
        return KnownMap(_joined(self._index), handed_over(self._table))


class Acting:
    """Call it once for each of `length` steps."""

    def __init__(self, behaviour: Snapshot, length: int, keep_maps: bool) -> None:
        self._behaviour, self._length, self._keep_maps = behaviour, length, keep_maps
        self._incremental = behaviour.networks[0].incremental  # until a step changes too much for it
        self._step = 0
        self._inputs: list[np.ndarray] = []  # [T, N, ...]
        self._last: list[np.ndarray] = []  # the last step's
        self._maps: Maps = []  # of those
        self._logs: list[list[_MapLog]] = []

    def __call__(self, observations: list[np.ndarray], state: np.ndarray | None) -> Result:
        t, self._step = self._step, self._step + 1
        inputs = self._behaviour.observations.encode(observations)
        self._inputs = self._inputs or [np.empty((self._length, *array.shape), array.dtype) for array in inputs]
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer[t] = array
        heads = self._follow(inputs)
        if heads is None:
            heads, state = self._behaviour.act(inputs, state)
            if not heads.maps:
                return heads, state
            self._maps = heads.maps
            heads = heads._replace(maps=[[Change.whole(array) for array in tower] for tower in heads.maps])
        self._last = inputs
        self._log(t, heads.maps)
        return heads._replace(maps=None), state

    def last_values(self, observations: list[np.ndarray]) -> np.ndarray | None:
        """Return the values of what the last step led to, if the actor has them and they come cheap."""
        heads = self._follow(self._behaviour.observations.encode(observations)) if self._maps else None
        return heads and heads.values

    @property
    def inputs(self) -> list[np.ndarray]:
        """The encoded observations, as [T·N, ...]."""
        return [_joined(buffer) for buffer in self._inputs]

    @property
    def maps(self) -> KnownMaps | None:
        """The convolutions' outputs for those, if they were kept."""
        return [[log.finish() for log in tower] for tower in self._logs] or None

    def _follow(self, inputs: list[np.ndarray]) -> Heads | None:
        if not (self._maps and self._incremental):
            return None
        heads = self._incremental()(inputs, self._last, self._maps)
        self._incremental = heads and self._incremental
        return heads

    def _log(self, t: int, changes: list[list[Change]]) -> None:
        size = self._length * sum(array.nbytes for tower in self._maps for array in tower)
        if self._keep_maps and size <= _MOST_MAP_BYTES:
            self._logs = self._logs or [[_MapLog(self._length, array.shape) for array in tower] for tower in self._maps]
            for logs, tower in zip(self._logs, changes, strict=True):
                for log, change in zip(logs, tower, strict=True):
                    log.add(t, change)


def _joined(buffer: np.ndarray) -> np.ndarray:
    return buffer.reshape(-1, *buffer.shape[2:])
