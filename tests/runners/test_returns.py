import numpy as np
import pytest

from acktr.runners.returns import generalized_advantages, n_step_returns


@pytest.mark.parametrize(("truncated", "target"), [(True, 5.5), (False, 1.0)])
def test_a_time_limit_is_no_failure(truncated, target):
    # The second step starts a new episode, whose value is 100.
    rewards, values, next_values = np.ones((2, 1)), np.array([[0.0], [100]]), np.array([[5.0], [100]])
    ends = np.array([[not truncated], [False]]), np.array([[truncated], [False]])
    assert n_step_returns(rewards, next_values, *ends, gamma=0.9)[0] == pytest.approx(target)
    assert generalized_advantages(rewards, values, next_values, *ends, gamma=0.9, gae_lambda=0.7)[0] == pytest.approx(
        target
    )


def test_gae_is_the_discounted_sum_of_td_errors():
    rewards, values = np.random.default_rng(0).normal(size=(2, 6, 1))
    never = np.zeros((5, 1), bool)
    errors = (rewards[:5] + 0.9 * values[1:] - values[:5]).ravel()
    expected = [sum(0.45**k * error for k, error in enumerate(errors[t:])) for t in range(5)]
    actual = generalized_advantages(rewards[:5], values[:5], values[1:], never, never, gamma=0.9, gae_lambda=0.5)
    np.testing.assert_allclose(actual.ravel(), expected)


def test_n_step_returns_bootstrap_only_at_the_end():
    never = np.zeros((3, 1), bool)
    returns = n_step_returns(np.ones((3, 1)), np.array([[99.0], [99], [8]]), never, never, gamma=0.5)
    np.testing.assert_allclose(returns.ravel(), [2.75, 3.5, 5])
