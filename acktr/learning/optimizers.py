"""From a part's spec to its optimiser."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from acktr.config.specs import KfacSpec, RmsPropSpec
from acktr.kfac import KfacOptimizer
from acktr.learning.progress import Progress
from acktr.learning.rmsprop import RmsProp

Optimizer = KfacOptimizer | RmsProp
_EARLY_REFRESH = 8  # early on, when the curvature changes fast, the period is the updates so far divided by this


def build_optimizer(
    objective: Callable[..., Any],
    variables: Sequence[Any],
    spec: KfacSpec | RmsPropSpec,
    progress: Progress,
    *,
    adaptive: bool = False,
) -> Optimizer:
    """An `adaptive` rate follows `progress.rate_factor`."""

    @tf.autograph.experimental.do_not_convert
    def traced(*batch: Any) -> Any:
        return objective(*batch)

    def rate_share() -> float:
        return progress.remaining**spec.learning_rate_decay * (progress.rate_factor if adaptive else 1)

    if isinstance(spec, RmsPropSpec):
        options: Any = {**spec.options, "max_norm": spec.max_norm}
        return RmsProp(traced, variables, learning_rate=lambda _: spec.learning_rate * rate_share(), **options)
    fresh, period, least = fresh_share(spec), spec.stats_period, spec.least_refresh_period
    return KfacOptimizer(
        traced,
        variables,
        learning_rate=lambda _: fresh * spec.learning_rate * rate_share(),
        norm_constraint=lambda _: 2 * fresh**2 * spec.max_kl * progress.remaining**spec.max_kl_decay,
        refresh_period=lambda step: period * max(least, min(spec.refresh_period, step // period // _EARLY_REFRESH)),
        momentum=spec.momentum,
        damping=spec.damping,
        stats_decay=spec.stats_decay,
        stats_period=period,
        cold_steps=spec.cold.steps,
        cold_learning_rate=fresh * spec.cold.learning_rate,
        cold_max_norm=spec.cold.max_norm,
        **spec.options,
    )


def fresh_share(spec: KfacSpec | RmsPropSpec) -> float:
    """With momentum m, a steady step is 1 / (1 − m) times its newest term, and a spec describes the steady one."""
    return 1 - spec.momentum if isinstance(spec, KfacSpec) else 1.0
