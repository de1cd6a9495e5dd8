"""`output_damping` against the dense matrix: it is the curvature of a penalty on the change of a layer's outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import kfac
from common.dense import normal_fisher
from common.probing import DAMPING, assert_solves, normal, random_variable, solved

GAMMA = 0.7
F64 = {"dtype": "float64", "bias_initializer": "random_normal"}


def mixed(outputs):
    return tf.tensordot(outputs, normal(outputs.shape[-1], 2), 1)


def fishers(layer, x):
    """The model's, and that of the layer's own outputs."""
    layer.build(x.shape)
    outputs = lambda: layer(tf.constant(x))
    return [normal_fisher(function, layer.weights, len(x)) for function in (lambda: mixed(outputs()), outputs)]


@pytest.mark.parametrize(
    ("layer", "shape", "settings"),
    [
        (keras.layers.Dense(3, **F64), (6, 4), {}),
        (keras.layers.Dense(3, **F64), (6, 4), {"eigenvalue_correction": True}),
        (keras.layers.Dense(3, **F64), (6, 5, 4), {}),
        (keras.layers.Conv1D(3, 2, **F64), (6, 6, 2), {}),
    ],
)
def test_it_charges_for_the_mean_squared_change_of_the_outputs(layer, shape, settings):
    x = normal(*shape)
    model, own = fishers(layer, x)
    positions = 5 if len(shape) == 3 else 1
    gradient, step, _ = solved(lambda _, x: mixed(layer(x)), layer.weights, x, output_damping=GAMMA, **settings)
    assert_solves(model + GAMMA * own / positions, gradient, step)


def test_a_bias_with_its_own_block_gets_it_too():
    layer, x = keras.layers.Dense(3, **F64), normal(6, 4)
    model, own = fishers(layer, x)
    gradient, step, _ = solved(lambda _, x: mixed(layer(x)), layer.weights, x, output_damping=GAMMA, separate_bias=True)
    assert_solves((model + GAMMA * own)[-3:, -3:], gradient[-3:], step[-3:])


@pytest.mark.parametrize(
    "settings", [{"damping_mode": "factored"}, {"approximations": {"repeated_dense": "kron_series_1"}}]
)
def test_it_comes_before_factored_damping(settings):
    kernel, x = random_variable(3, 2), normal(6, 3, 3)
    gradient, step, _ = solved(lambda _, x: mixed(x @ kernel), [kernel], x, output_damping=GAMMA, **settings)
    inputs, outputs = np.einsum("nti,ntj->ij", x, x) / 18, 3 * normal(2, 2) @ normal(2, 2).T + GAMMA * np.eye(2)
    pi = np.sqrt(np.diag(inputs).mean() / np.diag(outputs).mean())
    damped = np.kron(inputs + pi * DAMPING**0.5 * np.eye(3), outputs + DAMPING**0.5 / pi * np.eye(2))
    assert_solves(damped, gradient, step, damping=0)


def test_a_negative_one_is_refused():
    with pytest.raises(ValueError, match="output_damping must be 0 or more"):
        kfac.KfacOptimizer(lambda: None, [random_variable(2)], learning_rate=0.1, output_damping=-1)
