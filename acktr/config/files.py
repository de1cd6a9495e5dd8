"""Presets and config files."""

import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from acktr.config.keywords import to_plain
from acktr.config.parsing import parse_settings
from acktr.config.settings import PRESETS, Settings
from acktr.errors import InputError, check_choice


def resolve_settings(default_preset: str, overrides: Mapping[str, Any], *, goals: bool = False) -> Settings:
    """Return a preset with the parsed `overrides` on top. They may name another preset.

    With `goals`, the values in the preset's table of that name lie between the two.
    """
    name = overrides.get("preset", default_preset)
    check_choice("preset", name, PRESETS)
    return Settings(**{**_preset_values(name, goals), **with_implied(overrides), "preset": name})


def with_implied(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A rollout's length or a γ that the user gives is kept whatever the budget, and other data are taken whole."""
    implied: dict[str, Any] = {
        "rollout_steps": ("fewest_updates", 0),
        "gamma": ("horizon_ramp", 0),
        "data": ("data_episodes", ()),
    }
    return dict(pair for name, pair in implied.items() if name in overrides) | dict(overrides)


def _preset_values(name: str, goals: bool) -> dict[str, Any]:
    """A preset's file may start from another, which it names as its `preset`."""
    file = tomllib.loads((resources.files("acktr.config") / "presets" / f"{name}.toml").read_text("utf-8"))
    for_goals = file.pop("goals", {})
    values = parse_settings(file | (for_goals if goals else {}))
    return _preset_values(values["preset"], goals) | values if "preset" in values else values


def read_config(path: Path) -> dict[str, Any]:
    """Return a config file's keys and values as they stand."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Write `name = value`, with quotes around words and short numbers: steps = "1M".'
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from None


def plain_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings in what both JSON and TOML have. `parse_settings` undoes it."""
    return vars(settings) | {"env_kwargs": to_plain(settings.env_kwargs)}


def config_text(env: str, steps: int, settings: Settings) -> str:
    """No table gets a header, under which a line that someone adds at the end would land."""
    values = {"env": env, "steps": steps, **plain_settings(settings)}
    return "".join(f"{name} = {_inline(value)}\n" for name, value in values.items())


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").removesuffix("\n")
