"""The deterministic policy as a SavedModel that needs only TensorFlow: raw observations in, actions out."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces

from acktr.agent import ACKTR
from acktr.compute.variables import backing
from acktr.envs.masks import MASK_KEY
from acktr.envs.normalization import CLIP
from acktr.envs.spaces import leaves, nest
from acktr.errors import InputError, RunError
from acktr.policies.actions import ActionCodec, Choices
from acktr.policies.observations import Part

_CHECKED_OBSERVATIONS = 100
_TOLERANCE = 1e-5  # of an action's half-range


def export(agent: ACKTR, out: Path) -> tuple[dict[str, tf.TensorSpec], float]:
    """Write the model, once it has been loaded again and checked. Return its inputs and the largest difference."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    module, specs = _module(agent)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", dir=out.parent))
    try:
        tf.saved_model.save(module, str(scratch / "model"), signatures=module.act.get_concrete_function(**specs))
        difference = _largest_difference(agent, tf.saved_model.load(str(scratch / "model")), specs)
        if not difference <= _TOLERANCE:
            raise RunError(f"The exported model differs from predict by {difference:.2g}, so it was not written.")
        (scratch / "model").replace(out)
    finally:
        shutil.rmtree(scratch)
    return specs, difference


def leaf_names(space: Space, root: str) -> list[str]:
    """Return `root` for a plain space, and names such as `root_key_0` for the leaves of a nested one."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [root]
    children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    names = [
        name for key, child in children for name in leaf_names(child, re.sub(r"\W", "_", f"{root}_{key}", flags=re.A))
    ]
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def _module(agent: ACKTR) -> tuple[tf.Module, dict[str, tf.TensorSpec]]:
    policy, actor = agent.policy, agent.policy.networks[0]
    parts, names = policy.observations.parts, leaf_names(agent.observation_space, "observation")
    specs = {
        name: tf.TensorSpec([None, *part.space.shape], part.space.dtype)
        for name, part in zip(names, parts, strict=True)
    }
    mask_names = _mask_inputs(agent)
    if mask_names == [MASK_KEY]:
        specs[MASK_KEY] = tf.TensorSpec([None, policy.actions.num_logits], tf.bool)
    if actor.state_size:
        specs["state"] = tf.TensorSpec([None, actor.state_size])

    def act(**given: tf.Tensor) -> dict[str, tf.Tensor]:
        encoded = [(part, _encode(part, given[name])) for name, part in zip(names, parts, strict=True)]
        vectors = [tensor for part, tensor in encoded if not part.is_image]
        inputs = ([tf.concat(vectors, 1)] if vectors else []) + [tensor for part, tensor in encoded if part.is_image]
        heads, state = actor.step(inputs, given.get("state"))
        mask = tf.concat([tf.cast(given[name], tf.bool) for name in mask_names], 1) if mask_names else None
        actions = dict(
            zip(leaf_names(agent.action_space, "action"), _decode(policy.actions, heads.outputs, mask), strict=True)
        )
        return actions if state is None else {**actions, "state": state}

    module = tf.Module()
    module.weights = [backing(variable) for variable in actor.variables] + policy.scaling.variables
    module.act = tf.function(act)
    return module, specs


def _encode(part: Part, values: tf.Tensor) -> tf.Tensor:
    """`Part.encode` in TensorFlow."""
    if part.options is not None:
        indices = tf.reshape(tf.cast(values, tf.int64) - np.int64(part.space.start), [-1, len(part.options)])
        return tf.concat([tf.one_hot(indices[:, i], int(size)) for i, size in enumerate(part.options)], 1)
    if part.axes is not None:
        values = tf.transpose(values, [0, *(axis + 1 for axis in part.axes)])
    values = tf.reshape(values, [-1, *part.shape] if part.is_image else [-1, part.size])
    if part.moments is not None:
        standard = (tf.cast(values, tf.float64) - part.moments.mean) * part.moments.inverse_deviation
        values = tf.clip_by_value(standard, -CLIP, CLIP)
    return values if part.is_pixels else tf.cast(values, tf.float32)


def _decode(codec: ActionCodec, outputs: tf.Tensor, mask: tf.Tensor | None) -> list[tf.Tensor]:
    """`ActionCodec.sample` with no generator, in TensorFlow."""
    logits, reals = outputs[:, : codec.num_logits], tf.cast(outputs[:, codec.num_logits :], tf.float64)
    logits = logits if mask is None else tf.where(mask, logits, -np.inf)
    actions = []
    for part in codec.parts:
        if isinstance(part, Choices):
            values = tf.stack([tf.argmax(logits[:, c], 1) for c in codec.logit_columns[part.columns]], 1) + part.start
        else:
            values = tf.clip_by_value(reals[:, part.columns] * part.radius + part.centre, part.low, part.high)
            values = values if part.space.dtype.kind == "f" else tf.round(values)
        actions.append(tf.reshape(tf.cast(values, part.space.dtype), [-1, *part.space.shape]))
    return actions


def _typical_observations(part: Part, rng: np.random.Generator) -> np.ndarray:
    """Return observations like those seen in training, since others would only test the clip."""
    space = part.space
    shape = (_CHECKED_OBSERVATIONS, *space.shape)
    if part.options is not None:
        return (rng.integers(part.options, size=(shape[0], len(part.options))).reshape(shape) + space.start).astype(
            space.dtype
        )
    if part.moments is None:
        return rng.integers(256 if part.is_pixels else 2, size=shape).astype(space.dtype)
    mean, deviation = part.moments.mean, np.sqrt(part.moments.variance)
    mean, deviation = (x.mean() if part.is_image else x.reshape(space.shape) for x in (mean, deviation))
    return np.clip(mean + deviation * rng.standard_normal(shape), space.low, space.high).astype(space.dtype)


def _largest_difference(agent: ACKTR, model: Any, specs: dict[str, tf.TensorSpec]) -> float:
    """Return the largest difference from `predict`, in units of each action's half-range."""
    policy, rng, size = agent.policy, np.random.default_rng(0), _CHECKED_OBSERVATIONS
    arrays = [_typical_observations(part, rng) for part in policy.observations.parts]
    given = dict(zip(specs, arrays, strict=False))
    mask = rng.random((size, policy.actions.num_logits)) < 0.7
    mask[:, [columns.start for columns in policy.actions.logit_columns]] = True
    column = 0
    for name in _mask_inputs(agent):
        width = specs[name].shape[1]
        given[name], column = mask[:, column : column + width].astype(specs[name].dtype.as_numpy_dtype), column + width
    state = None
    if "state" in specs:
        state = rng.uniform(-1, 1, (size, policy.state_size)).astype(np.float32)
        given["state"] = policy.split_state(state)[0]
    observations = nest(agent.observation_space, list(given.values())[: len(arrays)])
    expected, _ = agent.predict(observations, state, deterministic=True, action_mask=given.get(MASK_KEY))
    actual = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in given.items()})
    differences = []
    for part, name, wanted in zip(
        policy.actions.parts,
        leaf_names(agent.action_space, "action"),
        leaves(agent.action_space, expected),
        strict=True,
    ):
        scale = 1 if isinstance(part, Choices) else part.radius
        differences.append((np.abs(actual[name].numpy().astype(float) - wanted).reshape(size, -1) / scale).max())
    return float(max(differences))


def _mask_inputs(agent: ACKTR) -> list[str]:
    """Return the inputs that hold the action mask: part of the observation, an input of its own, or none."""
    space = agent.observation_space
    if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
        return leaf_names(space[MASK_KEY], f"observation_{MASK_KEY}")
    return [MASK_KEY] if agent.policy.uses_masks else []
