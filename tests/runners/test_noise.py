"""The noise on continuous actions, as the environments get it."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR

LENGTH, STD = 4, 0.1


class Still(gymnasium.Env):
    """Its observation never changes, so an action differs from the next only by its noise."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 0.0, False, self.steps == LENGTH, {}


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_noise_keeps_its_size_and_lasts_across_batches_but_not_episodes(correlation):
    with ACKTR(Still, noise_correlation=correlation, initial_log_std=np.log(STD), num_envs=16) as agent:
        actions = np.concatenate([agent.runner.collect(3).actions for _ in range(800)])
    pairs = actions.reshape(-1, 2 * LENGTH, 16 * 2).transpose(1, 0, 2).reshape(2 * LENGTH, -1) / STD  # of episodes
    within = correlation ** np.abs(np.arange(LENGTH)[:, None] - np.arange(LENGTH))
    np.testing.assert_allclose(np.cov(pairs), np.kron(np.eye(2), within), atol=0.05)
    np.testing.assert_allclose(np.corrcoef(actions.reshape(len(actions), -1).T[:4]), np.eye(4), atol=0.1)
