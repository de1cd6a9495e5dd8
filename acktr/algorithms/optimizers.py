"""From the settings to a network's optimiser, with its schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from acktr.algorithms.first_order import Adam, FirstOrder, RmsProp
from acktr.algorithms.schedule import Schedule
from acktr.config.settings import Settings
from acktr.kfac import KfacOptimizer
from acktr.policies.actor_critic import ActorCritic
from acktr.policies.networks import Network

Optimizer = KfacOptimizer | FirstOrder
_EARLY_REFRESH = 8  # early on, when the curvature changes fast, the period is the updates so far divided by this
_CHEAP_FACTOR = 512  # the widest whose decomposition is affordable at every update
_WIDEST_OBSERVATION = 1024  # that gets a full covariance. Merely measuring a wider one costs more than the rest.
_WIDEST_FACTOR = 4096


def build_optimizer(
    objective: Callable[..., Any],
    policy: ActorCritic,
    networks: Sequence[Network],
    s: Settings,
    schedule: Schedule,
    *,
    least_remaining: float = 0.0,
    stats_period: int = 1,
    **kfac_keywords: Any,
) -> Optimizer:
    """For a critic, `s` has its values in place of the actor's. The actor's steps also follow `schedule.ease`.

    The schedules fall as if the share `least_remaining` of the training budget were left at its end.
    """
    is_actor = networks[0] is policy.networks[0]
    variables = [variable for network in networks for variable in network.trainable_variables]

    @tf.autograph.experimental.do_not_convert
    def traced(*batch: Any) -> Any:
        return objective(*batch)

    def remaining() -> float:
        return least_remaining + (1 - least_remaining) * schedule.remaining

    def ease() -> float:
        return schedule.ease**2 if is_actor else 1.0

    def rate_share() -> float:
        return ease() * remaining() ** s.learning_rate_decay * (schedule.rate_factor if is_actor and s.target_kl else 1)

    common: dict[str, Any] = {"micro_batches": s.micro_batches, "jit_compile": s.jit_compile}
    if s.optimizer != "kfac":
        kind, max_norm = (RmsProp, s.max_grad_norm) if s.optimizer == "rmsprop" else (Adam, None)
        return kind(
            traced, variables, learning_rate=lambda _: first_rate(s) * rate_share(), max_norm=max_norm, **common
        )

    fresh, least_period = fresh_share(s), 1 if s.max_factor_size else _affordable_period(policy.observations.features)
    cold_rate = s.cold_learning_rate if s.cold_steps else 0.0
    keywords = {
        "learning_rate": lambda _: fresh * s.learning_rate * rate_share(),
        "norm_constraint": lambda _: ease() ** 2 * 2 * fresh**2 * s.max_kl * remaining() ** s.max_kl_decay,
        "momentum": s.momentum,
        "damping": s.damping,
        "stats_decay": s.stats_decay,
        "stats_period": stats_period,
        "refresh_period": lambda step: (
            stats_period * max(least_period, min(s.refresh_period, step // stats_period // _EARLY_REFRESH))
        ),
        "cold_steps": s.cold_steps,
        "cold_learning_rate": fresh * cold_rate,
        "cold_max_norm": s.max_grad_norm if cold_rate else 1.0,
        "seed": s.seed % 2**31 * 2 + (not is_actor),
    }
    return KfacOptimizer(traced, variables, **keywords | common | _curvature_keywords(s, policy) | kfac_keywords)


def first_rate(s: Settings) -> float:
    """Return the learning rate that the optimiser's schedule starts from."""
    return {"kfac": s.learning_rate, "rmsprop": s.rmsprop_learning_rate, "adam": s.adam_learning_rate}[s.optimizer]


def fresh_share(s: Settings) -> float:
    """With momentum m, a steady step is 1 / (1 − m) times its newest term, and the settings describe the steady one."""
    return 1 - s.momentum if s.optimizer == "kfac" else 1.0


def _curvature_keywords(s: Settings, policy: ActorCritic) -> dict[str, Any]:
    features = policy.observations.features
    length = min(s.sequence_length, s.rollout_steps) if s.lstm_size else 1  # the optimiser's example is a sequence

    def examples(count: int) -> int | None:
        return max(1, count // length) if count else None

    by_cost = min(features - 1, _WIDEST_FACTOR) if features > _WIDEST_OBSERVATION else _WIDEST_FACTOR
    keywords: dict[str, Any] = {
        "stats_examples": examples(s.stats_examples),
        "async_refresh": s.async_refresh,
        "max_factor_size": s.max_factor_size or by_cost,
        "eigenvalue_correction": s.eigenvalue_correction,
    }
    if policy.observations.images or policy.custom_models:
        keywords["conv_stats_examples"] = examples(s.conv_stats_examples)
        keywords["channel_factorization"] = s.channel_factorization
    return keywords


def _affordable_period(features: int) -> int:
    """A decomposition's cost is cubic in the width, so a wide observation's is done that much less often."""
    return max(1, int((features / _CHEAP_FACTOR) ** 3)) if features <= _WIDEST_OBSERVATION else 1
