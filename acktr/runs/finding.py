"""Finding runs on the disk, ours and other toolkits', and telling which are seeds of the same thing."""

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acktr.config.files import read_config, resolve_settings
from acktr.config.settings import PRESETS
from acktr.errors import InputError
from acktr.recording.tables import header_value, read_preamble
from acktr.runs.configs import NO_DIFFERENCE, as_json, comparable, readable

_SEED = re.compile(r"[-_ ]?(?<![a-z])seed[-_= ]?(\d+)(-\d+)?|[-_ ]s(\d+)$", re.I)
_LAST_NUMBER = re.compile(r"(?:^|(?<!\d[eE])[-_ ])(\d+)$")
_ENV_ID = re.compile(r"[A-Za-z0-9]+-v\d+")
FOLDER = "folder"  # stands in for the settings of a run that has none, or whose own do not tell it from another


@dataclass(frozen=True)
class Run:
    folder: Path
    monitors: list[Path]  # other toolkits write one for each environment
    env: str
    seed: int | None
    config: dict[str, Any]  # as JSON has it, without what makes no difference. Empty for another toolkit's run
    name: str = ""  # from its folders, if it needs one
    distinction: dict[str, Any] = field(default_factory=dict)  # what sets it apart. Seeds have the same

    @property
    def label(self) -> str:
        if not self.config:
            return self.name
        shown = {name: value for name, value in self.distinction.items() if name != "optimizer"}
        return f"{'A2C' if self.config['optimizer'] == 'rmsprop' else 'ACKTR'} {describe(shown)}".strip()


def describe(settings: Mapping[str, Any]) -> str:
    """Return settings as NAME=VALUE words. Those that are None are left out."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)

    return " ".join(
        value if name == FOLDER else f"{name}={text(value)}" for name, value in settings.items() if value is not None
    )


def find_runs(paths: Iterable[Path], *, across_tasks: bool = False) -> list[Run]:
    """Return a run for each folder with monitor files at or under the paths.

    Its distinction has the settings that differ within its environment, or with `across_tasks`, within any.
    """
    folders: dict[Path, set[Path]] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files = [path] if path.is_file() else list(_monitors_under(path))
        if not files:
            raise InputError(f"There is no monitor.csv in or under {path}.")
        for file in files:
            folders.setdefault(file.parent.resolve(), set()).add(file.parent.resolve() / file.name)
    runs = [_opened(folder, sorted(files)) for folder, files in folders.items()]
    varied = _varied(runs)
    anywhere = dict.fromkeys(name for names in varied.values() for name in names)
    runs = [replace(run, distinction=_distinction(run, anywhere if across_tasks else varied[run.env])) for run in runs]
    return _named(runs)


def _monitors_under(path: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(path, followlinks=True):
        children[:] = [] if (real := os.path.realpath(folder)) in seen else sorted(children)
        seen.add(real)
        found = [name for name in names if name.lower().endswith("monitor.csv") and not name.startswith(".")]
        is_ours = "monitor.csv" in found and "config.toml" in names  # then any other is a copy
        yield from (Path(folder, name) for name in (["monitor.csv"] if is_ours else found))


def _opened(folder: Path, monitors: list[Path]) -> Run:
    written = read_config(folder / "config.toml") if (folder / "config.toml").exists() else {}
    try:
        config = comparable(written) if "preset" in written else {}
    except InputError as error:
        raise InputError(f"In {folder / 'config.toml'}: {error}") from None
    env = config.pop("env", None) or header_value(read_preamble(monitors[0], ["r", "l", "t"]), "env_id")
    env = env or next((found[0] for part in folder.parts[:-3:-1] if (found := _ENV_ID.search(part))), None)
    if "from" in config:  # each seed may start from its own
        config["from"] = _SEED.sub("", str(config["from"])).rstrip("/")
    seed, keywords = config.pop("seed", None), config.pop("env_kwargs", {})
    config |= {f"env_kwargs.{key}": readable(value) for key, value in keywords.items()}
    config = {name: value for name, value in config.items() if name not in NO_DIFFERENCE}
    return Run(folder, monitors, str(env or "unknown environment"), seed, config)


def _varied(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return, for each environment, the settings in which its runs differ."""
    configs: dict[str, list[Any]] = defaultdict(list)
    for run in runs:
        configs[run.env] += [run.config] if run.config else []
    return {
        env: [
            name
            for name in dict.fromkeys(name for config in peers for name in config)
            if len({json.dumps(config.get(name), sort_keys=True, default=str) for config in peers}) > 1
        ]
        for env, peers in configs.items()
    }


def _distinction(run: Run, varied: Iterable[str]) -> dict[str, Any]:
    """Where presets differ, naming the preset says all there is to say about the settings that it gave."""
    values = {name: run.config.get(name) for name in varied} if run.config else {}
    given = _preset_values(values["preset"]) if values.get("preset") in PRESETS else {}
    return {name: value for name, value in values.items() if name == "preset" or given.get(name, ...) != value}


@functools.cache
def _preset_values(name: str) -> dict[str, Any]:
    return as_json(resolve_settings(name, {}))


def _named(runs: list[Run]) -> list[Run]:
    """Name by their folders the runs of other toolkits, and ours where a seed comes twice with the same settings."""
    groups = defaultdict(list)
    for run in runs:
        groups[(run.env, describe(run.distinction)) if run.config else None].append(run)
    named = {}
    for key, group in groups.items():
        if key is None or len({run.seed for run in group}) < len(group):
            names = _folder_names(group)
            for run, (name, seed) in zip(group, names, strict=True):
                if key is None:
                    named[run.folder] = replace(run, name=name, seed=seed, distinction={FOLDER: name})
                elif len({name for name, _ in names}) > 1:
                    named[run.folder] = replace(run, distinction=run.distinction | {FOLDER: name})
    return [named.get(run.folder, run) for run in runs]


def _folder_names(runs: Sequence[Run]) -> list[tuple[str, int | None]]:
    """Return a name and a seed for each run: its path below the folder that they share, less environment and seed.

    A bare number is a seed after the environment's id, or in a row of others. So batch_32 and batch_64 stay apart.
    """
    numbers = defaultdict(set)
    for part in {part for run in runs for part in run.folder.parts}:
        if found := _LAST_NUMBER.search(part):
            numbers[part[: found.start()]].add(int(found[1]))

    def cleaned(part: str, env: str) -> tuple[str, int | None]:
        whole, seed = part, None
        for spelling in (env, env.replace("/", "-"), env.replace("/", "_"), env.rpartition("/")[2]):
            part = part.replace(spelling, "")
        if found := _SEED.search(part):
            part, seed = _SEED.sub("", part), int(found[1] or found[3])
        elif found := _LAST_NUMBER.search(part):
            stem, row = part[: found.start()], numbers.get(part[: found.start()], {0})
            if not stem.strip("-_ ") or max(row) < 10 or max(row) - min(row) == len(row) - 1 > 0:
                part, seed = stem, int(found[1])
        return part if part == whole else part.strip("-_ "), seed

    shared = len(Path(os.path.commonpath([run.folder for run in runs])).parts)
    names = []
    for run in runs:
        parts, seeds = zip(*(cleaned(part, run.env) for part in run.folder.parts), strict=True)
        name = "/".join(filter(None, parts[shared:])) or [part for part in parts if part][-1]
        own_seeds = [seed for seed in seeds[min(shared, len(seeds) - 1) :] if seed is not None]
        names.append((name, own_seeds[-1] if own_seeds else None))
    return names
