"""Saving the optimiser and going on from it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from common.classifier import classifier, run
from common.dense import flat
from common.probing import normal, random_variable


@pytest.mark.parametrize("through", ["arrays", "checkpoint"])
@pytest.mark.parametrize("pause", [1, 7])
def test_the_whole_state_saves_and_restores(tmp_path, through, pause):
    settings = {
        "learning_rate": 0.1,
        "refresh_period": 2,
        "stats_period": 2,
        "cold_steps": 2,
        "adapt_damping": kfac.DampingAdaptation(interval=2),
    }
    (model, optimizer), (restored, successor) = classifier(**settings), classifier(**settings)
    run(optimizer, 0, pause)
    if through == "arrays":
        restored.set_weights(model.get_weights())
        successor.set_state(optimizer.get_state())
    else:
        path = tf.train.Checkpoint(model=model, optimizer=optimizer).save(tmp_path / "state")
        tf.train.Checkpoint(model=restored, optimizer=successor).restore(path).assert_consumed()
    run(optimizer, pause, 12)
    run(successor, pause, 12)
    np.testing.assert_array_equal(flat(restored.get_weights()), flat(model.get_weights()))


@pytest.mark.parametrize("settings", [{}, {"eigenvalue_correction": True}])
def test_the_periods_that_it_chose_and_the_corrections_are_restored_too(settings):
    (model, optimizer), (restored, successor) = (classifier(learning_rate=0.1, **settings) for _ in range(2))
    run(optimizer, 0, 43)
    restored.set_weights(model.get_weights())
    successor.set_state(optimizer.get_state())
    run(optimizer, 43, 60)
    run(successor, 43, 60)
    np.testing.assert_array_equal(flat(restored.get_weights()), flat(model.get_weights()))


def test_a_layer_that_had_a_generic_block_when_it_was_saved_starts_afresh():
    first, second, x = random_variable(3, 2), random_variable(2, 2), normal(5, 3)

    def objective(x, layers, generic=False):
        if generic:
            layers.register_generic(first, len(x))
        return tf.reduce_mean((x @ first @ second) ** 2), kfac.Normal(x @ first @ second)

    settings = {"learning_rate": 0.1, "cold_steps": 0, "stats_period": 5, "refresh_period": 5}
    old = kfac.KfacOptimizer(lambda x, layers: objective(x, layers, True), [first, second], **settings)
    new = kfac.KfacOptimizer(objective, [first, second], **settings)
    loss = old.step(x).loss
    new.set_state(old.get_state())
    with pytest.warns(UserWarning, match="start afresh"):
        assert [new.step(x).loss for _ in range(3)][-1] < loss
    weights = [new.get_state()[f"statistics_weight/{name}"] for name in ("0.input", "1.input")]
    assert weights == [1, 1.95]


def test_a_state_for_other_blocks_is_refused():
    (_, optimizer), (_, other) = classifier(learning_rate=0.1), classifier(learning_rate=0.1, separate_bias=True)
    run(optimizer, 0, 1)
    other.set_state(optimizer.get_state())
    with pytest.raises(ValueError, match="for other blocks"):
        run(other, 0, 1)


@pytest.mark.parametrize("distribution", [kfac.Bernoulli, kfac.Normal, kfac.Categorical])
def test_a_wide_layer_of_independent_outputs_has_a_diagonal_factor(distribution):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(300), keras.layers.Dense(300)])

    def build(**settings):
        objective = lambda x: (tf.reduce_mean((outputs := model(x)) ** 2), distribution(outputs))
        return kfac.KfacOptimizer(objective, model.trainable_variables, learning_rate=0.1, cold_steps=0, **settings)

    x, optimizer = np.ones((4, 3), np.float32), build()
    optimizer.step(x)
    hidden, last = (optimizer.get_stats()[layer.kernel.path].bprop for layer in model.layers)
    assert (hidden.ndim, last.ndim) == (2, 2 if distribution is kfac.Categorical else 1)

    state = optimizer.get_state()  # with a full factor, as release 0.1.0 saved it
    state["statistics/2.output"] = np.diag(last) if last.ndim == 1 else last
    restored = build(stats_period=100)
    restored.set_state(state)
    assert not restored.step(x).skipped
    np.testing.assert_array_equal(restored.get_stats()[model.layers[1].kernel.path].bprop, last)
