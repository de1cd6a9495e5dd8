"""Learning from the last rollout alone: advantages, one step of the actor, and a few of the critic."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from acktr.compute.replicas import Replicas
from acktr.compute.undo import Undo, remember
from acktr.config.specs import Plan
from acktr.envs.normalization import RewardScaler
from acktr.learning import critics, targets
from acktr.learning.actor import Actor
from acktr.learning.examples import Examples, as_sequences, padded_to_common_size
from acktr.learning.experience import Experience
from acktr.learning.memory import Memory
from acktr.learning.method import Fitted
from acktr.learning.optimizers import fresh_share
from acktr.learning.progress import Progress
from acktr.learning.report import Figures
from acktr.learning.trust_region import TrustRegion
from acktr.learning.unbiased import RecentBatches
from acktr.policies.actions import ActionCodec
from acktr.policies.observations import ObservationCodec
from acktr.policies.policy import Blueprint, Policy, Query
from acktr.runners.batch import Batch, Estimates
from acktr.runners.estimates import estimate_batch, estimate_rollout
from acktr.runners.returns import explained_variance
from acktr.runners.rollout import Rollout


@dataclass(frozen=True, kw_only=True)
class Lesson:
    actor: Examples
    critic: Examples | None
    count: int  # of valid steps, over all workers
    advantage_unit: float  # what the advantages were divided by, in the rewards' own units
    steady: bool  # whether the last few batches' advantages were of one size
    value_weight: float  # for a shared trunk, whose value loss must be divided as the advantages were
    mask: np.ndarray | None  # 0 for what stays out of the curvature
    region: Callable[[], TrustRegion]  # around the policy as it is just before the step
    value_loss: float | None  # None if the values are out of date
    explained_variance: float


class OnPolicy:
    memory: Memory | None = None
    is_warm = True

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        network: Any,
        plan: Plan,
        progress: Progress,
        replicas: Replicas,
    ) -> None:
        self._plan, self._replicas, self._rewards = plan, replicas, RewardScaler(plan.returns.gamma)
        spec, blueprints = plan.critic, [Blueprint(plan.actor.network)]
        blueprints += [critics.KINDS[spec.kind].blueprint(spec, actions)] if spec else []
        self.policy = Policy(observations, actions, blueprints, plan.seed, network)
        self.actor = Actor(self.policy, plan.actor, progress)
        self.critic = critics.KINDS[spec.kind](self.policy, spec, progress) if spec else None
        self.optimizers: Mapping[str, Any] = {p.network.name: p.optimizer for p in (self.actor, self.critic) if p}
        self._scales = {p.network.name: p.scale for p in (self.actor, self.critic) if p and p.scale}
        self._recent = RecentBatches()
        self._figures: Figures | None = None  # of the last batch that was learnt from in the background

    def values(
        self, inputs: Sequence[np.ndarray], state: np.ndarray | None, episode_steps: np.ndarray | None
    ) -> np.ndarray:
        return self.policy.values(self.critic.inputs(inputs, episode_steps) if self.critic else inputs, state)

    def complete(self, rollout: Rollout, keep_forward_pass: bool, wait: Callable[[], None]) -> Batch:
        def behaviours_values(inputs: Sequence[np.ndarray], state: np.ndarray | None, _: Any) -> np.ndarray:
            return rollout.behaviour.act(inputs, state)[0].values

        # Where acting gave the values, those that follow them must come from the same weights.
        if self.actor.in_background and rollout.track.values is not None:
            return rollout.as_batch(estimate_rollout(rollout, behaviours_values, keep_forward_pass))
        wait()
        return rollout.as_batch(estimate_rollout(rollout, self.values, keep_forward_pass))

    def prepare(self, experience: Experience) -> Lesson:
        batch, known, valid = experience.batch, experience.forward_pass, experience.batch.counted.ravel()
        estimates = batch.estimates or estimate_batch(
            batch, experience.inputs, experience.next_inputs or [], self.policy, self.values
        )
        flat, unit = self._examples(experience, estimates)
        usual = estimates.states is None and batch.rewards.size == self._plan.source.batch_size
        actor, critic = self._shaped(flat, batch, estimates, usual, 0), None
        if self.critic:
            own = Examples(self.critic.inputs(flat.inputs, batch.episode_steps), flat.weights, returns=flat.returns)
            actor, critic = actor._replace(returns=None), self._shaped(own, batch, estimates, usual, 1)
        values, total = estimates.values.ravel(), self._replicas.total_over_workers
        outputs = known.outputs if known and not self.actor.in_background else None
        return Lesson(
            actor=actor._replace(maps=known.maps) if known and usual else actor,
            critic=critic,
            count=experience.count,
            advantage_unit=unit,
            steady=self._recent.are_steady,
            value_weight=self._recent.usual_share if self._plan.source.normalize_advantages else 1.0,
            mask=None if usual and batch.valid is None else actor.weights,
            region=functools.partial(TrustRegion, self.policy, flat, estimates.states, outputs, total),
            value_loss=None if experience.is_first else float(np.mean(flat.weights * (values - flat.returns) ** 2)),
            explained_variance=explained_variance(values[valid], flat.returns[valid]),
        )

    def fit(self, lesson: Lesson, overlap: bool) -> Fitted:
        """If the actor's step is left for the background, the figures are those of the batch before."""
        if not (overlap and self.actor.in_background):
            return self._take_steps(lesson, overlap)

        def learn() -> Figures:
            self._figures = self._take_steps(lesson, overlap=False).figures
            return self._figures

        return Fitted(learn()) if self._figures is None else Fitted(self._figures, learn)

    def _take_steps(self, lesson: Lesson, overlap: bool) -> Fitted:
        step = self.actor.fit(
            lesson.actor, lesson.mask, lesson.region(), lesson.advantage_unit, lesson.steady, lesson.value_weight
        )
        actor, reports, rest = step.report, [], None
        if self.actor.scale and actor.kl > 0:
            squared_norm = 2 * actor.kl / (actor.learning_rate * actor.clip) ** 2
            standardized = squared_norm * (lesson.advantage_unit / self._recent.deviations[-1]) ** 2
            self._recent = self._recent.with_dimension(lesson.count * standardized)
        if self.critic and lesson.critic:
            if overlap and self.critic.in_background and lesson.value_loss is not None:
                rest = functools.partial(self.critic.fit, lesson.critic, lesson.mask, lesson.steady)
            else:
                reports = self.critic.fit(lesson.critic, lesson.mask, lesson.steady)
        fresh, value_step = fresh_share(self.actor.spec.optimizer), reports[0] if reports else actor
        figures = Figures(
            policy_loss=float(actor.aux["policy_loss"]),
            value_loss=float(value_step.aux.get("value_loss", lesson.value_loss)),
            entropy=float(actor.aux["entropy"]),
            predicted_kl=actor.kl * (step.share / fresh) ** 2,
            measured_kl=step.measured_kl,
            clip_factor=actor.clip * step.share,
            learning_rate=actor.learning_rate / fresh,
            explained_variance=lesson.explained_variance,
            wait_seconds=sum(report.wait_seconds for report in [actor, *reports]),
        )
        return Fitted(figures, rest)

    def values_of(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        return self.values(query.inputs, query.state, episode_steps) * (self._rewards.deviation or 1)

    def restart(self, state: Mapping[str, np.ndarray] | None) -> None:
        if state is not None:
            self._rewards.set_state(state, new_episodes=True)

    def restore_point(self) -> Undo:
        return remember(self, self._rewards, self._rewards.moments, *self._scales.values())

    def get_state(self) -> dict[str, np.ndarray]:
        scales = {f"step_scale/{name}": scale.get_state() for name, scale in self._scales.items()}
        return (
            self._rewards.get_state() | scales | {f"recent/{x}": np.array(v) for x, v in self._recent._asdict().items()}
        )

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._rewards.set_state(state)
        self._recent = RecentBatches(*(tuple(map(float, state.get(f"recent/{x}", ()))) for x in RecentBatches._fields))
        for name, scale in self._scales.items():
            scale.set_state(state.get(f"step_scale/{name}"))

    def _examples(self, experience: Experience, estimates: Estimates) -> tuple[Examples, float]:
        """Also return the advantages' unit."""
        batch, plan, total = experience.batch, self._plan, self._replicas.total_over_workers
        valid, rewards = batch.counted.ravel(), targets.training_rewards(batch, plan.returns, self._rewards, total)
        advantages, returns = targets.advantages_and_returns(batch, rewards, estimates, plan.returns.gamma, plan.source)
        standardized, deviation = targets.standardized(advantages, valid, total)
        unit = self._rewards.deviation or 1.0
        self._recent = self._recent.with_deviation(unit * deviation)
        if plan.source.normalize_advantages:
            advantages, unit = standardized, unit * deviation
        weights = valid * (valid.size * self._replicas.num_workers / max(experience.count, 1))
        weights, advantages, returns = (array.astype(np.float32) for array in (weights, advantages, returns))
        examples = Examples(experience.inputs, weights, experience.actions, experience.masks, advantages, returns)
        if self.actor.in_background and estimates.log_probs is not None and not experience.is_first:
            return examples._replace(log_probs=np.where(valid, estimates.log_probs.ravel(), 0).astype(np.float32)), unit
        return examples, unit

    def _shaped(self, examples: Examples, batch: Batch, estimates: Estimates, usual: bool, network: int) -> Examples:
        if estimates.states is None:
            return examples if usual else padded_to_common_size(examples)
        states, longest = self.policy.split_state(estimates.states)[network], self._plan.source.sequence_length
        return as_sequences(examples, batch.ended, states, longest or 1)
