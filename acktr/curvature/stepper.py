"""The device's part of a step: precondition, clip, and move the weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from acktr.compute.batching import without_numbers
from acktr.compute.compiled import Compiled
from acktr.compute.variables import Variable, backing
from acktr.curvature import rules
from acktr.curvature.graph.tracing import compute_dtype
from acktr.curvature.probe import Measurement, Probe
from acktr.curvature.rules import Vector
from acktr.curvature.settings import KfacSettings

Basis = Mapping[str, tf.Tensor]
Numbers = tuple[float, ...]  # a step's η, momentum, bound and damping, then any weight decays
Propose = Callable[..., tuple[rules.Proposal, Any]]


class Move(NamedTuple):
    """What a step did. If it would not have been finite, nothing was changed."""

    finite: bool
    learning_rate: float = 0.0
    momentum: float = 0.0
    clip: float = 0.0
    kl: float = 0.0
    predicted_change: float = math.nan


def read_outcome(numbers: Sequence[float], outcome: np.ndarray) -> tuple[Move, float]:
    """Return the move and the loss, from what the device reported of a step."""
    (rate, momentum), (finite, clip, squared_norm, predicted, loss) = numbers[:2], outcome.tolist()
    return Move(True, rate, momentum, clip, rate**2 * squared_norm / 2, predicted) if finite else Move(False), loss


class Stepper:
    """Holds the velocity. The step is computed once, on the first device, and assigned to every copy of a variable."""

    def __init__(self, variables: Sequence[Variable], settings: KfacSettings, probe: Probe, device: str) -> None:
        self._weights = [backing(variable) for variable in variables]
        self._settings, self._probe, self._device = settings, probe, device
        self._dtype = compute_dtype(variables)
        self._factored = settings.damping_mode == "factored"
        self._constraints = [variable.constraint for variable in variables]
        # Functions of their own, so that the arithmetic is traced once for all the graphs that it is part of.
        cold, self._compute_natural = (
            tf.function(partial(self._compute, propose), autograph=False, jit_compile=settings.jit_compile or None)
            for propose in (self._propose_cold, self._propose_solved if settings.solves_step else self._propose_clipped)
        )
        self._cold = Compiled(partial(self._apply, cold))
        self._natural = Compiled(partial(self._apply, self._compute_natural))
        self._plain = Compiled(self._measure_and_apply)
        self._numbers: tuple[Any, Any] = (None, None)  # the last step's, and their tensor
        self._direction = Compiled(self._find_direction, jit_compile=settings.jit_compile)
        self._invert = Compiled(self._trace_inverses)
        self._inverted: tuple[Basis, Basis] = ({}, {})  # the last basis, and the same with inverses
        self._shorten = Compiled(self._move_back)
        self._start: Vector = []  # the weights before the last step
        self._moved_along_velocity = True
        self.decay: tuple[float, ...] = ()  # each variable's weight decay, or nothing if all are zero
        self.set_velocity(None)

    def set_velocity(self, arrays: Sequence[np.ndarray] | None) -> None:
        """Set the velocity, to zero if `arrays` is None."""
        values = arrays or [np.zeros(weight.shape) for weight in self._weights]
        with tf.device(self._device):
            self.velocity = [tf.identity(array.astype(self._dtype.as_numpy_dtype)) for array in values]

    def shorten(self, share: float) -> None:
        """Keep only `share` of the last step, and of the velocity if that is what the weights moved along."""
        if self._start:
            velocity = self._shorten(self._start, self.velocity, self._array(share))
            if self._moved_along_velocity:
                self.velocity = velocity

    def forget_step(self) -> None:
        """Leave nothing for `shorten` to take back."""
        self._start = []

    def _move_back(self, start: Vector, velocity: Vector, share: tf.Tensor) -> Vector:
        pairs = zip(self._weights, start, strict=True)
        self._assign([old + tf.cast(share, old.dtype) * (weight.read_value() - old) for weight, old in pairs])
        return [share * tensor for tensor in velocity]

    def _assign(self, values: Vector) -> None:
        for weight, value, constraint in zip(self._weights, values, self._constraints, strict=True):
            weight.assign(value if constraint is None else constraint(value))

    def with_inverses(self, basis: Basis) -> Basis:
        """Add the damped factors' inverses, which halve the work of solving, if they hold until the next refresh."""
        settings = self._settings
        if not self._factored or callable(settings.damping) or settings.adapt_damping:
            return basis
        if basis is not self._inverted[0]:
            with tf.device(self._device):
                self._inverted = basis, {**basis, **self._invert(basis)}
        return self._inverted[1]

    def _trace_inverses(self, basis: Basis) -> Basis:
        damping = tf.constant(self._settings.damping, self._dtype)
        return {name: x for block in self._probe.blocks for name, x in block.inverses(basis, damping).items()}

    def cold_step(self, measurement: Measurement, step: int) -> Move:
        settings = self._settings
        rate = settings.cold_learning_rate
        if rate is None:
            rate = settings.value("learning_rate", step) or 0.0
        momentum = settings.value("momentum", step) or 0.0
        return self._move(self._cold, measurement.gradient, {}, rate, momentum, settings.cold_max_norm, 0.0)

    def natural_step(self, measurement: Measurement, basis: Basis, damping: float, step: int) -> Move:
        rate, momentum, bound = self._scheduled(step)
        if self._settings.solves_step:
            return self._solved_step(measurement, basis, damping, momentum)
        return self._move(self._natural, measurement.gradient, basis, rate, momentum or 0.0, bound, damping)

    def plain_step(self, batch: tuple[Any, ...], basis: Basis, damping: float, step: int) -> tuple[Move, float, Any]:
        """Measure the gradient and take a natural step in one call. Return the move, the loss and the aux."""
        numbers = self.numbers(damping, step)
        *result, aux, before = self._plain(without_numbers(batch), self.velocity, basis, self._tensor(numbers))
        move, loss = self._accept(self._natural, numbers, *result)
        if not move.finite:
            self._probe.undo_plain(before)
        return move, loss, aux

    def trace_plain_step(self, velocity: Vector, basis: Basis, numbers: tf.Tensor, batch: tuple[Any, ...]) -> Any:
        """The same inside a graph. Return the new velocity, what `read_outcome` takes, and the aux."""
        _, moved, outcome, aux, before = self._measure_and_apply(batch, velocity, basis, numbers)
        finite = outcome[0] > 0
        if before:
            tf.cond(finite, lambda: None, lambda: self._probe.undo_plain(before))
        return [tf.where(finite, new, old) for new, old in zip(moved, velocity, strict=True)], outcome, aux

    def numbers(self, damping: float, step: int) -> Numbers:
        rate, momentum, bound = self._scheduled(step)
        return self._with_decay(rate, momentum or 0.0, bound, damping)

    def _measure_and_apply(self, batch: Any, velocity: Vector, basis: Basis, numbers: tf.Tensor) -> Any:
        loss, gradient, aux, before = self._probe.trace_plain(batch)
        return *self._apply(self._compute_natural, gradient, velocity, basis, numbers, loss), aux, before

    def _scheduled(self, step: int) -> list[Any]:
        return [self._settings.value(name, step) for name in ("learning_rate", "momentum", "norm_constraint")]

    def _solved_step(self, measurement: Measurement, basis: Basis, damping: float, momentum: float | None) -> Move:
        """Take αp + μd, with p the natural gradient and d the last step, at the minimum of the quadratic model."""
        settings = self._settings
        with tf.device(self._device):
            natural, last, products = self._direction(measurement.gradient, self.velocity, basis, self._array(damping))
        *gram, slope_natural, slope_last, length = np.asarray(products, np.float64)
        inner, slopes = np.reshape(gram, (2, 2)), np.array([slope_natural, slope_last])
        fisher = self._probe.curvature(measurement, natural, last)
        if not (np.isfinite(fisher).all() and np.isfinite(products).all()):
            return Move(False)
        precision = 100 * np.finfo(self._dtype.as_numpy_dtype).eps
        alpha, mu = rules.solve_quadratic(fisher + damping * inner, slopes, momentum, precision)
        move = self._move(self._natural, natural, {}, settings.qmodel_rescale, mu, -alpha, damping)
        z = settings.qmodel_rescale * np.array([alpha, mu])
        predicted = z @ (fisher + settings.l2_coefficient * inner) @ z / 2 + slopes @ z
        return Move(move.finite, float(-z[0] / length), float(mu), 1.0, float(z @ fisher @ z / 2), float(predicted))

    def _move(
        self,
        function: Any,
        vector: Vector,
        basis: Basis,
        rate: float,
        momentum: float,
        bound: float | None,
        damping: float,
    ) -> Move:
        numbers = self._with_decay(rate, momentum, bound, damping)
        return self._accept(function, numbers, *function(vector, self.velocity, basis, self._tensor(numbers)))[0]

    def _accept(
        self, function: Any, numbers: Numbers, start: Vector, velocity: Vector, outcome: tf.Tensor
    ) -> tuple[Move, float]:
        self._start = start
        move, loss = read_outcome(numbers, outcome.numpy())
        if move.finite:
            self.velocity = velocity
            self._moved_along_velocity = function is self._cold or self._settings.momentum_type != "adam"
        return move, loss

    def _with_decay(self, rate: float, momentum: float, bound: float | None, damping: float) -> Numbers:
        return rate, momentum, math.inf if bound is None else bound, damping, *self.decay

    def _tensor(self, numbers: Numbers) -> tf.Tensor:
        if numbers != self._numbers[0]:
            self._numbers = numbers, tf.constant(self._array(numbers))
        return self._numbers[1]

    def _array(self, values: Any) -> np.ndarray:
        return np.array(values, self._dtype.as_numpy_dtype)

    def _apply(
        self, compute: Any, vector: Vector, velocity: Vector, basis: Basis, numbers: tf.Tensor, loss: Any = 0.0
    ) -> Any:
        """Move the weights, unless the loss or the move is not finite. Return them as they were, and what happened."""
        with tf.device(self._device):
            start = [weight.read_value() for weight in self._weights]
            decaying = [tf.cast(weight, self._dtype) for weight in start] if numbers.shape[0] > 4 else []
            loss = tf.cast(loss, self._dtype)
            changes, velocity, outcome = compute(vector, velocity, basis, numbers, loss, decaying)
            moved = [old - tf.cast(change, old.dtype) for old, change in zip(start, changes, strict=True)]
        self._assign(moved)
        return start, velocity, outcome

    def _compute(
        self,
        propose: Propose,
        vector: Vector,
        velocity: Vector,
        basis: Basis,
        numbers: Any,
        loss: Any,
        decaying: Vector,
    ) -> tuple[Vector, Vector, tf.Tensor]:
        """The pure part of a step. Return what to subtract from the weights, the new velocity, and the outcome."""
        rate, momentum, bound, damping, *decays = tf.unstack(numbers)
        proposal, predicted = propose(vector, velocity, basis, rate, momentum, bound, damping)
        direction = proposal.direction
        if decays:
            direction = [d + each * w for d, each, w in zip(direction, decays, decaying, strict=True)]
        total = tf.add_n([tf.reduce_sum(tensor) for tensor in direction])
        finite = tf.cast(tf.math.is_finite(rate * total + loss), self._dtype)
        rate *= finite
        outcome = [tf.cast(x, self._dtype) for x in (finite, proposal.clip, proposal.squared_norm, predicted, loss)]
        return [tf.math.multiply_no_nan(tensor, rate) for tensor in direction], proposal.velocity, tf.stack(outcome)

    def _solve(self, basis: Basis, damping: tf.Tensor, vector: Vector) -> Vector:
        solved = list(vector)
        for block in self._probe.blocks:
            parts = block.solve([vector[index] for index in block.variables], basis, damping, self._factored)
            for index, part in zip(block.variables, parts, strict=True):
                solved[index] = part
        return solved

    def _propose_cold(self, gradient: Vector, velocity: Vector, basis: Basis, *numbers: tf.Tensor) -> Any:
        _, momentum, max_norm, _ = numbers
        return rules.cold(gradient, velocity, momentum, max_norm), math.nan

    def _propose_clipped(self, gradient: Vector, velocity: Vector, basis: Basis, *numbers: tf.Tensor) -> Any:
        rate, momentum, bound, damping = numbers
        settings = self._settings
        rule = rules.regular if settings.momentum_type == "regular" else rules.adam
        proposal = rule(gradient, velocity, partial(self._solve, basis, damping), rate, momentum, bound)
        if settings.adapt_damping is None:
            return proposal, math.nan
        direction, curvature = proposal.direction, proposal.squared_norm
        if settings.momentum_type == "regular":
            blocks = self._probe.blocks
            norms = [
                b.squared_norm([direction[i] for i in b.variables], basis, damping, self._factored) for b in blocks
            ]
            curvature = tf.add_n(norms) - (damping - settings.l2_coefficient) * rules.dot(direction, direction)
        return proposal, rate**2 * curvature / 2 - rate * rules.dot(gradient, direction)

    def _propose_solved(self, natural: Vector, velocity: Vector, basis: Basis, *numbers: tf.Tensor) -> Any:
        _, momentum, length, _ = numbers
        velocity = rules.combine(momentum, velocity, length, natural)
        return rules.Proposal(velocity, velocity, 1.0, math.nan), math.nan

    def _find_direction(self, gradient: Vector, velocity: Vector, basis: Basis, damping: tf.Tensor) -> Any:
        natural, last = self._solve(basis, damping, gradient), [-tensor for tensor in velocity]
        # Scaled to a largest element of 1, since at tiny damping its square would overflow. α makes up for it.
        length = tf.reduce_max([tf.reduce_max(tf.abs(tensor)) for tensor in natural])
        length = tf.where(length > 0, length, tf.ones_like(length))
        natural = [tensor / length for tensor in natural]
        pairs = [(x, y) for x in (natural, last, gradient) for y in (natural, last)]
        return natural, last, tf.stack([*(rules.dot(x, y) for x, y in pairs), length])
