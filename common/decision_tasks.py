"""Small decision problems whose good policies are known. Their ids are `common.decision_tasks:Name-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Transition = tuple[Any, float, bool, bool, dict[str, Any]]


class Inventory(gymnasium.Env):
    """Two products with Poisson demands, whose orders take two steps. A unit left costs 1, and a lost sale 9.

    The observation is each product's stock and its two orders under way. `reorder` earns about −1,185 in 100 steps.
    """

    _DEMANDS = np.array([5, 3])

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, np.inf, (6,)), spaces.MultiDiscrete([11, 11])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._units = np.repeat(self._DEMANDS[:, None], 3, 1).astype(np.float32)
        return self._units.flatten(), {}

    def step(self, action: Any) -> Transition:
        stock, older, newer = self._units.T
        surplus = stock - self.np_random.poisson(self._DEMANDS)
        left, lost = np.maximum(surplus, 0), np.maximum(-surplus, 0)
        self._units = np.stack([left + older, newer, action], 1).astype(np.float32)
        return self._units.flatten(), -float(np.sum(left + 9 * lost)), False, False, {}


def reorder(observation: np.ndarray) -> np.ndarray:
    """A good rule for `Inventory`: order up to 24 and 15 units, at most 6 and 4 at a time."""
    return np.clip([24, 15] - observation.reshape(2, 3).sum(1), 0, [6, 4]).astype(int)


class Stakes(gymnasium.Env):
    """In each of 20 steps, a stake from 0 to 1 earns `mean` ± 1 for each unit. The best return is 20 × `mean`."""

    def __init__(self, mean: float = 0.3) -> None:
        self.observation_space, self.action_space, self._mean = spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), mean

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Transition:
        self._time += 1
        reward = float(action[0] * self.np_random.normal(self._mean))
        return np.array([self._time / 20], np.float32), reward, self._time == 20, False, {}


class Delivery(gymnasium.Env):
    """Choose one of four depots and a load from 0 to 10, for 10 steps. A closed depot is masked, and raises if chosen.

    A step earns the depot's price, from 0 to 1, times 1 − |load − its demand| / 5. The best is 7.5 an episode.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(prices=spaces.Box(0, 1, (4,)), demands=spaces.Box(0, 10, (4,)))
        self.action_space = spaces.Dict(depot=spaces.Discrete(4), load=spaces.Box(0, 10, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._new_day()

    def step(self, action: Any) -> Transition:
        depot, self._time = int(action["depot"]), self._time + 1
        if not self._open[depot]:
            raise ValueError(f"Depot {depot} is closed.")
        reward = self._prices[depot] * (1 - abs(action["load"][0] - self._demands[depot]) / 5)
        observation, info = self._new_day()
        return observation, float(reward), self._time == 10, False, info

    def _new_day(self) -> tuple[Any, dict[str, Any]]:
        self._prices, self._demands = self.np_random.random((2, 4), np.float32) * np.array([[1], [10]], np.float32)
        self._open = self.np_random.permutation(4) > 0
        return {"prices": self._prices, "demands": self._demands}, {"action_mask": {"depot": self._open}}


gymnasium.register("Inventory-v0", "common.decision_tasks:Inventory", max_episode_steps=100)
gymnasium.register("Stakes-v0", "common.decision_tasks:Stakes")
gymnasium.register("Delivery-v0", "common.decision_tasks:Delivery")
