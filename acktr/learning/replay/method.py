"""Each batch goes into the memory, and pays for some steps on samples from it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.compute.state import prefixed, section
from acktr.compute.undo import Undo, remember, together
from acktr.config.specs import ReplayPlan
from acktr.envs.normalization import RewardScaler
from acktr.errors import InputError
from acktr.kfac import StepReport
from acktr.learning.experience import Experience
from acktr.learning.memory import Memory, Steps
from acktr.learning.method import Fitted
from acktr.learning.optimizers import fresh_share
from acktr.learning.progress import Progress
from acktr.learning.replay.actor import SoftActor
from acktr.learning.replay.critic import Minibatch, QCritic, Transitions
from acktr.learning.report import Figures
from acktr.learning.targets import training_rewards
from acktr.policies.actions import ActionCodec
from acktr.policies.inference import is_on_host
from acktr.policies.observations import ObservationCodec
from acktr.policies.policy import Blueprint, Policy, Query
from acktr.runners.batch import Batch
from acktr.runners.rollout import Rollout

_NO_FIGURES = Figures(**{each.name: math.nan for each in fields(Figures)} | {"wait_seconds": 0.0})


@dataclass(frozen=True)
class Lesson:
    steps: int
    seed: list[int]


class Replay:
    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, network: Any, plan: ReplayPlan, progress: Progress
    ) -> None:
        size, self._plan = actions.num_reals, plan
        critics = [Blueprint(spec, extra_features=size) for spec in plan.critic.networks]
        blueprints = [Blueprint(plan.actor.network, squashed=True), *critics]
        self.policy = Policy(observations, actions, blueprints, plan.seed, network)
        self.critic = QCritic(self.policy, plan, progress)
        self.actor = SoftActor(self.policy, self.critic, plan, progress)
        self.optimizers: Mapping[str, Any] = {"actor": self.actor.optimizer, "critic": self.critic.optimizer}
        self._memory = Memory(plan.source.capacity, [part.space for part in observations.parts], size)
        self.memory: Memory | None = self._memory
        self._rewards = RewardScaler(plan.returns.gamma)
        self._credit = 0.0  # steps that the experience so far has paid for, and that are not yet taken
        self.is_warm, self._figures = False, _NO_FIGURES

    def complete(self, rollout: Rollout, keep_forward_pass: bool, wait: Callable[[], None]) -> Batch:
        return rollout.as_batch(None)

    def prepare(self, experience: Experience) -> Lesson:
        batch, spec = experience.batch, self._plan.source
        if experience.next_observations is None:
            raise InputError("Learning from replay needs next_observations in the batch, and no estimates.")
        training_rewards(batch, self._plan.returns, self._rewards, list)  # for the scaler to learn from

        def by_time(array: np.ndarray) -> np.ndarray:
            return array.reshape(*batch.rewards.shape, *array.shape[1:])

        steps = Steps(
            observations=list(map(by_time, experience.observations)),
            next_observations=list(map(by_time, experience.next_observations)),
            actions=by_time(experience.actions["reals"]),
            rewards=np.sign(batch.rewards) if self._plan.returns.clip_rewards else batch.rewards,
            terminated=batch.terminated,
            ended=batch.ended,
            valid=batch.counted,
        )
        self._memory.add(steps)
        self.is_warm = self.is_warm or self._memory.steps >= spec.warmup_steps
        if self.is_warm:
            self._credit += experience.count / spec.steps_per_update
        # In whole multiples of the usual number, so that the targets' call is traced for few shapes.
        due = int(self._credit) // spec.usual_steps * spec.usual_steps
        self._credit -= due
        return Lesson(due, [self._plan.seed, self._memory.count])

    def fit(self, lesson: Lesson, overlap: bool) -> Fitted:
        """With `overlap`, the figures are those of the steps taken during the last rollout."""
        if lesson.steps and overlap and self._plan.in_background and is_on_host(self.actor.network):
            return Fitted(self._figures, functools.partial(self._take_steps, lesson))
        if lesson.steps:
            self._take_steps(lesson)
        return Fitted(self._figures if lesson.steps else _NO_FIGURES)

    def values_of(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        """The critic's mean, with no caution, for the given actions or else the most likely ones."""
        taken = (
            actions["reals"]
            if actions
            else self.policy.most_likely(self.policy.snapshot().act(query.inputs, None)[0].outputs)
        )
        values = self.critic.mean([tf.constant(array) for array in query.inputs], tf.constant(taken))
        return values.numpy() * (self._rewards.deviation or 1)

    def restart(self, state: Mapping[str, np.ndarray] | None) -> None:
        self.critic.catch_up()
        if state is not None:
            self._rewards.set_state(state, new_episodes=True)

    def restore_point(self) -> Undo:
        own = remember(self, self.actor, self.critic, self._rewards, self._rewards.moments)
        return together(own, self._memory.restore_point())

    def get_state(self) -> dict[str, np.ndarray]:
        scalars = prefixed("replay", {"temperature": self.actor.temperature, "credit": self._credit})
        rewards = self._rewards.get_state()
        return scalars | rewards | self.critic.get_state() | prefixed("memory", self._memory.get_state())

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.actor.temperature, self._credit = float(state["replay/temperature"]), float(state["replay/credit"])
        self._rewards.set_state(state)
        self.is_warm = False
        self.critic.set_state(state)
        self._memory.set_state(section("memory", state))

    def _take_steps(self, lesson: Lesson) -> None:
        rng = np.random.default_rng(lesson.seed)
        if not self._critic_steps:
            # A new critic looks few steps ahead. An actor that follows it may dive, and then learn to lie there.
            for batch, _ in self._minibatches(self._plan.source.head_start, rng):
                self.critic.step(batch)
        critic: list[StepReport] = []
        actor: list[StepReport] = []
        for batch, temperature in self._minibatches(lesson.steps, rng):
            critic.append(self.critic.step(batch))
            if self._critic_steps % self._plan.actor_period == 0:
                actor.append(self.actor.step(batch, temperature))
        self.policy.sync_network(0)
        self._figures = _figures(actor, critic, fresh_share(self._plan.actor.optimizer))

    @property
    def _critic_steps(self) -> int:
        return self.critic.optimizer.steps + self.critic.optimizer.skipped_steps

    def _minibatches(self, steps: int, rng: np.random.Generator) -> Iterator[tuple[Minibatch, tf.Tensor]]:
        """Yield each with the temperature of its targets. Those of a group are made once the last group is used."""
        spec = self._plan.source
        for _ in range(steps // spec.usual_steps):
            temperature = tf.constant(self.actor.temperature, tf.float32)
            for batch in self.critic.minibatches(self._transitions(spec.usual_steps * spec.examples, rng), temperature):
                yield batch, temperature

    def _transitions(self, size: int, rng: np.random.Generator) -> Transitions:
        returns, encode = self._plan.returns, self.policy.observations.encode
        sample = self._memory.sample(size, self._plan.source.return_steps, rng, self._plan.source.recency)
        rewards = self._rewards.scale(sample.rewards)
        return Transitions(
            inputs=encode(sample.observations),
            actions=sample.actions,
            rewards=(rewards @ returns.gamma ** np.arange(rewards.shape[1])).astype(np.float32),
            discounts=(returns.gamma**sample.lengths * ~sample.terminated).astype(np.float32),
            last_inputs=encode(sample.last_observations),
            noise=rng.standard_normal((size, 2, sample.actions.shape[1]), np.float32),
        )


def _figures(actor: list[StepReport], critic: list[StepReport], fresh: float) -> Figures:
    def mean(values: list[float]) -> float:
        return sum(values) / len(values) if values else math.nan

    return Figures(
        policy_loss=mean([step.loss for step in actor]),
        value_loss=mean([float(step.aux["squared_error"]) for step in critic]),
        entropy=mean([float(step.aux["entropy"]) for step in actor]),
        predicted_kl=mean([step.kl for step in actor]) / fresh**2,
        measured_kl=math.nan,
        clip_factor=mean([step.clip for step in actor]),
        learning_rate=mean([step.learning_rate for step in actor]) / fresh,
        explained_variance=math.nan,
        wait_seconds=sum(step.wait_seconds for step in actor + critic),
    )
