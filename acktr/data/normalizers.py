"""Running moments of observations and returns, whose scale should not matter, and the outliers that stay out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

# Adds arrays up over the workers of a distributed run.
Total = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
CLIP = 10.0  # standard deviations
_FAR = 1e3  # typical deviations
_WITHOUT_SCALE = 1e8  # how large an outlier is among values that have never varied
_FEW_REWARDS = 4  # of a batch. If more are as large, that is their scale.
_SAME_SIZE = 100  # a reward up to this many times an earlier one is no glitch
_LARGEST_REWARD = 1e100  # that can count. The variance of much larger ones overflows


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
        cleaned = _stray_entries(rows, self.mean if self.count else None, np.sqrt(self.variance))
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
    """Divides rewards by the standard deviation of each environment's running discounted return.

    Rewards count in full, however rare and large. Only the first of a size far beyond all before it is taken for a
    glitch: it stays out of the deviation, and counts as one deviation.

    With a `reach`, the deviation is raised until no return so far is more than that many.
    """

    def __init__(self, gamma: float, reach: float = np.inf) -> None:
        self.gamma, self._reach = gamma, reach
        self.moments = RunningMoments(())
        self._returns = np.zeros(0)
        self._largest_counted = self._largest_seen = self._largest_return = 0.0

    def observe(self, rewards: np.ndarray, ended: np.ndarray, valid: np.ndarray, total: Total = list) -> None:
        """Learn from [T, N] rewards."""
        counted = np.where(self._glitches(rewards, ended), 0, rewards)
        self._largest_counted = max(self._largest_counted, float(np.abs(counted).max()))
        self._largest_seen = max(self._largest_seen, min(float(np.abs(rewards).max()), _LARGEST_REWARD))
        seen, self._returns = self._running_returns(counted, ended)
        self.moments.update(seen[valid], total)
        self._largest_return = max(self._largest_return, float(np.abs(seen).max()))

    def allow(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Make room for rewards that no step has paid, each of which may be earned for ever unless it ends there."""
        sizes = np.abs(rewards)
        self._largest_counted = max(self._largest_counted, float(sizes.max()))
        self._largest_seen = max(self._largest_seen, self._largest_counted)
        returns = sizes / np.where(terminated, 1, max(1 - self.gamma, 1e-3))
        self._largest_return = max(self._largest_return, float(returns.max()))

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        """Return rewards that `observe` has seen, in deviations."""
        if not self.moments.count:
            return rewards
        is_glitch = np.abs(rewards) > (1 + 1e-6) * self._largest_counted  # a buffer may have rounded them
        return np.where(is_glitch, np.sign(rewards), np.where(is_glitch, 0, rewards) / (self.deviation or 1))

    @property
    def deviation(self) -> float:
        # A nearly constant return must not be blown up.
        floor = max(0.1 * abs(self.moments.mean), self._largest_return / self._reach)
        return cast(float, max(np.sqrt(self.moments.variance), floor))

    def get_state(self) -> dict[str, np.ndarray]:
        own = {
            "running_returns": self._returns,
            "largest_rewards": np.array([self._largest_counted, self._largest_seen]),
            "largest_return": np.array(self._largest_return),
        }
        return {f"returns/{name}": array for name, array in self.moments.get_state().items()} | own

    def set_state(self, state: Mapping[str, np.ndarray], *, new_episodes: bool = False) -> None:
        self.moments.set_state({name: state[f"returns/{name}"] for name in self.moments.get_state()})
        self._returns = np.zeros(0) if new_episodes else state["running_returns"]
        largest = state.get("largest_rewards", np.full(2, _FAR * self.deviation))
        self._largest_return = 0.0 if new_episodes else float(state.get("largest_return", 0))
        self._largest_counted, self._largest_seen = map(float, largest)

    def _running_returns(self, rewards: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return them at each step, and what the next batch starts from."""
        running = self._returns if len(self._returns) == rewards.shape[1] else np.zeros(rewards.shape[1])
        seen, kept = np.empty(rewards.shape), self.gamma * ~ended
        for t in range(len(rewards)):
            seen[t] = running + rewards[t]
            running = seen[t] * kept[t]
        return seen, running

    def _glitches(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        is_new = np.abs(rewards) > _SAME_SIZE * self._largest_seen
        if not is_new.any():
            return is_new
        typical = _typical_reward(rewards)
        tame, _ = self._running_returns(np.clip(rewards, -typical, typical), ended)
        glitches = is_new & _stray_rewards(rewards, max(self.deviation, np.abs(tame).max()))
        if glitches.any():
            warnings.warn(
                f"A reward of {max(rewards[glitches], key=abs):.3g} is far beyond all before it. This once it is taken "
                "for a glitch, and clipped. If one of its size comes again, that counts in full.",
                stacklevel=2,
            )
        return glitches


def _stray_entries(rows: np.ndarray, mean: np.ndarray | None, deviation: np.ndarray) -> np.ndarray | None:
    """Return the rows with each outlier replaced by its column's centre, or None if they have no outlier.

    An outlier lies far beyond both the earlier rows' deviation and nine tenths of this batch. It must also dwarf
    the other columns, since a feature at rest, such as a contact force, may jitter long before it first moves.
    """
    if len(rows) < (4 if mean is None else 1):
        return None
    centre = np.median(rows, 0) if mean is None else mean
    reach = np.maximum(rows.max(0) - centre.astype(np.float64), centre - rows.min(0).astype(np.float64))
    if (reach <= np.maximum(_FAR * deviation, _floor(deviation))).all():
        return None
    distances = np.abs(rows - centre.astype(np.float64))
    rank = len(rows) - 1 - max(len(rows) // 10, 1)
    scale = np.maximum(deviation, np.partition(distances, rank, 0)[rank]) if rank >= 0 else deviation
    unvaried = 10 * _FAR * scale.max() or _WITHOUT_SCALE
    stray = distances > np.where(scale > 0, np.maximum(_FAR * scale, _floor(scale)), unvaried)
    return np.where(stray, centre, rows) if stray.any() else None


def _floor(scales: np.ndarray) -> float:
    return min(100 * float(scales.max(initial=0)), 1e5)


def _typical_reward(rewards: np.ndarray) -> float:
    """Return the largest magnitude but for a few."""
    magnitudes = np.sort(np.abs(rewards), axis=None)
    return float(magnitudes[-1 - min(_FEW_REWARDS, magnitudes.size // 4)])


def _stray_rewards(rewards: np.ndarray, scale: float) -> np.ndarray:
    """Return where rewards are outliers beside returns of this scale."""
    return np.abs(rewards) > (10 * _FAR * scale or _WITHOUT_SCALE)
