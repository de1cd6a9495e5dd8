"""The policy at one moment. Acting from it needs no lock, whatever the learner does meanwhile."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from acktr.policies.actions import ActionCodec
from acktr.policies.inference import Frozen, Result
from acktr.policies.network import Heads
from acktr.policies.noise import Noise
from acktr.policies.observations import ObservationCodec


@dataclass(frozen=True)
class Snapshot:
    """`networks` start with the actor's. A recurrent state is theirs side by side, [N, state_size]."""

    observations: ObservationCodec
    actions: ActionCodec
    networks: Sequence[Frozen]

    @property
    def log_std(self) -> np.ndarray:
        return self.networks[0].log_std

    def act(self, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> Result:
        """Run the actor on encoded observations. The values are None if they can wait and cost extra now."""
        if state is None:
            return self.networks[0].run(inputs, None)
        results = [each.run(inputs, part) for each, part in zip(self.networks, self.split_state(state), strict=True)]
        return Heads(results[0][0].outputs, results[-1][0].values), np.concatenate([part for _, part in results], 1)

    def choose(self, outputs: np.ndarray, masks: np.ndarray | None, rng: Noise | None) -> Any:
        """Return a batch of actions. With no `rng` they are the most likely ones."""
        return self.actions.sample(outputs, self.log_std, masks, rng)

    def split_state(self, state: Any) -> list[Any]:
        return split_state(state, len(self.networks))


def split_state(state: Any, networks: int) -> list[Any]:
    """Return each network's share of the last axis."""
    return [None] * networks if state is None else np.split(state, networks, axis=-1)


def frozen_codec(codec: ObservationCodec) -> ObservationCodec:
    """Return a codec whose normalisers learn no more. They replace their arrays, so a shallow copy will do."""
    frozen = copy.copy(codec)
    frozen.parts = [replace(part, moments=copy.copy(part.moments)) if part.moments else part for part in codec.parts]
    return frozen
