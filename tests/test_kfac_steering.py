"""Overruling the periods, shortening a step, and taking steps back."""

import itertools
import sys
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from common.probing import PLAIN, random_variable

FILES = ("kfac.py", "estimator.py", "averages.py", "corrections.py", "refresh.py", "stepper.py", "probe.py")
X = np.random.default_rng(0).normal(size=(4, 5, 3))


def regression(**settings):
    kernel = random_variable(3, 2)
    objective = lambda x: (tf.reduce_mean((x @ kernel - 1) ** 2), kfac.Normal(x @ kernel))
    return kernel, kfac.KfacOptimizer(objective, [kernel], **{"learning_rate": 0.1, **settings})


def test_a_step_may_overrule_the_periods():
    v = tf.Variable(np.zeros((1, 1)))
    objective = lambda x: (tf.reduce_sum(v), kfac.Normal(x @ v))
    settings = {**PLAIN, "refresh_period": 100, "stats_period": 100, "stats_decay": 0.0, "damping": 1e-12}
    optimizer, curvatures = kfac.KfacOptimizer(objective, [v], **settings), []
    orders = [(False, False), (True, None), (False, True), (None, True), (True, True)]
    for step, (statistics, refresh) in enumerate(orders):
        before = v.numpy()
        optimizer.step(np.array([[np.sqrt(step + 1)]]), statistics=statistics, refresh=refresh)
        curvatures.append(1 / (before - v.numpy()).item())
    np.testing.assert_allclose(curvatures, [1, 1, 2, 2, 5])


@pytest.mark.parametrize("momentum_type", ["regular", "adam"])
def test_the_one_call_step_is_the_same_as_the_long_way_round(momentum_type):
    settings = {"cold_steps": 0, "weight_decay": 0.1, "momentum_type": momentum_type}
    (kernel, optimizer), (expected, pieced) = regression(**settings), regression(**settings, micro_batches=2)
    optimizer.step(X[0])
    pieced.set_state(optimizer.get_state())
    expected.assign(kernel)
    for x in X[1:]:
        ours, theirs = (each.step(x, statistics=False, refresh=False) for each in (optimizer, pieced))
        assert (ours.loss, ours.kl, ours.clip) == pytest.approx((theirs.loss, theirs.kl, theirs.clip))
    np.testing.assert_allclose(kernel.numpy(), expected.numpy())


def test_shortening_keeps_a_share_of_the_last_step_only():
    kernel, optimizer = regression(cold_steps=0)
    optimizer.step(X[0])
    start = kernel.numpy()
    optimizer.step(X[1])
    move = kernel.numpy() - start
    optimizer.shorten(0.5)
    optimizer.shorten(0.4)
    np.testing.assert_allclose(kernel.numpy(), start + 0.2 * move)
    assert optimizer.step(X[2] * np.inf).skipped
    optimizer.shorten(0.0)
    np.testing.assert_allclose(kernel.numpy(), start + 0.2 * move)
    with pytest.raises(ValueError, match="from 0 to 1"):
        optimizer.shorten(1.5)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 0.25),
        ({"momentum_type": "qmodel", "learning_rate": None}, 0.25),
        ({"momentum_type": "adam"}, 1),
        ({"momentum_type": "adam", "cold_steps": 1}, 0.25),
    ],
)
def test_shortening_cuts_the_velocity_where_that_is_the_move(settings, kept):
    _, optimizer = regression(**{"cold_steps": 0, **settings})
    optimizer.step(X[0])
    velocity = optimizer.get_state()["velocity/0"]
    optimizer.shorten(0.25)
    assert velocity.all()
    np.testing.assert_allclose(optimizer.get_state()["velocity/0"], kept * velocity)


def interrupted(action, line):
    """Run `action` with Ctrl-C at the given line of the optimiser's own files. Return whether that was reached."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(FILES):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_a_restore_point_undoes_a_step_that_was_interrupted_at_any_line():
    settings = {"cold_steps": 1, "refresh_period": 1, "eigenvalue_correction": True}
    (kernel, optimizer), (expected, untouched) = regression(**settings), regression(**settings)
    for step, x in enumerate(X):
        orders = {"statistics": False, "refresh": False} if step == 3 else {}
        # The first two steps trace, and each interruption makes them begin again, so only some lines are tried.
        for line in itertools.count(0, 1 if step > 1 else 23):
            weights, undo = kernel.numpy(), optimizer.restore_point()
            if not interrupted(partial(optimizer.step, x, **orders), line):
                break
            undo()
            kernel.assign(weights)
        assert line > 50
        untouched.step(x, **orders)
        np.testing.assert_equal(optimizer.get_state(), untouched.get_state())
        np.testing.assert_array_equal(kernel.numpy(), expected.numpy())
