"""The suites, and the published figures that they are set beside."""

import re
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from acktr.config.settings import family_of_preset
from acktr.errors import InputError, check_choice, suggestion

_DATA = tomllib.loads((resources.files("acktr.experiments") / "suites.toml").read_text("utf-8"))
SUITES = tuple(_DATA["suites"])


def task_of(env: str) -> str:
    """Return an id without its version or variant: Pong for PongNoFrameskip-v4."""
    return re.sub(r"(NoFrameskip)?-v\d+(-[a-z-]+)?$", "", env)


@dataclass(frozen=True)
class Published:
    name: str
    source: str
    scores: dict[str, float]  # by task
    own_steps: bool = False  # whether its runs had other budgets than the suite's, as `source` says


@dataclass(frozen=True)
class Variant:
    """An environment made with keywords."""

    env: str
    env_kwargs: dict[str, Any]


@dataclass(frozen=True)
class Suite:
    name: str
    presets: list[str]  # any after the first is a control
    envs: list[str]
    steps: int
    published: list[Published]
    variants: dict[str, Variant]  # by their names in `envs`

    @property
    def family(self) -> str:
        return family_of_preset(self.presets[0])

    def find_env(self, typed: str) -> str:
        """Return the id for a task's bare name, or for any id of the suite's family."""
        from acktr.envs.registry import family_of, find_spec

        if task_of(typed) == typed:
            tasks = {task.lower(): task for task in [*self.published[0].scores, *map(task_of, self.envs)]}
            if typed.lower() not in tasks:
                hint = suggestion(typed, tasks.values()) or f" Choose from {', '.join(tasks.values())}."
                raise InputError(f"The suite {self.name} has no task {typed!r}.{hint} Any other needs its full id.")
            task = tasks[typed.lower()]
            usual = task + self.envs[0].removeprefix(task_of(self.envs[0]))
            return next((env for env in self.envs if task_of(env) == task), usual)
        if typed not in self.variants and family_of(find_spec(typed)) != self.family:
            raise InputError(f"{typed} is not one of the {self.family} environments that the suite {self.name} is for.")
        return typed


def find_suite(name: str) -> Suite:
    check_choice("The suite", name, SUITES)
    entry: dict[str, Any] = _DATA["suites"][name]
    published = [Published(**_DATA["published"][key]) for key in entry["published"]]
    variants = {task: Variant(**variant) for task, variant in entry.get("variants", {}).items()}
    return Suite(name, entry["presets"], entry["envs"], entry["steps"], published, variants)
