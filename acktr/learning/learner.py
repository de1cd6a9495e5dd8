"""An update in three stages, observe → prepare → fit, and the thread on which its last steps may go on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from acktr.compute.background import SideWork
from acktr.compute.replicas import Replicas
from acktr.compute.state import prefixed, section
from acktr.compute.undo import Undo, remember, together
from acktr.errors import RunError
from acktr.learning import warm_starts
from acktr.learning.experience import observe
from acktr.learning.method import Method
from acktr.learning.optimizers import Optimizer
from acktr.learning.progress import Progress
from acktr.learning.report import UpdateReport
from acktr.policies.policy import Policy
from acktr.policies.snapshot import Snapshot
from acktr.runners.batch import Batch, Episode, pack_episodes, unpack_episodes
from acktr.runners.rollout import Rollout

_MOST_SKIPPING = 20
_FACTORS = ("rate_factor", "ease")  # of the progress, that are saved


class Learner:
    """Whatever reads the networks waits for the thread first, so no result depends on its timing."""

    def __init__(self, method: Method[Any], progress: Progress, replicas: Replicas, info_keys: tuple[str, ...]) -> None:
        self._info_keys = info_keys
        self._method, self.progress, self._replicas = method, progress, replicas
        self._thread = SideWork("acktr-learner")
        self._behaviour: Snapshot | None = None  # what the runner acts from while the thread is at work

    def update(self, batch: Batch, planned_steps: int, *, overlap: bool = False) -> UpdateReport:
        """It happens whole or not at all. With `overlap`, some steps may still be under way when this returns."""
        policy, progress = self.policy, self.progress
        undo = self.restore_point()
        try:
            progress.remaining = 1 - progress.steps / planned_steps if planned_steps else 1.0
            experience = observe(batch, policy, self._replicas)
            lesson = self._method.prepare(experience)
            figures, rest = self._method.fit(lesson, overlap)
            policy.sync_normalizers()
            episodes = self._all_episodes(batch.episodes)
            progress.add(experience.count, episodes)
            skipped = progress.count_skips(sum(each.skipped_steps for each in self._method.optimizers.values()))
            self._behaviour = policy.snapshot() if rest else None
            if rest:
                self._thread.begin(rest)
            return UpdateReport(steps=progress.steps, episodes=episodes, skipped_steps=skipped, **vars(figures))
        except BaseException:
            self._thread.abandon()
            undo()
            raise

    def check_stepping(self, *, at_end: bool = False) -> None:
        """Raise if many updates in a row had to skip steps or, `at_end`, if all did."""
        progress = self.progress
        if progress.skipping >= (min(max(progress.updates, 1), _MOST_SKIPPING) if at_end else _MOST_SKIPPING):
            raise RunError(
                f"Training cannot step: in the last {progress.skipping} update(s) the loss, gradient or curvature was "
                "not finite. Look for an extreme setting, such as initial_log_std, or for overflow in your network."
            )

    def behaviour(self) -> Snapshot:
        """Return the policy as the last update left it, before any steps on the thread."""
        return self._behaviour or self.policy.snapshot()

    def complete(self, rollout: Rollout, keep_forward_pass: bool) -> Batch:
        return self._method.complete(rollout, keep_forward_pass, self.wait)

    def wait(self) -> None:
        self._thread.wait()

    @property
    def method(self) -> Method[Any]:
        self.wait()
        return self._method

    @property
    def policy(self) -> Policy:
        return self.method.policy

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        return self.method.optimizers

    def restore_point(self) -> Undo:
        parts = self.policy, self._method, *self.optimizers.values()
        return together(remember(self, self.progress), *(part.restore_point() for part in parts))

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the weights, the normalisers and the optimisers' states."""
        state = prefixed("weights", {str(index): v.numpy() for index, v in enumerate(self.policy.variables)})
        for name, moments in self.policy.observations.normalizers.items():
            state |= prefixed(f"observations/{name}", moments.get_state())
        for name, optimizer in self.optimizers.items():
            state |= prefixed(f"optimizer/{name}", optimizer.get_state())
        scalars = {"uses_masks": self.policy.uses_masks} | {name: getattr(self.progress, name) for name in _FACTORS}
        return state | self._method.get_state() | {name: np.array(value) for name, value in scalars.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._set_networks(state)
        for name, optimizer in self.optimizers.items():
            optimizer.set_state(section(f"optimizer/{name}", state))
        self._method.set_state(state)
        self.progress.rate_factor, self.progress.ease = (float(state.get(name, 1.0)) for name in _FACTORS)
        self.progress.skipped = sum(optimizer.skipped_steps for optimizer in self.optimizers.values())

    def restart_from(self, state: Mapping[str, np.ndarray], initial_log_std: float) -> None:
        """Take only the networks and the normalisers, for a learner that is new, and explore again."""
        state = warm_starts.made_adaptable(state)
        self._set_networks(state)
        warm_starts.restore_exploration(self.policy, initial_log_std)
        self._method.restart(state)
        self.policy.sync()

    def change_networks(self, change: Callable[[Policy], None]) -> None:
        """Let `change` write to the weights and the normalisers, whole or not at all."""
        undo = self.restore_point()
        try:
            change(self.policy)
            self._behaviour = None
            self._method.restart(None)
            self.policy.sync()
        except BaseException:
            undo()
            raise

    def close(self) -> None:
        self._thread.close()
        for optimizer in self._method.optimizers.values():
            optimizer.close()

    def _set_networks(self, state: Mapping[str, np.ndarray]) -> None:
        policy, saved = self.policy, section("weights", state)
        weights = [saved[str(index)] for index in range(len(saved))]
        warm_starts.check_weights(policy, weights)
        policy.weights.write(weights)
        for name, moments in policy.observations.normalizers.items():
            moments.set_state(section(f"observations/{name}", state))
        policy.uses_masks = bool(state["uses_masks"])
        policy.sync()

    def _all_episodes(self, episodes: tuple[Episode, ...]) -> tuple[Episode, ...]:
        if self._replicas.num_workers == 1:
            return episodes
        return unpack_episodes(self._replicas.gather_rows(pack_episodes(episodes, self._info_keys)), self._info_keys)
