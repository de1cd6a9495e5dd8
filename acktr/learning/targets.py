"""From a batch's rewards to what the actor and the critic are fitted to."""

import functools

import numpy as np

from acktr.config.specs import ReturnsSpec, RolloutSpec
from acktr.envs.normalization import RewardScaler, Total, batch_moments
from acktr.runners.batch import Batch, Estimates
from acktr.runners.returns import generalized_advantages


def training_rewards(batch: Batch, spec: ReturnsSpec, scaler: RewardScaler, total: Total) -> np.ndarray:
    """Return the rewards clipped and scaled, and 0 on invalid steps. The scaler learns from them."""
    rewards = (np.sign(batch.rewards) if spec.clip_rewards else batch.rewards) * batch.counted
    if spec.normalize_rewards:
        scaler.observe(rewards, batch.ended, batch.counted, total)
    return scaler.scale(rewards)


def advantages_and_returns(
    batch: Batch, rewards: np.ndarray, estimates: Estimates, gamma: float, spec: RolloutSpec
) -> tuple[np.ndarray, np.ndarray]:
    """Return GAE's advantages, and the values plus the advantages at the critic's own λ. Both are flattened."""
    valid, cut = batch.counted, batch.truncated.copy()
    cut[:-1] |= ~valid[1:]
    arrays = rewards, estimates.values, estimates.next_values, batch.terminated, cut
    gae = functools.partial(generalized_advantages, *arrays, gamma=gamma)
    advantages = valid * gae(gae_lambda=spec.gae_lambda)
    errors = advantages if spec.critic_lambda == spec.gae_lambda else valid * gae(gae_lambda=spec.critic_lambda)
    return advantages.ravel(), (errors + estimates.values).ravel()


def standardized(advantages: np.ndarray, valid: np.ndarray, total: Total) -> tuple[np.ndarray, float]:
    """Return them centred and divided by their deviation, and that deviation."""
    _, mean, variance = batch_moments(advantages[valid], total)
    deviation = np.sqrt(variance) + 1e-8
    return (advantages - mean) / deviation, float(deviation)
