"""The settings that a run was made with, and how two sets of them differ."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from acktr.config.keywords import to_plain
from acktr.config.parsing import parse_settings
from acktr.config.settings import Settings
from acktr.config.upgrades import upgraded

# These change how a run is carried out or recorded, and not what it learns.
NO_DIFFERENCE = (
    *("checkpoint_seconds", "env_timeout", "workers", "backend"),
    *("eval_every", "eval_episodes", "keep_every", "info_keys"),
)


def completed(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting of a recorded run. One that was added since has the value that it had then."""
    return upgraded(parse_settings(recorded))


def differences(recorded: Mapping[str, Any], wanted: Settings) -> dict[str, tuple[Any, Any]]:
    """Return the recorded and the wanted value of each setting that would make the two learn differently."""
    found = completed(recorded)
    return {
        name: (found[name], value)
        for name, value in asdict(wanted).items()
        if name not in NO_DIFFERENCE and plain(name, found[name]) != plain(name, value)
    }


def plain(name: str, value: Any) -> Any:
    """Return a setting's value as JSON has it."""
    return json.loads(json.dumps(to_plain(value) if name == "env_kwargs" else value))


def as_json(settings: Settings) -> dict[str, Any]:
    return {name: plain(name, value) for name, value in asdict(settings).items()}
