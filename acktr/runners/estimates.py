"""A critic's values for a rollout, or for a batch that was collected without a runner."""

from collections.abc import Callable, Sequence

import numpy as np

from acktr.errors import InputError
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch, Estimates, ForwardPass
from acktr.runners.rollout import Final, Rollout

# From encoded observations, their recurrent state and their steps within the episode, to their values.
Values = Callable[[Sequence[np.ndarray], np.ndarray | None, np.ndarray | None], np.ndarray]


def estimate_rollout(rollout: Rollout, values_of: Values, keep_forward_pass: bool) -> Estimates:
    def final_values(final: Final) -> np.ndarray:
        if final.values is not None:
            return final.values
        return values_of(rollout.behaviour.observations.encode(final.observations), final.state, final.episode_steps)

    track, values = rollout.track, rollout.track.values
    if values is None:
        values = values_of(rollout.inputs, None, track.episode_steps).reshape(track.rewards.shape)
    next_values = np.concatenate([values[1:], [final_values(rollout.last)]])
    for final in rollout.finals:
        next_values[final.step, final.rows] = final_values(final)
    forward_pass = ForwardPass(rollout.inputs, rollout.outputs, rollout.maps) if keep_forward_pass else None
    return Estimates(values, next_values, track.states, forward_pass, rollout.log_probs())


def estimate_batch(
    batch: Batch, inputs: list[np.ndarray], next_inputs: list[np.ndarray], policy: Policy, values_of: Values
) -> Estimates:
    """The inputs are encoded observations, [T·N, ...]."""
    length, size = batch.rewards.shape
    if not policy.state_size:
        before = batch.episode_steps
        values = values_of(inputs, None, before)
        next_values = values_of(next_inputs, None, None if before is None else before + 1)
        return Estimates(values.reshape(length, size), next_values.reshape(length, size), None)
    state = policy.initial_state(size) if batch.initial_state is None else np.asarray(batch.initial_state, np.float32)
    if state is None or state.shape != (size, policy.state_size):
        raise InputError(
            f"initial_state must be what `predict` returned before the first step: {(size, policy.state_size)}."
        )
    steps, ended, snapshot = [], batch.ended, policy.snapshot()
    for t in range(length):
        rows = slice(t * size, (t + 1) * size)
        heads, after = snapshot.act([array[rows] for array in inputs], state)
        steps.append((heads.values, values_of([array[rows] for array in next_inputs], after, None), state))
        state = after * ~ended[t, :, None]
    values, next_values, states = map(np.array, zip(*steps, strict=True))
    return Estimates(values, next_values, states)
