import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

from acktr import ACKTR, Batch
from acktr.algorithms import sac
from acktr.algorithms.dynamics import DynamicsHead, novelty

BOX = spaces.Box(-1, 1, (1,))
SMALL = {"preset": "replay", "replay_examples": 64, "warmup_steps": 64, "hidden_sizes": [16]}
SMALL |= {"normalize_observations": False}


def test_the_targets_are_the_standardised_changes_and_rewards_and_a_constant_feature_gives_zeros():
    rng = np.random.default_rng(0)
    before, changes, rewards = (rng.random(shape, np.float32) for shape in ((50, 3), (50, 2), 50))
    after = before + np.pad(changes, [(0, 0), (0, 1)])
    targets = DynamicsHead(3, 1.0).targets([tf.constant(before)], [tf.constant(after)], tf.constant(rewards))
    expected = np.column_stack([stats.zscore(changes), np.zeros(50), stats.zscore(rewards)])
    np.testing.assert_allclose(targets, expected, atol=1e-4)


def test_a_wide_observation_is_projected_so_that_its_last_feature_still_counts():
    head, after = DynamicsHead(500, 1.0), np.zeros((50, 500), np.float32)
    after[:, -1] = np.arange(50)
    targets = head.targets([tf.zeros((50, 500))], [tf.constant(after)], tf.zeros(50)).numpy()
    assert targets.shape == (50, head.width) == (50, 32)
    np.testing.assert_allclose(
        np.abs(targets[:, :-1].T), np.tile(np.abs(stats.zscore(after[:, -1])), (31, 1)), atol=0.01
    )


def test_novelty_is_one_more_where_the_squared_difference_is_e_times_as_large():
    outputs = np.float32([[[0, 0], [1, -1]], [[5, 5], [5 + np.e**0.5, 5 - np.e**0.5]]])
    np.testing.assert_allclose(novelty(tf.constant(outputs)), [-0.5, 0.5], atol=1e-3)


def batch(seen, actions, following, terminated=False):
    nothing = np.zeros(seen.shape[:2])
    flags = {"rewards": nothing, "terminated": nothing == (not terminated), "truncated": nothing == terminated}
    return Batch(observations=seen, actions=actions, next_observations=following, **flags)


def test_the_critics_learn_what_an_action_does():
    options = {"critic_hidden_sizes": [32], "steps_per_update": 4, "total_steps": 3200}
    agent, rng = ACKTR(observation_space=BOX, action_space=BOX, **SMALL | options), np.random.default_rng(0)
    for _ in range(50):
        seen, actions = rng.uniform(-0.5, 0.5, (32, 2, 1)), rng.uniform(-1, 1, (32, 2, 1))
        agent.update(batch(seen, actions, seen - actions / 2))
    asked = np.float32([[-0.8], [0], [0.5]])
    predicted = agent._algorithm._critic_outputs([tf.zeros((3, 1))], tf.constant(asked))[1][..., 0]
    np.testing.assert_allclose(predicted, np.tile(-asked * 3**0.5, 2), atol=0.15)  # the deviation of U(−1, 1) is 1/√3


@pytest.mark.parametrize(("terminated", "curiosity"), [(False, 0.6 * 0.9), (True, 0)])
def test_curiosity_falls_over_the_budget_and_ends_with_a_termination(terminated, curiosity):
    agent, zeros = ACKTR(observation_space=BOX, action_space=BOX, total_steps=160, **SMALL), np.zeros((8, 2, 1))
    for ends in terminated, False:
        agent.update(batch(zeros, zeros, zeros, ends))
    assert agent._algorithm._exploration().curiosity == pytest.approx(curiosity)


def test_novelty_that_lasts_is_worth_gamma_times_curiosity(monkeypatch):
    monkeypatch.setattr(sac, "novelty", lambda predictions: tf.ones_like(predictions[:, 0, 0]))
    options = {"critic_hidden_sizes": [16], "steps_per_update": 4, "gamma": 0.5, "return_steps": 1}
    agent, zeros = ACKTR(observation_space=BOX, action_space=BOX, **SMALL | options), np.zeros((32, 2, 1))
    for actions in np.random.default_rng(0).uniform(-1, 1, (30, 32, 2, 1)):
        agent.update(batch(zeros, actions, zeros))
    assert agent.inspect(np.zeros(1)).values == pytest.approx(0.5 * 0.6, abs=0.03)
