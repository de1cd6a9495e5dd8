"""The step rules, as pure functions. A vector is a list of tensors, one for each variable."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from acktr.curvature.settings import DampingAdaptation

Vector = list[tf.Tensor]


class Proposal(NamedTuple):
    """The weights move by −η × `direction`."""

    velocity: Vector
    direction: Vector
    clip: tf.Tensor  # the factor ν by which the bound shortened the step
    squared_norm: tf.Tensor  # of the clipped term over η, in the damped curvature


def dot(first: Sequence[tf.Tensor], second: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(x * y) for x, y in zip(first, second, strict=True)])


def combine(a: tf.Tensor, first: Sequence[tf.Tensor], b: tf.Tensor, second: Sequence[tf.Tensor]) -> Vector:
    return [a * x + b * y for x, y in zip(first, second, strict=True)]


def clip_factor(squared_norm: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
    """Return ν = min(1, √(bound / squared_norm)), which is 1 for a zero vector."""
    return tf.where(squared_norm > bound, tf.sqrt(bound / squared_norm), tf.ones_like(bound))


def regular(
    gradient: Vector,
    velocity: Vector,
    solve: Callable[[Vector], Vector],
    rate: tf.Tensor,
    momentum: tf.Tensor,
    bound: tf.Tensor,
) -> Proposal:
    """p = Pg; v ← m v + ν p; move along v. The bound is on the new term alone: η² ν² gᵀp ≤ bound."""
    natural = solve(gradient)
    squared_norm = tf.maximum(dot(gradient, natural), 0)
    clip = clip_factor(rate**2 * squared_norm, bound)
    velocity = combine(momentum, velocity, clip, natural)
    return Proposal(velocity, velocity, clip, clip**2 * squared_norm)


def adam(
    gradient: Vector,
    velocity: Vector,
    solve: Callable[[Vector], Vector],
    rate: tf.Tensor,
    momentum: tf.Tensor,
    bound: tf.Tensor,
) -> Proposal:
    """v ← m v + g; p = Pv; move along ν p. The bound is on the whole step. There is no second moment."""
    velocity = combine(momentum, velocity, 1.0, gradient)
    natural = solve(velocity)
    squared_norm = tf.maximum(dot(velocity, natural), 0)
    clip = clip_factor(rate**2 * squared_norm, bound)
    return Proposal(velocity, [clip * tensor for tensor in natural], clip, clip**2 * squared_norm)


def cold(gradient: Vector, velocity: Vector, momentum: tf.Tensor, max_norm: tf.Tensor) -> Proposal:
    """v ← m v + g, with g cut to `max_norm`; move along v."""
    clip = clip_factor(dot(gradient, gradient), max_norm**2)
    velocity = combine(momentum, velocity, clip, gradient)
    return Proposal(velocity, velocity, clip, tf.constant(np.nan, clip.dtype))


def solve_quadratic(matrix: np.ndarray, slopes: np.ndarray, momentum: float | None, precision: float) -> np.ndarray:
    """Return the z = (α, μ) that minimises ½ zᵀMz + bᵀz, with μ held at `momentum` if that is given.

    If the two directions are parallel to within `precision`, or one is zero, only the other is used.
    """
    (first, cross), (_, second) = matrix
    if momentum is None:
        if first * second - cross**2 > precision * first * second > 0:
            return -np.linalg.solve(matrix, slopes)
        momentum = -slopes[1] / second if first <= 0 < second else 0.0
    return np.array([-(slopes[0] + momentum * cross) / first if first > 0 else 0.0, momentum])


def adapted_damping(damping: float, change: float, predicted: float, rule: DampingAdaptation, floor: float) -> float:
    """Return λ lowered if the loss fell about as predicted, and raised if it fell far less, rose or is no number."""
    factor = rule.decay**rule.interval
    if not change <= 0 or not np.isfinite(change + predicted):
        damping /= factor
    elif change < 0 and (predicted >= 0 or change / predicted > 0.75):
        damping *= factor
    elif predicted < 0 and change / predicted < 0.25:
        damping /= factor
    return min(max(damping, rule.min_damping + floor), rule.max_damping)
