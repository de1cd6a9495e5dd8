"""Measuring how far a step moved the policy, and shortening one that went too far.

K-FAC's predicted KL divergence ignores how layers act together, and its statistics lag behind a policy that changes
fast. The measured one can be many times larger, above all in the first updates.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from acktr.envs.normalization import Total
from acktr.policies.policy import Policy

_EXAMPLES = {"images": 32, "vectors": 512}  # the divergence is measured on at most this many
_MOST_CUTS = 5
_MARGIN = 0.95  # aim a little inside the limit, so that one cut is usually enough


class TrustRegion:
    """Around the policy as it is now, on part of one batch.

    `states` are the recurrent ones, [T, N, ...]. `outputs` are the policy's for the whole batch, if they are known.
    """

    def __init__(
        self,
        policy: Policy,
        data: Mapping[str, Any],
        states: np.ndarray | None,
        total: Total,
        outputs: np.ndarray | None,
    ) -> None:
        valid = data["weights"].nonzero()[0] if data["weights"].any() else np.zeros(1, int)
        count = min(len(valid), _EXAMPLES["images" if policy.observations.images else "vectors"])
        rows = valid[np.linspace(0, len(valid) - 1, count).astype(int)]
        self._policy, self._total = policy, total
        self._inputs = [array[rows] for array in data["inputs"]]
        self._states = None if states is None else states.reshape(-1, states.shape[-1])[rows]
        self._masks = data["masks"][rows] if "masks" in data else None
        self._before = self._distribution() if outputs is None else (outputs[rows], policy.log_std)
        self.measured_kl = 0.0
        self.share = 1.0  # of the step that was kept

    @contextmanager
    def enforced(self, limit: float) -> Iterator[None]:
        """Measure the step taken inside the block, and cut the actor's back to `limit` unless that is 0."""
        weights = self._policy.actor_weights
        start = weights.read() if limit else []
        yield
        self._policy.sync()
        self._measure()
        for _ in range(_MOST_CUTS if limit else 0):
            if self.measured_kl <= limit:
                break
            # The divergence is about quadratic in the step's length.
            factor = _MARGIN * math.sqrt(limit / self.measured_kl) if math.isfinite(self.measured_kl) else 0.1
            weights.shorten(start, factor)
            self._policy.sync(actor_only=True)
            self.share *= factor
            self._measure()

    def _distribution(self) -> tuple[np.ndarray, np.ndarray]:
        return self._policy.act(self._inputs, self._states)[0].outputs, self._policy.log_std

    def _measure(self) -> None:
        own = self._policy.actions.mean_kl(self._before, self._distribution(), self._masks)
        ((summed, workers),) = self._total([np.array([own, 1.0])])
        self.measured_kl = float(summed / workers)
