"""Finding runs on the disk, ours and other toolkits', and telling which are seeds of the same thing."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acktr.config.files import read_config, resolve_settings
from acktr.config.settings import PRESETS, family_of_preset
from acktr.errors import InputError
from acktr.experiments.configs import NO_DIFFERENCE, as_json, as_typed, comparable, readable
from acktr.experiments.jobs import OUTPUT
from acktr.storage.tables import header_value, read_preamble, read_table

_SEED = re.compile(r"[-_ ]?(?<![a-z])seed[-_= ]?(\d+)(-\d+)?|[-_ ]s(\d+)$", re.I)
_LAST_NUMBER = re.compile(r"(?:^|(?<!\d[eE])[-_ ])(\d+)$")
_ENV_ID = re.compile(r"[A-Za-z0-9]+-v\d+")
_JOB = re.compile(r"seed(\d+)$")  # the folder of a run of a sweep or a suite
_EVALUATIONS = "evaluations.npz"
_EVALUATION_FOLDER = re.compile(r"eval(uation)?s?([-_]?(logs?|results))?", re.I)
FOLDER = "folder"  # stands in for the settings of a run that has none, or whose own do not tell it from another


@dataclass(frozen=True)
class Run:
    folder: Path
    monitors: list[Path]  # other toolkits write one for each environment, or none
    env: str
    seed: int | None
    config: dict[str, Any]  # as JSON has it, without what makes no difference. Empty for another toolkit's run
    name: str = ""  # from its folders, if it needs one
    distinction: dict[str, Any] = field(default_factory=dict)  # what sets it apart. Seeds have the same
    evaluations: Path | None = None  # Stable-Baselines3's
    eval_every: int = 0

    @property
    def label(self) -> str:
        """Return the algorithm, or the preset if that is not the one to expect, and what else sets the run apart."""
        if not self.config:
            return self.name
        shown, preset, optimizer = dict(self.distinction), self.config["preset"], self.config["optimizer"]
        if shown.pop("preset", None) or family_of_preset(preset) != preset:
            if preset in PRESETS and optimizer != _preset_values(preset)["optimizer"]:
                shown["optimizer"] = optimizer
            return f"{preset} {describe(shown)}".strip()
        shown["optimizer"] = None if optimizer in ("kfac", "rmsprop") else optimizer
        return f"{'ACKTR' if optimizer == 'kfac' else 'A2C'} {describe(shown)}".strip()


def describe(settings: Mapping[str, Any]) -> str:
    """Return settings as NAME=VALUE words. Those that are None are left out."""
    return " ".join(
        value if name == FOLDER else f"{name}={as_typed(name, value)}"
        for name, value in settings.items()
        if value is not None
    )


def lacks_evaluation(folder: Path, eval_every: int, steps: int) -> bool:
    """Whether a run of ours that is evaluated has no evaluation of the agent at these steps."""
    if not eval_every or not (log := folder / "evaluations.csv").exists():
        return bool(eval_every)
    return not (read_table(log, ["steps"]).rows["steps"] >= steps).any()


def find_runs(paths: Iterable[Path], *, across_tasks: bool = False) -> list[Run]:
    """Return a run for each folder with logs at or under the paths, and for each job that ended before it had any.

    Its distinction has the settings that differ within its environment, or with `across_tasks`, within any.
    """
    folders: dict[Path, set[Path]] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files = [path] if path.is_file() else list(_logs_under(path))
        if not files:
            raise InputError(f"There is no monitor.csv or {_EVALUATIONS} in or under {path}.")
        for file in files:
            folders.setdefault(file.parent.resolve(), set()).add(file.parent.resolve() / file.name)
    for folder in [folder for folder in folders if _EVALUATION_FOLDER.fullmatch(folder.name)]:
        # Any monitor file in it has the evaluations' episodes, and not those of training.
        archives = {file for file in folders[folder] if file.suffix == ".npz"}
        if archives and not _archive_of(folder.parent, folders.get(folder.parent, ())):
            del folders[folder]
            folders.setdefault(folder.parent, set()).update(archives)
    runs = [_opened(folder, sorted(files)) for folder, files in folders.items()]
    runs = [_like_its_siblings(run, runs) for run in runs]
    varied = _varied(runs)
    anywhere = dict.fromkeys(name for names in varied.values() for name in names)
    runs = [replace(run, distinction=_distinction(run, anywhere if across_tasks else varied[run.env])) for run in runs]
    return _named(runs)


def _logs_under(path: Path) -> Iterator[Path]:
    seen = set()
    for folder, children, names in os.walk(path, followlinks=True):
        children[:] = [] if (real := os.path.realpath(folder)) in seen else sorted(children)
        seen.add(real)
        found = [n for n in names if n.lower().endswith(("monitor.csv", _EVALUATIONS)) and not n.startswith(".")]
        if "monitor.csv" in found and "config.toml" in names:  # it is ours, and any other is a copy
            found = ["monitor.csv"]
        elif not found and OUTPUT in names and _JOB.search(os.path.basename(real)):
            found = [OUTPUT]
        yield from (Path(folder, name) for name in found)


def _archive_of(folder: Path, files: Iterable[Path]) -> Path | None:
    archives = sorted(file for file in files if file.suffix == ".npz")
    if not archives or folder / _EVALUATIONS in archives:
        return folder / _EVALUATIONS if (folder / _EVALUATIONS).is_file() else None
    if len(archives) > 1:
        raise InputError(f"{folder} has {len(archives)} files of evaluations. Give each run a folder of its own.")
    return archives[0]


def _opened(folder: Path, files: list[Path]) -> Run:
    written = read_config(folder / "config.toml") if (folder / "config.toml").exists() else {}
    try:
        config = comparable(written) if "preset" in written else {}
    except InputError as error:
        raise InputError(f"In {folder / 'config.toml'}: {error}") from None
    monitors = [file for file in files if file.suffix != ".npz" and file.name != OUTPUT]
    env = config.pop("env", None)
    if monitors and not env:
        env = header_value(read_preamble(monitors[0], ["r", "l", "t"]), "env_id")
    parts = folder.parts[: -4 if files[0].name == OUTPUT else -3 : -1]  # a sweep's are ENV/SETTINGS/seedN
    env = env or next((found[0] for part in parts if (found := _ENV_ID.search(part))), "unknown environment")
    if "from" in config:  # each seed may start from its own
        config["from"] = _SEED.sub("", str(config["from"])).rstrip("/")
    seed, keywords, eval_every = config.pop("seed", None), config.pop("env_kwargs", {}), config.get("eval_every", 0)
    config |= {f"env_kwargs.{key}": readable(value) for key, value in keywords.items()}
    config = {name: value for name, value in config.items() if name not in NO_DIFFERENCE}
    return Run(folder, monitors, str(env), seed, config, evaluations=_archive_of(folder, files), eval_every=eval_every)


def _like_its_siblings(run: Run, runs: Sequence[Run]) -> Run:
    """A job that ended before it wrote its settings has those of the other seeds beside it."""
    if run.config or run.monitors or run.evaluations or not (job := _JOB.search(run.folder.name)):
        return run
    stem = run.folder.parent, _JOB.sub("", run.folder.name)
    for other in runs:
        if other.config and (other.folder.parent, _JOB.sub("", other.folder.name)) == stem:
            return replace(run, env=other.env, seed=int(job[1]), config=other.config)
    return run


def _varied(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return, for each environment, the settings in which its runs differ."""
    configs: dict[str, list[Any]] = defaultdict(list)
    for run in runs:
        configs[run.env] += [run.config] if run.config else []
    return {
        env: [
            name
            for name in dict.fromkeys(name for config in peers for name in config)
            if len({as_typed(name, config.get(name)) for config in peers}) > 1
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
