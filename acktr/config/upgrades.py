"""Settings that a file from an earlier release lacks."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from acktr.config.settings import Settings

# What every agent did before a setting existed, where that is not the setting's default.
_BEFORE: dict[str, Any] = {}


def upgraded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a complete record of settings, as a run or an agent wrote it, with those added since at their old values.

    Today's preset must not fill them in: the run would then pass for one of that preset.
    """
    return asdict(Settings()) | _BEFORE | dict(values)
