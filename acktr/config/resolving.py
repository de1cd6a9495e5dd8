"""From the flat settings to a spec for each part.

A setting is read here only where it applies, so those that were never read are the ones that have no effect.
"""

from dataclasses import fields, replace
from typing import Any, cast

from acktr.config.settings import Settings
from acktr.config.specs import (
    ActorSpec,
    ColdSpec,
    CriticSpec,
    FirstOrderSpec,
    KfacSpec,
    MemorySpec,
    NetworkSpec,
    Plan,
    QCriticSpec,
    ReplayPlan,
    ReturnsSpec,
    RolloutSpec,
    SoftActorSpec,
    Task,
    TrunkSpec,
    ValueLossSpec,
)
from acktr.errors import InputError

_READ_ELSEWHERE = ("run", "environment")  # groups of settings
_CHEAP_FACTOR = 512  # the widest whose decomposition is affordable at every update
_WIDEST_OBSERVATION = 1024  # that gets a full covariance. Merely measuring a wider one costs more than the rest.
_WIDEST_FACTOR = 4096
_MOST_STEPS_TOGETHER = 8  # of the critic from replay, whose targets come from the same weights
_LEAST_REMAINING = 0.1


class _Reading:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.unread = {each.name for each in fields(settings) if each.metadata["group"] not in _READ_ELSEWHERE}

    def __getattr__(self, name: str) -> Any:
        self.unread.discard(name)
        return getattr(self._settings, name)


def resolve(settings: Settings, task: Task) -> Plan | ReplayPlan:
    reading = _Reading(settings)
    s = cast(Settings, reading)
    returns = ReturnsSpec(gamma=s.gamma, clip_rewards=s.clip_rewards, normalize_rewards=s.normalize_rewards)
    common: dict[str, Any] = {"spaces": _spaces(s, task), "seed": s.seed, "returns": returns}
    plan: Plan | ReplayPlan
    if s.replay:
        plan = _replay(s, task, common)
    else:
        critic = None if s.shared_trunk else _critic(s, task)
        plan = Plan(actor=_actor(s, task), critic=critic, source=_rollouts(s), **common)
    return replace(plan, idle=frozenset(reading.unread))


def _spaces(s: Settings, task: Task) -> dict[str, object]:
    applies = {
        "normalize_observations": task.standardizable,
        "center_pixels": task.eight_bit_images,
        "image_layout": task.stacked_axes,
        "widest_bounds": task.reals,
        "noise_correlation": task.reals,
        "tracking_camera": s.pixels,
    }
    return {name: getattr(s, name) for name in applies if applies[name]}


def _rollouts(s: Settings) -> RolloutSpec:
    return RolloutSpec(
        batch_size=s.num_envs * s.rollout_steps,
        gae_lambda=s.gae_lambda,
        critic_lambda=1.0 if s.gae_lambda == 1 or s.critic_target == "discounted" else s.gae_lambda,
        normalize_advantages=s.normalize_advantages,
        sequence_length=s.sequence_length if s.lstm_size else None,
    )


def _actor(s: Settings, task: Task) -> ActorSpec:
    natural = s.optimizer == "kfac"
    network = NetworkSpec(
        name="shared" if s.shared_trunk else "actor",
        trunk=_trunk(s, task),
        initializer=s.initializer,
        lstm_size=s.lstm_size,
        policy_gain=s.policy_gain,
        value_gain=s.value_gain if s.shared_trunk else None,
        initial_log_std=s.initial_log_std if task.reals else None,
    )
    return ActorSpec(
        network=network,
        optimizer=_actor_kfac(s, task) if natural else _first_order(s, s.optimizer, s.learning_rate_decay),
        entropy_coef=s.entropy_coef,
        entropy_decay=s.entropy_coef and s.entropy_decay,
        value_loss=_value_loss(s, natural) if s.shared_trunk else None,
        kl_limit=s.kl_limit * s.max_kl if natural and s.kl_limit else None,
        target_kl=s.target_kl or None,
        in_background=not task.distributed and s.async_actor,
    )


