"""An update in three stages, observe → prepare → fit, and the thread on which its last steps may go on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from acktr.compute.background import SideWork
from acktr.compute.replicas import Replicas
from acktr.compute.state import prefixed, section
from acktr.compute.undo import Undo, remember, together
from acktr.errors import InputError, RunError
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
        for prefix, owner in self._stateful().items():
            state |= prefixed(prefix, owner.get_state())
        scalars = {"uses_masks": self.policy.uses_masks, "rate_factor": self.progress.rate_factor}
        return state | self._method.get_state() | {name: np.array(value) for name, value in scalars.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        policy, saved = self.policy, section("weights", state)
        weights = [saved[str(index)] for index in range(len(saved))]
        shapes, own = [array.shape for array in weights], [tuple(variable.shape) for variable in policy.variables]
        if shapes != own:
            raise InputError(f"The saved weights have the shapes {shapes}, but this network has {own}.")
        policy.weights.write(weights)
        for prefix, owner in self._stateful().items():
            owner.set_state(section(prefix, state))
        self._method.set_state(state)
        policy.uses_masks = bool(state["uses_masks"])
        self.progress.rate_factor = float(state.get("rate_factor", 1.0))
        self.progress.skipped = sum(optimizer.skipped_steps for optimizer in self.optimizers.values())
        policy.sync()

    def close(self) -> None:
        self._thread.close()
        for optimizer in self._method.optimizers.values():
            optimizer.close()

    def _stateful(self) -> dict[str, Any]:
        normalizers = {f"observations/{name}": m for name, m in self.policy.observations.normalizers.items()}
        return normalizers | {f"optimizer/{name}": optimizer for name, optimizer in self.optimizers.items()}

    def _all_episodes(self, episodes: tuple[Episode, ...]) -> tuple[Episode, ...]:
        if self._replicas.num_workers == 1:
            return episodes
        return unpack_episodes(self._replicas.gather_rows(pack_episodes(episodes, self._info_keys)), self._info_keys)
