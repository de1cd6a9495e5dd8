"""Each distribution's curvature, in the exact and the sampled mode."""

import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from common.dense import jacobian, softmax_fisher
from common.probing import assert_solves, normal, random_variable, solved


def test_softmax_on_one_example():
    kernel, x = random_variable(3, 4), normal(1, 3)
    gradient, step, _ = solved(lambda _, x: kfac.Categorical(x @ kernel, weight=3), [kernel], x)
    assert_solves(3 * softmax_fisher(lambda: x @ kernel, [kernel]), gradient, step)


def test_bernoulli_on_one_example():
    kernel, x = random_variable(3, 2), normal(1, 3)
    gradient, step, _ = solved(lambda _, x: kfac.Bernoulli(x @ kernel), [kernel], x)
    p, matrix = tf.sigmoid(x @ kernel).numpy().ravel(), jacobian(lambda: x @ kernel, [kernel])
    assert_solves(matrix.T * (p * (1 - p)) @ matrix, gradient, step)


@pytest.mark.parametrize(("mode", "tolerance"), [("exact", 1e-12), ("sampled", 0.01)])
def test_uniform_softmax_has_the_known_output_factor(mode, tolerance):
    kernel = tf.Variable(np.zeros((2, 3)))
    _, _, optimizer = solved(
        lambda _, x: kfac.Categorical(x @ kernel), [kernel], normal(30_000, 2), estimation_mode=mode
    )
    (stats,) = optimizer.get_stats().values()
    np.testing.assert_allclose(stats.bprop, np.eye(3) / 3 - 1 / 9, atol=tolerance)


@pytest.mark.parametrize("make", [kfac.Categorical, kfac.Bernoulli, lambda z, **o: kfac.Normal(z, 0.5, **o)])
def test_sampled_mode_estimates_exact_mode(make):
    kernel, x = random_variable(2, 3), normal(40_000, 2)
    predict = lambda _, x: make(x @ kernel, weight=2.0)
    exact, sampled = (
        next(iter(solved(predict, [kernel], x, estimation_mode=mode)[2].get_stats().values())).bprop
        for mode in ("exact", "sampled")
    )
    np.testing.assert_allclose(sampled, exact, atol=0.04 * exact.max())
