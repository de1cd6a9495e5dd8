"""K-FAC for any TensorFlow 2 model. See docs/optimizer.md for its use and docs/mathematics.md for the formulas."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from acktr.compute.replicas import Replicas
from acktr.compute.state import Checkpointable, Undo, prefixed, remember, section, together
from acktr.compute.step_loop import Rows, StepLoop, Turn, row_of, stacked
from acktr.compute.variables import Variable, backing, checked_variables
from acktr.curvature.distributions import Bernoulli, Categorical, Distribution, Normal
from acktr.curvature.estimator import Estimator
from acktr.curvature.graph.collection import LayerCollection
from acktr.curvature.graph.records import Record
from acktr.curvature.graph.search import find_records, register_layers, register_records
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.graph.tracing import Objective
from acktr.curvature.layers import AmbiguousRegistrationError, Layer
from acktr.curvature.probe import Measurement, Probe
from acktr.curvature.rules import adapted_damping
from acktr.curvature.settings import INSTEAD, DampingAdaptation, KfacSettings
from acktr.curvature.stepper import Basis, Move, Stepper, read_outcome
from acktr.curvature.summary import VariableStats, summary_table, unique_names, variable_stats

__all__ = [
    "INSTEAD",
    "AmbiguousRegistrationError",
    "Bernoulli",
    "Categorical",
    "DampingAdaptation",
    "Distribution",
    "KfacOptimizer",
    "KfacSettings",
    "Layer",
    "LayerCollection",
    "Normal",
    "Record",
    "StepReport",
    "SubGraph",
    "VariableStats",
    "find_records",
    "register_layers",
    "register_records",
]


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """What one step measured and did. What does not apply to it is NaN."""

    loss: float  # before the step
    kl: float  # the predicted KL divergence of the clipped term: at most norm_constraint / 2
    clip: float  # the factor by which the bound shortened it; 1 if the bound was not reached
    learning_rate: float
    momentum: float
    damping: float  # after any adaptation
    predicted_change: float  # of the loss
    rho: float  # the actual change over the predicted one
    skipped: bool  # something was not finite, so nothing was changed
    wait_seconds: float  # spent on, or waiting for, an eigendecomposition
    aux: Any  # the objective's third value


class KfacOptimizer(Checkpointable):
    """Minimises `objective` over `variables` with Kronecker-factored natural gradients.

    `objective(*batch)` returns the mean loss, what the model predicts (a distribution or a list of them), and
    optionally a third value. If it takes a `layers` keyword, it is given the `LayerCollection` to register in.
    Built in the scope of a `tf.distribute` strategy, it uses that strategy's replicas.
    """

    def __init__(self, objective: Objective, variables: Iterable[Variable], **settings: Any) -> None:
        self.settings = KfacSettings.from_keywords(settings)
        self.variables = checked_variables(variables)
        self.steps = 0  # taken, not counting the skipped ones
        self.skipped_steps = 0
        self._adapted_damping: float | None = None
        replicas, chosen = Replicas(), self.settings
        # Whether a step without statistics or refresh needs the host for nothing, and so can be one call.
        needs_host = replicas.strategy or chosen.micro_batches > 1 or chosen.solves_step or chosen.adapt_damping
        self._one_call = not (needs_host or chosen.jit_compile)
        device = replicas.devices[0] or backing(self.variables[0]).device
        self._probe = Probe(objective, self.variables, self.settings, replicas)
        self._estimator = Estimator(self._probe, self.settings, replicas, device)
        self._stepper = Stepper(self.variables, self.settings, self._probe, device)
        self._loop = StepLoop(Turn(self, row_of))
        self._weight_decay: Any = self.settings.weight_decay  # unless `step_many` overrules it
        self._waited = 0.0  # in `prepare`
        self._can_shorten = True

    def step(
        self,
        *batch: Any,
        mask: Any = None,
        statistics: bool | None = None,
        refresh: bool | None = None,
        weight_decay: float | Sequence[float] | None = None,
    ) -> StepReport:
        """Take one step on the batch. `mask`, [N] or [N, T], is 0 for what stays out of the statistics.

        `statistics` and `refresh` overrule `stats_period` and `refresh_period` for this step, except that the first
        of each cannot be left out. `weight_decay`, one number or one for each variable, overrules that setting.
        """
        _check_eager()
        self._stepper.decay = self._decay(self._weight_decay if weight_decay is None else weight_decay)
        self._can_shorten = True
        self._fit_restored(batch, mask)
        statistics, refresh = self._estimator.orders(self.steps, statistics, refresh)
        waited, rho = 0.0, math.nan
        if statistics or refresh or not self._is_warm:
            measured = self._probe.measure(batch, mask, self.steps + self.skipped_steps, statistics)
            move, waited, rho = self._full_step(measured, refresh) if measured.finite else (Move(False), waited, rho)
            loss, aux = measured.loss, measured.aux
            if not move.finite:
                self._probe.undo(measured)
        else:
            move, loss, aux = self._stepper.plain_step(batch, self._basis(), self.damping, self.steps)
        return self._count(move, loss, aux, self.damping, waited, rho)

    def step_many(
        self, batches: Iterable[tuple[Any, ...]], *, weight_decay: float | Sequence[float] | None = None
    ) -> list[StepReport]:
        """Take a step on each batch, a tuple of the objective's arguments, as `step` would but in fewer calls.

        Up to 16 batches are drawn ahead of their steps.
        """
        _check_eager()
        self._weight_decay = self.settings.weight_decay if weight_decay is None else weight_decay
        try:
            reports: list[StepReport] = []
            for data, takes in stacked(map(_checked_batch, batches)):
                reports += [self.step(*data)] if takes is None else self._loop(data, takes)[0]
            return reports
        finally:
            self._weight_decay, self._can_shorten = self.settings.weight_decay, False

    def shorten(self, share: float) -> None:
        """Keep only `share`, from 0 to 1, of the last step. Calls multiply."""
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, but is {share}.")
        if not self._can_shorten:
            raise RuntimeError("Only a step taken by itself can be shortened. Take it with step, not step_many.")
        self._stepper.shorten(share)

    def restore_point(self) -> Undo:
        """Return a function that puts back everything but the weights, as it is now. It copies no array."""
        return together(remember(self, self._stepper), self._estimator.restore_point())

    @property
    def damping(self) -> float:
        return self._adapted_damping or self.settings.value("damping", self.steps)

    def summary(self) -> str:
        """Return a table of each variable's block, its factors' sizes, and the reason for any fallback."""
        if not self._probe.blocks:
            return "No blocks yet: the layers are found at the first step."
        return summary_table(self._probe.blocks, unique_names(self.variables), self.variables)

    def get_stats(self) -> dict[str, VariableStats]:
        """Return each variable's covariances by its name. Before the first step there are none."""
        if not (self._probe.blocks and self._estimator.averages.estimates):
            return {}
        return variable_stats(self._probe.blocks, unique_names(self.variables), self._estimator.averages.snapshot())

    def get_state(self) -> dict[str, np.ndarray]:
        """Return everything but the weights and the settings. A decomposition in flight is waited for."""
        counters = {"steps": self.steps, "skipped": self.skipped_steps, "adapted_damping": self._adapted_damping or 0.0}
        return {
            **prefixed("counters", counters),
            **prefixed("velocity", {str(index): tensor for index, tensor in enumerate(self._stepper.velocity)}),
            **self._estimator.get_state(),
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore what `get_state` returned, before or after the first step."""
        saved = section("velocity", state)
        velocity = [saved[str(index)] for index in range(len(saved))]
        shapes = [tuple(variable.shape) for variable in self.variables]
        if [array.shape for array in velocity] != shapes:
            raise ValueError(f"The state is for variables of shapes {[a.shape for a in velocity]}, not {shapes}.")
        counters = section("counters", state)
        self.steps, self.skipped_steps = int(counters["steps"]), int(counters["skipped"])
        self._adapted_damping = float(counters["adapted_damping"]) if self.settings.adapt_damping else None
        self._stepper.set_velocity(velocity)
        self._stepper.forget_step()
        self._estimator.set_state(state)

    def close(self) -> None:
        """Stop the worker thread. Another step starts it again."""
        self._estimator.refresher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # For a `StepLoop`, whose `Stepping` describes them.

    def steps_ahead(self, most: int) -> int:
        return self._plain_from(self.steps, most) if self._is_warm and not self._estimator.restored else 0

    def prepare(self, batch: tuple[Any, ...], most: int) -> int:
        if not self._is_warm:
            return 0
        self._fit_restored(batch, None)
        statistics, refresh = self._estimator.orders(self.steps, None, None)
        if not statistics:
            return 0 if refresh else self.steps_ahead(most)
        measured = self._probe.statistics(batch, None, self.steps + self.skipped_steps)
        if not measured.finite:
            return 0
        self._estimator.update(measured, self.steps)
        self._waited = self._refresh() if refresh else 0.0
        self._estimator.correct(measured, self.steps + self.skipped_steps)
        return 1 + self._plain_from(self.steps + 1, most - 1)

    def begin_steps(self, count: int) -> tuple[Any, Any, Rows]:
        self._stepper.decay = self._decay(self._weight_decay)
        steps = range(self.steps, self.steps + count)
        rows = [self._stepper.numbers(self.settings.value("damping", step), step) for step in steps]
        return self._stepper.velocity, self._basis(), rows

    def trace_step(self, state: Any, fixed: Any, numbers: tf.Tensor, batch: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        return self._stepper.trace_plain_step(state, fixed, numbers, batch)

    def end_steps(self, state: Any, rows: Rows, outcomes: np.ndarray, aux: Sequence[Any]) -> list[StepReport]:
        self._stepper.velocity, self._can_shorten = state, False
        waited, self._waited = self._waited, 0.0
        return [
            self._count(*read_outcome(row, outcome), own, row[3], 0.0 if index else waited, math.nan)
            for index, (row, outcome, own) in enumerate(zip(rows, outcomes, aux, strict=True))
        ]

    @property
    def _is_warm(self) -> bool:
        """Whether a step with no statistics or refresh needs the host for nothing."""
        return self._one_call and self.steps >= self.settings.cold_steps

    def _plain_from(self, first: int, most: int) -> int:
        return next((index for index in range(most) if any(self._estimator.orders(first + index, None, None))), most)

    def _count(self, move: Move, loss: float, aux: Any, damping: float, waited: float, rho: float) -> StepReport:
        if move.finite:
            self.steps += 1
        else:
            self.skipped_steps += 1
            self._stepper.forget_step()
        return StepReport(
            loss=loss,
            kl=move.kl,
            clip=move.clip,
            learning_rate=move.learning_rate,
            momentum=move.momentum,
            damping=damping,
            predicted_change=move.predicted_change,
            rho=rho,
            skipped=not move.finite,
            wait_seconds=waited,
            aux=aux,
        )

    def _fit_restored(self, batch: tuple[Any, ...], mask: Any) -> None:
        if self._estimator.restored:
            if not self._probe.blocks:
                self._probe.undo(self._probe.measure(batch, mask, 0))
            self._estimator.fit_to_blocks()

    def _basis(self) -> Basis:
        return self._stepper.with_inverses(self._estimator.basis)

    def _refresh(self) -> float:
        if not self._estimator.basis:
            self._stepper.set_velocity(None)  # the cold steps' velocity is in other units
        return self._estimator.refresh(self.steps, self.damping)

    def _decay(self, given: Any) -> tuple[float, ...]:
        if isinstance(given, int | float) and not given:
            return ()
        rates, count = np.asarray(given, np.float64), len(self.variables)
        if rates.shape not in ((), (count,)) or not np.all((rates >= 0) & (rates < np.inf)):
            raise ValueError(f"weight_decay must be a number from 0 up, or {count} of them, but is {given!r}.")
        return tuple(np.broadcast_to(rates, count).tolist()) if rates.any() else ()

    def _full_step(self, measured: Measurement, refresh: bool) -> tuple[Move, float, float]:
        """Return the move, the seconds spent on the refresh, and ρ."""
        estimator = self._estimator
        estimator.update(measured, self.steps)
        if self.steps < self.settings.cold_steps:
            return self._stepper.cold_step(measured, self.steps), 0.0, math.nan
        waited = self._refresh() if refresh else 0.0
        estimator.correct(measured, self.steps + self.skipped_steps)
        move = self._stepper.natural_step(measured, self._basis(), self.damping, self.steps)
        return move, waited, self._adapt_damping(measured, move)

    def _adapt_damping(self, measured: Measurement, move: Move) -> float:
        """Return ρ, if this step adapts the damping."""
        rule = self.settings.adapt_damping
        if rule is None or (move.finite and (self.steps + 1) % rule.interval):
            return math.nan
        change = self._probe.loss(measured) - measured.loss if move.finite else math.nan
        floor = self.settings.l2_coefficient
        self._adapted_damping = adapted_damping(self.damping, change, move.predicted_change, rule, floor)
        return change / move.predicted_change if move.predicted_change else math.nan


def _check_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            "KfacOptimizer.step compiles itself and hands work to a thread. Call it outside tf.function."
        )


def _checked_batch(batch: Any) -> tuple[Any, ...]:
    if not isinstance(batch, tuple | list):
        raise ValueError(f"step_many takes tuples of the objective's arguments, not a {type(batch).__name__}.")
    return tuple(batch)