def _critic(s: Settings, task: Task) -> CriticSpec:
    """Beside a K-FAC actor, the critic keeps its pace to the end, to stay with the policy."""
    if s.critic_extra_inputs and (task.custom_network or task.images or s.lstm_size):
        raise InputError("critic_extra_inputs needs the built-in dense network, with no images or LSTM. Turn it off.")
    kind = s.optimizer if s.critic_optimizer == "same" else s.critic_optimizer
    natural = kind == "kfac"
    trunk = _trunk(s, task, critic=True)
    on_host = trunk is not None and not (task.images or s.lstm_size)
    rate_decay = 0.0 if s.optimizer == "kfac" else s.learning_rate_decay
    return CriticSpec(
        kind="clocked" if s.critic_extra_inputs else "value",
        network=NetworkSpec(
            name="critic", trunk=trunk, initializer=s.initializer, lstm_size=s.lstm_size, value_gain=s.value_gain
        ),
        optimizer=_critic_kfac(s, task) if natural else _first_order(s, kind, rate_decay),
        loss=_value_loss(s, natural),
        l2=s.critic_l2,
        steps=s.critic_steps,
        # A strategy's exchanges must come in one order on every worker, and so from one thread.
        in_background=on_host and not task.distributed and s.async_critic,
    )


def _replay(s: Settings, task: Task, common: dict[str, Any]) -> ReplayPlan:
    _check_replay(s, task)
    network = NetworkSpec(name="actor", trunk=_trunk(s, task), initializer=s.initializer, lstm_size=0)
    own = _trunk(s, replace(task, custom_network=False), critic=True)
    critic = replace(
        network, value_gain=s.value_gain, trunk=network.trunk and own, joining=None if network.trunk else own
    )
    critics = tuple(replace(critic, name=name, value_spread=True) for name in ("critic", "twin")[: 1 + s.twin_critic])
    warmup_steps = min(s.warmup_steps, s.memory_size // 2)  # a step may need two observations
    source = MemorySpec(
        capacity=s.memory_size,
        batch_size=s.num_envs * s.rollout_steps,
        warmup_steps=warmup_steps,
        head_start=int(warmup_steps / s.steps_per_update) if s.head_start else 0,
        steps_per_update=s.steps_per_update,
        usual_steps=min(max(round(s.num_envs * s.rollout_steps / s.steps_per_update), 1), _MOST_STEPS_TOGETHER),
        examples=s.replay_examples,
        return_steps=s.return_steps,
        recency=s.recency,
    )
    return ReplayPlan(
        actor=SoftActorSpec(network=replace(network, policy_gain=s.policy_gain), optimizer=_replay_steps(s, task)),
        critic=QCriticSpec(networks=critics, optimizer=_replay_steps(s, task, critic=True)),
        source=source,
        actor_period=s.actor_period,
        target_rate=s.target_rate,
        caution=s.caution,
        target_caution=s.caution and s.caution * s.caution_in_targets,
        pessimism=s.pessimism if s.twin_critic else 0.0,
        target_stds=(s.target_std, s.final_target_std),
        # Centred images are part of the networks, and change while the environments step.
        in_background=not (task.eight_bit_images and s.center_pixels) and s.async_critic,
        **common,
    )


def _check_replay(s: Settings, task: Task) -> None:
    problems = {
        "actions that are all continuous and bounded": not task.bounded_reals,
        "a network with no LSTM. Set lstm_size to 0": s.lstm_size,
        "an actor and a critic that are apart. Turn shared_trunk off": s.shared_trunk,
        "a single device, with no tf.distribute strategy": task.distributed,
        f"a memory_size of at least warmup_steps ({s.warmup_steps:,})": s.memory_size < s.warmup_steps,
    }
    for needed, is_missing in problems.items():
        if is_missing:
            raise InputError(f"Learning from replay needs {needed}. The on-policy presets have no such limit.")


def _replay_steps(s: Settings, task: Task, *, critic: bool = False) -> KfacSpec | FirstOrderSpec:
    """The critic's steps shorten with the actor's, and both keep a tenth of their length to the end."""
    kind = s.critic_optimizer if critic and s.critic_optimizer != "same" else s.optimizer
    if kind != "kfac":
        return replace(_first_order(s, kind, s.learning_rate_decay), least_remaining=_LEAST_REMAINING)
    spec = replace(_actor_kfac(s, task), least_remaining=_LEAST_REMAINING, stats_period=s.replay_stats_period)
    mode = "exact" if s.eigenvalue_correction else "factored"  # corrected eigenvalues have no factors to damp
    options = {**spec.options, "damping_mode": mode, "seed": s.seed % 2**31 * 2 + critic}
    if critic:
        spec = replace(spec, learning_rate=s.critic_learning_rate, max_kl=s.critic_max_kl, damping=s.critic_damping)
    return replace(spec, options=options)


def _trunk(s: Settings, task: Task, *, critic: bool = False) -> TrunkSpec | None:
    if task.custom_network:
        return None
    sizes = (critic and s.critic_hidden_sizes) or s.hidden_sizes
    own_activation = bool(sizes) and critic and s.critic_activation != "same"
    return TrunkSpec(
        conv_filters=s.conv_filters if task.large_images else (),
        hidden_sizes=sizes,
        activation=s.critic_activation if own_activation else s.activation if sizes else None,
        normalize_layers=bool(sizes) and (s.normalize_layers or (critic and s.critic_normalize_layers)),
    )


def _value_loss(s: Settings, natural: bool) -> ValueLossSpec:
    return ValueLossSpec(coefficient=s.value_coef, fisher=s.value_fisher if natural else 1.0)


def _first_order(s: Settings, kind: str, rate_decay: float) -> FirstOrderSpec:
    return FirstOrderSpec(
        kind=kind,
        learning_rate=s.rmsprop_learning_rate if kind == "rmsprop" else s.adam_learning_rate,
        learning_rate_decay=rate_decay,
        max_norm=s.max_grad_norm if kind == "rmsprop" else None,
        options={"micro_batches": s.micro_batches, "jit_compile": s.jit_compile},
    )


def _actor_kfac(s: Settings, task: Task) -> KfacSpec:
    rate = s.cold_learning_rate if s.cold_steps else 0.0
    return KfacSpec(
        learning_rate=s.learning_rate,
        learning_rate_decay=s.learning_rate_decay,
        max_kl=s.max_kl,
        max_kl_decay=s.max_kl_decay,
        momentum=s.momentum,
        unbiased=not s.replay and s.unbiased_steps,
        damping=s.damping,
        stats_decay=s.stats_decay,
        stats_period=1,
        refresh_period=s.refresh_period,
        least_refresh_period=1 if s.max_factor_size else _affordable_period(task.features),
        cold=ColdSpec(steps=s.cold_steps, learning_rate=rate, max_norm=s.max_grad_norm if rate else 1.0),
        options=_curvature_options(s, task) | {"seed": s.seed % 2**31 * 2},
    )


def _critic_kfac(s: Settings, task: Task) -> KfacSpec:
    actor = _actor_kfac(s, task)
    own_cold = ColdSpec(steps=s.critic_cold_steps, learning_rate=s.critic_learning_rate)
    return replace(
        actor,
        learning_rate=s.critic_learning_rate,
        learning_rate_decay=0.0,
        max_kl=s.critic_max_kl,
        max_kl_decay=0.0,
        damping=s.critic_damping + s.critic_l2,  # the penalty's own curvature
        stats_decay=s.critic_stats_decay or s.stats_decay,
        stats_period=s.critic_stats_period or s.critic_steps,
        cold=own_cold if own_cold.steps else actor.cold,
        options={**actor.options, "seed": s.seed % 2**31 * 2 + 1},
    )


def _curvature_options(s: Settings, task: Task) -> dict[str, object]:
    length = min(s.sequence_length, s.rollout_steps) if s.lstm_size else 1  # the optimiser's example is a sequence

    def examples(count: int) -> int | None:
        return max(1, count // length) if count else None

    options: dict[str, object] = {"stats_examples": examples(s.stats_examples), "async_refresh": s.async_refresh}
    if task.images or task.custom_network:
        options |= {
            "conv_stats_examples": examples(s.conv_stats_examples),
            "channel_factorization": s.channel_factorization,
        }
    by_cost = min(task.features - 1, _WIDEST_FACTOR) if task.features > _WIDEST_OBSERVATION else _WIDEST_FACTOR
    options["max_factor_size"] = s.max_factor_size or by_cost
    options["eigenvalue_correction"] = s.eigenvalue_correction
    return options | {"micro_batches": s.micro_batches, "jit_compile": s.jit_compile}


def _affordable_period(features: int) -> int:
    """A decomposition's cost is cubic in the width, so a wide observation's is done that much less often."""
    return max(1, int((features / _CHEAP_FACTOR) ** 3)) if features <= _WIDEST_OBSERVATION else 1
