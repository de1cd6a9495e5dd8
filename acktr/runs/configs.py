"""The settings that a run was made with, and how two sets of them differ."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from acktr.config.files import read_config
from acktr.config.parsing import canonical_name, parse_count, parse_settings
from acktr.config.settings import Settings
from acktr.errors import InputError

# These change how a run is carried out or recorded, and not what it learns.
NO_DIFFERENCE = ("checkpoint_seconds", "env_timeout", "workers", "backend")


def read_run_config(path: Path) -> tuple[str | None, int | None, dict[str, Any]]:
    """Return a config file's environment, steps and settings."""
    values = read_config(path)
    try:
        own = {canonical_name(key): values.pop(key) for key in list(values) if canonical_name(key) in ("env", "steps")}
        steps = parse_count("steps", own["steps"], 1) if "steps" in own else None
        return str(own["env"]) if "env" in own else None, steps, parse_settings(values, ("env", "steps"))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def completed(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return every setting of a recorded run. One that was added since has the value that it had then."""
    return asdict(Settings()) | parse_settings(recorded)


def differences(recorded: Mapping[str, Any], wanted: Settings) -> dict[str, tuple[Any, Any]]:
    """Return the recorded and the wanted value of each setting that would make the two learn differently."""
    found = completed(recorded)
    return {
        name: (found[name], value)
        for name, value in asdict(wanted).items()
        if name not in NO_DIFFERENCE and found[name] != value
    }


def as_json(settings: Settings) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(settings)))
