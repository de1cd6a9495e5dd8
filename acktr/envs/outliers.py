"""Finding the stray values that would wreck a running variance for the rest of a run."""

import numpy as np

FAR = 1e3  # typical deviations
_WITHOUT_SCALE = 1e8  # how large an outlier is among values that have never varied
_FEW_REWARDS = 4  # of a batch. If more are as large, that is their scale.


def stray_entries(rows: np.ndarray, mean: np.ndarray | None, deviation: np.ndarray) -> np.ndarray | None:
    """Return the rows with each outlier replaced by its column's centre, or None if they have no outlier.

    An outlier lies FAR beyond both the earlier rows' deviation and nine tenths of this batch. It must also dwarf
    the other columns, since a feature at rest, such as a contact force, may jitter long before it first moves.
    """
    if len(rows) < (4 if mean is None else 1):
        return None
    centre = np.median(rows, 0) if mean is None else mean
    reach = np.maximum(rows.max(0) - centre.astype(np.float64), centre - rows.min(0).astype(np.float64))
    if (reach <= np.maximum(FAR * deviation, _floor(deviation))).all():
        return None
    distances = np.abs(rows - centre.astype(np.float64))
    rank = len(rows) - 1 - max(len(rows) // 10, 1)
    scale = np.maximum(deviation, np.partition(distances, rank, 0)[rank]) if rank >= 0 else deviation
    unvaried = 10 * FAR * scale.max() or _WITHOUT_SCALE
    stray = distances > np.where(scale > 0, np.maximum(FAR * scale, _floor(scale)), unvaried)
    return np.where(stray, centre, rows) if stray.any() else None


def _floor(scales: np.ndarray) -> float:
    return min(100 * float(scales.max(initial=0)), 1e5)


def typical_reward(rewards: np.ndarray) -> float:
    """Return the largest magnitude but for a few."""
    magnitudes = np.sort(np.abs(rewards), axis=None)
    return float(magnitudes[-1 - min(_FEW_REWARDS, magnitudes.size // 4)])


def stray_rewards(rewards: np.ndarray, scale: float) -> np.ndarray:
    """Return where rewards are outliers beside returns of this scale."""
    return np.abs(rewards) > (10 * FAR * scale or _WITHOUT_SCALE)
