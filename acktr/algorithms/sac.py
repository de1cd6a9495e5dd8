"""Soft actor-critic with K-FAC. Each batch goes into the replay buffer, and earns gradient steps on its samples."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.algorithms.base import Algorithm, Background, Metrics
from acktr.algorithms.dynamics import DynamicsHead, novelty
from acktr.algorithms.losses import CategoricalHead, LossOutput, NormalHead
from acktr.algorithms.optimizers import build_optimizer, fresh_share
from acktr.algorithms.q_actions import action_columns, action_layout, critic_inputs, draw_noise, masks_of, values_under
from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, prefixed, section, together
from acktr.compute.step_loop import StepLoop, Turn, row_of
from acktr.compute.xla import Accelerated
from acktr.config.settings import Pace, Settings
from acktr.data.batch import Batch
from acktr.data.datasets import Recorded
from acktr.data.hindsight import Hindsight, info_columns
from acktr.data.minibatch import Minibatch
from acktr.data.normalizers import RewardScaler
from acktr.data.replay_buffer import ReplayBuffer
from acktr.data.sampler import sample_minibatches
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from acktr.policies.actor_critic import ActorCritic, Query
from acktr.policies.distributions import LOG_ROOT_TWO_PI, SquashedDistribution
from acktr.policies.networks import NetworkSpec
from acktr.policies.observations import ObservationCodec

_FIRST_TEMPERATURE, _TEMPERATURES = 0.01, (1e-7, 1e3)  # the entropy bonus's weight, and its limits
_SAVED_TEMPERATURES = ("temperature", "discrete_temperature")
_TEMPERATURE_RATE = 0.005  # the change of its logarithm at each step, for each nat that an action's entropy is off
_MOST_STEPS_TOGETHER = 8  # of the critic, whose targets come from the same weights
_REACH = 0.8  # the share of the atoms' range that the largest return so far takes
_LEAST_REMAINING = 0.1  # both networks' steps keep a tenth of their length to the end
_NO_METRICS = Metrics(**{each.name: math.nan for each in fields(Metrics)} | {"wait_seconds": 0.0})


class Exploration(NamedTuple):
    """The first two have two numbers each: for the continuous actions, and for the discrete."""

    temperatures: Any
    wanted: Any  # the entropy aimed at: in nats, and as a share of the most
    curiosity: Any  # the weight of novelty


class Group(NamedTuple):
    """What several gradient steps need. The minibatches and the noise are stacked by step."""

    minibatches: Minibatch
    outcomes: tf.Tensor | None  # the targets of the dynamics head
    noise: list[tf.Tensor]
    exploration: Exploration
    pessimism: tf.Tensor


class SoftActorCritic(Algorithm):
    """An actor, and one Q critic or two. The target weights are tensors, and so cost nothing to undo."""

    replay_buffer: ReplayBuffer
    recorded: ReplayBuffer | None = None  # these two are given before the first update, if the settings ask for them
    hindsight: Hindsight | None = None

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, network: Any, settings: Settings, replicas: Replicas
    ) -> None:
        super().__init__(settings, replicas)
        s, size = settings, actions.num_outputs
        _check_supported(s, actions, replicas)
        self._head = CategoricalHead(s.critic_atoms) if s.critic_atoms else NormalHead()
        if s.critic_atoms:
            self._reward_scaler = RewardScaler(s.gamma, _REACH * CategoricalHead.LIMIT)
        self._dynamics = DynamicsHead(observations.features, s.dynamics_coef if actions.num_continuous else 0)
        critic = NetworkSpec.for_critic(s, value_outputs=self._head.width + self._dynamics.width, extra_features=size)
        specs = [NetworkSpec.for_actor(s, policy_outputs=size + actions.num_continuous, squashed=True), critic]
        specs += [replace(critic, name="twin")] * s.twin_critic
        self.policy = ActorCritic(observations, actions, specs, s.seed, network)
        self._actor, *self._critics = self.policy.networks
        self._critic_variables = [variable for each in self._critics for variable in each.trainable_variables]
        self._target_weights = [tf.convert_to_tensor(variable) for variable in self._critic_variables]
        self._build_optimizers()
        self._targets = Accelerated(self._trace_targets, safe_ops={"UnsortedSegmentSum"})
        self._temperatures = np.full(2, _FIRST_TEMPERATURE)
        self._has_terminated = False  # whether any episode has

        self.replay_buffer = self._new_buffer(s.memory_size)
        self._data_digest = 0  # of the recorded steps that the normalisers have learnt from
        self.is_warm, self._metrics = False, _NO_METRICS
        self._credit = 0.0  # gradient steps that the steps so far have earned, and that are not yet taken
        # Centred images are part of the networks, and change while the environments step.
        self._in_background = s.async_critic and self.policy.is_on_cpu and not self.policy.scaling.weights

    def _learn(self, batch: Batch, count: int, overlap: bool) -> tuple[Metrics, Background]:
        """With `overlap`, the metrics are those of the gradient steps taken during the last rollout."""
        if batch.rollout is not None:
            raise InputError("Learning from replay needs next_observations in the batch, and no on-policy rollout.")
        s, buffer, pace = self.settings, self.replay_buffer, self._pace
        self._reward_scaler.gamma = s.gamma_after(self._critic_steps())
        self._add(buffer, batch, count)
        self.is_warm = self.is_warm or bool(s.data and not s.warmup_steps) or buffer.steps >= pace.warmup_steps
        self._credit += count / pace.steps_per_update if self.is_warm else 0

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

    def record(self, data: Recorded) -> None:
        """Fill a second buffer, whole or not at all. The normalisers learn from these steps only the first time."""
        self.wait()
        buffer, undo = self._new_buffer(data.entries), self.restore_point()
        try:
            for number, episode in enumerate(data.episodes()):
                try:
                    self._add(buffer, episode, episode.rewards.size)
                except InputError as error:
                    raise InputError(f"In episode {number} of {data.name}: {error}") from None
        except BaseException:
            undo()
            raise
        if buffer.digest == self._data_digest:
            undo()
        self.recorded, self._data_digest = buffer, buffer.digest
        self.policy.sync()

    def _add(self, buffer: ReplayBuffer, batch: Batch, count: int) -> None:
        columns = action_columns(self.policy.actions, self._encode(batch, count)[0])
        seen, following = (self._leaves(batch, name) for name in ("observations", "next_observations"))
        if self.hindsight:
            columns |= info_columns(batch)
            self.hindsight.check(batch, columns, seen, following)
            goal, reached = self.policy.observations.parts[self.hindsight.desired], following[self.hindsight.achieved]
            if goal.moments:  # the goals that the environment sets may never vary where those that are reached do
                goal.moments.observe(goal.arrange(reached[batch.counted.ravel()]).reshape(-1, *goal.moments.mean.shape))
        buffer.add(batch, seen, following, self._observe_rewards(batch), columns)
        self._has_terminated |= bool((batch.terminated & batch.counted).any())

    def _train(self, steps: int, rng: np.random.Generator) -> None:
        s, critic_reports, actor_reports = self.settings, list[kfac.StepReport](), list[kfac.StepReport]()
        if s.head_start and not self._critic_steps():
            # A new critic looks few steps ahead. An actor that follows it may dive, and then learn to lie there.
            for _ in range(int(self._pace.warmup_steps / self._pace.steps_per_update) // self._steps_together):
                self._gradient_steps(rng, trains_actor=False)
        for _ in range(steps // self._steps_together):
            critic, actor = self._gradient_steps(rng, trains_actor=True)
            critic_reports, actor_reports = critic_reports + critic, actor_reports + actor
        self.policy.sync_network(0)
        self._metrics = _metrics(actor_reports, critic_reports, fresh_share(s))

    def _gradient_steps(self, rng: np.random.Generator, trains_actor: bool) -> list[list[kfac.StepReport]]:
        """Take a group of the critic's steps, and the actor's after every `actor_period`. Return their reports."""
        s, codec, steps = self.settings, self.policy.actions, self._steps_together
        size, encode = steps * s.replay_examples, self.policy.observations.encode
        buffers = self.replay_buffer, self.recorded
        sample = sample_minibatches(steps, buffers, self.hindsight, self._reward_scaler, s, rng)
        gamma = self._reward_scaler.gamma
        rewards = self._reward_scaler.scale(sample.rewards) @ gamma ** np.arange(s.return_steps)
        actions = {"joined": critic_inputs(codec, sample.actions)}
        planned = self.schedule.planned / self._pace.steps_per_update
        self._target_weights, group = self._targets(
            self._critic_steps(),
            planned,
            self._target_weights,
            Minibatch(encode(sample.observations), actions=actions, masks=masks_of(codec, sample.actions)),
            rewards.astype(np.float32),
            (gamma**sample.lengths * ~sample.terminated).astype(np.float32),
            Minibatch(encode(sample.next_observations), masks=masks_of(codec, sample.next_actions)),
            draw_noise(codec, rng, size),
            self._exploration(),
            np.array(s.pessimism * (self._has_terminated or not s.critic_atoms), np.float32),
        )
        takes = np.ones((steps, 2), bool)
        takes[:, 1] = trains_actor & ((self._critic_steps() + 1 + np.arange(steps)) % s.actor_period == 0)
        critic_reports, actor_reports = self._step_loop(group, takes, planned=planned)
        for report in actor_reports:
            if not report.skipped:
                self._adapt_temperatures(np.asarray(report.aux["entropy_gaps"], np.float64))
        return [critic_reports, actor_reports]

    def _trace_targets(
        self,
        target_weights: list[tf.Tensor],
        minibatch: Minibatch,
        rewards: tf.Tensor,
        discounts: tf.Tensor,
        reached: Minibatch,
        noise: list[tf.Tensor],
        exploration: Exploration,
        pessimism: tf.Tensor,
    ) -> tuple[list[tf.Tensor], Group]:
        """Move the target weights on. The target is R + discount × (Q(s′, a′) + a bonus), with a′ from π.

        The bonus is for entropy and for novelty, and counts from its mean. Otherwise it would pay merely to stay alive,
        and push the values off the atoms.
        """
        s, steps = self.settings, self._steps_together
        for network in self.policy.networks:  # here, since a call of its own would cost more than the arithmetic
            network.renormalize()
        share = 1 - (1 - s.target_rate) ** steps
        pairs = zip(target_weights, self._critic_variables, strict=True)
        target_weights = [old + share * (new - old) for old, new in pairs]
        pi = self._distribution(reached)
        next_actions, entropies = pi.sample(noise[0])
        with keras.StatelessScope(list(zip(self._critic_variables, target_weights, strict=True))):
            outputs, predictions = self._critic_outputs(reached.inputs, next_actions)
        weights = _critic_weights(self._head.value(outputs), pessimism)
        bonus = tf.reduce_sum(exploration.temperatures * (entropies - tf.reduce_mean(entropies, 0)), 1)
        if s.curiosity and s.twin_critic and self._dynamics.width:
            bonus += exploration.curiosity * (1 - discounts) * novelty(predictions)
        if caution := s.caution * s.caution_in_targets:
            bonus += tf.reduce_mean(self._head.value(outputs, caution) - self._head.value(outputs), 1)
        minibatch = minibatch._replace(
            returns=self._head.targets(outputs, weights, rewards + discounts * bonus, discounts)
        )
        by_step = functools.partial(_by_step, steps)
        outcomes = None
        if self._dynamics.width:
            outcomes = by_step(self._dynamics.targets(minibatch.inputs, reached.inputs, rewards))
        noise = list(map(by_step, noise[1:]))
        return target_weights, Group(minibatch.map(by_step), outcomes, noise, exploration, pessimism)

    def _critic_loss(self, minibatch: Minibatch, outcomes: tf.Tensor | None) -> LossOutput:
        assert minibatch.actions is not None
        outputs, predictions = self._critic_outputs(minibatch.inputs, minibatch.actions["joined"])
        output = self._head.loss(outputs, minibatch)
        if outcomes is not None:
            output = output.plus(self._dynamics.loss(predictions, outcomes))
        return output.penalized([penalty for network in self._critics for penalty in network.penalties()])

    def _actor_loss(
        self, minibatch: Minibatch, noise: list[tf.Tensor], exploration: Exploration, pessimism: tf.Tensor
    ) -> LossOutput:
        """−mean(Q(a) + temperature × entropy) for a from π."""
        pi = self._distribution(minibatch)
        actions, entropies = pi.sample(noise[0])
        q = functools.partial(self._q, minibatch.inputs, pessimism)
        values = values_under(pi, q, actions, *noise[1:]) if pi.logits else q(actions)
        loss = -tf.reduce_mean(values + tf.reduce_sum(exploration.temperatures * entropies, 1))
        wanted = exploration.wanted * [1.0, tf.reduce_mean(pi.most_discrete_entropy())]
        gaps = tf.reduce_mean(entropies, 0) - wanted
        metrics = {"entropy": tf.reduce_mean(tf.reduce_sum(entropies, 1)), "entropy_gaps": gaps}
        return LossOutput(loss, pi.curvature(), metrics).penalized(self._actor.penalties())

    def _exploration(self) -> Exploration:
        """The entropies aimed at fall linearly over the training budget: that of a normal's σ, and the share.

        Curiosity falls to nothing. It ends once an episode has terminated, since a fall is novel too.
        """
        s, remaining = self.settings, self.schedule.remaining
        std = s.final_target_std + (s.target_std - s.final_target_std) * remaining
        share = s.final_discrete_entropy + (s.discrete_entropy - s.final_discrete_entropy) * remaining
        wanted = [self.policy.actions.num_continuous * (math.log(std) + LOG_ROOT_TWO_PI + 0.5), share]
        curiosity = 0 if self._has_terminated else s.curiosity * remaining
        return Exploration(*(np.array(each, np.float32) for each in (self._temperatures, wanted, curiosity)))

    def _adapt_temperatures(self, gaps: np.ndarray) -> None:
        codec = self.policy.actions
        each = np.clip(gaps / np.maximum([codec.num_continuous, len(codec.options)], 1), -1, 1)
        changes = np.exp(-_TEMPERATURE_RATE * self.schedule.ease * each)
        self._temperatures = np.clip(self._temperatures * changes, *_TEMPERATURES)

    def _distribution(self, minibatch: Minibatch) -> SquashedDistribution:
        outputs = self._actor.step(minibatch.inputs, None)[0].outputs
        return SquashedDistribution(self.policy.actions, outputs, minibatch.masks)

    def _q(self, inputs: Sequence[tf.Tensor], pessimism: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        values = self._head.value(self._critic_outputs(inputs, actions)[0], self.settings.caution)
        return tf.reduce_sum(_critic_weights(values, pessimism) * values, 1)

    def _critic_outputs(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor) -> list[tf.Tensor]:
        """Return those of the value's head and of the dynamics head, each [examples, critics, its width]."""
        has_vector = bool(self.policy.observations.features)
        joined = [tf.concat([*inputs[:has_vector], actions], 1), *inputs[has_vector:]]
        widths = [self._head.width, self._dynamics.width]
        parts = [tf.split(network.step(joined, None)[0].values, widths, 1) for network in self._critics]
        return [tf.stack(part, 1) for part in zip(*parts, strict=True)]

    def values(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        """The critics' mean, with no caution, for the given actions or else the most likely ones."""
        snapshot, codec = self.policy.snapshot(), self.policy.actions
        if actions is None:
            outputs = snapshot.act(query.inputs, None)[0].outputs
            actions = codec.encode(snapshot.sample(outputs, query.masks, None), len(outputs))
        joined = np.concatenate([codec.one_hot(actions["discrete"]), actions["continuous"]], 1)
        outputs, _ = self._critic_outputs([tf.constant(array) for array in query.inputs], tf.constant(joined))
        return tf.reduce_mean(self._head.value(outputs), 1).numpy() * (self._reward_scaler.deviation or 1)

    def _observe_rewards(self, batch: Batch) -> np.ndarray:
        """The atoms must reach the values, which look beyond the end of an episode that was cut."""
        if not self.settings.critic_atoms:
            return super()._observe_rewards(batch)
        rewards = (np.sign(batch.rewards) if self.settings.clip_rewards else batch.rewards) * batch.counted
        self._reward_scaler.observe(rewards, batch.terminated, batch.counted)
        return rewards

    @property
    def _pace(self) -> Pace:
        return self.settings.pace(self.schedule.planned)

    @property
    def _steps_together(self) -> int:
        return min(max(round(self.settings.batch_size / self._pace.steps_per_update), 1), _MOST_STEPS_TOGETHER)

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

    def _new_buffer(self, capacity: int) -> ReplayBuffer:
        leaves = [part.space for part in self.policy.observations.parts]
        return ReplayBuffer(capacity, leaves, action_layout(self.policy.actions))

    def _networks_changed(self) -> None:
        self._target_weights = [tf.convert_to_tensor(variable) for variable in self._critic_variables]
        super()._networks_changed()

    def restore_point(self) -> Undo:
        return together(super().restore_point(), self.replay_buffer.restore_point())

    def get_state(self) -> dict[str, np.ndarray]:
        state = super().get_state()
        own = dict(zip(_SAVED_TEMPERATURES, self._temperatures, strict=True))
        state |= prefixed("replay", own | {"credit": self._credit, "has_terminated": self._has_terminated})
        state |= prefixed("replay", {"data_digest": self._data_digest})
        state |= prefixed("target_weights", {str(index): tensor for index, tensor in enumerate(self._target_weights)})
        return state | prefixed("memory", self.replay_buffer.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        own = section("replay", state)
        self._temperatures = np.array([own.get(name, _FIRST_TEMPERATURE) for name in _SAVED_TEMPERATURES], np.float64)
        self._data_digest = int(own.get("data_digest", 0))
        self._credit, self._has_terminated = float(own["credit"]), bool(own.get("has_terminated", False))
        self._target_weights = [tf.constant(state[f"target_weights/{i}"]) for i in range(len(self._critic_variables))]
        self.replay_buffer.set_state(section("memory", state))
        self.is_warm = False


def _critic_weights(values: tf.Tensor, pessimism: tf.Tensor) -> tf.Tensor:
    """Return each critic's share, [N, critics]. `pessimism` moves that of twins from a half each to the lower."""
    if values.shape[1] == 1:
        return tf.ones_like(values)
    lower = tf.sign(tf.reduce_mean(values, 1, keepdims=True) - values)
    return tf.stop_gradient(0.5 + 0.5 * pessimism * (lower - tf.reduce_mean(lower, 1, keepdims=True)))


def _by_step(steps: int, tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [steps, -1, *tensor.shape[1:]])


def _critic_arguments(group: Group, step: Any) -> tuple[Any, ...]:
    return row_of((group.minibatches._replace(masks=None), group.outcomes), step)


def _actor_arguments(group: Group, step: Any) -> tuple[Any, ...]:
    seen = Minibatch(group.minibatches.inputs, masks=group.minibatches.masks)
    return *row_of((seen, group.noise), step), group.exploration, group.pessimism


def _check_supported(s: Settings, actions: ActionCodec, replicas: Replicas) -> None:
    problems = {
        "continuous actions that are bounded": not actions.bounded.all(),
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
