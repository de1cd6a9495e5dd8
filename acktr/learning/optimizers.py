"""From a part's spec to its optimiser."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from acktr.config.specs import FirstOrderSpec, KfacSpec
from acktr.kfac import KfacOptimizer
from acktr.learning.first_order import Adam, FirstOrder, RmsProp
from acktr.learning.progress import Progress
from acktr.learning.unbiased import StepScale

Optimizer = KfacOptimizer | FirstOrder
_EARLY_REFRESH = 8  # early on, when the curvature changes fast, the period is the updates so far divided by this


def build_optimizer(
    objective: Callable[..., Any],
    variables: Sequence[Any],
    spec: KfacSpec | FirstOrderSpec,
    progress: Progress,
    *,
    is_actor: bool = False,
    adaptive: bool = False,
) -> Optimizer:
    """An actor's steps follow `progress.ease`, and an `adaptive` rate `progress.rate_factor`."""

    @tf.autograph.experimental.do_not_convert
    def traced(*batch: Any) -> Any:
        return objective(*batch)

    def remaining() -> float:
        return spec.least_remaining + (1 - spec.least_remaining) * progress.remaining

    def ease() -> float:
        return progress.ease**2 if is_actor else 1.0

    def rate_share() -> float:
        return ease() * remaining() ** spec.learning_rate_decay * (progress.rate_factor if adaptive else 1)

    if isinstance(spec, FirstOrderSpec):
        options: Any = {**spec.options, "max_norm": spec.max_norm}
        kind = RmsProp if spec.kind == "rmsprop" else Adam
        return kind(traced, variables, learning_rate=lambda _: spec.learning_rate * rate_share(), **options)
    fresh, period, least = fresh_share(spec), spec.stats_period, spec.least_refresh_period
    return KfacOptimizer(
        traced,
        variables,
        learning_rate=lambda _: fresh * spec.learning_rate * rate_share(),
        norm_constraint=lambda _: ease() ** 2 * 2 * fresh**2 * spec.max_kl * remaining() ** spec.max_kl_decay,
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


def fresh_share(spec: KfacSpec | FirstOrderSpec) -> float:
    """With momentum m, a steady step is 1 / (1 − m) times its newest term, and a spec describes the steady one."""
    return 1 - spec.momentum if isinstance(spec, KfacSpec) else 1.0


def build_step_scale(spec: KfacSpec | FirstOrderSpec, steps_per_batch: int = 1) -> StepScale | None:
    if not (isinstance(spec, KfacSpec) and spec.unbiased):
        return None
    # Four of the mujoco preset's long steps on one fall can make Hopper forget how to stand.
    return StepScale(4 if spec.max_kl <= 0.02 else 2, steps_per_batch)
