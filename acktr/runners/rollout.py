"""What a runner records, before a critic has seen any of it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acktr.envs.spaces import nest
from acktr.policies.likelihood import log_probabilities
from acktr.policies.network import Heads
from acktr.policies.snapshot import Snapshot
from acktr.policies.trunks import KnownMaps
from acktr.runners.batch import Batch, Episode, Estimates


class Decision(NamedTuple):
    """Where the policy stood at one step, and what it gave. Every array starts [N]."""

    state: np.ndarray | None
    episode_steps: np.ndarray
    heads: Heads


class Final(NamedTuple):
    """Observations that were not acted on: the last of truncated episodes, or those that follow the rollout."""

    step: int  # that led to them
    rows: list[int]  # the environments
    observations: list[np.ndarray]  # the raw leaves
    state: np.ndarray | None
    episode_steps: np.ndarray
    values: np.ndarray | None = None  # if acting gave them


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Every array starts [T, N]. Observations and actions are lists of their leaves."""

    behaviour: Snapshot
    observations: list[np.ndarray]
    actions: list[np.ndarray]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray | None
    valid: np.ndarray | None
    inputs: list[np.ndarray]  # the observations as the networks take them, [T·N, ...]
    maps: KnownMaps | None  # the actor's convolutions of them, if they were kept
    decisions: list[Decision]
    finals: list[Final]  # in order of time, those of truncated episodes
    last: Final
    episodes: tuple[Episode, ...]

    @property
    def outputs(self) -> np.ndarray:
        """The behaviour's, as [T·N, outputs]."""
        return np.concatenate([decision.heads.outputs for decision in self.decisions])

    def log_probs(self) -> np.ndarray:
        """Return the log-probability with which the behaviour took each action."""
        codec, size = self.behaviour.actions, self.rewards.size
        actions = codec.encode(nest(codec.space, self.actions), size)
        masks = None if self.masks is None else self.masks.reshape(size, -1)
        flat = log_probabilities(codec, self.outputs, self.behaviour.log_std, masks, actions)
        return flat.reshape(self.rewards.shape)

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
        return Batch(
            observations=nest(self.behaviour.observations.space, self.observations),
            actions=nest(self.behaviour.actions.space, self.actions),
            rewards=self.rewards,
            terminated=self.terminated,
            truncated=self.truncated,
            action_masks=self.masks,
            valid=self.valid,
            initial_state=self.decisions[0].state,
            episode_steps=np.array([decision.episode_steps for decision in self.decisions]),
            estimates=estimates,
            next_observations=None if estimates else nest(self.behaviour.observations.space, self.next_observations()),
            episodes=self.episodes,
        )
