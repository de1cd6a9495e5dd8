"""What a runner records, before a critic has seen any of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.envs.spaces import nest
from acktr.policies.likelihood import log_probabilities
from acktr.policies.snapshot import Snapshot
from acktr.policies.trunks import KnownMaps
from acktr.runners.batch import Batch, Episode, Estimates


class Track(NamedTuple):
    """The small arrays of a rollout. All start [T, N]."""

    actions: list[np.ndarray]  # the leaves
    masks: np.ndarray | None
    outputs: np.ndarray  # of the behaviour
    values: np.ndarray | None  # if acting gave them
    states: np.ndarray | None  # the recurrent state before the step
    episode_steps: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None


class Final(NamedTuple):
    """Observations that were not acted on: the last of truncated episodes, or those that follow the rollout."""

    step: int  # that led to them
    rows: list[int]  # the environments
    observations: list[np.ndarray]  # the raw leaves
    state: np.ndarray | None
    episode_steps: np.ndarray
    values: np.ndarray | None = None  # if acting gave them


class Played(NamedTuple):
    """What one lane records, or all together."""

    track: Track
    finals: list[Final]  # of truncated episodes
    last: Final
    episodes: list[Episode]


def joined(lanes: Sequence[Played]) -> Played:
    def side_by_side(axis: int, structures: Sequence[Any]) -> Any:
        return tf.nest.map_structure(
            lambda *parts: None if parts[0] is None else np.concatenate(parts, axis), *structures
        )

    if len(lanes) == 1:
        return lanes[0]
    tracks, finals, lasts, episodes = zip(*lanes, strict=True)
    rows = [row for last in lasts for row in last.rows]
    last = Final(lasts[0].step, rows, *side_by_side(0, [last[2:] for last in lasts]))
    in_order = sorted(chain(*episodes), key=lambda episode: episode.ended_at)
    return Played(side_by_side(1, tracks), list(chain(*finals)), last, in_order)


@dataclass(frozen=True)
class Rollout:
    behaviour: Snapshot
    observations: list[np.ndarray]  # the leaves, [T, N, ...]
    inputs: list[np.ndarray]  # those as the networks take them, [T·N, ...]
    maps: KnownMaps | None  # the actor's convolutions of them, if they were kept
    track: Track
    finals: list[Final]
    last: Final
    episodes: tuple[Episode, ...]

    @property
    def outputs(self) -> np.ndarray:
        """The behaviour's, as [T·N, outputs]."""
        return self.track.outputs.reshape(self.track.rewards.size, -1)

    def log_probs(self) -> np.ndarray:
        """Return the log-probability with which the behaviour took each action."""
        track = self.track
        codec, size = self.behaviour.actions, track.rewards.size
        actions = codec.encode(nest(codec.space, track.actions), size)
        masks = None if track.masks is None else track.masks.reshape(size, -1)
        flat = log_probabilities(codec, self.outputs, self.behaviour.log_std, masks, actions)
        return flat.reshape(track.rewards.shape)

    def next_observations(self) -> list[np.ndarray]:
        """Return what each step led to. After a termination that is not kept, and may be the next episode's first."""
        following = [
            np.concatenate([seen[1:], [last]])
            for seen, last in zip(self.observations, self.last.observations, strict=True)
        ]
        for final in self.finals:
            for array, leaf in zip(following, final.observations, strict=True):
                array[final.step, final.rows] = leaf
        return following

    def as_batch(self, estimates: Estimates | None) -> Batch:
        """With no estimates, it has the next observations instead."""
        track = self.track
        return Batch(
            observations=nest(self.behaviour.observations.space, self.observations),
            actions=nest(self.behaviour.actions.space, track.actions),
            rewards=track.rewards,
            terminated=track.terminated,
            truncated=track.truncated,
            action_masks=track.masks,
            valid=track.valid,
            initial_state=None if track.states is None else track.states[0],
            episode_steps=track.episode_steps,
            estimates=estimates,
            next_observations=None if estimates else nest(self.behaviour.observations.space, self.next_observations()),
            episodes=self.episodes,
        )
