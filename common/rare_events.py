"""Tasks whose better action shows only in the mean: the other one looks better on nearly every step."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class RareEvent(gymnasium.Env):
    """Action 0 pays nothing. Action 1 pays `usual`, and with the probability `chance` it pays `rare` too.

    The rare reward comes `delay` steps late. The observation is the share of the episode that has passed, and how near
    such a reward is. With `continuous`, the action is a stake from 0 to 1, which scales `usual` and `chance`.
    """

    def __init__(
        self, usual: float, rare: float, chance: float, length: int = 1, delay: int = 0, continuous: bool = False
    ) -> None:
        self._usual, self._rare, self._chance, self._length, self._delay = usual, rare, chance, length, delay
        self.observation_space = spaces.Box(0, 1, (2,))
        self.action_space = spaces.Box(0, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._time, self._due = 0, list[int]()
        return np.zeros(2, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        stake, self._time = float(np.sum(action)), self._time + 1
        if self.np_random.random() < stake * self._chance:
            self._due.append(min(self._time + self._delay, self._length))
        reward = stake * self._usual + self._rare * self._due.count(self._time)
        self._due = [time for time in self._due if time > self._time]
        near = 1 - (self._due[0] - self._time) / self._delay / 2 if self._due else 0
        return np.array([self._time / self._length, near], np.float32), reward, self._time == self._length, False, {}


def share_of_action_1(agent: Any, length: int = 1) -> float:
    """Return how likely the agent is to take action 1, or its stake, as a mean over an episode's steps."""
    observations = np.stack([np.arange(length) / length, np.zeros(length)], 1).astype(np.float32)
    seen = agent.inspect(observations)
    return float(np.clip(seen.mean, 0, 1).mean() if seen.probabilities is None else seen.probabilities[:, 1].mean())


gymnasium.register("RareCrash-v0", "common.rare_events:RareEvent", kwargs={"usual": 1, "rare": -1000, "chance": 0.003})
