"""The actor and the critic, with the encodings on either side of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import Space

from acktr.compute.background import JobQueue
from acktr.compute.variables import backing
from acktr.compute.weights import Weights
from acktr.config.memory import check_memory
from acktr.config.settings import Settings, network_settings
from acktr.envs.masks import find_mask, flat_mask
from acktr.envs.normalization import Total
from acktr.envs.spaces import first_not_finite, row
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from acktr.policies.centering import PixelScaling
from acktr.policies.inference import NumpyInference, inference_for, input_specs
from acktr.policies.network import Heads, Network
from acktr.policies.observations import ObservationCodec
from acktr.policies.trunks import BuiltInTrunk, CustomTrunk, custom_models, seeded_initializers


class Policy:
    """`networks` is [shared] or [actor, critic]. A recurrent state is theirs side by side, [N, state_size]."""

    def __init__(self, observation_space: Space, action_space: Space, settings: Settings, network: Any = None) -> None:
        self.observations = ObservationCodec(observation_space, settings.normalize_observations, settings.center_pixels)
        self.actions = ActionCodec(action_space)
        check_memory(settings, self.observations.features, self.observations.pixels, self.actions.num_outputs)
        self.scaling = PixelScaling(self.observations.images)
        rng = np.random.default_rng([settings.seed, 0])
        names = ["shared"] if settings.shared_trunk else ["actor", "critic"]
        example = [tf.zeros([1, *spec.shape[1:]], spec.dtype) for spec in input_specs(self.observations)]
        self.has_extra_inputs = settings.critic_extra_inputs
        if self.has_extra_inputs and (network is not None or self.observations.images or settings.lstm_size):
            raise InputError(
                "critic_extra_inputs needs the built-in dense network, with no images or LSTM. Turn it off."
            )
        self.networks, self._inference = [], []
        self._critic_queue = JobQueue("acktr-critic")
        self._critic_work: Future[None] | None = None
        with seeded_initializers(rng):
            self.custom_models = [] if network is None else custom_models(network, len(names))
            trunks = [CustomTrunk(self.observations, self.scaling, model) for model in self.custom_models]
            for index, name in enumerate(names):
                own = network_settings(settings, name)
                trunk = trunks[index] if trunks else BuiltInTrunk(self.observations, self.scaling, own, rng, name)
                built = Network(name, trunk, self.actions, own, rng)
                if name == "critic" and self.has_extra_inputs:
                    example = [tf.pad(example[0], [[0, 0], [0, self.actions.num_outputs + self.actions.num_reals + 2]])]
                built.step(example, tf.zeros([1, built.state_size]))  # creates the weights
                self.networks.append(built)
                self._inference.append(inference_for(built, self.observations, own.activation))
        if len({id(variable) for variable in self.variables}) < len(self.variables):
            raise InputError(
                "The actor and the critic share weights. Make a new model in each call, or set shared_trunk."
            )
        self.state_size = sum(network.state_size for network in self.networks)
        self.actor_weights = Weights(self.networks[0].trainable_variables)
        self.uses_masks = False  # whether it has been trained with action masks
        self.sync()

    @property
    def variables(self) -> list[Any]:
        self.wait_for_critic()
        return [variable for network in self.networks for variable in network.variables]

    @property
    def acts_without_critic(self) -> bool:
        """Whether the critic is a dense network on the host, and shares no variable with the rest."""
        on_host = "CPU" in backing(self.networks[-1].variables[0]).device
        return len(self.networks) == 2 and isinstance(self._inference[-1], NumpyInference) and on_host

    def change_critic_in_background(self, change: Callable[[], object]) -> None:
        """Run `change` in a thread. Whatever reads the critic waits for it, so no result depends on its timing."""

        def job() -> None:
            with tf.device("CPU"):  # the caller's device scope does not reach this thread
                change()
                self._inference[-1].sync()

        self._critic_work = self._critic_queue.submit(job)

    def wait_for_critic(self) -> None:
        if self._critic_work is not None and (error := self._critic_work.exception()) is not None:
            self._critic_work = None  # raised once, so that the agent can still be saved
            raise error

    def close(self) -> None:
        self._critic_queue.close()

    def sync(self, *, actor_only: bool = False) -> None:
        """Bring the host's copies up to date. Call it whenever the variables have changed."""
        self.wait_for_critic()
        for inference in self._inference[: 1 if actor_only else None]:
            inference.sync()
        self.log_std = self._inference[0].log_std

    def observe(self, arrays: Sequence[np.ndarray], valid: np.ndarray, total: Total) -> None:
        """Let the normalisers learn from the valid rows."""
        self.observations.observe(arrays, valid, total)
        self.scaling.sync()

    def initial_state(self, size: int) -> np.ndarray | None:
        return np.zeros((size, self.state_size), np.float32) if self.state_size else None

    def split_state(self, state: Any) -> list[Any]:
        """Return each network's share of the last axis."""
        size = self.networks[0].state_size
        return [None if state is None else state[..., i * size : (i + 1) * size] for i in range(len(self.networks))]

    def act(self, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> tuple[Heads, np.ndarray | None]:
        """Run the actor on encoded observations. The values are None if they can wait and cost extra now."""
        if state is None:
            return self._inference[0](inputs, None)
        results = [run(inputs, part) for run, part in zip(self._inference, self.split_state(state), strict=True)]
        return Heads(results[0][0].outputs, results[-1][0].values), np.concatenate([part for _, part in results], 1)

    def values(self, inputs: Sequence[np.ndarray], state: np.ndarray | None, episode_steps: Any = None) -> np.ndarray:
        self.wait_for_critic()
        return self._inference[-1](self.critic_inputs(inputs, episode_steps), self.split_state(state)[-1])[0].values

    def critic_inputs(self, inputs: Sequence[np.ndarray], episode_steps: np.ndarray | None) -> list[np.ndarray]:
        """Return the actor's inputs. The paper's critic also gets its outputs, σ, the episode's step ÷ 10, and a 1."""
        if not self.has_extra_inputs:
            return list(inputs)
        assert episode_steps is not None
        ones = np.ones((len(inputs[0]), 1))
        extras = self.act(inputs, None)[0].outputs, ones * np.exp(self.log_std), episode_steps.reshape(-1, 1) / 10, ones
        return [np.concatenate([*inputs, *extras], 1, dtype=np.float32)]

    def decide(
        self, observation: Any, state: Any, episode_start: Any, mask: Any, rng: np.random.Generator | None
    ) -> tuple[Any, np.ndarray | None]:
        """Return the action for one raw observation, or the actions for a batch, and the new state."""
        arrays, leading = self.observations.split(observation)
        size = len(arrays[0])
        if len(leading) > 1:
            raise InputError(f"The observations have the leading axes {leading}. Give one, or a batch along one axis.")
        if first_not_finite(arrays) is not None:
            raise InputError("The observation holds NaN or an infinity.")
        mask = find_mask(observation, {}) if mask is None else flat_mask(mask)
        mask = None if mask is None else self.actions.check_masks(mask, size)
        if state is None or not self.state_size:
            state = self.initial_state(size)
        elif np.shape(state) != (size, self.state_size):
            raise InputError(f"state has shape {np.shape(state)}. Pass what `predict` last returned for these {size}.")
        elif episode_start is not None:
            state = state * ~np.reshape(episode_start, (-1, 1)).astype(bool)
        heads, state = self.act(
            self.observations.encode(arrays), None if state is None else np.asarray(state, np.float32)
        )
        actions = self.actions.sample(heads.outputs, self.log_std, mask, rng)
        return (actions if leading else row(self.actions.space, actions, 0)), state
