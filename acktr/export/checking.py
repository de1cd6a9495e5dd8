"""Comparing an exported model with `predict`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.envs.masks import MASK_KEY
from acktr.envs.spaces import leaves, nest
from acktr.export.formats import Run
from acktr.export.graph import NEXT_STATE, STATE, PolicyGraph
from acktr.policies.actions import DiscretePart
from acktr.policies.observations import Part

TOLERANCE = 1e-4  # of an action's half-range
_SIZE = 100  # observations


def largest_difference(graph: PolicyGraph, run: Run) -> float:
    """Return the largest difference from `predict`, in units of each action's half-range.

    For a discrete action it is the gap between the logits of the two answers, since rounding may break a tie.
    """
    policy, given = graph.policy, _examples(graph)
    observations = nest(policy.observations.space, [given[name] for name in graph.observation_names])
    state = np.tile(given[STATE], policy.state_size // given[STATE].shape[1]) if STATE in given else None
    with _full_precision():
        actual = run({name: given[name].astype(spec.dtype.as_numpy_dtype) for name, spec in graph.inputs.items()})
        query, snapshot = policy.query(observations, state, None, given.get(MASK_KEY)), policy.snapshot()
        heads, state = snapshot.act(query.inputs, query.state)
    expected = leaves(policy.actions.space, snapshot.sample(heads.outputs, query.masks, None))
    logits = heads.outputs[:, : policy.actions.num_logits]
    logits = logits if query.masks is None else np.where(query.masks, logits, -np.inf)
    differences = [] if state is None else [np.abs(actual[NEXT_STATE] - policy.split_state(state)[0]).max()]
    for part, name, wanted in zip(policy.actions.parts, graph.action_names, expected, strict=True):
        theirs, ours = (array.reshape(_SIZE, -1).astype(float) for array in (actual[name], wanted))
        if isinstance(part, DiscretePart):
            columns = policy.actions.logit_columns[part.columns]
            differences.append(_logit_gap(logits, columns, theirs - part.start, ours - part.start))
        else:
            rounding = part.space.dtype.kind != "f" or np.spacing(np.abs(wanted)).reshape(_SIZE, -1)
            differences.append((np.maximum(np.abs(theirs - ours) - rounding, 0) / part.radius).max())
    return float(np.max(differences))


def _logit_gap(logits: np.ndarray, columns: list[slice], theirs: np.ndarray, ours: np.ndarray) -> float:
    """Return it in units of the largest logit, which is tiny in an untrained agent."""
    starts, stops = np.array([(each.start, each.stop) for each in columns]).T
    if ((theirs < 0) | (theirs >= stops - starts)).any():
        return np.inf
    first, second = (np.take_along_axis(logits, starts + picked.astype(int), 1) for picked in (ours, theirs))
    return float((first - second).max() / (np.abs(logits[np.isfinite(logits)]).max(initial=0) or 1))


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Recent GPUs multiply with 10 bits by default, which is more error than the tolerance."""
    config = tf.config.experimental
    before = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(before)


def _examples(graph: PolicyGraph) -> dict[str, np.ndarray]:
    """Return the model's inputs, with the observations in their spaces' own types."""
    policy, rng = graph.policy, np.random.default_rng(0)
    parts = dict(zip(graph.observation_names, policy.observations.parts, strict=True))
    given = {name: _typical_observations(part, rng) for name, part in parts.items()}
    for name in graph.mask_names:
        flags = rng.random((_SIZE, *graph.inputs[name].shape[1:])) < 0.7
        given[name] = flags.astype(parts[name].space.dtype if name in parts else bool)
    if graph.mask_names:
        observations: Any = nest(policy.observations.space, [given[name] for name in parts])
        read: Any = policy.actions.mask_reader.observed
        flags = given[MASK_KEY] if MASK_KEY in given else read(observations, (_SIZE,))
        for name in graph.mask_names:
            given[name][~flags.any(1)] = 1
    if STATE in graph.inputs:
        given[STATE] = rng.uniform(-1, 1, (_SIZE, graph.inputs[STATE].shape[1])).astype(np.float32)
    return given


def _typical_observations(part: Part, rng: np.random.Generator) -> np.ndarray:
    """Return observations like those seen in training, since others would only test the clip."""
    space = part.space
    shape = (_SIZE, *space.shape)
    if part.options is not None:
        indices = rng.integers(part.options, size=(_SIZE, len(part.options)))
        return (indices.reshape(shape) + space.start).astype(space.dtype)
    if part.moments is None:
        return rng.integers(256 if part.is_pixels else 2, size=shape).astype(space.dtype)
    mean, deviation = part.moments.mean, np.sqrt(part.moments.variance)
    mean, deviation = (x.mean() if part.is_image else x.reshape(space.shape) for x in (mean, deviation))
    return np.clip(mean + deviation * rng.standard_normal(shape), space.low, space.high).astype(space.dtype)
