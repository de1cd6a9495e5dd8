"""Soft actor-critic with K-FAC. Each batch goes into the replay buffer, and earns gradient steps on its samples."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.algorithms.base import Algorithm, Background, Metrics
from acktr.algorithms.losses import LossOutput, NormalHead
from acktr.algorithms.optimizers import build_optimizer, fresh_share
from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, prefixed, section, together
from acktr.compute.step_loop import StepLoop, Turn, row_of
from acktr.compute.xla import Accelerated
from acktr.config.settings import Settings
from acktr.data.batch import Batch
from acktr.data.minibatch import Minibatch
from acktr.data.replay_buffer import ReplayBuffer
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from acktr.policies.actor_critic import ActorCritic, Query
from acktr.policies.distributions import LOG_ROOT_TWO_PI, squashed_parameters, squashed_sample
from acktr.policies.networks import NetworkSpec
from acktr.policies.observations import ObservationCodec

_FIRST_TEMPERATURE, _TEMPERATURES = 0.01, (1e-7, 1e3)  # the entropy bonus's weight, and its limits
_TEMPERATURE_RATE = 0.005  # the change of its logarithm at each step, for each nat that an action's entropy is off
_MOST_STEPS_TOGETHER = 8  # of the critic, whose targets come from the same weights
_LEAST_REMAINING = 0.1  # both networks' steps keep a tenth of their length to the end
_NO_METRICS = Metrics(**{each.name: math.nan for each in fields(Metrics)} | {"wait_seconds": 0.0})

Group = tuple[Minibatch, tf.Tensor, tf.Tensor]  # several steps' minibatches and noise, stacked, and the temperature


class SoftActorCritic(Algorithm):
    """A squashed normal actor, and one Q critic or two. The target weights are tensors, and so cost nothing to undo."""

    replay_buffer: ReplayBuffer

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, network: Any, settings: Settings, replicas: Replicas
    ) -> None:
        super().__init__(settings, replicas)
        s, size = settings, actions.num_continuous
        _check_supported(s, actions, replicas)
        self._head = NormalHead()
        critic = NetworkSpec.for_critic(s, value_outputs=self._head.width, extra_features=size)
        specs = [NetworkSpec.for_actor(s, policy_outputs=2 * size, squashed=True), critic]
        specs += [replace(critic, name="twin")] * s.twin_critic
        self.policy = ActorCritic(observations, actions, specs, s.seed, network)
        self._actor, *self._critics = self.policy.networks
        self._critic_variables = [variable for each in self._critics for variable in each.trainable_variables]
        self._target_weights = [tf.convert_to_tensor(variable) for variable in self._critic_variables]
        self._build_optimizers()
        self._targets = Accelerated(self._trace_targets)
        self._temperature = _FIRST_TEMPERATURE

        leaves = [part.space for part in observations.parts]
        self.replay_buffer = ReplayBuffer(s.memory_size, leaves, {"action": ((size,), "f4")})
        self.is_warm, self._metrics = False, _NO_METRICS
        self._credit = 0.0  # gradient steps that the steps so far have earned, and that are not yet taken
        self._steps_together = min(max(round(s.batch_size / s.steps_per_update), 1), _MOST_STEPS_TOGETHER)
        # Centred images are part of the networks, and change while the environments step.
        self._in_background = s.async_critic and self.policy.is_on_cpu and not self.policy.scaling.weights

    def _learn(self, batch: Batch, count: int, overlap: bool) -> tuple[Metrics, Background]:
        """With `overlap`, the metrics are those of the gradient steps taken during the last rollout."""
        if batch.rollout is not None:
            raise InputError("Learning from replay needs next_observations in the batch, and no on-policy rollout.")
        s, buffer = self.settings, self.replay_buffer
        actions = self._encode(batch, count)[0].actions
        assert actions is not None
        seen, following = (self._leaves(batch, name) for name in ("observations", "next_observations"))
        buffer.add(batch, seen, following, self._observe_rewards(batch), {"action": actions["continuous"]})
        self.is_warm = self.is_warm or buffer.steps >= s.effective_warmup_steps
        self._credit += count / s.steps_per_update if self.is_warm else 0

        # In whole groups, so that the targets' call is traced for one shape.
        steps = int(self._credit) // self._steps_together * self._steps_together
        self._credit -= steps
        if not steps:
            return _NO_METRICS, None
        train = functools.partial(self._train, steps, np.random.default_rng([s.seed, buffer.count]))
        if overlap and self._in_background:
            return self._metrics, train
        train()
        return self._metrics, None

    def _train(self, steps: int, rng: np.random.Generator) -> None:
        s, critic_reports, actor_reports = self.settings, list[kfac.StepReport](), list[kfac.StepReport]()
        if s.head_start and not self._critic_steps():
            # A new critic looks few steps ahead. An actor that follows it may dive, and then learn to lie there.
            for _ in range(int(s.effective_warmup_steps / s.steps_per_update) // self._steps_together):
                self._gradient_steps(rng, trains_actor=False)
        for _ in range(steps // self._steps_together):
            critic, actor = self._gradient_steps(rng, trains_actor=True)
            critic_reports, actor_reports = critic_reports + critic, actor_reports + actor
        self.policy.sync_network(0)
        self._metrics = _metrics(actor_reports, critic_reports, fresh_share(s))

    def _gradient_steps(self, rng: np.random.Generator, trains_actor: bool) -> list[list[kfac.StepReport]]:
        """Take a group of the critic's steps, and the actor's after every `actor_period`. Return their reports."""
        s, encode, steps = self.settings, self.policy.observations.encode, self._steps_together
        sample = self.replay_buffer.sample(steps * s.replay_examples, s.return_steps, rng, s.recency)
        actions, rewards = sample.actions["action"], self._reward_scaler.scale(sample.rewards)
        planned = self.schedule.planned / s.steps_per_update
        self._target_weights, group = self._targets(
            self._critic_steps(),
            planned,
            self._target_weights,
            encode(sample.observations),
            actions,
            (rewards @ s.gamma ** np.arange(s.return_steps)).astype(np.float32),
            (s.gamma**sample.lengths * ~sample.terminated).astype(np.float32),
            encode(sample.next_observations),
            rng.standard_normal((len(actions), 2, actions.shape[1]), np.float32),
            np.array(self._temperature, np.float32),
        )
        takes = np.ones((steps, 2), bool)
        takes[:, 1] = trains_actor & ((self._critic_steps() + 1 + np.arange(steps)) % s.actor_period == 0)
        critic_reports, actor_reports = self._step_loop(group, takes, planned=planned)
        for report in actor_reports:
            if not report.skipped:
                self._adapt_temperature(float(report.aux["entropy"]) / self.policy.actions.num_continuous)
        return [critic_reports, actor_reports]

    def _trace_targets(
        self,
        target_weights: list[tf.Tensor],
        inputs: list[tf.Tensor],
        actions: tf.Tensor,
        rewards: tf.Tensor,
        discounts: tf.Tensor,
        next_inputs: list[tf.Tensor],
        noise: tf.Tensor,
        temperature: tf.Tensor,
    ) -> Any:
        """Move the target weights on. The target is R + discount × (Q(s′, a′) − temperature × log π(a′)), a′ from π."""
        s, steps = self.settings, self._steps_together
        for network in self.policy.networks:  # here, since a call of its own would cost more than the arithmetic
            network.renormalize()
        share = 1 - (1 - s.target_rate) ** steps
        pairs = zip(target_weights, self._critic_variables, strict=True)
        target_weights = [old + share * (new - old) for old, new in pairs]
        outputs = self._actor.step(next_inputs, None)[0].outputs
        next_actions, log_probs = squashed_sample(*squashed_parameters(outputs, tf.sigmoid), noise[:, 0])
        with keras.StatelessScope(list(zip(self._critic_variables, target_weights, strict=True))):
            soft_values = self._q(next_inputs, next_actions, s.caution * s.caution_in_targets) - temperature * log_probs
        minibatch = Minibatch(inputs, actions={"continuous": actions}, returns=rewards + discounts * soft_values)
        by_step = functools.partial(_by_step, steps)
        return target_weights, (minibatch.map(by_step), by_step(noise[:, 1]), temperature)

    def _critic_loss(self, minibatch: Minibatch) -> LossOutput:
        assert minibatch.actions is not None
        output = self._head.loss(self._critic_outputs(minibatch.inputs, minibatch.actions["continuous"]), minibatch)
        return output.penalized([penalty for network in self._critics for penalty in network.penalties()])

    def _actor_loss(self, inputs: list[tf.Tensor], noise: tf.Tensor, temperature: tf.Tensor) -> LossOutput:
        """mean(temperature × log π(a) − Q(a)) for a from π. The squash changes no KL, so the Fisher is a normal's."""
        mean, log_std = squashed_parameters(self._actor.step(inputs, None)[0].outputs, tf.sigmoid)
        actions, log_probs = squashed_sample(mean, log_std, noise)
        entropy = -tf.reduce_mean(log_probs)
        loss = -tf.reduce_mean(self._q(inputs, actions, self.settings.caution)) - temperature * entropy
        output = LossOutput(loss, [kfac.Normal(mean, tf.exp(log_std))], {"entropy": entropy})
        return output.penalized(self._actor.penalties())

    def _adapt_temperature(self, entropy: float) -> None:
        """Aim at the entropy of a normal whose σ falls linearly over the training budget."""
        first, last = self.settings.target_std, self.settings.final_target_std
        wanted = math.log(last + (first - last) * self.schedule.remaining) + LOG_ROOT_TWO_PI + 0.5
        change = math.exp(_TEMPERATURE_RATE * self.schedule.ease * min(max(wanted - entropy, -1), 1))
        self._temperature = min(max(self._temperature * change, _TEMPERATURES[0]), _TEMPERATURES[1])

    def _q(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor, caution: float) -> tf.Tensor:
        """Return the critics' mean cautious value. `pessimism` moves that of twins towards the lower."""
        outputs, pessimism = self._critic_outputs(inputs, actions), self.settings.pessimism
        value = tf.reduce_mean(self._head.value(outputs, caution), 1)
        if len(self._critics) == 1 or not pessimism:
            return value
        means = self._head.value(outputs)
        return value - pessimism * tf.abs(means[:, 0] - means[:, 1]) / 2

    def _critic_outputs(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor) -> tf.Tensor:
        """Return [examples, critics, the head's width]."""
        has_vector = bool(self.policy.observations.features)
        joined = [tf.concat([*inputs[:has_vector], actions], 1), *inputs[has_vector:]]
        return tf.stack([network.step(joined, None)[0].values for network in self._critics], 1)

    def values(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        """The critics' mean, with no caution, for the given actions or else the most likely ones."""
        policy = self.policy
        taken = (
            actions["continuous"]
            if actions
            else policy.most_likely(policy.snapshot().act(query.inputs, None)[0].outputs)
        )
        outputs = self._critic_outputs([tf.constant(array) for array in query.inputs], tf.constant(taken))
        return tf.reduce_mean(self._head.value(outputs), 1).numpy() * (self._reward_scaler.deviation or 1)

    # Construction and saved state

    def _build_optimizers(self) -> None:
        s = self.settings
        build = functools.partial(
            build_optimizer,
            schedule=self.schedule,
            least_remaining=_LEAST_REMAINING,
            stats_period=s.replay_stats_period,
            damping_mode="exact" if s.eigenvalue_correction else "factored",  # corrected ones have no factors to damp
        )
        critic = replace(
            s,
            optimizer=s.optimizer if s.critic_optimizer == "same" else s.critic_optimizer,
            learning_rate=s.critic_learning_rate,
            max_kl=s.critic_max_kl,
            damping=s.critic_damping,
        )
        self.optimizers = {
            "actor": build(self._actor_loss, self.policy, [self._actor], s),
            "critic": build(self._critic_loss, self.policy, self._critics, critic),
        }
        self._step_loop = StepLoop(
            Turn(self.optimizers["critic"], _critic_arguments), Turn(self.optimizers["actor"], _actor_arguments)
        )

    def _critic_steps(self) -> int:
        return self.optimizers["critic"].steps + self.optimizers["critic"].skipped_steps

    def _networks_changed(self) -> None:
        self._target_weights = [tf.convert_to_tensor(variable) for variable in self._critic_variables]
        super()._networks_changed()

    def restore_point(self) -> Undo:
        return together(super().restore_point(), self.replay_buffer.restore_point())

    def get_state(self) -> dict[str, np.ndarray]:
        state = super().get_state()
        state |= prefixed("replay", {"temperature": self._temperature, "credit": self._credit})
        state |= prefixed("target_weights", {str(index): tensor for index, tensor in enumerate(self._target_weights)})
        return state | prefixed("memory", self.replay_buffer.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self._temperature, self._credit = float(state["replay/temperature"]), float(state["replay/credit"])
        self._target_weights = [tf.constant(state[f"target_weights/{i}"]) for i in range(len(self._critic_variables))]
        self.replay_buffer.set_state(section("memory", state))
        self.is_warm = False


def _by_step(steps: int, tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [steps, -1, *tensor.shape[1:]])


def _critic_arguments(group: Group, step: Any) -> tuple[Minibatch]:
    return (row_of(group[0], step),)


def _actor_arguments(group: Group, step: Any) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
    minibatches, noise, temperature = group
    return *row_of((minibatches.inputs, noise), step), temperature


def _check_supported(s: Settings, actions: ActionCodec, replicas: Replicas) -> None:
    problems = {
        "actions that are all continuous and bounded": actions.options or not actions.bounded.all(),
        "a network with no LSTM. Set lstm_size to 0": s.lstm_size,
        "an actor and a critic that are apart. Turn shared_trunk off": s.shared_trunk,
        "a single device, with no tf.distribute strategy": replicas.strategy is not None,
        f"a memory_size of at least warmup_steps ({s.warmup_steps:,})": s.memory_size < s.warmup_steps,
    }
    for needed, is_missing in problems.items():
        if is_missing:
            raise InputError(f"Learning from replay needs {needed}. The on-policy presets have no such limit.")


def _metrics(actor: list[kfac.StepReport], critic: list[kfac.StepReport], fresh: float) -> Metrics:
    def mean(values: list[float]) -> float:
        return sum(values) / len(values) if values else math.nan

    return Metrics(
        policy_loss=mean([step.loss for step in actor]),
        value_loss=mean([float(step.aux["value_loss"]) for step in critic]),
        entropy=mean([float(step.aux["entropy"]) for step in actor]),
        predicted_kl=mean([step.kl for step in actor]) / fresh**2,
        measured_kl=math.nan,
        clip_factor=mean([step.clip for step in actor]),
        learning_rate=mean([step.learning_rate for step in actor]) / fresh,
        explained_variance=math.nan,
        wait_seconds=sum(step.wait_seconds for step in actor + critic),
    )
