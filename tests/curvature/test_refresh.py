"""The eigensolver's thread, and its failures."""

import gc
import itertools
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from acktr.curvature import eigen
from common.classifier import classifier, run
from common.dense import flat
from common.probing import PLAIN, normal, random_variable, solved


def eigen_threads():
    return {thread for thread in threading.enumerate() if thread.name == "acktr-eigen"}


def test_a_result_is_installed_one_refresh_later():
    v = tf.Variable(np.zeros((1, 1)))
    objective = lambda x: (tf.reduce_sum(v), kfac.Normal(x @ v))
    settings = {**PLAIN, "async_refresh": True, "refresh_period": 2, "stats_decay": 0.0, "damping": 1e-12}
    optimizer, curvatures = kfac.KfacOptimizer(objective, [v], **settings), []
    for step in range(8):
        before = v.numpy()
        optimizer.step(np.array([[np.sqrt(step + 1)]]))
        curvatures.append(1 / (before - v.numpy()).item())
    np.testing.assert_allclose(curvatures, [1, 1, 1, 1, 3, 3, 5, 5])


def test_a_slow_worker_gives_the_same_weights(monkeypatch):
    (fast, first), (slow, second) = (classifier(learning_rate=0.1, refresh_period=2, cold_steps=1) for _ in range(2))
    run(first, 0, 10)
    eigh = np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: (time.sleep(0.02), eigh(matrix))[1])
    run(second, 0, 10)
    np.testing.assert_array_equal(flat(fast.get_weights()), flat(slow.get_weights()))


@pytest.mark.parametrize("how", ["close", "drop"])
def test_the_thread_stops(how):
    before = eigen_threads()
    _, optimizer = classifier(learning_rate=0.1, refresh_period=1, cold_steps=0)
    run(optimizer, 0, 3)
    (thread,) = eigen_threads() - before
    if how == "close":
        optimizer.close()
    else:
        del optimizer
        gc.collect()
        thread.join(10)
    assert not thread.is_alive()


def test_a_busy_worker_does_not_keep_the_process_alive():
    code = "import time; from acktr.compute.background import JobQueue\n"
    code += "queue = JobQueue('sleeper'); queue.submit(lambda: time.sleep(999))"
    assert subprocess.run([sys.executable, "-c", code], timeout=120, capture_output=True).returncode == 0


@pytest.mark.parametrize("background", [False, True])
def test_a_failing_solver_leaves_the_previous_basis(monkeypatch, background):
    kernel, eigh, calls = random_variable(3, 2), np.linalg.eigh, itertools.count(1)

    def flaky(matrix):
        if next(calls) >= 3:  # the first decomposition takes two calls
            raise np.linalg.LinAlgError("did not converge")
        return eigh(matrix)

    monkeypatch.setattr(eigen.np.linalg, "eigh", flaky)
    _, first_step, optimizer = solved(lambda _, x: x @ kernel, [kernel], normal(5, 3), async_refresh=background)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in range(2, 6):
            before = kernel.numpy()
            optimizer.step(scale * normal(5, 3))
            np.testing.assert_allclose((before - kernel.numpy()).ravel(), first_step)
    assert sum("eigendecomposition failed" in str(warning.message) for warning in caught) == 1


def test_a_solver_that_never_works_leaves_diagonal_factors(monkeypatch):
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: (np.full(len(matrix), np.nan), matrix))
    kernel, x = random_variable(3, 1), normal(5, 3)
    with pytest.warns(RuntimeWarning, match="eigendecomposition failed"):
        gradient, step, _ = solved(lambda _, x: x @ kernel, [kernel], x, damping=1.0)
    np.testing.assert_allclose(step, gradient / (np.mean(x * x, 0) + 1))


def test_a_large_factor_is_decomposed_in_its_own_precision_to_within_its_rounding():
    rows = np.maximum(np.random.default_rng(0).normal(size=(300, 1030)), 0)
    covariance = (rows.T @ rows / len(rows)).astype(np.float32)  # of low rank, as that of a few ReLUs' outputs is
    values, vectors = eigen.checked_eigh(covariance)
    exact, rounding = np.linalg.eigvalsh(covariance.astype(float)), np.finfo(np.float32).eps * values.max()
    np.testing.assert_allclose(values, exact, rtol=1e-5, atol=rounding)
    np.testing.assert_allclose((vectors * values) @ vectors.T, covariance, atol=rounding)
    covariance[5, 0] = np.nan
    with pytest.raises(np.linalg.LinAlgError):
        eigen.checked_eigh(covariance)
