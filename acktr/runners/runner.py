"""Stepping the environments with a snapshot of the policy."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from acktr.compute.background import JobQueue
from acktr.compute.variables import backing
from acktr.envs.base import Envs
from acktr.envs.infos import InfoPicker
from acktr.errors import EnvError, InputError
from acktr.policies.noise import CorrelatedNoise
from acktr.policies.policy import Policy
from acktr.policies.snapshot import Snapshot
from acktr.runners.batch import Batch
from acktr.runners.lane import Lane
from acktr.runners.rollout import Played, Rollout, joined
from acktr.runners.store import Store


class Learner(Protocol):
    """Who says what to act from, and adds to a rollout what its way of learning needs."""

    def behaviour(self) -> Snapshot: ...

    def complete(self, rollout: Rollout, keep_forward_pass: bool) -> Batch: ...


class Runner:
    """Collects batches. Episodes carry on from one batch to the next. Get it as `agent.runner`."""

    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        rng: np.random.Generator,
        *,
        learner: Learner,
        steps: int,
        seed: int,
        name: str,
        unused_seed: Callable[[int], int] = int,
        info_keys: Sequence[str] = (),
        noise_correlation: float = 0.0,
    ) -> None:
        self.envs, self._policy, self._rng, self._learner = envs, policy, rng, learner
        self._unused_seed, self._noise_correlation = unused_seed, noise_correlation
        self._steps, self._seed, self._name, self._pick = steps, seed, name, InfoPicker(info_keys)
        self._lanes: list[Lane] = []
        self._ready = False  # whether the lanes know the environments' state

    @property
    def waiting_since(self) -> float | None:
        """When the oldest call into the environments that is under way began."""
        return min(filter(None, [lane.waiting_since for lane in self._lanes]), default=None)

    def collect(self, steps: int | None = None, *, keep_forward_pass: bool = False) -> Batch:
        """Take `steps` steps in each environment; by default, the `rollout_steps` setting.

        `keep_forward_pass` saves the update time. It holds only if the batch goes, unchanged, into the next update.
        """
        if steps is not None and steps < 1:
            raise InputError(f"steps must be at least 1, but is {steps}.")
        behaviour = self._learner.behaviour()
        store = Store(steps or self._steps, self.envs.num_envs, keep_forward_pass)
        try:
            with self.envs.turn() as undisturbed:
                if not (self._ready and undisturbed):
                    self._reset()
                track, finals, last, episodes = joined(self._play(behaviour, store))
        except BaseException as error:
            self._ready = False
            if isinstance(error, EnvError | InputError):
                raise EnvError(f"{self._name} failed at step {self._clock}: {error}") from None
            raise
        rollout = Rollout(behaviour, store.observations, store.inputs, store.maps, track, finals, last, tuple(episodes))
        return self._learner.complete(rollout, keep_forward_pass)

    @property
    def _clock(self) -> int:
        """The steps of each environment since the runner was made."""
        return min((lane.clock for lane in self._lanes), default=0)

    def _reset(self) -> None:
        groups, clock, seed = self.envs.lanes(), self._clock, self._unused_seed(self._seed)
        self._lanes = []
        for rows, envs in groups:
            # Lanes that drew from one generator would do so in an order that depends on their timing.
            rng = self._rng if len(groups) == 1 else np.random.default_rng(self._rng.integers(2**63))
            noise = CorrelatedNoise(rng, self._noise_correlation, envs.num_envs)
            self._lanes.append(Lane(envs, rows, self._policy, noise, self._pick, clock))
            self._lanes[-1].start(seed)
        self._ready = True

    def _play(self, behaviour: Snapshot, store: Store) -> list[Played]:
        """Every lane but the first has a thread, so that one acts while another's environments step."""
        (first, *others), abandoned = self._lanes, threading.Event()

        def play_aside(lane: Lane) -> Played:
            with tf.device(backing(self._policy.variables[0]).device):  # the caller's scope does not reach a thread
                return lane.play(behaviour, store, abandoned)

        threads = {lane: JobQueue("acktr-lane") for lane in others}
        try:
            aside = [thread.submit(functools.partial(play_aside, lane)) for lane, thread in threads.items()]
            return [first.play(behaviour, store, abandoned), *(future.result() for future in aside)]
        finally:
            abandoned.set()
            for thread in threads.values():
                thread.close()
