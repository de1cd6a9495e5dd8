"""Telling the user of a setting that has no effect, and of the one that does apply."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any

from acktr.config.keywords import to_plain
from acktr.config.settings import Settings
from acktr.config.specs import Task
from acktr.errors import SettingWarning

_FIRST_WEIGHTS = ("initializer", "policy_gain", "value_gain", "initial_log_std")
_ON_POLICY = {
    **dict.fromkeys(("gae_lambda", "normalize_advantages", "critic_target"), "see return_steps"),
    **dict.fromkeys(("entropy_coef", "entropy_decay", "initial_log_std"), "target_std sets the exploration"),
    **dict.fromkeys(("kl_limit", "target_kl"), "max_kl alone bounds the steps"),
    **dict.fromkeys(("value_coef", "value_fisher", "critic_l2", "critic_extra_inputs"), "the critic's loss is fixed"),
    **dict.fromkeys(("critic_steps", "critic_cold_steps"), "see steps_per_update"),
    "async_actor": "async_critic moves the actor's steps into the background too",
    **dict.fromkeys(("critic_stats_period", "critic_stats_decay"), "see replay_stats_period and stats_decay"),
}


def changed(overrides: Mapping[str, Any], base: Settings) -> set[str]:
    """Return the names of the overrides that differ from what would hold without them."""
    return {name for name, value in overrides.items() if to_plain(value) != to_plain(getattr(base, name))}


def warn_of_first_weights(names: Collection[str], *, restart: bool = False) -> None:
    for name in sorted({*_FIRST_WEIGHTS[: -1 if restart else None]}.intersection(names)):
        warnings.warn(f"{name} has no effect: the weights are loaded, not drawn.", SettingWarning, stacklevel=3)


def warn_of_idle(names: Collection[str], settings: Settings, task: Task) -> None:
    for name in sorted(names):
        reason = next(_reasons(name, settings, task))
        warnings.warn(f"{name}={getattr(settings, name)!r} has no effect: {reason}.", SettingWarning, stacklevel=5)


def warn_of_warm_up(steps: int, settings: Settings) -> None:
    """`steps` are those that the warm-up will last."""
    if steps < settings.warmup_steps:
        message = f"The warm-up ends after {steps:,} steps, which is half of memory_size. Lower warmup_steps to that."
        warnings.warn(message, SettingWarning, stacklevel=5)
    if 0 < settings.total_steps <= steps:
        message = f"The plan's {settings.total_steps:,} steps all go to the warm-up, before learning. See warmup_steps."
        warnings.warn(message, SettingWarning, stacklevel=5)


def warn_of_no_learning(settings: Settings) -> None:
    """The text has no count of steps so far, so that Python shows it once to a loop of short calls."""
    if not 0 < settings.total_steps <= settings.warmup_steps:  # else `warn_of_warm_up` has said so
        message = (
            "Training ended inside the warm-up, so nothing was learnt from these steps yet. "
            f"Train on, or lower warmup_steps from {settings.warmup_steps:,}."
        )
        warnings.warn(message, SettingWarning, stacklevel=3)


def _reasons(name: str, s: Settings, task: Task) -> Iterator[str]:
    """Yield the reasons that hold, the most telling first."""
    of_critic = name.startswith("critic_") or name == "async_critic"
    if s.replay and name in _ON_POLICY:
        yield f"it is for learning on-policy. From replay, {_ON_POLICY[name]}"
    if not s.replay and name in {each.name for each in fields(s) if each.metadata["group"] == "replay"}:
        yield "it is for learning from replay. See the preset replay"
    if name == "pessimism":
        yield "there is one critic. See caution, or turn twin_critic on"
    if name == "caution_in_targets":
        yield "caution is 0"
    if name == "async_actor":
        yield "under a tf.distribute strategy nothing can learn in the background"
    if name in ("initial_log_std", "noise_correlation") and not task.reals:
        yield "no action is continuous"
    if of_critic and s.shared_trunk:
        yield "with shared_trunk the critic has no network or steps of its own. See value_coef, or turn that off"
    if name.endswith(("hidden_sizes", "activation", "conv_filters", "normalize_layers")) and task.custom_network:
        yield "your own network takes the place of those layers"
    yield from _of_the_task(name, s)
    optimizer = s.critic_optimizer if of_critic and s.critic_optimizer != "same" else s.optimizer
    if optimizer != "kfac":
        yield f"the optimizer {optimizer} takes {optimizer}_learning_rate instead"
    if name.endswith("_learning_rate") and name.startswith(("rmsprop", "adam")):
        yield "K-FAC takes learning_rate and max_kl"
    if name in ("cold_learning_rate", "max_grad_norm"):
        yield "K-FAC uses it only in cold steps, with cold_steps and cold_learning_rate above 0. See max_kl"
    yield "nothing in this agent uses it"


def _of_the_task(name: str, s: Settings) -> Iterator[str]:
    reasons = {
        "conv_filters": "there is no image of 36 pixels a side or more",
        "center_pixels": "there is no 8-bit image",
        "normalize_observations": "there are only discrete values and 8-bit images. See center_pixels",
        "image_layout": "no part of the observation has three or four axes",
        "tracking_camera": "it is for pixels=True",
        "widest_bounds": "no action is continuous",
        "sequence_length": "there is no LSTM. See lstm_size",
        "activation": "there are no hidden layers",
        "critic_activation": "there are no hidden layers",
        "normalize_layers": "there are no hidden layers",
        "critic_normalize_layers": "normalize_layers is on" if s.normalize_layers else "there are no hidden layers",
        "entropy_decay": "entropy_coef is 0",
        "critic_target": "with gae_lambda=1 both targets are the same",
        "async_critic": "only a built-in dense critic outside a tf.distribute strategy can learn in the background",
    }
    if s.optimizer == "kfac":
        reasons |= dict.fromkeys(("conv_stats_examples", "channel_factorization"), "there are no convolutions")
    if name in reasons:
        yield reasons[name]
