"""Learning curves from monitor files, grouped by environment and by what was trained."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from acktr.config.files import read_config, resolve_settings
from acktr.config.settings import PRESETS, Settings
from acktr.errors import InputError
from acktr.recording.tables import read_table

_SEED_IN_NAME = re.compile(r"([-_ ]?seed[-_ ]?\d+(-\d+)?|[-_ ]s?\d+$|^\d+$)", re.I)
NO_DIFFERENCE = ("seed", "checkpoint_seconds", "env_timeout", "workers", "backend")


@dataclass(frozen=True)
class Curve:
    """One run's episodes, in the order in which they ended."""

    env: str
    label: str
    returns: np.ndarray
    steps: np.ndarray  # the summed lengths of the episodes so far
    seconds: np.ndarray
    config: dict[str, Any]  # empty for another toolkit's run


def find_curves(paths: Iterable[Path]) -> list[Curve]:
    """Return a curve for each folder with monitor files at or under the paths. Runs with equal labels are seeds."""
    folders: dict[Path, set[Path]] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        files = [path] if path.is_file() else sorted(path.rglob("*monitor.csv"))
        if not files:
            raise InputError(f"There is no monitor.csv in or under {path}.")
        for file in map(Path.resolve, files):
            folders.setdefault(file.parent, set()).add(file)
    return _labelled([_read_curve(folder, sorted(files)) for folder, files in folders.items()])


def smoothed(curve: Curve, axis: str, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return x, and the mean of the last `window` returns at each episode."""
    sums = np.concatenate([[0], np.cumsum(curve.returns)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return (curve.steps if axis == "steps" else curve.seconds), (sums[ends] - sums[starts]) / (ends - starts)


def _read_curve(folder: Path, files: Sequence[Path]) -> Curve:
    """Other toolkits write one file for each environment of a run, so the files of a folder are merged."""
    env, starts, parts = "unknown environment", [], []
    for file in files:
        table = read_table(file, ["r", "l", "t"])
        # Not parsed as JSON, because a spreadsheet splits this line at its commas and doubles its quotes.
        above = "".join(table.preamble)
        name, start = (re.search(rf'{key}"*:\s*"*([^",;\t}}]+)', above) for key in ("env_id", "t_start"))
        env = name[1].strip() if name and name[1].strip() not in ("null", "None") else env
        starts.append(float(start[1]) if start and re.fullmatch(r"[\d.]+", start[1]) else 0.0)
        rows = table.rows.to_numpy()
        cut_short = len(rows) > 1 and rows[-1, 2] < rows[-2, 2] and (np.diff(rows[:-1, 2]) >= 0).all()
        parts.append(rows[:-1] if cut_short else rows)  # the last time of a run that is being written may lack digits
    episodes = np.concatenate(
        [rows + np.array([0, 0, start - min(starts)]) for rows, start in zip(parts, starts, strict=True)]
    )
    returns, lengths, seconds = episodes[np.argsort(episodes[:, 2], kind="stable")].T
    config = read_config(folder / "config.toml") if (folder / "config.toml").exists() else {}
    if "preset" in config:  # an older run's file lacks the newer settings
        config = {
            key: _plain(value) for key, value in (asdict(Settings()) | config).items() if key not in NO_DIFFERENCE
        }
    else:
        config = {}
    label = _SEED_IN_NAME.sub("", folder.name) or folder.parent.name
    return Curve(str(config.get("env", env)), label, returns, np.cumsum(lengths), seconds, config)


def _labelled(curves: list[Curve]) -> list[Curve]:
    """Name our own runs by their algorithm, and by the settings in which those of one environment differ."""

    def label(curve: Curve) -> str:
        if not curve.config:
            return curve.label
        peers = [other.config for other in curves if other.config and other.env == curve.env]
        differing = [key for key, value in curve.config.items() if any(peer.get(key) != value for peer in peers)]
        differing = [key for key in differing if key == "preset" or not _from_preset(key, curve, peers)]
        details = [f"{key}={curve.config[key]}" for key in differing if key != "optimizer"]
        return " ".join(["A2C" if curve.config.get("optimizer") == "rmsprop" else "ACKTR", *details])

    return [replace(curve, label=label(curve)) for curve in curves]


def _from_preset(key: str, curve: Curve, peers: list[dict[str, Any]]) -> bool:
    """Whether naming the run's preset says all there is to say about a setting."""
    preset = curve.config["preset"]
    if preset not in PRESETS or all(peer["preset"] == preset for peer in peers):
        return False
    return curve.config[key] == _plain(getattr(resolve_settings(preset, {}), key, None))


def _plain(value: Any) -> Any:
    """Return a setting as a config file has it."""
    return list(value) if isinstance(value, tuple) else value
