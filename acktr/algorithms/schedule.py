"""How far an agent has come, which is what its rates and its trust region follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from acktr.data.batch import Episode

_RECENT_EPISODES = 100
_EASING_STEPS, _EASING_UPDATES = 30_000, 60  # whichever takes longer
_RATE_CHANGE, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-8, 1.0  # of the paper's adaptive rate


@dataclass
class Schedule:
    steps: int = 0  # of all workers' environments
    episodes: int = 0
    recent_returns: tuple[float, ...] = ()
    planned: int = 0  # the steps that the schedules run over, or 0 if they stand still
    remaining: float = 1.0  # the share of the planned steps that is left
    rate_factor: float = 1.0  # what `target_kl` has made of the actor's rate
    ease: float = 1.0  # rises from 0 after cloning, so that the actor waits for the critic to learn
    updates: int = 0  # since the agent was built or loaded
    skipped: int = 0  # steps of any optimiser, because something was not finite
    skipping: int = 0  # the latest updates in a row that had such a step

    @property
    def recent_return(self) -> float:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else math.nan

    def add(self, steps: int, episodes: Sequence[Episode]) -> None:
        self.steps, self.updates = self.steps + steps, self.updates + 1
        self.episodes += len(episodes)
        self.ease = min(self.ease + min(steps / _EASING_STEPS, 1 / _EASING_UPDATES), 1.0)
        self.recent_returns = (*self.recent_returns, *(each.total_reward for each in episodes))[-_RECENT_EPISODES:]

    def count_skips(self, total: int) -> int:
        self.skipped, self.skipping = total, self.skipping + 1 if total > self.skipped else 0
        return total

    def adapt_rate(self, measured_kl: float, target_kl: float, first_rate: float) -> None:
        """Divide the rate by 1.5 if the KL is over twice the target, and multiply it if under half."""
        direction = (measured_kl < target_kl / 2) - (measured_kl > 2 * target_kl)
        rate = first_rate * self.rate_factor * _RATE_CHANGE**direction
        self.rate_factor = min(max(rate, _LOWEST_RATE), _HIGHEST_RATE) / first_rate
