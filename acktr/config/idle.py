"""Telling the user of a setting that has no effect, and of the one that does apply."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from acktr.config.keywords import to_plain
from acktr.config.settings import Settings
from acktr.errors import SettingWarning

_FIRST_WEIGHTS = ("initializer", "policy_gain", "value_gain", "initial_log_std")
_OF_REPLAY = {each.name for each in fields(Settings) if each.metadata["group"] == "replay"} - {"replay"}
_ON_POLICY = {  # with what takes their place from replay
    **dict.fromkeys(("gae_lambda", "normalize_advantages", "critic_target"), "see return_steps"),
    **dict.fromkeys(("entropy_coef", "entropy_decay", "initial_log_std"), "see target_std and discrete_entropy"),
    **dict.fromkeys(("kl_limit", "target_kl", "unbiased_steps"), "max_kl alone sets the gradient steps' length"),
    **dict.fromkeys(("value_coef", "value_fisher", "critic_l2", "critic_extra_inputs"), "the critic's loss is fixed"),
    **dict.fromkeys(("critic_steps", "critic_cold_steps"), "see steps_per_update"),
    "async_actor": "async_critic moves the actor's gradient steps into the background too",
    **dict.fromkeys(("critic_stats_period", "critic_stats_decay"), "see replay_stats_period and stats_decay"),
}
_OF_KFAC = {each.name for each in fields(Settings) if each.metadata["group"] == "curvature"}
_OF_KFAC ^= {"micro_batches", "jit_compile", "replay_stats_period"}
_OF_KFAC |= {"learning_rate", "max_kl", "max_kl_decay", "kl_limit", "momentum", "damping", "unbiased_steps"}
_OF_KFAC_CRITIC = {"value_fisher", "critic_learning_rate", "critic_max_kl", "critic_damping", "critic_cold_steps"}
_OF_KFAC_CRITIC |= {"critic_stats_period", "critic_stats_decay"}


@dataclass(frozen=True, kw_only=True)
class Task:
    """What the spaces and the user's own network decide."""

    images: bool = False
    large_images: bool = False  # that get the three convolutions of `conv_filters`
    eight_bit_images: bool = False
    standardizable: bool = True  # whether some part of an observation is real numbers
    stacked_axes: bool = False  # whether some part has three axes or more
    continuous: bool = False  # whether an action has continuous parts
    discrete: bool = False
    custom_network: bool = False
    distributed: bool = False


def changed(overrides: Mapping[str, Any], base: Settings) -> set[str]:
    """Return the names of the overrides that differ from what would hold without them."""
    return {name for name, value in overrides.items() if to_plain(value) != to_plain(getattr(base, name))}


def warn_of_first_weights(names: Collection[str], *, restart: bool = False) -> None:
    for name in sorted({*_FIRST_WEIGHTS[: -1 if restart else None]}.intersection(names)):
        warnings.warn(f"{name} has no effect: the weights are loaded, not drawn.", SettingWarning, stacklevel=3)


def warn_of_idle(names: Collection[str], settings: Settings, task: Task) -> None:
    for name in sorted(names):
        if reason := why_idle(name, settings, task):
            warnings.warn(f"{name}={getattr(settings, name)!r} has no effect: {reason}.", SettingWarning, stacklevel=5)


def warn_of_warm_up(settings: Settings) -> None:
    steps = settings.pace(settings.total_steps).warmup_steps
    if steps < settings.warmup_steps:
        message = f"The warm-up ends after {steps:,} steps, which is half of memory_size. Lower warmup_steps to that."
        warnings.warn(message, SettingWarning, stacklevel=5)
    if 0 < settings.total_steps <= steps:
        message = (
            f"The budget's {settings.total_steps:,} steps all go to the warm-up, before learning. See warmup_steps."
        )
        warnings.warn(message, SettingWarning, stacklevel=5)


def warn_of_no_learning(settings: Settings, planned_steps: int) -> None:
    """The text has no count of steps so far, so that Python shows it once to a loop of short calls."""
    steps = settings.pace(planned_steps).warmup_steps
    if not 0 < settings.total_steps <= steps:  # else `warn_of_warm_up` has said so
        message = (
            "Training ended inside the warm-up, so nothing was learnt from these steps yet. "
            f"Train on, or lower warmup_steps{f' from {steps:,}' if settings.warmup_steps else ''}."
        )
        warnings.warn(message, SettingWarning, stacklevel=3)


def why_idle(name: str, s: Settings, task: Task) -> str | None:
    """Return the most telling reason why a setting has no effect, or None if it has one."""
    rules = (
        *_of_the_algorithm(s, task),
        *_of_the_task(s, task),
        *_of_the_networks(s, task),
        *_of_the_optimizers(s, task),
    )
    return next((reason for names, holds, reason in rules if name in names and holds), None)


Rule = tuple[Collection[str], object, str]  # these settings have no effect if this holds, for this reason


