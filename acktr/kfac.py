"""K-FAC for any TensorFlow 2 model. See docs/optimizer.md for its use and docs/mathematics.md for the formulas."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from acktr.compute.replicas import Replicas
from acktr.compute.state import Checkpointable, prefixed, section
from acktr.compute.undo import Undo, remember
from acktr.compute.variables import Variable, backing, checked_variables
from acktr.curvature.averages import RunningAverages
from acktr.curvature.distributions import Bernoulli, Categorical, Distribution, Normal
from acktr.curvature.graph.collection import LayerCollection
from acktr.curvature.graph.records import Record
from acktr.curvature.graph.search import find_records, register_layers, register_records
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.graph.tracing import Objective
from acktr.curvature.layers import AmbiguousRegistrationError, Layer
from acktr.curvature.probe import Measurement, Probe
from acktr.curvature.refresh import Refresher
from acktr.curvature.rules import adapted_damping
from acktr.curvature.settings import DampingAdaptation, KfacSettings
from acktr.curvature.stepper import Move, Stepper
from acktr.curvature.summary import VariableStats, summary_table, unique_names, variable_stats

__all__ = [
    "AmbiguousRegistrationError",
    "Bernoulli",
    "Categorical",
    "DampingAdaptation",
    "Distribution",
    "KfacOptimizer",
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
        self._shapes_checked = False
        replicas = Replicas()
        self._alone = replicas.strategy is None
        device = replicas.devices[0] or backing(self.variables[0]).device
        self._probe = Probe(objective, self.variables, self.settings, replicas)
        self._averages = RunningAverages(self.settings.stats_decay)
        self._refresher = Refresher(self.settings.async_refresh, replicas, device)
        self._stepper = Stepper(self.variables, self.settings, self._probe, device)

    def step(
        self, *batch: Any, mask: Any = None, statistics: bool | None = None, refresh: bool | None = None
    ) -> StepReport:
        """Take one step on the batch. `mask`, [N] or [N, T], is 0 for what stays out of the statistics.

        `statistics` and `refresh` overrule `stats_period` and `refresh_period` for this step, except that the first
        of each cannot be left out.
        """
        if not tf.executing_eagerly():
            raise RuntimeError(
                "KfacOptimizer.step compiles itself and hands work to a thread. Call it outside tf.function."
            )
        due = self.steps % self.settings.stats_period == 0
        with_statistics = (due if statistics is None else statistics) or not self._averages.estimates
        if not (with_statistics or self._probe.blocks):  # restored between two such steps
            self._probe.find_blocks(batch, mask)
        refresh = not self._refresher.basis or (self.steps >= self._refresher.due if refresh is None else refresh)
        waited, rho = 0.0, math.nan
        if with_statistics or refresh or not self._is_plain():
            measured = self._probe.measure(batch, mask, self.steps + self.skipped_steps, with_statistics)
            move, waited, rho = self._full_step(measured, refresh) if measured.finite else (Move(False), waited, rho)
            loss, aux = measured.loss, measured.aux
            if not move.finite:
                self._probe.undo(measured)
        else:
            move, loss, aux = self._stepper.plain_step(batch, self._refresher.basis, self.damping, self.steps)
        damping = self.damping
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

    def shorten(self, share: float) -> None:
        """Keep only `share`, from 0 to 1, of the last step. Calls multiply."""
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, but is {share}.")
        self._stepper.shorten(share)

    def restore_point(self) -> Undo:
        """Return a function that puts back everything but the weights, as it is now. It copies no array."""
        return remember(self, self._averages, self._refresher, self._stepper)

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
        if not (self._probe.blocks and self._averages.estimates):
            return {}
        return variable_stats(self._probe.blocks, unique_names(self.variables), self._averages.snapshot())

    def get_state(self) -> dict[str, np.ndarray]:
        """Return everything but the weights and the settings. A decomposition in flight is waited for."""
        counters = {"steps": self.steps, "skipped": self.skipped_steps, "refresh_due": self._refresher.due}
        return {
            **prefixed("counters", {**counters, "adapted_damping": self._adapted_damping or 0.0}),
            **prefixed("velocity", {str(index): tensor for index, tensor in enumerate(self._stepper.velocity)}),
            **prefixed("statistics", self._averages.estimates),
            **prefixed("statistics_weight", self._averages.weights),
            **prefixed("basis", self._refresher.basis),
            **prefixed("pending_basis", self._refresher.pending_result()),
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
        self._refresher.due = int(counters["refresh_due"])
        self._adapted_damping = float(counters["adapted_damping"]) if self.settings.adapt_damping else None
        self._stepper.set_velocity(velocity)
        self._stepper.forget_step()
        self._averages.estimates = section("statistics", state)
        self._averages.weights = {name: float(weight) for name, weight in section("statistics_weight", state).items()}
        self._refresher.restore(section("basis", state), section("pending_basis", state))
        self._shapes_checked = False

    def close(self) -> None:
        """Stop the worker thread. Another step starts it again."""
        self._refresher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_plain(self) -> bool:
        """Whether a step without statistics or refresh needs the host for nothing, and so can be one call."""
        settings = self.settings
        simple = settings.micro_batches == 1 and not (
            settings.solves_step or settings.adapt_damping or settings.jit_compile
        )
        return simple and self._alone and self._shapes_checked and self.steps >= settings.cold_steps

    def _full_step(self, measured: Measurement, refresh: bool) -> tuple[Move, float, float]:
        """Return the move, the seconds spent on the refresh, and ρ."""
        self._check_restored_shapes()
        self._averages.update(measured.statistics)
        if self.steps < self.settings.cold_steps:
            return self._stepper.cold_step(measured, self.steps), 0.0, math.nan
        waited = self._refresh() if refresh else 0.0
        move = self._stepper.natural_step(measured, self._refresher.basis, self.damping, self.steps)
        return move, waited, self._adapt_damping(measured, move)

    def _refresh(self) -> float:
        if not self._refresher.basis:
            self._stepper.set_velocity(None)  # the cold steps' velocity is in other units
        self._refresher.due = self.steps + int(self.settings.value("refresh_period", self.steps))
        return self._refresher.refresh(self._probe.blocks, self._averages, self.damping)

    def _adapt_damping(self, measured: Measurement, move: Move) -> float:
        """Return ρ, if this step adapts the damping."""
        rule = self.settings.adapt_damping
        if rule is None or (move.finite and (self.steps + 1) % rule.interval):
            return math.nan
        change = self._probe.loss(measured) - measured.loss if move.finite else math.nan
        floor = self.settings.l2_coefficient
        self._adapted_damping = adapted_damping(self.damping, change, move.predicted_change, rule, floor)
        return change / move.predicted_change if move.predicted_change else math.nan

    def _check_restored_shapes(self) -> None:
        restored = {name: estimate.shape for name, estimate in self._averages.estimates.items()}
        if not self._shapes_checked and restored and restored != self._probe.shapes:
            raise ValueError(
                "The restored statistics are for other blocks. Use the model and settings that saved them."
            )
        self._shapes_checked = True
