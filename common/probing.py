"""Seeing the optimiser's curvature through the step that it takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr import kfac
from common.dense import flat
from common.reference_models import IMMEDIATE

DAMPING = 0.05
PLAIN: dict[str, Any] = {
    **IMMEDIATE,
    "learning_rate": 1.0,
    "damping": DAMPING,
    "momentum": None,
    "norm_constraint": None,
    "estimation_mode": "exact",
}


def random_variable(*shape: int, name: str | None = None) -> tf.Variable:
    return tf.Variable(
        np.random.default_rng([len(shape), *shape, *(name or "").encode()]).normal(size=shape), name=name
    )


def solved(
    predict: Callable[..., Any], variables: Sequence[Any], *batch: Any, mask: Any = None, **settings: Any
) -> tuple[np.ndarray, np.ndarray, kfac.KfacOptimizer]:
    """Return a random g, the optimiser's (F + λI)⁻¹ g, and the optimiser. The variables are left as they were.

    `predict(layers, *batch)` returns the distributions, or a tensor that is taken as a unit normal's mean.
    """
    start = [np.array(variable.numpy()) for variable in variables]
    gradient = [np.random.default_rng(index).normal(size=array.shape) for index, array in enumerate(start)]

    @tf.autograph.experimental.do_not_convert
    def objective(*batch: Any, layers: kfac.LayerCollection) -> Any:
        predicted = predict(layers, *batch)
        loss = tf.add_n([tf.reduce_sum(variable * g) for variable, g in zip(variables, gradient, strict=True)])
        return loss, kfac.Normal(predicted) if tf.is_tensor(predicted) else predicted

    optimizer = kfac.KfacOptimizer(objective, variables, **{**PLAIN, **settings})
    optimizer.step(*batch, mask=mask)
    step = flat(start) - flat([variable.numpy() for variable in variables])
    for variable, array in zip(variables, start, strict=True):
        variable.assign(array)
    return flat(gradient), step, optimizer


def assert_solves(fisher: np.ndarray, gradient: np.ndarray, step: np.ndarray, damping: float = DAMPING) -> None:
    expected = np.linalg.solve(fisher + damping * np.eye(len(fisher)), gradient)
    np.testing.assert_allclose(step, expected, atol=1e-6 * np.abs(expected).max())


def blocks_of(optimizer: kfac.KfacOptimizer) -> list[str]:
    """Return "kind approximation" for each variable."""
    return [f"{stats.kind} {stats.approximation}" for stats in optimizer.get_stats().values()]


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape)
