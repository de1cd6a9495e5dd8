"""One logged column of a run, against its steps and its seconds."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acktr.errors import InputError, suggestion
from acktr.recording.tables import column_names, header_value, plain_name, read_table
from acktr.runs.finding import Run

RETURN, EVALUATION = "return", "eval/mean_return"
_OTHER_NAMES = {"r": RETURN, "l": "length", "eval": EVALUATION, "evaluation": EVALUATION, "evaluations": EVALUATION}
_IN_MONITOR = {RETURN: "r", "length": "l"}
_ATARI_FRAMES_A_STEP = 4


@dataclass(frozen=True)
class Curve:
    run: Run
    column: str
    values: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray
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
    wanted = _resolved(column, known)
    curves, empty = [], []
    for run in runs:
        source = sources[run.folder].get(wanted)
        curve = None if source is None else _read(run, wanted, *source, frame_skip)
        if curve is not None and len(curve.values):
            curves.append(curve)
        else:
            empty.append(str(run.folder))
    lack = "no episode has ended" if wanted in _IN_MONITOR else f"there is no value of {wanted}"
    if not curves:
        raise InputError(f"In these runs, {lack} yet.")
    if empty:
        warnings.warn(f"Left out, since {lack} yet: {', '.join(empty)}", stacklevel=1)
    return curves


def columns_of(run: Run) -> dict[str, tuple[Path, str]]:
    """Return the file and the column that each of the run's curves comes from."""
    monitor, progress, evaluations = run.monitors[0], run.folder / "progress.csv", run.folder / "evaluations.csv"
    found = {name: (monitor, column) for name, column in _IN_MONITOR.items()}
    found |= {n: (monitor, n) for n in column_names(monitor, ["r", "l", "t"]) if plain_name(n) not in ("r", "l", "t")}
    for path, prefix in ((progress, ""), (evaluations, "eval/")):
        if run.config and path.exists():
            names = [name for name in column_names(path, ["steps"]) if plain_name(name) != "steps"]
            found |= {prefix + name: (path, name) for name in names if prefix + name not in found}
    if not run.config and evaluations.with_suffix(".npz").exists():
        found[EVALUATION] = evaluations.with_suffix(".npz"), "results"
    return found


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
        values, steps = _foreign_evaluations(path)
        _, ended, clock = _episodes(run, "r", frame_skip)
        seconds = np.interp(steps, np.append(0, ended), np.append(0, clock))
    else:
        rows = read_table(path, ["steps"], [column]).rows.sort_values("steps", kind="stable")
        values, steps = rows[column].to_numpy(), rows["steps"].to_numpy()
        seconds = np.interp(steps, *_clock(run))
    if not (finite := np.isfinite(values)).all():
        values, steps, seconds = values[finite], steps[finite], seconds[finite]
    return Curve(run, name, values, steps, seconds, path in run.monitors)


def _foreign_evaluations(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return np.array([np.mean(returns) for returns in file["results"]]), file["timesteps"]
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
    if not run.config and header_value(preamble, "toolkit") != "acktr":
        rows["l"] /= frame_skip or _frames_a_step(run, preamble)
    episodes = np.array(rows.reindex(columns=[column, "l", "t"]).to_numpy().T)
    times = episodes[2]
    if len(times) > 1 and times[-1] < times[-2] and (np.diff(times[:-1]) >= 0).all():
        episodes = episodes[:, :-1]  # the last time of a run that is being written may lack digits
    start = header_value(preamble, "t_start") or ""
    return episodes, float(start) if re.fullmatch(r"\d+\.?\d*", start) else 0.0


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
