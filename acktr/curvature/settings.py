"""The optimiser's settings, with their defaults and checks."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from acktr.errors import InputError, check_choice, suggestion

Schedule = float | Callable[[int], Any]  # a number, or a function of the steps taken so far

# What takes the place of the options of Keras's optimisers that K-FAC does not have.
INSTEAD = {
    **dict.fromkeys(
        ("clipnorm", "clipvalue", "global_clipnorm"), "Use norm_constraint, which bounds each step's KL divergence."
    ),
    "gradient_accumulation_steps": "Multiply the batch size by it, and give it as micro_batches.",
}

_MOMENTUM_TYPES = ("regular", "adam", "qmodel", "qmodel_fixedmu")
_POSITIVE = ("above 0", lambda x: x > 0)
_NOT_NEGATIVE = ("0 or more", lambda x: x >= 0)
_COUNT = ("a whole number from 1 up", lambda x: x >= 1 and x == int(x))
_WHOLE = ("a whole number from 0 up", lambda x: x >= 0 and x == int(x))
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("damping", "cold_max_norm", "qmodel_rescale"), _POSITIVE),
    **dict.fromkeys(("learning_rate", "norm_constraint", "cold_learning_rate"), _NOT_NEGATIVE),
    **dict.fromkeys(("weight_decay", "l2_coefficient", "output_damping"), _NOT_NEGATIVE),
    **dict.fromkeys(("refresh_period", "stats_period", "micro_batches", "max_factor_size"), _COUNT),
    **dict.fromkeys(("stats_examples", "conv_stats_examples"), _COUNT),
    **dict.fromkeys(("cold_steps", "seed"), _WHOLE),
    "momentum": ("from 0 up to, but not including, 1", lambda x: 0 <= x < 1),
    "stats_decay": ("from 0 to 1", lambda x: 0 <= x <= 1),
}
_SCHEDULED = ("learning_rate", "damping", "momentum", "norm_constraint", "refresh_period")
_OPTIONAL = {"learning_rate", "momentum", "norm_constraint", "cold_learning_rate", "cold_max_norm"}
_OPTIONAL |= {"stats_examples", "conv_stats_examples", "stats_period", "refresh_period", "stats_decay"}


@dataclass(frozen=True, kw_only=True)
class DampingAdaptation:
    """Levenberg–Marquardt control: every `interval` steps, λ is multiplied or divided by `decay ** interval`."""

    interval: int = 5
    decay: float = 0.95
    min_damping: float = 1e-8
    max_damping: float = 1e8

    def __post_init__(self) -> None:
        if not (self.interval >= 1 and 0 < self.decay < 1 and 0 < self.min_damping <= self.max_damping):
            raise InputError(f"{self} needs interval ≥ 1, 0 < decay < 1 and 0 < min_damping ≤ max_damping.")


@dataclass(frozen=True, kw_only=True)
class KfacSettings:
    """The keywords of `KfacOptimizer`. docs/optimizer.md describes each."""

    learning_rate: Schedule | None = None
    damping: Schedule = 0.01
    momentum: Schedule | None = 0.9
    norm_constraint: Schedule | None = 1e-3
    stats_decay: float | None = None
    momentum_type: str = "regular"
    output_damping: float = 0.0
    damping_mode: str = "exact"
    estimation_mode: str = "sampled"
    approximations: Mapping[str, str] | None = None
    adapt_damping: DampingAdaptation | None = None
    weight_decay: float = 0.0
    l2_coefficient: float = 0.0
    qmodel_rescale: float = 1.0
    cold_steps: int = 5
    cold_learning_rate: float | None = None
    cold_max_norm: float | None = 0.5
    refresh_period: Schedule | None = None
    async_refresh: bool | None = None
    eigenvalue_correction: bool = False
    skip_padding: bool = False
    separate_bias: bool = False
    channel_factorization: bool = False
    max_factor_size: int = 4096
    stats_period: int | None = None
    stats_examples: int | None = None
    conv_stats_examples: int | None = None
    micro_batches: int = 1
    loss_scale_factor: Any = None  # a number or a tf.Variable
    jit_compile: bool = False
    strict: bool = False
    seed: int = 0

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "KfacSettings":
        """Check the names, and leave out the defaults that the quadratic model has no use for."""
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name in INSTEAD:
                raise InputError(f"K-FAC has no {name}. {INSTEAD[name]}")
            if name not in known:
                raise InputError(f"KfacOptimizer has no setting {name!r}.{suggestion(name, known)}")
        momentum_type = str(keywords.get("momentum_type", cls.momentum_type)).lower()
        unused = {"qmodel": ("momentum", "norm_constraint"), "qmodel_fixedmu": ("norm_constraint",)}
        defaults: dict[str, Any] = dict.fromkeys(unused.get(momentum_type, ()))
        return cls(**{**defaults, **keywords, "momentum_type": momentum_type})

    def __post_init__(self) -> None:
        check_choice("momentum_type", self.momentum_type, _MOMENTUM_TYPES)
        check_choice("damping_mode", self.damping_mode, ("exact", "factored"))
        check_choice("estimation_mode", self.estimation_mode, ("sampled", "exact", "empirical"))
        for name in _RANGES:
            if not (name in _SCHEDULED and callable(getattr(self, name))):
                self.value(name, 0)
        if self.loss_scale_factor is not None and not 0 < float(self.loss_scale_factor) < math.inf:
            raise InputError(f"loss_scale_factor must be above 0, but is {self.loss_scale_factor!r}.")
        if self.solves_step:
            chosen = ["learning_rate", "norm_constraint"] + ["momentum"] * (self.momentum_type == "qmodel")
            for name in chosen:
                if getattr(self, name) is not None:
                    raise InputError(f"momentum_type={self.momentum_type!r} chooses the step itself. Leave out {name}.")
        elif self.learning_rate is None:
            raise InputError(f"momentum_type={self.momentum_type!r} needs a learning_rate. Try 0.01.")
        elif self.qmodel_rescale != 1:
            raise InputError("qmodel_rescale is for the qmodel momentum types. Set learning_rate instead.")
        if self.eigenvalue_correction and self.damping_mode == "factored":
            raise InputError("eigenvalue_correction leaves no factors to damp. Leave out damping_mode.")
        if self.adapt_damping is not None and callable(self.damping):
            raise InputError("damping cannot both follow a schedule and be adapted. Give its first value as a number.")

    @property
    def solves_step(self) -> bool:
        """Whether the quadratic model chooses the step's length."""
        return self.momentum_type.startswith("qmodel")

    def value(self, name: str, step: int) -> Any:
        """Return a numeric setting's checked value after `step` steps: a float, or None for off."""
        value = getattr(self, name)
        if name in _SCHEDULED and callable(value):
            value = float(value(step))
        if value is None and name in _OPTIONAL:
            return None
        wanted, is_valid = _RANGES[name]
        if not (isinstance(value, numbers.Real) and math.isfinite(value) and is_valid(float(value))):
            raise InputError(f"{name} must be {wanted}, but is {value!r}.")
        return float(value)
