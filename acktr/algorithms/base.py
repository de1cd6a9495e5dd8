"""What every algorithm shares: an update that happens whole or not at all, a background thread, and the saved state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from acktr.algorithms.optimizers import Optimizer
from acktr.algorithms.schedule import Schedule
from acktr.compute.background import SideWork
from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, prefixed, remember, section, together
from acktr.config.settings import Settings
from acktr.data.batch import Batch, Episode, pack_episodes, unpack_episodes
from acktr.data.minibatch import Minibatch
from acktr.data.normalizers import RewardScaler
from acktr.data.replay_buffer import ReplayBuffer
from acktr.envs.spaces import first_not_finite
from acktr.errors import InputError, RunError
from acktr.policies import warm_starts
from acktr.policies.actor_critic import ActorCritic, Query, Snapshot

_MOST_SKIPPING = 20  # updates in a row
_SAVED_FACTORS = ("rate_factor", "ease")  # of the schedule

Background = Callable[[], object] | None  # gradient steps to take in the thread, during the next rollout


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The losses are those before the gradient steps."""

    policy_loss: float
    value_loss: float
    entropy: float
    predicted_kl: float  # of a steady step like this one; a shared trunk's includes the value
    measured_kl: float  # of the actor's first gradient step, on part of the batch
    clip_factor: float  # below 1 if that step was shortened
    learning_rate: float
    explained_variance: float
    wait_seconds: float  # for eigendecompositions


@dataclass(frozen=True, kw_only=True)
class UpdateReport(Metrics):
    """What one update did."""

    steps: int  # of the environments, since the agent was made
    episodes: tuple[Episode, ...]  # that ended in this batch
    skipped_steps: int  # gradient steps so far, because something was not finite
    env_seconds: float = math.nan  # that the environments took for this batch


