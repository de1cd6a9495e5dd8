"""ACKTR, and with RMSProp A2C. Each batch gives advantages, a gradient step of the actor, and a few of the critic."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.algorithms.base import Algorithm, Background, Metrics
from acktr.algorithms.losses import CriticHead, LossOutput, SquaredErrorHead, policy_gradient_loss
from acktr.algorithms.optimizers import Optimizer, build_optimizer, first_rate, fresh_share
from acktr.algorithms.step_scale import RecentBatches, StepScale
from acktr.algorithms.trust_region import TrustRegion
from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, remember, together
from acktr.compute.step_loop import StepLoop, Turn
from acktr.config.settings import Settings
from acktr.data.batch import Batch, Rollout
from acktr.data.minibatch import Minibatch
from acktr.data.normalizers import batch_moments
from acktr.errors import InputError
from acktr.kfac import KfacOptimizer, StepReport
from acktr.policies.actions import ActionCodec
from acktr.policies.actor_critic import ActorCritic, Query
from acktr.policies.distributions import log_probabilities
from acktr.policies.networks import Heads, Network, NetworkSpec
from acktr.policies.observations import ObservationCodec
from acktr.runners.returns import explained_variance, generalized_advantages

Values = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # [T, N]: V(now), V(next), and the recurrent states


class OnPolicyActorCritic(Algorithm):
    """With `shared_trunk` there is one network, and the actor's step fits its value head too."""

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, network: Any, settings: Settings, replicas: Replicas
    ) -> None:
        super().__init__(settings, replicas)
        s, is_dense = settings, network is None and not (observations.images or settings.lstm_size)
        if s.critic_extra_inputs and not is_dense:
            raise InputError(
                "critic_extra_inputs needs the built-in dense network, with no images or LSTM. Turn it off."
            )
        critic_kind = s.optimizer if s.critic_optimizer == "same" else s.critic_optimizer
        self._head: CriticHead = SquaredErrorHead(s.value_coef, s.value_fisher if critic_kind == "kfac" else 1.0)
        self.policy = ActorCritic(observations, actions, self._network_specs(actions), s.seed, network)
        self._actor, self._critic = self.policy.networks[0], None if s.shared_trunk else self.policy.networks[1]
        self.optimizers = {
            self._actor.name: build_optimizer(self._actor_loss, self.policy, [self._actor], s, self.schedule)
        }
        if self._critic:
            self.optimizers["critic"] = self._critic_optimizer(self._critic, critic_kind)
            self._critic_loop = StepLoop(Turn(self.optimizers["critic"], lambda minibatch, _: (minibatch,)))

        # A strategy's exchanges must come in one order on every worker, and so from one thread.
        has_thread = replicas.strategy is None and self.policy.is_on_cpu
        self._async_actor, self._async_critic = has_thread and s.async_actor, has_thread and s.async_critic and is_dense
        self._metrics: Metrics | None = None  # of the last batch that was learnt from in the background

        paces = {self._actor.name: (s.max_kl, 1), "critic": (s.critic_max_kl, s.critic_steps)}
        natural = [name for name, optimizer in self.optimizers.items() if isinstance(optimizer, KfacOptimizer)]
        self._step_scales = {name: StepScale.for_trust_region(*paces[name]) for name in natural if s.unbiased_steps}
        self._recent = RecentBatches()

    def _learn(self, batch: Batch, count: int, overlap: bool) -> tuple[Metrics, Background]:
        s, rollout, valid, is_first = (
            self.settings,
            batch.rollout,
            batch.counted.ravel(),
            self.policy.observations.is_new,
        )

        # 1. The critic's values. A rollout's come first, while the networks still see what they saw when acting.
        found = rollout and self._rollout_values(batch, rollout)
        flat, next_inputs = self._encode(batch, count)
        values, next_values, states = found or self._batch_values(batch, flat.inputs, next_inputs or [])

        # 2. Advantages for the actor, and returns for the critic.
        rewards = self._reward_scaler.scale(self._observe_rewards(batch))
        advantages, returns = self._advantages_and_returns(batch, rewards, values, next_values)
        advantages, unit = self._standardized(advantages, valid)
        flat = flat._replace(advantages=advantages.astype(np.float32), returns=returns.astype(np.float32))
        if self._async_actor and rollout and not is_first:
            flat = flat._replace(log_probs=self._behaviour_log_probs(flat, rollout, valid))
        errors = values.ravel() - flat.returns
        value_loss = None if is_first else float(np.mean(flat.weights * errors**2))  # the first values are out of date
        explained = explained_variance(values.ravel()[valid], flat.returns[valid])

        # 3. Each network's minibatch, which is the whole batch.
        fresh = rollout if rollout and rollout.is_fresh and not is_first else None
        usual = states is None and batch.rewards.size == s.num_envs * s.rollout_length(self.schedule.planned)
        actor_batch, critic_batch = self._shaped(flat, batch, states, usual, 0), None
        actor_batch = actor_batch._replace(cache=fresh.cache if fresh and usual else None)
        if self._critic:
            own = Minibatch(self._critic_inputs(flat.inputs, batch.episode_steps), flat.weights, returns=flat.returns)
            actor_batch, critic_batch = actor_batch._replace(returns=None), self._shaped(own, batch, states, usual, 1)
        mask = None if usual and batch.valid is None else actor_batch.weights  # 0 for what stays out of the curvature
        outputs = fresh.outputs if fresh and not self._async_actor else None

        # 4. The gradient steps.
        def train(overlap: bool) -> tuple[Metrics, Background]:
            steady = self._recent.are_steady
            region = TrustRegion(self.policy, flat, states, outputs, self._replicas.total_over_workers)
            report, measured_kl, kept = self._train_actor(actor_batch, mask, region, unit, count)
            critic_reports, background = [], None
            if critic_batch and overlap and self._async_critic and value_loss is not None:
                background = functools.partial(self._train_critic, critic_batch, mask, steady)
            elif critic_batch:
                critic_reports = self._train_critic(critic_batch, mask, steady)
            metrics = Metrics(
                policy_loss=float(report.aux["policy_loss"]),
                value_loss=float([*critic_reports, report][0].aux.get("value_loss", value_loss)),
                entropy=float(report.aux["entropy"]),
                predicted_kl=report.kl * (kept / fresh_share(s)) ** 2,
                measured_kl=measured_kl,
                clip_factor=report.clip * kept,
                learning_rate=report.learning_rate / fresh_share(s),
                explained_variance=explained,
                wait_seconds=sum(each.wait_seconds for each in [report, *critic_reports]),
            )
            return metrics, background

        def train_all() -> Metrics:
            self._metrics = train(overlap=False)[0]
            return self._metrics

        if overlap and self._async_actor:  # the metrics are then those of the batch before
            return (train_all(), None) if self._metrics is None else (self._metrics, train_all)
        return train(overlap)

    def _advantages_and_returns(
        self, batch: Batch, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return GAE's advantages, and the values plus the advantages at the critic's own λ. Both are flattened."""
        s, valid, cut = self.settings, batch.counted, batch.truncated.copy()
        cut[:-1] |= ~valid[1:]
        gae = functools.partial(generalized_advantages, rewards, values, next_values, batch.terminated, cut)
        gamma = s.gamma_after(self._critic_steps())
        advantages = errors = valid * gae(gamma=gamma, gae_lambda=s.gae_lambda)
        if s.critic_target == "discounted" and s.gae_lambda < 1:
            errors = valid * gae(gamma=gamma, gae_lambda=1.0)
        return advantages.ravel(), (errors + values).ravel()

    def _standardized(self, advantages: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, float]:
        """Return them standardised, if they are to be, and their unit in terms of the environment's rewards."""
        s, unit = self.settings, self._reward_scaler.deviation or 1.0
        if not (s.normalize_advantages or self._step_scales):
            return advantages, unit
        _, mean, variance = batch_moments(advantages[valid], self._replicas.total_over_workers)
        deviation = float(np.sqrt(variance) + 1e-8)
        if self._step_scales:
            self._recent = self._recent.with_deviation(unit * deviation)
        return ((advantages - mean) / deviation, unit * deviation) if s.normalize_advantages else (advantages, unit)

    def _actor_loss(self, minibatch: Minibatch, entropy_coef: tf.Tensor, value_weight: tf.Tensor) -> LossOutput:
        heads = _forward(self._actor, minibatch)
        output = policy_gradient_loss(self._actor, self.policy.actions, heads.outputs, minibatch, entropy_coef)
        if self._critic is None:
            value = self._head.loss(heads.values, minibatch)
            output = output.plus(value._replace(loss=value_weight * value.loss))
        return output.penalized(self._actor.penalties())

    def _train_actor(
        self, minibatch: Minibatch, mask: np.ndarray | None, region: TrustRegion, unit: float, count: int
    ) -> tuple[StepReport, float, float]:
        """Return the first gradient step's report, its measured KL, and the share of it that was kept."""
        s, schedule, optimizer = self.settings, self.schedule, self.optimizers[self._actor.name]
        # A shared trunk's value loss must be divided as the advantages were, or rare batches would outweigh the rest.
        value_weight = self._recent.usual_share if s.normalize_advantages else 1.0
        entropy_coef = s.entropy_coef * schedule.remaining**s.entropy_decay
        coefficients = [np.array(x, np.float32) for x in (entropy_coef, value_weight)]

        def step(minibatch: Minibatch) -> tuple[StepReport, float, float]:
            report = optimizer.step(minibatch, *coefficients, mask=mask)
            if s.optimizer == "kfac" and s.kl_limit:
                limit = s.kl_limit * s.max_kl * schedule.remaining**s.max_kl_decay
                return report, *region.enforce(limit, functools.partial(self._shorten, self._actor))
            return report, region.measure(), 1.0

        report, measured_kl, kept = step(minibatch)
        if s.target_kl and schedule.ease == 1:
            schedule.adapt_rate(measured_kl, s.target_kl, first_rate(s))
        if not (self._step_scales and report.clip):
            return report, measured_kl, kept

        # A batch with a rare, large reward is worth more than one such step, and the others then less.
        further, last_share = self._step_scales[self._actor.name].plan(unit / report.clip, self._recent.are_steady)
        for _ in range(further):
            region.move_on()
            step(minibatch._replace(cache=None))  # that is of the weights before
        if last_share < 1:
            self._shorten(self._actor, last_share)
            shortened_kl = region.measure()
            measured_kl, kept = (measured_kl, kept) if further else (shortened_kl, kept * last_share)
        if report.kl > 0:
            squared_norm = 2 * report.kl / (report.learning_rate * report.clip) ** 2
            self._recent = self._recent.with_dimension(
                count * (squared_norm * (unit / self._recent.deviations[-1]) ** 2)
            )
        return report, measured_kl, kept

    def _critic_loss(self, minibatch: Minibatch) -> LossOutput:
        assert self._critic is not None
        output, l2 = self._head.loss(_forward(self._critic, minibatch).values, minibatch), self.settings.critic_l2
        kernels = [variable for variable in self._critic.trainable_variables if len(variable.shape) > 1]
        decay = [l2 * sum(tf.nn.l2_loss(tf.cast(kernel, tf.float32)) for kernel in kernels)] if l2 else []
        return output.penalized(decay + self._critic.penalties())

    def _train_critic(self, minibatch: Minibatch, mask: np.ndarray | None, steady: bool) -> list[StepReport]:
        s, scale, reports = self.settings, self._step_scales.get("critic"), list[StepReport]()
        minibatch = minibatch.map(tf.constant)  # once, instead of at each step
        if scale is None or scale.is_plain(steady):
            (reports,) = self._critic_loop(minibatch, np.ones((s.critic_steps, 1), bool), mask=mask)
            for report in reports:
                if scale and report.clip:
                    scale.plan(1 / report.clip, steady)
        else:
            for _ in range(s.critic_steps):
                reports.append(self.optimizers["critic"].step(minibatch, mask=mask))
                further, last_share = scale.plan(1 / reports[-1].clip, steady) if reports[-1].clip else (0, 1.0)
                reports += [self.optimizers["critic"].step(minibatch, mask=mask) for _ in range(further)]
                if last_share < 1:
                    self._shorten(self.policy.networks[1], last_share)
        self.policy.sync_network(1)
        return reports

    def _shorten(self, network: Network, share: float) -> None:
        optimizer = self.optimizers[network.name]
        assert isinstance(optimizer, KfacOptimizer)
        optimizer.shorten(share)

    # The critic's values

    def values(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        return self._values(query.inputs, query.state, episode_steps) * (self._reward_scaler.deviation or 1)

    def _values(self, inputs: Sequence[np.ndarray], state: np.ndarray | None, episode_steps: Any) -> np.ndarray:
        return self._head.value(self.policy.values(self._critic_inputs(inputs, episode_steps), state))

    def _critic_inputs(self, inputs: Sequence[np.ndarray], episode_steps: np.ndarray | None) -> list[np.ndarray]:
        """The paper's critic for MuJoCo also sees the policy's outputs, σ, the episode's step ÷ 10, and a 1."""
        if not self.settings.critic_extra_inputs:
            return list(inputs)
        if episode_steps is None:
            raise InputError("critic_extra_inputs needs episode_steps: each step's place in its episode.")
        snapshot, ones = self.policy.snapshot(), np.ones((len(inputs[0]), 1))
        outputs, clock = snapshot.act(inputs, None)[0].outputs, episode_steps.reshape(-1, 1) / 10
        return [np.concatenate([*inputs, outputs, ones * np.exp(snapshot.log_std), clock, ones], 1, dtype=np.float32)]

    def _rollout_values(self, batch: Batch, rollout: Rollout) -> Values:
        """A step's next value is the following step's, but for the observations that were not acted on."""

        def known_or_new(known: np.ndarray | None, inputs: list[np.ndarray], episode_steps: Any) -> np.ndarray:
            return self._values(inputs, None, episode_steps) if known is None else self._head.value(known)

        values = known_or_new(rollout.values, rollout.inputs, batch.episode_steps).reshape(batch.rewards.shape)
        next_values = np.roll(values, -1, axis=0)
        for final in rollout.finals:
            next_values[final.step, final.rows] = known_or_new(final.values, final.inputs, final.episode_steps)
        return values, next_values, rollout.states

    def _batch_values(self, batch: Batch, inputs: list[np.ndarray], next_inputs: list[np.ndarray]) -> Values:
        """For a batch that the user collected. A recurrent network goes through it step by step."""
        policy, (length, size), clock = self.policy, batch.rewards.shape, batch.episode_steps
        if not policy.state_size:
            values = self._values(inputs, None, clock)
            next_values = self._values(next_inputs, None, None if clock is None else clock + 1)
            return values.reshape(length, size), next_values.reshape(length, size), None
        given = batch.initial_state
        state = policy.initial_state(size) if given is None else np.asarray(given, np.float32)
        if state is None or state.shape != (size, policy.state_size):
            raise InputError(
                f"initial_state must be what `predict` returned before the first step: {(size, policy.state_size)}."
            )
        steps, ended, snapshot = [], batch.ended, policy.snapshot()
        for t in range(length):
            rows = slice(t * size, (t + 1) * size)
            heads, after = snapshot.act([array[rows] for array in inputs], state)
            following = self._values([array[rows] for array in next_inputs], after, None)
            steps.append((self._head.value(heads.values), following, state))
            state = after * ~ended[t, :, None]
        values, next_values, states = map(np.array, zip(*steps, strict=True))
        return values, next_values, states

    # Shapes, construction and saved state

    def _behaviour_log_probs(self, flat: Minibatch, rollout: Rollout, valid: np.ndarray) -> np.ndarray:
        assert flat.actions is not None
        log_probs = log_probabilities(self.policy.actions, rollout.outputs, rollout.log_std, flat.masks, flat.actions)
        return np.where(valid, log_probs, 0).astype(np.float32)

    def _shaped(self, flat: Minibatch, batch: Batch, states: np.ndarray | None, usual: bool, network: int) -> Minibatch:
        if states is None:
            return flat if usual else flat.padded_to_common_size()
        return flat.as_sequences(batch.ended, self.policy.split_state(states)[network], self.settings.sequence_length)

    def _network_specs(self, actions: ActionCodec) -> list[NetworkSpec]:
        s = self.settings
        log_std = s.initial_log_std if actions.num_continuous else None
        actor = NetworkSpec.for_actor(s, policy_outputs=actions.num_outputs, initial_log_std=log_std)
        if s.shared_trunk:
            return [replace(actor, name="shared", value_outputs=self._head.width)]
        extra_features = (actions.num_outputs + actions.num_continuous + 2) * s.critic_extra_inputs
        return [actor, NetworkSpec.for_critic(s, value_outputs=self._head.width, extra_features=extra_features)]

    def _critic_optimizer(self, critic: Network, kind: str) -> Optimizer:
        """Beside a K-FAC actor, the critic keeps its pace to the end, to stay with the policy."""
        s = self.settings
        own = replace(
            s,
            optimizer=kind,
            learning_rate=s.critic_learning_rate,
            learning_rate_decay=0.0 if s.optimizer == "kfac" else s.learning_rate_decay,
            max_kl=s.critic_max_kl,
            max_kl_decay=0.0,
            damping=s.critic_damping + s.critic_l2,  # the penalty's own curvature
            stats_decay=s.critic_stats_decay or s.stats_decay,
        )
        keywords: dict[str, Any] = {"stats_period": s.critic_stats_period or s.critic_steps}
        if s.critic_cold_steps:
            rate = fresh_share(own) * s.critic_learning_rate
            keywords |= {"cold_steps": s.critic_cold_steps, "cold_learning_rate": rate, "cold_max_norm": None}
        return build_optimizer(self._critic_loss, self.policy, [critic], own, self.schedule, **keywords)

    def restore_point(self) -> Undo:
        return together(super().restore_point(), remember(*self._step_scales.values()))

    def get_state(self) -> dict[str, np.ndarray]:
        state = super().get_state()
        state |= {f"step_scale/{name}": scale.get_state() for name, scale in self._step_scales.items()}
        return state | {f"recent/{name}": np.array(values) for name, values in self._recent._asdict().items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self._recent = RecentBatches(*(tuple(map(float, state.get(f"recent/{x}", ()))) for x in RecentBatches._fields))
        for name, scale in self._step_scales.items():
            scale.set_state(state.get(f"step_scale/{name}"))


def _forward(network: Network, minibatch: Minibatch) -> Heads:
    if network.state_size:
        return network.unroll(minibatch.inputs, minibatch.state, minibatch.starts)
    return network.step(minibatch.inputs, None, minibatch.cache)[0]
