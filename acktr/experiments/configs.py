"""The settings that a run was made with, and how two sets of them differ."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from acktr.config.keywords import from_plain, read_literal, to_plain
from acktr.config.parsing import canonical_name, parse_count, parse_settings
from acktr.config.settings import Settings, family_of_preset
from acktr.config.upgrades import DECIDED_BY_SPACES, upgraded

# Neither kind changes what a run learns.
HOW_IT_RUNS = ("checkpoint_seconds", "env_timeout", "workers", "backend")
WHAT_IT_LOGS = ("eval_every", "eval_episodes", "keep_every", "info_keys")
NO_DIFFERENCE = HOW_IT_RUNS + WHAT_IT_LOGS
_DEFAULT_STEPS = {"control": 150_000, "atari": 10_000_000}


def default_steps(settings: Settings) -> int:
    return settings.total_steps or _DEFAULT_STEPS.get(family_of_preset(settings.preset), 1_000_000)


def differences(recorded: Mapping[str, Any], wanted: Settings) -> dict[str, tuple[Any, Any]]:
    """Return the recorded and the wanted value of each setting in which they differ, other than in how a run runs.

    A setting that was added since the record has the value that it had then.
    """
    found = comparable(recorded)
    return {
        name: (found[name], value)
        for name, value in as_json(wanted).items()
        if name not in HOW_IT_RUNS and not _same(name, found[name], value)
    }


def _same(name: str, first: Any, second: Any) -> bool:
    """To an environment, 1, 1.0 and true may be three things."""
    if name == "env_kwargs":
        return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    return first == second


def comparable(written: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that a run's config.toml has, and the settings that it lacks, as JSON has them."""
    defaults = asdict(Settings())
    own = {key: value for key, value in written.items() if canonical_name(key) in defaults}
    others = {key: value for key, value in written.items() if key not in own}
    others |= {"steps": parse_count("steps", others["steps"])} if "steps" in others else {}
    settings = upgraded({name: defaults[name] for name in DECIDED_BY_SPACES} | parse_settings(own))
    return {name: plain(name, value) for name, value in (others | settings).items()}


def plain(name: str, value: Any) -> Any:
    """Return a setting's value as JSON has it."""
    return json.loads(json.dumps(to_plain(value) if name == "env_kwargs" else value, default=str))


def as_json(settings: Settings) -> dict[str, Any]:
    return {name: plain(name, value) for name, value in asdict(settings).items()}


class Literal(str):
    """The Python text of a value that JSON has no type for."""


def readable(keyword: Any) -> Any:
    """Return a keyword of the environment, given as `to_plain` has it, as it is typed if JSON lacks its type."""
    value = from_plain(keyword)
    return keyword if value is keyword else Literal(repr(value.tolist() if hasattr(value, "tolist") else value))


def as_typed(name: str, value: Any) -> str:
    """Return a value as a word of `--vary`. A keyword's string is quoted if it would be read as something else."""
    if not isinstance(value, str):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, sort_keys=True, default=str)
    is_ambiguous = name.startswith("env_kwargs.") and not isinstance(value, Literal) and read_literal(value) != value
    return repr(value) if is_ambiguous else value
