"""From the agent's settings to each network's optimiser."""

from dataclasses import dataclass

from acktr.config.settings import Settings, network_settings
from acktr.kfac import KfacOptimizer
from acktr.learning.losses import objective_for
from acktr.learning.rmsprop import RmsProp
from acktr.policies.actions import ActionCodec
from acktr.policies.network import Network

_EARLY_REFRESH = 8  # early on, when the curvature changes fast, the period is the updates so far divided by this
_RATE_CHANGE, _LOWEST_RATE, _HIGHEST_RATE = 1.5, 1e-8, 1.0  # of the paper's adaptive rate


@dataclass
class Progress:
    """What the schedules read."""

    remaining: float = 1.0  # the share of the planned steps that is left
    rate_factor: float = 1.0  # what `target_kl` has made of the actor's rate

    def adapt(self, measured_kl: float, settings: Settings) -> None:
        """Divide the rate by 1.5 if the KL is over twice `target_kl`, and multiply it if under half."""
        if not settings.target_kl:
            return
        direction = (measured_kl < settings.target_kl / 2) - (measured_kl > 2 * settings.target_kl)
        first = settings.learning_rate if settings.optimizer == "kfac" else settings.rmsprop_learning_rate
        rate = first * self.rate_factor * _RATE_CHANGE**direction
        self.rate_factor = min(max(rate, _LOWEST_RATE), _HIGHEST_RATE) / first


def build_optimizer(
    network: Network, actions: ActionCodec, settings: Settings, progress: Progress
) -> KfacOptimizer | RmsProp:
    settings, is_critic = network_settings(settings, network.name), network.name == "critic"
    objective, variables = objective_for(network, actions, settings), network.trainable_variables
    shared = {"micro_batches": settings.micro_batches, "jit_compile": settings.jit_compile}

    def rate_share() -> float:
        return progress.remaining**settings.learning_rate_decay * (progress.rate_factor if settings.target_kl else 1)

    if settings.optimizer == "rmsprop":
        return RmsProp(
            objective,
            variables,
            learning_rate=lambda _: settings.rmsprop_learning_rate * rate_share(),
            max_norm=settings.max_grad_norm,
            **shared,
        )
    # With momentum m, a steady step is 1 / (1 − m) times its newest term, and the settings describe the steady one.
    fresh = 1 - settings.momentum
    period = (settings.critic_stats_period or settings.critic_steps) if is_critic else 1  # between statistics
    length = min(settings.sequence_length, settings.rollout_steps) if network.state_size else 1

    def examples(count: int) -> int | None:
        return max(1, count // length) if count else None

    return KfacOptimizer(
        objective,
        variables,
        learning_rate=lambda _: fresh * settings.learning_rate * rate_share(),
        norm_constraint=lambda _: 2 * fresh**2 * settings.max_kl * progress.remaining**settings.max_kl_decay,
        refresh_period=lambda step: period * max(1, min(settings.refresh_period, step // period // _EARLY_REFRESH)),
        momentum=settings.momentum,
        damping=settings.damping,
        stats_decay=settings.stats_decay,
        stats_period=period,
        stats_examples=examples(settings.stats_examples),
        conv_stats_examples=examples(settings.conv_stats_examples),
        async_refresh=settings.async_refresh,
        cold_steps=settings.cold_steps,
        cold_learning_rate=fresh * settings.cold_learning_rate,
        cold_max_norm=None if is_critic and settings.critic_cold_steps else settings.max_grad_norm,
        channel_factorization=settings.channel_factorization,
        seed=settings.seed % 2**31 * 2 + is_critic,
        **shared,
    )
