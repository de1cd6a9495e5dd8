"""Stepping the environments with a snapshot of the policy."""

import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from acktr.envs.base import Envs, Step
from acktr.envs.infos import InfoPicker
from acktr.envs.masks import stack_masks
from acktr.envs.spaces import first_not_finite, leaves, stack
from acktr.errors import EnvError, InputError
from acktr.policies.noise import CorrelatedNoise
from acktr.policies.policy import Policy
from acktr.policies.snapshot import Snapshot
from acktr.runners.acting import Acting
from acktr.runners.batch import Batch, Episode
from acktr.runners.rollout import Decision, Final, Rollout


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
        self._arrays: list[np.ndarray] | None = None  # the leaves of the observations to act on
        self._clock = 0  # steps of each environment since the runner was made
        self.waiting_since: float | None = None  # when the call into the environments that is under way began

    def collect(self, steps: int | None = None, *, keep_forward_pass: bool = False) -> Batch:
        """Take `steps` steps in each environment; by default, the `rollout_steps` setting.

        `keep_forward_pass` saves the update time. It holds only if the batch goes, unchanged, into the next update.
        """
        if steps is not None and steps < 1:
            raise InputError(f"steps must be at least 1, but is {steps}.")
        behaviour = self._learner.behaviour()
        try:
            with self.envs.turn() as undisturbed:
                if self._arrays is None or not undisturbed:
                    self._reset()
                rollout = self._rollout(behaviour, steps or self._steps, keep_forward_pass)
        except BaseException as error:
            self._arrays = None  # the environments are in no known state
            if isinstance(error, EnvError | InputError):
                raise EnvError(f"{self._name} failed at step {self._clock}: {error}") from None
            raise
        return self._learner.complete(rollout, keep_forward_pass)

    def _reset(self) -> None:
        size, self._arrays = self.envs.num_envs, None
        self._state = self._policy.initial_state(size)
        self._noise = CorrelatedNoise(self._rng, self._noise_correlation, size)
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)
        self._take(*self._call(self.envs.reset, self._unused_seed(self._seed)))

    def _rollout(self, behaviour: Snapshot, length: int, keep_maps: bool) -> Rollout:
        assert self._arrays is not None
        seen = [np.empty((length, *array.shape), array.dtype) for array in self._arrays]
        act = Acting(behaviour, length, keep_maps)
        decisions, masks, actions, steps, finals, episodes = [], [], [], [], [], []
        for t in range(length):
            for buffer, array in zip(seen, self._arrays, strict=True):
                buffer[t] = array
            heads, state = act([buffer[t] for buffer in seen], self._state)
            decisions.append(Decision(self._state, self._lengths.copy(), heads))
            self._state = state
            masks.append(self._masks)
            chosen = behaviour.choose(heads.outputs, self._masks, self._noise)
            # Copied, since an environment may edit them.
            actions.append([leaf.copy() for leaf in leaves(behaviour.actions.space, chosen)])
            self._clock += 1
            step = self._call(self.envs.step, chosen)
            self._take(step.observations, step.masks, step.rewards)
            finals += [self._final(t, step)] if step.final_observations else []
            episodes += self._count(step, (t + 1) / length)
            steps.append((step.rewards, step.terminated, step.truncated, step.valid))
        rewards, terminated, truncated, valid = map(np.array, zip(*steps, strict=True))
        everyone = list(range(self.envs.num_envs))
        return Rollout(
            behaviour=behaviour,
            observations=seen,
            actions=[np.array(leaf) for leaf in zip(*actions, strict=True)],
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            masks=stack_masks(masks),
            valid=None if step.valid is None else valid,
            inputs=act.inputs,
            maps=act.maps,
            decisions=decisions,
            finals=finals,
            last=Final(length - 1, everyone, self._arrays, self._state, self._lengths, act.last_values(self._arrays)),
            episodes=tuple(episodes),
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
        if self._arrays is None:
            # The first ones set the buffers' dtypes, and whole numbers may be followed by fractions.
            parts = self._policy.observations.parts
            arrays = [a.astype(np.result_type(a, p.space.dtype)) for a, p in zip(arrays, parts, strict=True)]
        for what, checked in (("an observation", arrays), ("a reward", [] if rewards is None else [rewards])):
            if (where := first_not_finite(checked)) is not None:
                raise EnvError(f"environment {where[0]} returned {what} that is NaN or infinite.")
        self._arrays = arrays
        self._masks = None if masks is None else self._policy.actions.check_masks(masks, self.envs.num_envs)

    def _final(self, t: int, step: Step) -> Final:
        codec, rows = self._policy.observations, list(step.final_observations)
        arrays, _ = codec.split(stack(codec.space, list(step.final_observations.values())))
        if (where := first_not_finite(arrays)) is not None:
            raise EnvError(f"environment {rows[where[0]]} returned a last observation that is NaN or infinite.")
        state = None if self._state is None else self._state[rows]
        return Final(t, rows, arrays, state, self._lengths[rows] + 1)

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
        episodes = [
            Episode(float(self._returns[index]), int(self._lengths[index]), self._pick(step.infos[index]), share)
            for index in over.tolist()
        ]
        if episodes:
            self._returns[over], self._lengths[over] = 0, 0
        return episodes
