"""An agent's networks, with the encodings on either side of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr.compute.undo import Undo, remember
from acktr.compute.weights import Weights
from acktr.config.specs import NetworkSpec
from acktr.envs.spaces import first_not_finite, row
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from acktr.policies.centering import PixelScaling
from acktr.policies.custom import copy_frozen, custom_models, seeded_initializers
from acktr.policies.inference import Frozen, Inference, inference_for, input_specs
from acktr.policies.layers import hidden_layers
from acktr.policies.network import Network
from acktr.policies.observations import ObservationCodec
from acktr.policies.snapshot import Snapshot, frozen_codec, split_state
from acktr.policies.squashed import SquashedSnapshot
from acktr.policies.trunks import BuiltInTrunk, CustomTrunk


class Blueprint(NamedTuple):
    """A network to build."""

    spec: NetworkSpec
    extra_features: int = 0  # that it takes after the observation's
    squashed: bool = False  # whether its policy is that of `squashed.py`


class Policy:
    """`networks` start with the actor's. Call `sync` whenever their variables or the normalisers have changed."""

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        blueprints: Sequence[Blueprint],
        seed: int,
        custom: Any = None,
    ) -> None:
        self.observations, self.actions, self.scaling = observations, actions, PixelScaling(observations.images)
        self.specs, self.is_squashed = [blueprint.spec for blueprint in blueprints], blueprints[0].squashed
        self.networks: list[Network] = []
        self.inference: list[Inference] = []
        rng = np.random.default_rng([seed, 0])
        with seeded_initializers(rng):
            self.custom_models = [] if custom is None else custom_models(custom, len(blueprints))
            for blueprint in blueprints:
                self._add(blueprint, rng)
        for clone in self.custom_models[1:] if isinstance(custom, keras.Layer) else ():
            copy_frozen(custom, clone)
        self.variables = [variable for network in self.networks for variable in network.variables]
        trainable = [id(variable) for variable in self.variables if variable.trainable]
        if len(set(trainable)) < len(trainable):
            raise InputError(
                "The actor and the critic share weights. Make a new model in each call, or set shared_trunk."
            )
        self.weights = Weights(self.variables)
        self.state_size = sum(network.state_size for network in self.networks)
        self.uses_masks = False  # whether it has been trained with action masks
        self.sync()

    def sync(self) -> None:
        self.scaling.sync()
        self._frozen: list[Frozen] = [inference.freeze() for inference in self.inference]

    def sync_normalizers(self) -> None:
        """`sync`, when only they have changed. Those of centred images are part of the networks."""
        if self.scaling.weights:
            self.sync()

    def sync_network(self, index: int) -> None:
        """`sync`, when only one network has changed."""
        self._frozen = [self.inference[i].freeze() if i == index else old for i, old in enumerate(self._frozen)]

    def snapshot(self) -> Snapshot:
        if self.custom_models:  # their owner can change them at any time
            self._frozen = [inference.freeze() for inference in self.inference]
        kind = SquashedSnapshot if self.is_squashed else Snapshot
        return kind(frozen_codec(self.observations), self.actions, self._frozen)

    def restore_point(self) -> Undo:
        weights, put_back = self.weights.read(), remember(self, *self.observations.normalizers.values())

        def undo() -> None:
            put_back()
            self.weights.write(weights)
            self.sync()

        return undo

    def initial_state(self, size: int) -> np.ndarray | None:
        return np.zeros((size, self.state_size), np.float32) if self.state_size else None

    def split_state(self, state: Any) -> list[Any]:
        return split_state(state, len(self.networks))

    def values(self, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> np.ndarray:
        """Run the last network, which has the value head."""
        return self.snapshot().networks[-1].run(inputs, self.split_state(state)[-1])[0].values

    def most_likely(self, outputs: tf.Tensor) -> tf.Tensor:
        """Return the actor's outputs as the logits and the real numbers that deterministic play decodes."""
        return tf.tanh(outputs[:, : self.actions.num_reals]) if self.is_squashed else outputs

    def decide(
        self, observation: Any, state: Any, episode_start: Any, mask: Any, rng: np.random.Generator | None
    ) -> tuple[Any, np.ndarray | None]:
        """Return the action for one raw observation, or the actions for a batch, and the new state."""
        query, snapshot = self.query(observation, state, episode_start, mask), self.snapshot()
        heads, state = snapshot.act(query.inputs, query.state)
        actions = snapshot.choose(heads.outputs, query.masks, rng)
        return (actions if query.is_batch else row(self.actions.space, actions, 0)), state

    def query(self, observation: Any, state: Any, episode_start: Any, mask: Any) -> "Query":
        """Check and encode what a user asks about."""
        arrays, leading = self.observations.split(observation)
        size = len(arrays[0])
        if len(leading) > 1:
            raise InputError(f"The observations have the leading axes {leading}. Give one, or a batch along one axis.")
        if first_not_finite(arrays) is not None:
            raise InputError("The observation holds NaN or an infinity.")
        mask = self._read_masks(observation, mask, leading, None, "action_mask")
        if state is None or not self.state_size:
            state = self.initial_state(size)
        elif np.shape(state) != (size, self.state_size):
            raise InputError(f"state has shape {np.shape(state)}. Pass what `predict` last returned for these {size}.")
        else:
            kept = True if episode_start is None else ~np.reshape(episode_start, (-1, 1)).astype(bool)
            state = np.asarray(state, np.float32) * kept
        return Query(self.observations.encode(arrays), state, mask, bool(leading))

    def taken(
        self, observations: Any, actions: Any, masks: Any, leading: tuple[int, ...], valid: np.ndarray | None = None
    ) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Check and encode actions to learn from, and their masks. `leading` is [examples], or a `Batch`'s [T, N]."""
        self.actions.check(actions, leading, valid)
        encoded = self.actions.encode(actions, math.prod(leading))
        masks = self._read_masks(observations, masks, leading, valid, "action_masks" if leading[1:] else "action_mask")
        if masks is not None and (forbidden := self.actions.forbidden(encoded["choices"], masks)).any():
            first = np.argwhere(forbidden.reshape(leading))[0].tolist()
            raise InputError(f"actions{first} is one that its mask forbids. Give the mask under which it was chosen.")
        return encoded, masks

    def _read_masks(
        self, observations: Any, given: Any, leading: tuple[int, ...], valid: np.ndarray | None, keyword: str
    ) -> np.ndarray | None:
        masks = self.actions.read_masks(observations, given, leading, valid)
        if masks is None and self.uses_masks:
            raise InputError(
                "This agent was trained with action masks, so it never learnt to avoid illegal actions. Pass "
                f"{keyword}=, which is often info['action_mask'], or {keyword}=True to allow every action."
            )
        return masks

    def _add(self, blueprint: Blueprint, rng: np.random.Generator) -> None:
        codec, spec = self.observations, blueprint.spec
        trunk: BuiltInTrunk | CustomTrunk
        if spec.trunk is None:
            joining = hidden_layers(spec.joining, spec.initializer, rng, spec.name) if spec.joining else []
            model = self.custom_models[len(self.networks)]
            trunk = CustomTrunk(codec, self.scaling, model, blueprint.extra_features, joining)
        else:
            trunk = BuiltInTrunk(codec, self.scaling, spec, rng)
        network = Network(spec, trunk, rng, self.actions.num_outputs * (1 + blueprint.squashed), self.actions.num_reals)
        inputs = input_specs(codec, blueprint.extra_features)
        example = [tf.zeros([1, *each.shape[1:]], each.dtype) for each in inputs]
        network.step(example, tf.zeros([1, network.state_size]))  # creates the weights
        network.constrain()
        self.networks.append(network)
        self.inference.append(inference_for(network, self.scaling, inputs))


class Query(NamedTuple):
    inputs: list[np.ndarray]
    state: np.ndarray | None
    masks: np.ndarray | None
    is_batch: bool
