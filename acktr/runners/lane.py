"""The loop that acts and steps, for environments that move in step with each other."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from acktr.envs.base import Envs, Step
from acktr.envs.infos import InfoPicker, SuccessOnce
from acktr.envs.masks import stack_masks
from acktr.envs.spaces import first_not_finite, leaves, stack
from acktr.errors import EnvError
from acktr.policies.noise import CorrelatedNoise
from acktr.policies.policy import Policy
from acktr.policies.snapshot import Snapshot
from acktr.runners.acting import Acting
from acktr.runners.batch import Episode
from acktr.runners.rollout import Final, Played, Track
from acktr.runners.store import Store


class Lane:
    """`rows` are the places of its environments among all. `clock` counts the steps of each."""

    def __init__(
        self, envs: Envs, rows: slice, policy: Policy, noise: CorrelatedNoise, pick: InfoPicker, clock: int
    ) -> None:
        self._envs, self._rows, self._policy, self._noise, self._pick = envs, rows, policy, noise, pick
        self._arrays: list[np.ndarray] = []  # the leaves of the observations to act on
        self._state = policy.initial_state(envs.num_envs)
        self._returns, self._lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
        self._successes = SuccessOnce()
        self.clock = clock
        self.waiting_since: float | None = None  # when the call into the environments that is under way began

    def start(self, seed: int) -> None:
        self._take(*self._call(self._envs.reset, seed + self._rows.start))

    def play(self, behaviour: Snapshot, store: Store, abandoned: threading.Event) -> Played:
        act, length = Acting(behaviour, store, self._rows), store.length
        decisions, masks, actions, steps, finals, episodes = [], [], [], [], [], []
        for t in range(length):
            if abandoned.is_set():
                raise InterruptedError
            heads, state = act(t, self._arrays, self._state)
            decisions.append((heads.outputs, heads.values, self._state, self._lengths.copy()))
            self._state = state
            masks.append(self._masks)
            chosen = behaviour.choose(heads.outputs, self._masks, self._noise)
            # Copied, since an environment may edit them.
            actions.append([leaf.copy() for leaf in leaves(behaviour.actions.space, chosen)])
            self.clock += 1
            step = self._call(self._envs.step, chosen)
            self._take(step.observations, step.masks, step.rewards)
            finals += [self._final(t, step)] if step.final_observations else []
            episodes += self._count(step, (t + 1) / length)
            steps.append((step.rewards, step.terminated, step.truncated, step.valid))
        track = Track._make([_stacked(actions), stack_masks(masks), *_stacked(decisions), *_stacked(steps)])
        everyone = list(range(self._rows.start, self._rows.stop))
        values = None if track.values is None else act.last_values(self._arrays)
        return Played(
            track, finals, Final(length - 1, everyone, self._arrays, self._state, self._lengths, values), episodes
        )

    def _call(self, method: Callable[[Any], Any], argument: Any) -> Any:
        self.waiting_since = time.monotonic()
        try:
            return method(argument)
        except EnvError:
            raise
        except Exception as error:
            raise EnvError(f"the environments raised {error!r}.\n{traceback.format_exc().rstrip()}") from None
        finally:
            self.waiting_since = None

    def _take(self, observations: Any, masks: np.ndarray | None, rewards: np.ndarray | None = None) -> None:
        """Check what came back, before anything is learnt from it."""
        arrays, _ = self._policy.observations.split(observations)
        # A batch's first ones set its buffers' dtypes, and whole numbers may be followed by fractions.
        parts = self._policy.observations.parts
        arrays = [a.astype(np.result_type(a, p.space.dtype), copy=False) for a, p in zip(arrays, parts, strict=True)]
        for what, checked in (("an observation", arrays), ("a reward", [] if rewards is None else [rewards])):
            if (where := first_not_finite(checked)) is not None:
                raise EnvError(f"environment {where[0]} returned {what} that is NaN or infinite.")
        self._arrays = arrays
        if masks is None and self._policy.uses_masks:  # a step with no mask allows everything
            masks = np.ones(self._policy.actions.num_logits, bool)
        self._masks = None if masks is None else self._policy.actions.check_masks(masks, self._envs.num_envs)

    def _final(self, t: int, step: Step) -> Final:
        codec, rows = self._policy.observations, list(step.final_observations)
        arrays, _ = codec.split(stack(codec.space, list(step.final_observations.values())))
        if (where := first_not_finite(arrays)) is not None:
            raise EnvError(f"environment {rows[where[0]]} returned a last observation that is NaN or infinite.")
        state = None if self._state is None else self._state[rows]
        return Final(t, [self._rows.start + row for row in rows], arrays, state, self._lengths[rows] + 1)

    def _count(self, step: Step, share: float) -> list[Episode]:
        """Add the step to each episode, and return those that it ended."""
        valid = True if step.valid is None else step.valid
        self._returns += step.rewards * valid
        self._lengths += valid
        ended = step.terminated | step.truncated | np.logical_not(valid)
        self._noise.forget(ended)
        if self._state is not None:
            self._state[ended] = 0
        over = step.episode_over.nonzero()[0]
        self._successes.observe(step.successes)
        episodes = []
        for row in over.tolist():
            info, once = self._pick(step.infos[row]), self._successes.pop(row, None)
            episodes.append(Episode(float(self._returns[row]), int(self._lengths[row]), info, share, once))
        if episodes:
            self._returns[over], self._lengths[over] = 0, 0
        return episodes


def _stacked(steps: list[Any]) -> list[np.ndarray | None]:
    """Return [T, ...] for each of the things that every step has."""
    return [None if column[-1] is None else np.array(column) for column in zip(*steps, strict=True)]