class Algorithm(ABC):
    """A subclass builds `policy` and `optimizers`, and learns from a batch in `_learn`.

    Call `wait` before reading those two, as the methods here do, so that no result depends on the thread's timing.
    """

    policy: ActorCritic
    optimizers: dict[str, Optimizer]
    replay_buffer: ReplayBuffer | None = None
    is_warm = True  # whether it has the experience that it needs before its first gradient step

    def __init__(self, settings: Settings, replicas: Replicas) -> None:
        self.settings, self.schedule, self._replicas = settings, Schedule(), replicas
        self._reward_scaler = RewardScaler(settings.gamma)
        self._thread = SideWork("acktr-learner")
        self._behaviour: Snapshot | None = None  # what the runner acts from while the thread is at work

    @abstractmethod
    def _learn(self, batch: Batch, count: int, overlap: bool) -> tuple[Metrics, Background]:
        """`count` is the valid steps of all workers. With `overlap`, gradient steps may be left for the background."""

    @abstractmethod
    def values(self, query: Query, actions: Mapping[str, np.ndarray] | None, episode_steps: Any) -> np.ndarray:
        """Return the critic's values for a user, in the units of the rewards."""

    def update(self, batch: Batch, planned_steps: int, *, overlap: bool = False) -> UpdateReport:
        """It happens whole or not at all. With `overlap`, some steps may still be under way when this returns."""
        self.wait()
        schedule, undo = self.schedule, self.restore_point()
        try:
            schedule.planned = planned_steps
            schedule.remaining = 1 - schedule.steps / planned_steps if planned_steps else 1.0
            count = int(self._replicas.total_over_workers([np.array(float(batch.counted.sum()))])[0])
            metrics, background = self._learn(batch, count, overlap)
            self.policy.sync_normalizers()
            episodes = self._all_episodes(batch.episodes)
            schedule.add(count, episodes)
            skipped = schedule.count_skips(self._skipped_steps())
            self._behaviour = self.policy.snapshot() if background else None
            if background:
                self._thread.begin(background)
            own: Any = {"steps": schedule.steps, "skipped_steps": skipped, "env_seconds": batch.env_seconds}
            return UpdateReport(episodes=episodes, **own, **vars(metrics))
        except BaseException:
            self._thread.abandon()
            undo()
            raise

    def wait(self) -> None:
        self._thread.wait()

    def behaviour(self) -> Snapshot:
        """Return the policy as the last update left it, before any steps in the thread."""
        return self._behaviour or self.policy.snapshot()

    def check_stepping(self, *, at_end: bool = False) -> None:
        """Raise if many updates in a row had to skip steps or, `at_end`, if all did."""
        schedule = self.schedule
        if schedule.skipping >= (min(max(schedule.updates, 1), _MOST_SKIPPING) if at_end else _MOST_SKIPPING):
            raise RunError(
                f"Training cannot step: in the last {schedule.skipping} update(s) the loss, gradient or curvature was "
                "not finite. Look for an extreme setting, such as initial_log_std, or for overflow in your network."
            )

    def _critic_steps(self) -> int:
        """Return the gradient steps so far of the network that has the value head."""
        optimizer = self.optimizers.get("critic") or self.optimizers["shared"]
        return optimizer.steps + optimizer.skipped_steps

    def restore_point(self) -> Undo:
        own = remember(self, self.schedule, self._reward_scaler, self._reward_scaler.moments)
        return together(own, self.policy.restore_point(), *(each.restore_point() for each in self.optimizers.values()))

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the weights, the normalisers and the optimisers' states."""
        self.wait()
        state = prefixed("weights", {str(index): v.numpy() for index, v in enumerate(self.policy.variables)})
        for name, moments in self.policy.observations.normalizers.items():
            state |= prefixed(f"observations/{name}", moments.get_state())
        for name, optimizer in self.optimizers.items():
            state |= prefixed(f"optimizer/{name}", optimizer.get_state())
        scalars = {"uses_masks": self.policy.uses_masks} | {x: getattr(self.schedule, x) for x in _SAVED_FACTORS}
        return state | self._reward_scaler.get_state() | {name: np.array(value) for name, value in scalars.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._set_networks(state)
        for name, optimizer in self.optimizers.items():
            optimizer.set_state(section(f"optimizer/{name}", state))
        self._reward_scaler.set_state(state)
        self.schedule.rate_factor, self.schedule.ease = (float(state.get(name, 1.0)) for name in _SAVED_FACTORS)
        self.schedule.skipped = self._skipped_steps()

    def restart_from(self, state: Mapping[str, np.ndarray]) -> None:
        """Take only the networks and the normalisers, for an algorithm that is new, and explore again."""
        state = warm_starts.made_adaptable(state)
        self._set_networks(state)
        self._reward_scaler.set_state(state, new_episodes=True)
        self.change_networks(lambda policy: warm_starts.restore_exploration(policy, self.settings.initial_log_std))

    def change_networks(self, change: Callable[[ActorCritic], None]) -> None:
        """Let `change` write to the weights and the normalisers, whole or not at all."""
        self.wait()
        undo = self.restore_point()
        try:
            change(self.policy)
            self._behaviour = None
            self._networks_changed()
        except BaseException:
            undo()
            raise

    def close(self) -> None:
        self._thread.close()
        for optimizer in self.optimizers.values():
            optimizer.close()

    def _encode(self, batch: Batch, count: int) -> tuple[Minibatch, list[np.ndarray] | None]:
        """Check a batch, and let the normalisers learn from it. Return it as [T·N] examples, and its next inputs.

        The networks must see the batch as when they acted, so it is encoded first, unless the normalisers are new.
        """
        policy, valid, total = self.policy, batch.counted.ravel(), self._replicas.total_over_workers
        observations = self._leaves(batch, "observations")
        following = None if batch.rollout else self._leaves(batch, "next_observations")
        if not valid.any() and self._replicas.num_workers == 1 and batch.rollout is None:
            raise InputError("No step of the batch is valid.")
        actions, masks = policy.encode_actions(
            batch.observations, batch.actions, batch.action_masks, batch.rewards.shape, batch.valid
        )
        _check_finite("rewards", [batch.rewards.ravel()], batch)
        _check_finite("actions", [actions["continuous"]], batch)

        codec, is_first = policy.observations, policy.observations.is_new
        if is_first:
            codec.observe(observations, valid, total)
            policy.sync()
        fresh = batch.rollout if batch.rollout and batch.rollout.is_fresh and not is_first else None
        inputs = fresh.inputs if fresh else codec.encode(observations)
        next_inputs = following and codec.encode(following)
        if not is_first:
            codec.observe(observations, valid, total)
        policy.uses_masks |= masks is not None
        weights = (valid * (valid.size * self._replicas.num_workers / max(count, 1))).astype(np.float32)
        return Minibatch(inputs, weights, actions, None if masks is None else np.array(masks)), next_inputs

    def _leaves(self, batch: Batch, name: str) -> list[np.ndarray]:
        """Return the raw leaves of the batch's observations or next observations, as [T·N, ...]."""
        arrays, leading = self.policy.observations.split(getattr(batch, name))
        if leading != batch.rewards.shape:
            raise InputError(f"{name} starts with the axes {leading}, but rewards has shape {batch.rewards.shape}.")
        _check_finite(name, arrays, batch)
        return arrays

    def _observe_rewards(self, batch: Batch) -> np.ndarray:
        """Return the rewards to train on, unscaled and 0 on invalid steps. The reward scaler learns from them."""
        rewards = (np.sign(batch.rewards) if self.settings.clip_rewards else batch.rewards) * batch.counted
        if self.settings.normalize_rewards:
            self._reward_scaler.observe(rewards, batch.ended, batch.counted, self._replicas.total_over_workers)
        return rewards

    def _networks_changed(self) -> None:
        self.policy.sync()

    def _set_networks(self, state: Mapping[str, np.ndarray]) -> None:
        policy, saved = self.policy, section("weights", state)
        weights = [saved[str(index)] for index in range(len(saved))]
        warm_starts.check_weights(policy, weights)
        policy.weights.write(weights)
        for name, moments in policy.observations.normalizers.items():
            moments.set_state(section(f"observations/{name}", state))
        policy.uses_masks = bool(state["uses_masks"])
        policy.sync()

    def _skipped_steps(self) -> int:
        return sum(optimizer.skipped_steps for optimizer in self.optimizers.values())

    def _all_episodes(self, episodes: tuple[Episode, ...]) -> tuple[Episode, ...]:
        if self._replicas.num_workers == 1:
            return episodes
        keys = self.settings.info_keys
        return unpack_episodes(self._replicas.gather_rows(pack_episodes(episodes, keys)), keys)


def _check_finite(name: str, arrays: list[np.ndarray], batch: Batch) -> None:
    if (where := first_not_finite(arrays)) is not None:
        step, env = divmod(where[0], batch.rewards.shape[1])
        raise InputError(f"{name} holds NaN or an infinity at step {step} of environment {env}. Nothing was changed.")
