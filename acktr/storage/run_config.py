"""A run's config.toml, or a user's file of the same form."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tomli_w

from acktr.config.files import config_text, read_config
from acktr.config.parsing import canonical_name, parse_count, parse_settings
from acktr.config.settings import Settings
from acktr.errors import InputError

_OWN_KEYS = ("env", "steps", "from")
_FEWEST_IN_A_RECORD = 40  # every run has written over 50 settings


@dataclass(frozen=True)
class RunConfig:
    env: str | None = None  # None if no id makes the run's environment
    steps: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None  # the run or agent whose weights it started from

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_config(path)
        own = {canonical_name(key): values.pop(key) for key in list(values) if canonical_name(key) in _OWN_KEYS}
        env, origin = (str(own.get(key, "")) or None for key in ("env", "from"))
        try:
            steps = parse_count("steps", own["steps"], 1) if "steps" in own else None
            return cls(env, steps, parse_settings(values, _OWN_KEYS), origin)
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None

    @property
    def is_record(self) -> bool:
        """Whether a run wrote this, as against a user who left the other settings to the preset."""
        return "preset" in self.settings and len(self.settings) >= _FEWEST_IN_A_RECORD

    def text(self) -> str:
        origin = tomli_w.dumps({"from": self.origin}) if self.origin else ""
        return origin + config_text(self.env or "", self.steps or 1, Settings(**self.settings))
