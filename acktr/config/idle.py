"""Telling the user of a setting that has no effect, and of the one that does apply."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from acktr.config.keywords import to_plain
from acktr.config.settings import Settings
from acktr.config.specs import Task
from acktr.errors import SettingWarning

_FIRST_WEIGHTS = ("initializer", "policy_gain", "value_gain", "initial_log_std")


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


def _reasons(name: str, s: Settings, task: Task) -> Iterator[str]:
    """Yield the reasons that hold, the most telling first."""
    of_critic = name.startswith("critic_") or name == "async_critic"
    if name == "initial_log_std" and not task.reals:
        yield "no action is continuous"
    if of_critic and s.shared_trunk:
        yield "with shared_trunk the critic has no network or steps of its own. See value_coef, or turn that off"
    if name.endswith(("hidden_sizes", "activation", "conv_filters")) and task.custom_network:
        yield "your own network takes the place of those layers"
    yield from _of_the_task(name, s)
    if name.endswith("learning_rate") and "rmsprop" in (s.optimizer, s.critic_optimizer if of_critic else ""):
        yield "RMSProp takes rmsprop_learning_rate"
    if name == "rmsprop_learning_rate":
        yield "K-FAC takes learning_rate and max_kl"
    if s.optimizer == "rmsprop" or (of_critic and s.critic_optimizer == "rmsprop"):
        yield "it is for K-FAC, and RMSProp takes rmsprop_learning_rate and max_grad_norm"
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
        "entropy_decay": "entropy_coef is 0",
        "critic_target": "with gae_lambda=1 both targets are the same",
        "async_critic": "only a built-in dense critic outside a tf.distribute strategy can learn in the background",
    }
    if s.optimizer == "kfac":
        reasons |= dict.fromkeys(("conv_stats_examples", "channel_factorization"), "there are no convolutions")
    if name in reasons:
        yield reasons[name]
