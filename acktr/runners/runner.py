"""Stepping the environments with the current policy."""

import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.envs.base import Envs, Step
from acktr.envs.spaces import first_not_finite, leaves, nest, stack
from acktr.errors import EnvError, InputError
from acktr.policies.network import Heads
from acktr.policies.policy import Policy
from acktr.runners.batch import Batch, Episode, Estimates, ForwardPass

_MOST_MAP_BYTES = 256e6  # of a batch's feature maps. Beyond that, the update convolves again.


class _Decision(NamedTuple):
    """What the policy was given at one step, and what it made of that."""

    inputs: list[np.ndarray]
    state: np.ndarray | None
    episode_steps: np.ndarray
    heads: Heads


class Runner:
    """Collects batches. Episodes carry on from one batch to the next. Get it as `agent.runner`."""

    def __init__(
        self, envs: Envs, policy: Policy, rng: np.random.Generator, *, steps: int, seed: int, name: str
    ) -> None:
        self.envs, self._policy, self._rng = envs, policy, rng
        self._steps, self._seed, self._name = steps, seed, name
        self._arrays: list[np.ndarray] | None = None  # the leaves of the observations to act on
        self._clock = 0  # steps of each environment since the runner was made
        self.waiting_since: float | None = None  # when the call into the environments that is under way began

    def collect(self, steps: int | None = None, *, keep_forward_pass: bool = False) -> Batch:
        """Take `steps` steps in each environment; by default, the `rollout_steps` setting.

        `keep_forward_pass` saves the update time. It holds only if the batch goes, unchanged, into the next update.
        """
        if steps is not None and steps < 1:
            raise InputError(f"steps must be at least 1, but is {steps}.")
        try:
            if self._arrays is None:
                self._reset()
            return self._rollout(steps or self._steps, keep_forward_pass)
        except BaseException as error:
            self._arrays = None  # the environments are in no known state
            if isinstance(error, EnvError | InputError):
                raise EnvError(f"{self._name} failed at step {self._clock}: {error}") from None
            raise

    def _reset(self) -> None:
        size = self.envs.num_envs
        self._state = self._policy.initial_state(size)
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)
        self._take(*self._call(self.envs.reset, self._seed))

    def _rollout(self, length: int, keep_forward_pass: bool) -> Batch:
        policy, size = self._policy, self.envs.num_envs
        assert self._arrays is not None
        seen = [np.empty((length, *array.shape), array.dtype) for array in self._arrays]
        decisions, masks, actions, steps, episodes = [], [], [], [], []
        final_values = np.zeros((length, size), np.float32)
        for t in range(length):
            for buffer, array in zip(seen, self._arrays, strict=True):
                buffer[t] = array
            inputs, state = policy.observations.encode([buffer[t] for buffer in seen]), self._state
            heads, self._state = policy.act(inputs, state)
            if heads.maps and not (keep_forward_pass and length * _bytes(heads.maps) <= _MOST_MAP_BYTES):
                heads = heads._replace(maps=None)
            decisions.append(_Decision(inputs, state, self._lengths.copy(), heads))
            masks.append(self._masks)
            chosen = policy.actions.sample(heads.outputs, policy.log_std, self._masks, self._rng)
            # Copied, since an environment may edit them.
            actions.append([leaf.copy() for leaf in leaves(policy.actions.space, chosen)])
            self._clock += 1
            step = self._call(self.envs.step, chosen)
            self._take(step.observations, step.masks, step.rewards)
            if step.final_observations:
                final_values[t, list(step.final_observations)] = self._final_values(step)
            episodes += self._count(step)
            steps.append((step.rewards, step.terminated, step.truncated, step.valid))

        rewards, terminated, truncated, valid = map(np.array, zip(*steps, strict=True))
        everything = np.ones((size, policy.actions.num_logits), bool)
        masked = any(mask is not None for mask in masks)
        return Batch(
            observations=nest(policy.observations.space, seen),
            actions=nest(policy.actions.space, [np.array(leaf) for leaf in zip(*actions, strict=True)]),
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            action_masks=np.array([everything if mask is None else mask for mask in masks]) if masked else None,
            valid=None if step.valid is None else valid,
            initial_state=decisions[0].state,
            episode_steps=np.array([decision.episode_steps for decision in decisions]),
            estimates=self._estimates(decisions, truncated, final_values, keep_forward_pass),
            episodes=tuple(episodes),
        )

    def _estimates(
        self, decisions: list[_Decision], truncated: np.ndarray, final_values: np.ndarray, keep_forward_pass: bool
    ) -> Estimates:
        policy = self._policy
        assert self._arrays is not None
        encoded, states, episode_steps, heads = zip(*decisions, strict=True)
        inputs = [np.concatenate(arrays) for arrays in zip(*encoded, strict=True)]
        if heads[0].values is None:
            values = policy.values(inputs, None, np.array(episode_steps)).reshape(truncated.shape)
        else:
            values = np.array([head.values for head in heads])
        last_values = policy.values(policy.observations.encode(self._arrays), self._state, self._lengths)
        next_values = np.where(truncated, final_values, np.concatenate([values[1:], [last_values]]))
        forward_pass = _joined(inputs, heads) if keep_forward_pass else None
        return Estimates(values, next_values, np.array(states) if policy.state_size else None, forward_pass)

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

    def _final_values(self, step: Step) -> np.ndarray:
        codec, rows = self._policy.observations, list(step.final_observations)
        arrays, _ = codec.split(stack(codec.space, list(step.final_observations.values())))
        if (where := first_not_finite(arrays)) is not None:
            raise EnvError(f"environment {rows[where[0]]} returned a last observation that is NaN or infinite.")
        state = None if self._state is None else self._state[rows]
        return self._policy.values(codec.encode(arrays), state, self._lengths[rows] + 1)

    def _count(self, step: Step) -> list[Episode]:
        """Add the step to each episode, and return those that it ended."""
        valid = True if step.valid is None else step.valid
        self._returns += step.rewards * valid
        self._lengths += valid
        if self._state is not None:
            self._state[step.terminated | step.truncated | np.logical_not(valid)] = 0
        over = step.episode_over.nonzero()[0]
        episodes = [Episode(float(self._returns[index]), int(self._lengths[index])) for index in over]
        if episodes:
            self._returns[over], self._lengths[over] = 0, 0
        return episodes


def _bytes(maps: Any) -> int:
    return sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tf.nest.flatten(maps))


def _joined(inputs: list[np.ndarray], heads: Sequence[Heads]) -> ForwardPass:
    maps = heads[0].maps and tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *(head.maps for head in heads))
    return ForwardPass(inputs, np.concatenate([head.outputs for head in heads]), maps or None)
