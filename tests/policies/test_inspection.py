import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats
from scipy.special import log_softmax

from acktr import ACKTR
from common.toy_envs import Bandit, Counter

SAMPLES = 20_000


def agent_for(actions, **settings):
    return ACKTR(observation_space=spaces.Discrete(2), action_space=actions, policy_gain=1, **settings)


def test_probabilities_are_those_with_which_predict_acts_under_a_mask():
    agent, mask = agent_for(spaces.Discrete(4, start=3)), np.array([1, 0, 1, 1], np.int8)
    actions, _ = agent.predict(np.ones(SAMPLES, int), action_mask=mask)
    seen = agent.inspect(1, 5, action_mask=mask)
    np.testing.assert_allclose(seen.probabilities, np.bincount(actions - 3) / SAMPLES, atol=0.01)
    assert (seen.log_probs, seen.entropy) == pytest.approx(
        (np.log(seen.probabilities[2]), stats.entropy(seen.probabilities))
    )
    assert (seen.probabilities[1], seen.mean, seen.state) == (0, None, None)


def test_a_normal_policy_is_given_in_the_actions_units():
    agent = agent_for(spaces.Box(10, 30, (2,)), initial_log_std=-2)
    seen = agent.inspect([0, 1], [[12, 25], [20, 30]])
    np.testing.assert_allclose(seen.mean.clip(10, 30), agent.predict([0, 1], deterministic=True)[0], rtol=1e-5)
    normal = stats.norm(seen.mean, 10 * np.exp(-2))
    inside, tail = normal.logpdf([[12, 25], [20, 30]]), normal.logsf(30)
    np.testing.assert_allclose(seen.log_probs, [inside[0].sum(), inside[1, 0] + tail[1, 1]], rtol=1e-4)
    np.testing.assert_allclose([seen.entropy, seen.std[:, 0]], [normal.entropy().sum(1), normal.std()[:, 0]], rtol=1e-5)


def test_a_squashed_policy_is_described_as_predict_samples_it():
    agent = agent_for(spaces.Box(10, 30, (1,)), preset="replay", hidden_sizes=[4])
    actions, _ = agent.predict(np.ones(SAMPLES, int))
    seen = agent.inspect(np.ones(SAMPLES, int), actions)
    assert (seen.mean[0, 0], seen.std[0, 0]) == pytest.approx((np.median(actions), actions.std()), rel=0.03)
    assert seen.entropy[0] == pytest.approx(-seen.log_probs.mean(), abs=0.03)
    assert seen.entropy[0] == pytest.approx(stats.differential_entropy(actions[:, 0]), abs=0.05)


def test_values_are_in_the_units_of_the_rewards():
    with ACKTR(lambda: Bandit(reward=lambda cue, action: 300 + 100 * cue), num_envs=4, hidden_sizes=[4]) as agent:
        np.testing.assert_allclose(agent.learn(16_000).inspect([0, 1]).values, [300, 400], rtol=0.02)


def test_a_recurrent_state_goes_round_as_in_a_rollout():
    with ACKTR(Counter, num_envs=2, lstm_size=3, normalize_observations=False, policy_gain=1) as agent:
        batch, state = agent.runner.collect(5), None
    for t in range(5):
        seen = agent.inspect(batch.observations[t], batch.actions[t], state, episode_start=batch.episode_steps[t] == 0)
        log_probs = log_softmax(batch.rollout.outputs.reshape(5, 2, -1)[t], -1)[range(2), batch.actions[t]]
        np.testing.assert_allclose([seen.values, seen.log_probs], [batch.rollout.values[t], log_probs], atol=1e-6)
        state = seen.state
