"""One logged column of a run, against its steps and its seconds."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from acktr.errors import InputError, suggestion
from acktr.experiments.finding import Run, lacks_evaluation
from acktr.experiments.jobs import OUTPUT, has_failed
from acktr.storage.tables import column_names, header_value, plain_name, read_table

RETURN, EVALUATION = "return", "eval/mean_return"
FAILED, UNFINISHED = "failed", "unfinished"
_IN_ARCHIVE = {EVALUATION: "results", "eval/mean_length": "ep_lengths", "eval/success_rate": "successes"}
_OTHER_NAMES = {"r": RETURN, "l": "length", "eval": EVALUATION, "evaluation": EVALUATION, "evaluations": EVALUATION}
_IN_MONITOR = {RETURN: "r", "length": "l"}
_ATARI_FRAMES_A_STEP = 4


@dataclass(frozen=True)
class Curve:
    run: Run
    column: str
    values: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray  # NaN if the run logged no times
    of_episodes: bool  # a value for each episode, in the order in which they ended, and not for each row of a log

    def smoothed(self, window: int) -> np.ndarray:
        """Return the mean of the last `window` values at each."""
        window = min(window, len(self.values))
        sums = np.cumsum(self.values)
        sums[window:] -= sums[:-window].copy()
        return sums / np.minimum(np.arange(1, len(sums) + 1), window)


def read_curves(runs: Sequence[Run], column: str = RETURN, frame_skip: int | None = None) -> list[Curve]:
    """Return the curves of the runs that have a value in the column. The others are named in a warning.

    `frame_skip` divides the episode lengths of other toolkits' runs. By default the log decides.
    """
    sources = {run.folder: columns_of(run) for run in runs}
    known = list(dict.fromkeys(name for names in sources.values() for name in names))
    if not known:
        raise InputError(f"None of these runs has a log. See why in {runs[0].folder / OUTPUT}.")
    wanted = _resolved(column, known)
    curves, empty = [], []
    for run in runs:
        source = sources[run.folder].get(wanted)
        curve = None if source is None else _read(run, wanted, *source, frame_skip)
        if curve is not None and len(curve.values):
            curves.append(curve)
        else:
            empty.append(f"{run.folder}{f' ({FAILED})' * (state_of(run) == FAILED)}")
    lack = "no episode has ended" if wanted in _IN_MONITOR else f"there is no value of {wanted}"
    if not curves:
        raise InputError(f"In these runs, {lack} yet.")
    if empty:
        warnings.warn(f"Left out, since {lack} yet: {', '.join(empty)}", stacklevel=1)
    return curves


def columns_of(run: Run) -> dict[str, tuple[Path, str]]:
    """Return the file and the column that each of the run's curves comes from."""
    found = {}
    for monitor in run.monitors[:1]:
        others = [name for name in column_names(monitor, ["r", "l", "t"]) if plain_name(name) not in ("r", "l", "t")]
        found = {name: (monitor, column) for name, column in _IN_MONITOR.items()} | {n: (monitor, n) for n in others}
    for path, prefix in ((run.folder / "progress.csv", ""), (run.folder / "evaluations.csv", "eval/")):
        if run.config and path.exists():
            names = [name for name in column_names(path, ["steps"]) if plain_name(name) != "steps"]
            found |= {prefix + name: (path, name) for name in names if prefix + name not in found}
    if not run.config and run.evaluations:
        with _archive(run.evaluations) as archive:
            found |= {n: (run.evaluations, key) for n, key in _IN_ARCHIVE.items() if key in archive or n == EVALUATION}
    return found


def state_of(run: Run) -> str | None:
    """Return FAILED or UNFINISHED, or None for a run that has all its steps and its last evaluation, or may have."""
    reached = last_step(run)
    if reached is None:
        is_whole = bool(run.monitors or run.evaluations) and not (run.config and (run.folder / "progress.csv").exists())
    else:
        is_whole = reached >= run.config.get("steps", 0) and not lacks_evaluation(run.folder, run.eval_every, reached)
    return None if is_whole else FAILED if has_failed(run.folder) else UNFINISHED


def last_step(run: Run) -> int | None:
    """Return the last logged step of one of our runs."""
    steps, _ = _clock(run)
    return int(steps[-1]) if len(steps) > 1 else None


def _resolved(column: str, known: list[str]) -> str:
    by_plain_name = {plain_name(name): name for name in reversed(known)}
    plain = plain_name(column)
    for name in (plain, _OTHER_NAMES.get(plain), f"eval/{plain}", plain.replace("eval_", "eval/")):
        if column in known or name in by_plain_name:
            return column if column in known else by_plain_name[str(name)]
    advice = " Train with --eval-every." if plain.startswith("eval") and EVALUATION not in known else ""
    advice = advice or suggestion(column, known)
    raise InputError(f"No run has the column {column!r}.{advice} They have {', '.join(known)}.")


