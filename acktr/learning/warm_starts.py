"""Starting from weights that came from elsewhere."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from acktr.errors import InputError
from acktr.policies.policy import Policy

_LOGIT_SPREAD = 0.5  # after a restart. Of two options, the likelier then has about 70%.
_PROBES = 64
_OLD_COUNT = 10_000  # as many steps as the old task's statistics count for, after a restart


class AgentWeights(list[np.ndarray]):
    """An agent's weights. Their meaning depends on its kinds of layer and observation statistics, which ride along."""

    layers: str | None = None  # a list that an older release pickled has none

    def __init__(self, policy: Policy) -> None:
        super().__init__(variable.numpy() for variable in policy.variables)
        self.normalizers = {name: moments.get_state() for name, moments in policy.observations.normalizers.items()}
        self.layers = _layers(policy)


def check_weights(policy: Policy, weights: Sequence[np.ndarray]) -> None:
    shapes, own = [array.shape for array in weights], [tuple(variable.shape) for variable in policy.variables]
    if shapes != own:
        raise InputError(f"The weights have the shapes {shapes}, but this network has {own}.")


def set_weights(policy: Policy, given: Sequence[Any]) -> None:
    weights, normalizers = [np.asarray(array) for array in given], policy.observations.normalizers
    check_weights(policy, weights)
    if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in weights):
        raise InputError("The weights hold NaN, an infinity or something that is no number. Nothing was changed.")
    if isinstance(given, AgentWeights):
        if _shapes(given.normalizers) != _shapes(AgentWeights(policy).normalizers):
            raise InputError("These weights come from an agent that standardises its observations differently.")
        if given.layers not in (None, _layers(policy)):
            warnings.warn(
                f"These weights come from hidden layers with {given.layers}, but this agent's have {_layers(policy)}, "
                "so it will not act or learn as that one did. Give it the same settings, or use ACKTR.load.",
                stacklevel=5,
            )
        for name, state in given.normalizers.items():
            normalizers[name].set_state(state)
    elif any(not moments.count for moments in normalizers.values()):
        warnings.warn(
            "These weights came without their agent's observation statistics, and this agent has none yet, so it will "
            "not act as that one did. Pass the very list that get_weights returned, or use ACKTR.load.",
            stacklevel=5,
        )
    policy.weights.write(weights)


def _layers(policy: Policy) -> str:
    """Describe what the weights' shapes do not show of the hidden layers."""
    return " and ".join(
        f"activation={trunk.activation}, normalize_layers={trunk.normalize_layers} in the {spec.name} network"
        for spec in policy.specs
        if (trunk := spec.trunk or spec.joining)
    )


def _shapes(normalizers: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, tuple[int, ...]]:
    return {name: state["mean"].shape for name, state in normalizers.items()}


def made_adaptable(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a saved state whose normalisers soon give way to a new task's numbers."""
    counts = [name for name in state if name.startswith(("observations/", "returns/")) and name.endswith("/count")]
    return {**state, **{name: np.minimum(state[name], _OLD_COUNT) for name in counts}}


def restore_exploration(policy: Policy, initial_log_std: float) -> None:
    """Put σ back to its first value, and flatten the choices' probabilities. The most likely action stays the same."""
    network, codec = policy.networks[0], policy.actions
    assert network.policy_head is not None
    if network.log_std is not None:
        network.log_std.assign(np.full(codec.num_reals, initial_log_std, np.float32))
    shares = np.ones(network.policy_head.units, np.float32)
    shares[codec.num_outputs :] = 0  # the outputs for a squashed policy's σ
    outputs = _probed(policy)
    for columns in codec.logit_columns:
        shares[columns] = _LOGIT_SPREAD / max(outputs[:, columns].std(1).mean(), _LOGIT_SPREAD)
    for variable in network.policy_head.weights:
        variable.assign(variable.numpy() * shares)


def _probed(policy: Policy) -> np.ndarray:
    """Return the actor's outputs for inputs of the usual scale, since no observation is at hand."""
    rng, codec = np.random.default_rng(0), policy.observations
    inputs: list[np.ndarray] = [rng.standard_normal((_PROBES, codec.features), np.float32)] if codec.features else []
    for part in codec.images:
        shape = (_PROBES, *part.shape)
        inputs.append(
            rng.integers(256, size=shape, dtype=np.uint8) if part.is_pixels else rng.standard_normal(shape, np.float32)
        )
    return policy.snapshot().act(inputs, policy.initial_state(_PROBES))[0].outputs
