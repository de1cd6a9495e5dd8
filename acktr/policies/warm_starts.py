"""Starting from weights that came from elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from acktr.errors import InputError
from acktr.policies.actor_critic import ActorCritic
from acktr.policies.layers import ACTIVATIONS

_LOGIT_SPREAD = 0.5  # after a restart. Of two options, the likelier then has about 70%.
_PROBES = 64
_OLD_COUNT = 10_000  # as many steps as the old task's statistics count for, after a restart
_MOMENTS = ("count", "mean", "variance")
_LAYERS = [(name, normalized) for name in (None, *ACTIVATIONS) for normalized in (False, True)]  # add only at the end


def get_weights(policy: ActorCritic) -> list[np.ndarray]:
    """Return all that decides how an agent acts: its networks' weights, its observations' statistics, and a marker.

    The marker's shape tells whether the agent needs masks, and each network's kind of hidden layers. Unlike its
    values, that outlasts whatever is done to every array, such as averaging.
    """
    arrays = [variable.numpy() for variable in policy.variables]
    for moments in policy.observations.normalizers.values():
        arrays += [np.array(moments.get_state()[name], np.float64, ndmin=1) for name in _MOMENTS]
    kinds = [_LAYERS.index(kind) for kind in _hidden_layers(policy).values()]
    return [*arrays, np.zeros([1 + policy.uses_masks, *(1 + kind for kind in kinds)], np.float32)]


def _hidden_layers(policy: ActorCritic) -> dict[str, tuple[str | None, bool]]:
    """Return the activation and the normalisation of each network that has built-in layers."""
    specs = [each.spec for each in policy.networks if each.spec.extra_features or not policy.custom_models]
    return {s.name: (s.activation, s.normalize_layers) if s.hidden_sizes else (None, False) for s in specs}


def check_weights(policy: ActorCritic, weights: Sequence[np.ndarray]) -> None:
    shapes, own = [array.shape for array in weights], [tuple(variable.shape) for variable in policy.variables]
    if shapes != own:
        raise InputError(f"The weights have the shapes {shapes}, but this network has {own}.")


def set_weights(policy: ActorCritic, given: Sequence[Any]) -> None:
    """The networks' weights may come alone, and then go with the agent's own statistics."""
    arrays, count = [np.asarray(array) for array in given], len(policy.variables)
    check_weights(policy, arrays[:count])
    if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in arrays):
        raise InputError("The weights hold NaN, an infinity or something that is no number. Nothing was changed.")
    if arrays[count:]:
        _set_statistics(policy, arrays[count:-1])
        _read_marker(policy, arrays[-1].shape)
    elif policy.observations.is_new:
        raise InputError(
            "These weights came without their agent's observation statistics, and this agent has none yet. "
            "Pass every array that get_weights returned, or use ACKTR.load."
        )
    policy.weights.write(arrays[:count])


def _set_statistics(policy: ActorCritic, arrays: list[np.ndarray]) -> None:
    normalizers = policy.observations.normalizers.values()
    if [array.shape for array in arrays] != [s for each in normalizers for s in ((1,), *[each.mean.shape] * 2)]:
        raise InputError(
            "These weights come from an agent that standardises its observations differently. "
            "Give this one the same normalize_observations and center_pixels, or use ACKTR.load."
        )
    for index, moments in enumerate(normalizers):
        count, mean, variance = (array.astype(np.float64) for array in arrays[3 * index : 3 * index + 3])
        if count[0] < 0 or (variance < 0).any():
            raise InputError(
                "The observations' statistics hold a negative count or variance. To change the networks alone, "
                f"pass only the first {len(policy.variables)} arrays."
            )
        moments.set_state({"count": count[0], "mean": mean, "variance": variance})


def _read_marker(policy: ActorCritic, shape: tuple[int, ...]) -> None:
    named = _hidden_layers(policy)
    if len(shape) != 1 + len(named) or not all(1 <= length <= len(_LAYERS) for length in shape):
        raise InputError(f"The last array has the shape {shape}. Pass all that get_weights returned, in their shapes.")
    for (name, ours), length in zip(named.items(), shape[1:], strict=True):
        if (theirs := _LAYERS[length - 1]) != ours:
            had, has = (f"activation={kind[0]}, normalize_layers={kind[1]}" for kind in (theirs, ours))
            raise InputError(
                f"These weights come from hidden layers with {had}, but this agent has {has} in the {name} network. "
                "Give it the same settings, or use ACKTR.load."
            )
    policy.uses_masks = shape[0] > 1


def made_adaptable(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a saved state whose normalisers soon give way to a new task's numbers."""
    counts = [name for name in state if name.startswith(("observations/", "returns/")) and name.endswith("/count")]
    return {**state, **{name: np.minimum(state[name], _OLD_COUNT) for name in counts}}


def restore_exploration(policy: ActorCritic, initial_log_std: float) -> None:
    """Put σ back to its first value, and flatten the choices' probabilities. The most likely action stays the same."""
    network, codec = policy.networks[0], policy.actions
    assert network.policy_head is not None
    if network.log_std is not None:
        network.log_std.assign(np.full(codec.num_continuous, initial_log_std, np.float32))
    shares = np.ones(network.policy_head.units, np.float32)
    shares[codec.num_outputs :] = 0  # the outputs for a squashed policy's σ
    outputs = _probed(policy)
    for columns in codec.logit_columns:
        shares[columns] = _LOGIT_SPREAD / max(outputs[:, columns].std(1).mean(), _LOGIT_SPREAD)
    for variable in network.policy_head.weights:
        variable.assign(variable.numpy() * shares)


def _probed(policy: ActorCritic) -> np.ndarray:
    """Return the actor's outputs for inputs of the usual scale, since no observation is at hand."""
    rng, codec = np.random.default_rng(0), policy.observations
    inputs: list[np.ndarray] = [rng.standard_normal((_PROBES, codec.features), np.float32)] if codec.features else []
    for part in codec.images:
        shape = (_PROBES, *part.shape)
        inputs.append(
            rng.integers(256, size=shape, dtype=np.uint8) if part.is_pixels else rng.standard_normal(shape, np.float32)
        )
    return policy.snapshot().act(inputs, policy.initial_state(_PROBES))[0].outputs
