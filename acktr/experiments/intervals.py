"""How sure a mean over seeds is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

_RESAMPLES = 5000


def confidence_interval(scores: Any) -> tuple[Any, Any]:
    """Return Student's 95% interval for the mean over the first axis, mean ± t · s / √n."""
    half = stats.t.ppf(0.975, len(scores) - 1) * np.std(scores, axis=0, ddof=1) / np.sqrt(len(scores))
    return np.mean(scores, axis=0) - half, np.mean(scores, axis=0) + half


def interquartile_mean(tasks: Sequence[np.ndarray]) -> tuple[float, float | None, float | None]:
    """Return the mean of the middle half of all tasks' scores, and its 95% interval (Agarwal et al., 2021).

    The interval is a percentile bootstrap that resamples the seeds of each task apart. It needs two seeds of each.
    """

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    if min(map(len, tasks)) < 2:
        return float(statistic(*tasks)), None, None
    drawn = stats.bootstrap(tasks, statistic, n_resamples=_RESAMPLES, batch=500, method="percentile", random_state=0)
    return float(statistic(*tasks)), float(drawn.confidence_interval.low), float(drawn.confidence_interval.high)
