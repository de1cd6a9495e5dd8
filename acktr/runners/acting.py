"""Running the actor through one rollout, each step from what the one before computed."""

import numpy as np

from acktr.policies.incremental import Change, Maps
from acktr.policies.inference import Result
from acktr.policies.network import Heads
from acktr.policies.snapshot import Snapshot
from acktr.runners.store import Store


class Acting:
    """For the environments in `rows`. What the update can use again goes into the store."""

    def __init__(self, behaviour: Snapshot, store: Store, rows: slice) -> None:
        self._behaviour, self._store, self._rows = behaviour, store, rows
        self._incremental = behaviour.networks[0].incremental  # until a step changes too much for it
        self._inputs: list[np.ndarray] = []  # of the last step
        self._maps: Maps = []  # of those

    def __call__(self, t: int, observations: list[np.ndarray], state: np.ndarray | None) -> Result:
        inputs = self._behaviour.observations.encode(self._store.add_observations(t, self._rows, observations))
        self._store.add_inputs(t, self._rows, inputs)
        heads = self._follow(inputs)
        if heads is None:
            heads, state = self._behaviour.act(inputs, state)
            if not heads.maps:
                return heads, state
            self._maps = heads.maps
            heads = heads._replace(maps=[[Change.whole(array) for array in tower] for tower in heads.maps])
        self._inputs = inputs
        self._store.add_maps(t, self._rows, self._maps, heads.maps)
        return heads._replace(maps=None), state

    def last_values(self, observations: list[np.ndarray]) -> np.ndarray | None:
        """Return the values of what the last step led to, if the actor has convolutions and a value head."""
        if not self._maps:
            return None
        inputs = self._behaviour.observations.encode(observations)
        return (self._follow(inputs) or self._behaviour.act(inputs, None)[0]).values

    def _follow(self, inputs: list[np.ndarray]) -> Heads | None:
        if not (self._maps and self._incremental):
            return None
        heads = self._incremental()(inputs, self._inputs, self._maps)
        self._incremental = heads and self._incremental
        return heads
