"""The first stage of an update: check a batch, encode it, and let the normalisers learn from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from acktr.compute.replicas import Replicas
from acktr.envs.spaces import first_not_finite
from acktr.errors import InputError
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch, ForwardPass


@dataclass(frozen=True, kw_only=True)
class Experience:
    """A batch that has been checked. Apart from its own, the arrays start [T·N]."""

    batch: Batch
    count: int  # of valid steps, over all workers
    observations: list[np.ndarray]  # the raw leaves
    next_observations: list[np.ndarray] | None
    inputs: list[np.ndarray]  # the observations as the networks take them
    next_inputs: list[np.ndarray] | None  # None if the batch has estimates instead
    actions: dict[str, np.ndarray]
    masks: np.ndarray | None
    forward_pass: ForwardPass | None  # the rollout's, if it still holds
    is_first: bool  # whether the normalisers were new, so that the networks now see something else than when acting


def observe(batch: Batch, policy: Policy, replicas: Replicas) -> Experience:
    """The networks must see the batch as when they acted, so it is encoded first, unless the normalisers are new."""
    codec, valid, total = policy.observations, batch.counted.ravel(), replicas.total_over_workers
    arrays = _observations(batch, policy, batch.observations, "observations")
    following = None if batch.estimates else _observations(batch, policy, batch.next_observations, "next_observations")
    if not valid.any() and replicas.num_workers == 1 and batch.estimates is None:
        raise InputError("No step of the batch is valid.")
    actions, masks = policy.taken(
        batch.observations, batch.actions, batch.action_masks, batch.rewards.shape, batch.valid
    )
    _check_finite("rewards", [batch.rewards.ravel()], batch)
    _check_finite("actions", [actions["reals"]], batch)

    is_first = any(not moments.count for moments in codec.normalizers.values())
    if is_first:
        codec.observe(arrays, valid, total)
        policy.sync()
    known = None if is_first or batch.estimates is None else batch.estimates.forward_pass
    inputs, next_inputs = known.inputs if known else codec.encode(arrays), following and codec.encode(following)
    if not is_first:
        codec.observe(arrays, valid, total)
    policy.uses_masks |= masks is not None
    return Experience(
        batch=batch,
        count=int(total([np.array(float(valid.sum()))])[0]),
        observations=arrays,
        next_observations=following,
        inputs=inputs,
        next_inputs=next_inputs,
        actions=actions,
        masks=None if masks is None else np.array(masks),
        forward_pass=known,
        is_first=is_first,
    )


def _observations(batch: Batch, policy: Policy, observations: Any, name: str) -> list[np.ndarray]:
    arrays, leading = policy.observations.split(observations)
    if leading != batch.rewards.shape:
        raise InputError(f"{name} starts with the axes {leading}, but rewards has shape {batch.rewards.shape}.")
    _check_finite(name, arrays, batch)
    return arrays


def _check_finite(name: str, arrays: list[np.ndarray], batch: Batch) -> None:
    if (where := first_not_finite(arrays)) is not None:
        step, env = divmod(where[0], batch.rewards.shape[1])
        raise InputError(f"{name} holds NaN or an infinity at step {step} of environment {env}. Nothing was changed.")
