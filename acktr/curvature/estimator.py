"""The curvature as it is known so far: the statistics, their eigenbases, and when each is renewed."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, prefixed, remember, section
from acktr.compute.variables import is_host
from acktr.curvature.averages import RunningAverages
from acktr.curvature.cadence import affordable_periods, ramped
from acktr.curvature.corrections import Corrections
from acktr.curvature.probe import Measurement, Probe
from acktr.curvature.refresh import Refresher
from acktr.curvature.settings import KfacSettings

_DECAY = 0.95  # for each step
_FASTEST_DECAY = 0.6  # for each update, so that an average still holds a few batches


class Estimator:
    def __init__(self, probe: Probe, settings: KfacSettings, replicas: Replicas, device: str) -> None:
        self._probe, self._settings, self._replicas = probe, settings, replicas
        self.averages = RunningAverages()
        # A result from the background is a whole period old, and the periods chosen here are long.
        sensible = settings.refresh_period is not None or not is_host(device)
        self.refresher = Refresher(
            sensible if settings.async_refresh is None else settings.async_refresh, replicas, device
        )
        self._corrections = Corrections(device)
        self._due = 0  # the step of the next refresh
        self._affordable = (0, 0)  # the periods of statistics and refreshes, once they are needed and known
        self.restored = False  # from a state that has yet to be compared with the blocks

    @property
    def basis(self) -> Mapping[str, tf.Tensor]:
        """Everything that the blocks need to solve. It is empty until the first refresh."""
        corrected = self._corrections.on_device
        return self.refresher.basis | corrected if corrected else self.refresher.basis

    def orders(self, steps: int, statistics: bool | None, refresh: bool | None) -> tuple[bool, bool]:
        """Return whether this step takes statistics and whether it refreshes, given what the caller asked."""
        refresh = not self.refresher.basis or (steps >= self._due if refresh is None else refresh)
        if statistics is None and self._settings.stats_period:
            statistics = steps % self._settings.stats_period == 0
        elif statistics is None:
            statistics = refresh or (self._due - steps) % ramped(self._affordable[0], steps) == 0
        return statistics or len(self.averages.estimates) < max(len(self._probe.shapes), 1), refresh

    def update(self, measured: Measurement, steps: int) -> None:
        self.averages.update(measured.statistics, self._decay(steps))
        if not (self._affordable[0] or (self._settings.stats_period and self._settings.refresh_period)):
            periods = np.array(affordable_periods(self._probe.blocks, measured.sampled_share), np.float64)
            first, second = self._replicas.from_chief([periods])[0]  # the workers' batches may differ in size
            self._affordable = int(first), int(second)

    def refresh(self, steps: int, damping: float) -> float:
        """Return the seconds spent waiting."""
        affordable = max(ramped(self._affordable[1], steps), self._settings.stats_period or 1)
        self._due = steps + int(self._settings.value("refresh_period", steps) or affordable)
        before = self.refresher.basis
        waited = self.refresher.refresh(self._probe.blocks, self.averages, damping)
        if self.refresher.basis is not before:
            self._corrections.restore({}, {})
        return waited

    def correct(self, measured: Measurement, step: int) -> None:
        """Measure the eigenvalues in the basis, if it is new or this step has statistics."""
        if self._settings.eigenvalue_correction and (measured.statistics or not self._corrections.estimates):
            self._corrections.update(self._probe.corrections(measured, self.refresher.basis, step), self._decay(step))

    def _decay(self, steps: int) -> float:
        settings = self._settings
        if settings.stats_decay is not None:
            return settings.stats_decay
        if settings.stats_period:
            return _DECAY
        return max(
            _DECAY ** min(ramped(self._affordable[0], steps), settings.value("refresh_period", steps) or math.inf),
            _FASTEST_DECAY,
        )

    def restore_point(self) -> Undo:
        return remember(self, self.averages, self.refresher, self._corrections)

    def get_state(self) -> dict[str, np.ndarray]:
        periods = dict(zip(("stats_period", "refresh_period"), self._affordable, strict=True))
        counters = {"refresh_due": self._due} | (periods if self._affordable[0] else {})
        return {
            **prefixed("counters", counters),
            **prefixed("statistics", self.averages.estimates),
            **prefixed("statistics_weight", self.averages.weights),
            **prefixed("basis", self.refresher.basis),
            **prefixed("pending_basis", self.refresher.pending_result()),
            **prefixed("corrections", self._corrections.estimates),
            **prefixed("corrections_weight", self._corrections.weights),
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        counters = section("counters", state)
        self._due = int(counters["refresh_due"])
        self._affordable = int(counters.get("stats_period", 0)), int(counters.get("refresh_period", 0))
        self.averages.restore(section("statistics", state), section("statistics_weight", state))
        self.refresher.restore(section("basis", state), section("pending_basis", state))
        corrected = section("corrections", state) if self._settings.eigenvalue_correction else {}
        self._corrections.restore(corrected, section("corrections_weight", state))
        self.restored = bool(self.averages.estimates)

    def fit_to_blocks(self) -> None:
        """Keep what a restored state has for today's blocks. A layer may have had another when it was saved."""
        saved, shapes = dict(self.averages.estimates), self._probe.shapes
        for name, shape in shapes.items():  # release 0.1.0 gave a wide output layer a full G
            if name.endswith(".output") and name in saved and len(shape) == 1 and saved[name].shape == shape * 2:
                saved[name] = saved[name].diagonal().copy()
                self.refresher.restore({}, {})
        if any(name in shapes and saved[name].shape != shapes[name] for name in saved if ".gradient" not in name):
            raise ValueError(
                "The restored statistics are for other blocks. Use the model and settings that saved them."
            )
        kept = {name: estimate for name, estimate in saved.items() if estimate.shape == shapes.get(name)}
        if len(kept) < len(shapes):
            message = "Some layers have other blocks than in the restored state. Their statistics start afresh."
            warnings.warn(message, stacklevel=3)
            self.refresher.restore({}, {})
        self.averages.restore(kept, self.averages.weights)
        self.restored = False
