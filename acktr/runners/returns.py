"""Returns and advantages. Every array is [T, N]: time, then environments.

`next_values[t]` is the value of the observation that step t led to, before any reset. It is ignored where the
step `terminated`. Where it was `truncated`, the return goes on from that value and no later reward enters it.
"""

import numpy as np


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    *,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """Return Aₜ = δₜ + γλ Aₜ₊₁ within an episode, where δₜ = rₜ + γ V(next) − V(now)."""
    advantages = np.asarray(rewards + gamma * np.where(terminated, 0.0, next_values) - values, np.float64)
    carried = gamma * gae_lambda * ~np.logical_or(terminated, truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carried[t] * advantages[t + 1]
    return advantages


def n_step_returns(
    rewards: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, *, gamma: float
) -> np.ndarray:
    """Return Rₜ = rₜ + γ Rₜ₊₁, with V(next) for Rₜ₊₁ at a truncation and at the end of the batch."""
    bootstraps = np.array(truncated, bool)
    bootstraps[-1] = True
    tails = np.where(bootstraps, next_values, 0.0)
    return generalized_advantages(
        rewards, np.zeros_like(tails), tails, terminated, truncated, gamma=gamma, gae_lambda=1
    )


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """Return 1 − Var(returns − values) / Var(returns), or NaN if the returns are constant."""
    variance = returns.var()
    return float(1 - (returns - values).var() / variance) if variance > 0 else np.nan
