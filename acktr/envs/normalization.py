"""Running moments, for observations and returns whose scale should not matter."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from acktr.envs import outliers

# Adds arrays up over the workers of a distributed run.
Total = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
CLIP = 10.0  # standard deviations
_MOST_STRAY_REWARDS = 8  # beyond this many they are part of the task


def batch_moments(rows: np.ndarray, total: Total = list) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the count, mean and variance along the first axis, over all workers."""
    count, sums = total([np.array(float(len(rows))), np.asarray(rows.sum(0, dtype=np.float64))])
    mean = sums / max(count, 1)
    (squares,) = total([np.asarray(np.square(rows - mean).sum(0))])
    return float(count), mean, squares / max(count, 1)


class RunningMoments:
    """The mean and variance of everything seen so far.

    There is no fixed epsilon, which would be a scale of its own. What has not varied is mapped to 0.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._warned = False
        self.set_state({"count": np.array(0.0), "mean": np.zeros(shape), "variance": np.zeros(shape)})

    def update(self, rows: np.ndarray, total: Total = list) -> None:
        count, mean, variance = batch_moments(rows, total)
        if count:
            share, shift = count / (self.count + count), mean - self.mean
            variance = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
            self.set_state(
                {"count": np.array(self.count + count), "mean": self.mean + share * shift, "variance": variance}
            )

    def observe(self, rows: np.ndarray, total: Total = list) -> None:
        """`update`, leaving out any outlier."""
        cleaned = outliers.stray_entries(rows, self.mean if self.count else None, np.sqrt(self.variance))
        if cleaned is not None and not self._warned:
            self._warned = True
            value = max(rows[cleaned != rows], key=abs)
            warnings.warn(
                f"An observation holds {value:.3g}, an outlier far beyond all others. Such values are clipped, and "
                "left out of the observations' running statistics. Check the environment.",
                stacklevel=2,
            )
        self.update(rows if cleaned is None else cleaned, total)

    def standardize(self, values: np.ndarray) -> np.ndarray:
        standard = (values - self.mean) * self.inverse_deviation
        return np.minimum(np.maximum(standard, -CLIP), CLIP).astype(np.float32)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"count": np.array(self.count), "mean": self.mean, "variance": self.variance}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.count, self.mean, self.variance = float(state["count"]), state["mean"], state["variance"]
        deviation = np.sqrt(self.variance)
        varies = deviation > 1e-12 * np.abs(self.mean)  # by more than rounding
        self.inverse_deviation = varies / np.where(varies, deviation, 1)


class RewardScaler:
    """Divides rewards by the standard deviation of each environment's running discounted return."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self.moments = RunningMoments(())
        self.returns = np.zeros(0)
        self._strays = 0

    def scale(self, rewards: np.ndarray, ended: np.ndarray, valid: np.ndarray, total: Total = list) -> np.ndarray:
        """Learn from [T, N] rewards, and return them scaled."""
        usual = self._without_outliers(rewards, ended)
        seen, self.returns = self._running_returns(usual, ended)
        self.moments.update(seen[valid], total)
        deviation = self.deviation
        return np.clip(rewards / deviation, -CLIP, CLIP) if deviation > 0 else usual

    @property
    def deviation(self) -> float:
        # A nearly constant return must not be blown up.
        return cast(float, max(np.sqrt(self.moments.variance), 0.1 * abs(self.moments.mean)))

    def _running_returns(self, rewards: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return them at each step, and what the next batch starts from."""
        running = self.returns if len(self.returns) == rewards.shape[1] else np.zeros(rewards.shape[1])
        seen, kept = np.empty(rewards.shape), self._gamma * ~ended
        for t in range(len(rewards)):
            seen[t] = running + rewards[t]
            running = seen[t] * kept[t]
        return seen, running

    def _without_outliers(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        if np.abs(rewards).max() <= outliers.FAR * self.deviation or self._strays >= _MOST_STRAY_REWARDS:
            return rewards
        typical = outliers.typical_reward(rewards)
        tame, _ = self._running_returns(np.clip(rewards, -typical, typical), ended)
        stray = outliers.stray_rewards(rewards, max(self.deviation, np.abs(tame).max()))
        if stray.any() and not self._strays:
            warnings.warn(
                f"A reward of {max(rewards[stray], key=abs):.3g} is an outlier far beyond all others. It is clipped, "
                f"and left out of the rewards' scale unless more than {_MOST_STRAY_REWARDS} such come. Check the "
                "environment.",
                stacklevel=2,
            )
        self._strays += int(stray.sum())
        return np.where(stray, 0, rewards)
