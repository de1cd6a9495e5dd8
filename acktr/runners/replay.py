"""Running the policy over experience that was collected without a Runner."""

import numpy as np

from acktr.errors import InputError
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch, Estimates


def estimate(policy: Policy, batch: Batch, inputs: list[np.ndarray], next_inputs: list[np.ndarray]) -> Estimates:
    """Return what a Runner would have recorded. The inputs are encoded observations, [T·N, ...]."""
    length, size = batch.rewards.shape
    if not policy.state_size:
        before = batch.episode_steps
        values = policy.values(inputs, None, before)
        next_values = policy.values(next_inputs, None, None if before is None else before + 1)
        return Estimates(values.reshape(length, size), next_values.reshape(length, size), None)
    state = policy.initial_state(size) if batch.initial_state is None else np.asarray(batch.initial_state, np.float32)
    if state is None or state.shape != (size, policy.state_size):
        raise InputError(
            f"initial_state must be what `predict` returned before the first step: {(size, policy.state_size)}."
        )
    steps, ended = [], batch.ended
    for t in range(length):
        rows = slice(t * size, (t + 1) * size)
        heads, after = policy.act([array[rows] for array in inputs], state)
        steps.append((heads.values, policy.values([array[rows] for array in next_inputs], after), state))
        state = after * ~ended[t, :, None]
    values, next_values, states = map(np.array, zip(*steps, strict=True))
    return Estimates(values, next_values, states)
