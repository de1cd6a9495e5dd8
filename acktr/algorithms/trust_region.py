"""Measuring how far a step moved the policy, and shortening one that went too far.

K-FAC's predicted KL divergence ignores how layers act together, and its statistics lag behind a policy that changes
fast. The measured one can be many times larger, above all in the first updates.
"""

import math
from collections.abc import Callable

import numpy as np

from acktr.data.minibatch import Minibatch
from acktr.data.normalizers import Total
from acktr.policies.actor_critic import ActorCritic

_EXAMPLES = {"images": 32, "vectors": 512}  # the divergence is measured on at most this many
_MOST_CUTS = 5
_MARGIN = 0.95  # aim a little inside the limit, so that one cut is usually enough


class TrustRegion:
    """Around the policy as it is now, on part of one batch.

    `states` are the recurrent ones, [T, N, ...]. `outputs` are the policy's for the whole batch, if they are known.
    """

    def __init__(
        self,
        policy: ActorCritic,
        minibatch: Minibatch,
        states: np.ndarray | None,
        outputs: np.ndarray | None,
        total: Total,
    ) -> None:
        valid = minibatch.weights.nonzero()[0] if minibatch.weights.any() else np.zeros(1, int)
        count = min(len(valid), _EXAMPLES["images" if policy.observations.images else "vectors"])
        rows = valid[np.linspace(0, len(valid) - 1, count).astype(int)]
        self._policy, self._total = policy, total
        self._inputs = [array[rows] for array in minibatch.inputs]
        self._state = policy.split_state(None if states is None else states.reshape(-1, states.shape[-1])[rows])[0]
        self._masks = None if minibatch.masks is None else minibatch.masks[rows]
        self._before = self._distribution() if outputs is None else (outputs[rows], policy.snapshot().log_std)

    def measure(self) -> float:
        """Return the KL divergence from the policy as it was to the actor's weights as they are, over all workers."""
        self._policy.sync_network(0)
        self._after = self._distribution()
        own = self._policy.actions.mean_kl(self._before, self._after, self._masks)
        ((summed, workers),) = self._total([np.array([own, 1.0])])
        self.measured = float(summed / workers)
        return self.measured

    def enforce(self, limit: float, shorten: Callable[[float], None]) -> tuple[float, float]:
        """Cut the last step back to `limit`. Return the divergence that is left, and the share that was kept."""
        measured, share = self.measure(), 1.0
        for _ in range(_MOST_CUTS):
            if measured <= limit:
                break
            # The divergence is about quadratic in the step's length.
            factor = _MARGIN * math.sqrt(limit / measured) if math.isfinite(measured) else 0.1
            shorten(factor)
            measured, share = self.measure(), share * factor
        return measured, share

    def move_on(self) -> None:
        """Centre the region on the policy as it was last measured."""
        self._before = self._after

    def _distribution(self) -> tuple[np.ndarray, np.ndarray]:
        actor = self._policy.snapshot().networks[0]
        return actor.run(self._inputs, self._state)[0].outputs, actor.log_std