def _read(run: Run, name: str, path: Path, column: str, frame_skip: int | None) -> Curve:
    if path in run.monitors:
        values, steps, seconds = _episodes(run, column, frame_skip)
    elif path.suffix == ".npz":
        values, steps = _foreign_evaluations(path, column)
        seconds = np.full(len(steps), np.nan)
        if run.monitors:
            _, ended, clock = _episodes(run, "r", frame_skip)
            seconds = np.interp(steps, np.append(0, ended), np.append(0, clock))
    else:
        rows = read_table(path, ["steps"], [column]).rows.sort_values("steps", kind="stable")
        values, steps = rows[column].to_numpy(), rows["steps"].to_numpy()
        seconds = np.interp(steps, *_clock(run))
    if not (finite := np.isfinite(values)).all():
        values, steps, seconds = values[finite], steps[finite], seconds[finite]
    return Curve(run, name, values, steps, seconds, path in run.monitors)


def _foreign_evaluations(path: Path, key: str) -> tuple[np.ndarray, np.ndarray]:
    with _archive(path) as archive:
        means, steps = np.array([np.mean(episodes) for episodes in archive[key]]), archive["timesteps"]
        if means.shape != steps.shape:
            raise ValueError(f"it has {len(means)} rows of {key} for {len(steps)} timesteps")
    return means, steps


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except Exception as error:  # zipfile and NumPy have many
        raise InputError(f"{path} is not Stable-Baselines3's file of evaluations: {error}") from None


def _clock(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the seconds of a run's start and of each row of its progress.csv."""
    if not run.config or not (run.folder / "progress.csv").exists():
        return np.zeros(1), np.zeros(1)
    rows = read_table(run.folder / "progress.csv", ["steps", "seconds"]).rows.sort_values("steps")
    return np.append(0, rows["steps"]), np.append(0, rows["seconds"])


def _episodes(run: Run, column: str, frame_skip: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the column's value, the step and the second at the end of each episode.

    The lengths of finished episodes leave out those under way, so they count only beyond progress.csv.
    """
    parts, starts = zip(*(_read_monitor(run, path, column, frame_skip) for path in run.monitors), strict=True)
    for part, start in zip(parts, starts, strict=True):
        part[2] += start - min(starts)
    episodes = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    if (np.diff(episodes[2]) < 0).any():
        episodes = episodes[:, np.argsort(episodes[2], kind="stable")]
    (values, lengths, seconds), (logged_steps, logged_seconds) = episodes, _clock(run)
    unlogged = seconds > logged_seconds[-1] if len(logged_steps) > 1 else True
    return values, np.interp(seconds, logged_seconds, logged_steps) + np.cumsum(lengths * unlogged), seconds


def _read_monitor(run: Run, path: Path, column: str, frame_skip: int | None) -> tuple[np.ndarray, float]:
    """Return [3, episodes] with the column, the lengths in steps and the seconds, and when the file was begun."""
    preamble, rows = read_table(path, ["r", "l", "t"], [] if column in ("r", "l") else [column])
    is_foreign = not run.config and header_value(preamble, "toolkit") != "acktr"
    if is_foreign:
        rows["l"] /= frame_skip or _frames_a_step(run, preamble)
    episodes = np.array(rows.reindex(columns=[column, "l", "t"]).to_numpy().T)
    times = episodes[2]
    if len(times) > 1 and times[-1] < times[-2] and not path.read_bytes().endswith((b"\n", b"\r")):
        is_cut = is_foreign or (np.diff(times[:-1]) >= 0).all()
        episodes = episodes[:, : -1 if is_cut else None]  # the last time of a run that is being written may lack digits
    if is_foreign:  # our own times go on after a resume, so they can undo a spreadsheet's sorting
        episodes[2] = _on_one_clock(episodes[2])
    start = header_value(preamble, "t_start") or ""
    return episodes, float(start) if re.fullmatch(r"\d+\.?\d*", start) else 0.0


def _on_one_clock(times: np.ndarray) -> np.ndarray:
    """Return times that never fall. Where one is under half of the one before, a new process has begun to append."""
    before = np.append(0, times)[:-1]
    return np.maximum.accumulate(times + np.cumsum(np.where(times < before / 2, before, 0)))


def _frames_a_step(run: Run, preamble: list[str]) -> int:
    """Stable-Baselines3 counts before it skips frames. baselines, whose first line starts "# {", counts after."""
    if "NoFrameskip" not in run.env or any(line.lstrip('"').startswith("# ") for line in preamble[:1]):
        return 1
    warnings.warn(
        f"Stable-Baselines3 logs the lengths of {run.env} in frames, so they are divided by {_ATARI_FRAMES_A_STEP}. "
        "If a log has steps, give --frame-skip 1.",
        stacklevel=1,
    )
    return _ATARI_FRAMES_A_STEP