def _of_the_algorithm(s: Settings, task: Task) -> Iterator[Rule]:
    for name, instead in _ON_POLICY.items():
        yield [name], s.replay, f"it is for learning on-policy. From replay, {instead}"
    yield _OF_REPLAY, not s.replay, "it is for learning from replay. See the preset replay"
    of_critic = [name for name in vars(s) if name.startswith("critic_") and name != "critic_target"] + ["async_critic"]
    shared = "with shared_trunk the critic has no network or optimiser of its own. See value_coef, or turn that off"
    yield of_critic, s.shared_trunk, shared
    yield ["pessimism"], not s.twin_critic, "there is one critic. See caution, or turn twin_critic on"
    yield ["curiosity"], not (s.twin_critic and s.dynamics_coef), "it needs twin_critic and a dynamics_coef"
    yield ["normalize_rewards"], s.replay and s.critic_atoms, "a categorical critic needs its values on its atoms"
    yield ["horizon_growth"], not s.horizon_ramp, "horizon_ramp is 0"
    yield ["data_share"], not s.data, "there are no data"
    yield ["caution_in_targets"], not s.caution, "caution is 0"
    yield ["entropy_decay"], not s.entropy_coef, "entropy_coef is 0"
    yield ["critic_target"], s.gae_lambda == 1, "with gae_lambda=1 both targets are the same"
    yield ["async_actor"], task.distributed, "under a tf.distribute strategy nothing can learn in the background"
    if s.replay:
        yield (
            ["async_critic"],
            task.eight_bit_images and s.center_pixels,
            "center_pixels changes the networks meanwhile",
        )
    else:
        blocked = task.custom_network or task.images or s.lstm_size or task.distributed
        reason = "only a built-in dense critic outside a tf.distribute strategy can learn in the background"
        yield ["async_critic"], blocked, reason


def _of_the_task(s: Settings, task: Task) -> Iterator[Rule]:
    of_continuous = ["initial_log_std", "noise_correlation", "widest_bounds", "target_std", "final_target_std"]
    yield [*of_continuous, "dynamics_coef", "curiosity"], not task.continuous, "no action is continuous"
    yield ["discrete_entropy", "final_discrete_entropy"], not task.discrete, "no action is discrete. See target_std"
    yield ["center_pixels"], not task.eight_bit_images, "there is no 8-bit image"
    only_bytes = "there are only discrete values and 8-bit images. See center_pixels"
    yield ["normalize_observations"], not task.standardizable, only_bytes
    yield ["image_layout"], not task.stacked_axes, "no part of the observation has three or four axes"
    yield ["tracking_camera"], not s.pixels, "it is for pixels=True"


def _of_the_networks(s: Settings, task: Task) -> Iterator[Rule]:
    """From replay, a critic has layers of its own even after the user's network."""
    built_in, own = not task.custom_network, "your own network takes the place of those layers"
    actor_layers = built_in and s.hidden_sizes
    critic_layers = (built_in or s.replay) and not s.shared_trunk and (s.critic_hidden_sizes or s.hidden_sizes)
    no_layers = "there are no hidden layers" if built_in else own
    yield ["conv_filters"], not built_in, own
    yield ["conv_filters"], not task.large_images, "there is no image of 36 pixels a side or more"
    yield ["hidden_sizes"], not (built_in or (s.replay and not s.critic_hidden_sizes)), own
    yield ["critic_hidden_sizes"], not (built_in or s.replay), own
    yield ["activation"], not (actor_layers or (critic_layers and s.critic_activation == "same")), no_layers
    yield ["normalize_layers"], not (actor_layers or critic_layers), no_layers
    yield ["critic_activation", "critic_normalize_layers"], not critic_layers, no_layers
    yield ["critic_normalize_layers"], s.normalize_layers, "normalize_layers is on"
    yield ["sequence_length"], not s.lstm_size, "there is no LSTM. See lstm_size"


def _of_the_optimizers(s: Settings, task: Task) -> Iterator[Rule]:
    critic = s.optimizer if s.critic_optimizer == "same" else s.critic_optimizer
    for names, kind in ((_OF_KFAC, s.optimizer), (_OF_KFAC_CRITIC, critic)):
        yield names, kind != "kfac", f"the optimizer {kind} takes {kind}_learning_rate instead"
    in_use = "K-FAC takes learning_rate and max_kl" if s.optimizer == "kfac" else f"the optimizer is {s.optimizer}"
    for kind in ("rmsprop", "adam"):
        yield [f"{kind}_learning_rate"], kind not in (s.optimizer, critic), in_use
    cold = "K-FAC uses it only in cold steps, with cold_steps and cold_learning_rate above 0. See max_kl"
    clips = "rmsprop" in (s.optimizer, critic) or (s.optimizer == "kfac" and s.cold_steps and s.cold_learning_rate)
    yield ["cold_learning_rate"], not s.cold_steps, cold
    yield ["max_grad_norm"], not clips, cold if s.optimizer == "kfac" else in_use
    convolutions = task.images or task.custom_network
    yield ["conv_stats_examples", "channel_factorization"], not convolutions, "there are no convolutions"
