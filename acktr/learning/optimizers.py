"""From the agent's settings to each network's optimiser."""

from dataclasses import dataclass

from acktr.config.settings import Settings
from acktr.kfac import KfacOptimizer
from acktr.learning.losses import objective_for
from acktr.learning.rmsprop import RmsProp
from acktr.policies.actions import ActionCodec
from acktr.policies.network import Network

_EARLY_REFRESH = 8  # early on, when the curvature changes fast, the period is the updates so far divided by this


@dataclass
class Progress:
    """The share of the planned steps that is left, which is what the schedules read."""

    remaining: float = 1.0


def steps_per_update(network: Network, settings: Settings) -> int:
    return settings.critic_steps if network.name == "critic" else 1


def build_optimizer(
    network: Network, actions: ActionCodec, settings: Settings, progress: Progress
) -> KfacOptimizer | RmsProp:
    objective, variables = objective_for(network, actions, settings), network.trainable_variables
    shared = {"micro_batches": settings.micro_batches, "jit_compile": settings.jit_compile}
    if settings.optimizer == "rmsprop":
        return RmsProp(
            objective,
            variables,
            learning_rate=lambda _: settings.rmsprop_learning_rate * progress.remaining**settings.learning_rate_decay,
            max_norm=settings.max_grad_norm,
            **shared,
        )
    if network.name == "critic":  # it keeps its pace to the end, to stay with the policy
        rate, max_kl, damping = settings.critic_learning_rate, settings.critic_max_kl, settings.critic_damping
        rate_decay = kl_decay = 0.0
    else:
        rate, max_kl, damping = settings.learning_rate, settings.max_kl, settings.damping
        rate_decay, kl_decay = settings.learning_rate_decay, settings.max_kl_decay
    # With momentum m, a steady step is 1 / (1 − m) times its newest term, and the settings describe the steady one.
    fresh, steps = 1 - settings.momentum, steps_per_update(network, settings)
    length = min(settings.sequence_length, settings.rollout_steps) if network.state_size else 1

    def examples(count: int) -> int | None:
        return max(1, count // length) if count else None

    return KfacOptimizer(
        objective,
        variables,
        learning_rate=lambda _: fresh * rate * progress.remaining**rate_decay,
        norm_constraint=lambda _: 2 * fresh**2 * max_kl * progress.remaining**kl_decay,
        refresh_period=lambda step: steps * max(1, min(settings.refresh_period, step // steps // _EARLY_REFRESH)),
        momentum=settings.momentum,
        damping=damping,
        stats_decay=settings.stats_decay,
        stats_period=steps,  # once for each batch
        stats_examples=examples(settings.stats_examples),
        conv_stats_examples=examples(settings.conv_stats_examples),
        async_refresh=settings.async_refresh,
        cold_steps=settings.cold_steps,
        cold_learning_rate=fresh * settings.cold_learning_rate,
        cold_max_norm=settings.max_grad_norm,
        channel_factorization=settings.channel_factorization,
        seed=settings.seed % 2**31 * 2 + (network.name == "critic"),
        **shared,
    )
