"""Settings that a file from an earlier release lacks."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from acktr.config.settings import Settings

# What every agent did before a setting existed, where that is not the setting's default.
_BEFORE: dict[str, Any] = {
    "image_layout": "shorter_end",
    "widest_bounds": 1e6,
    "tracking_camera": False,
    "max_factor_size": 4096,
}
# Their old and new values differ only on unusual spaces, so they do not set two runs of a suite's task apart.
DECIDED_BY_SPACES = frozenset(_BEFORE)


def upgraded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a complete record of settings, as a run or an agent wrote it, with those added since at their old values.

    Today's preset must not fill them in: the run would then pass for one of that preset.
    """
    return asdict(Settings()) | _BEFORE | dict(values)
