"""A run's logs: progress.csv, monitor.csv and the TensorBoard events."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from acktr.runs.tables import read_table
from acktr.saving.archive import atomic_file

if TYPE_CHECKING:
    from acktr.learning.learner import UpdateReport

_AVERAGED = (
    "policy_loss",
    "value_loss",
    "entropy",
    "predicted_kl",
    "measured_kl",
    "clip_factor",
    "learning_rate",
    "explained_variance",
)
PROGRESS_COLUMNS = ("steps", "seconds", "episodes", "episode_return", *_AVERAGED, "skipped_steps", "wait_seconds")
MONITOR_COLUMNS = ("r", "l", "t")


def _line(values: Iterable[Any]) -> bytes:
    def cell(value: float) -> str:
        return (
            ""
            if math.isnan(value)
            else str(int(value))
            if value == int(value) and abs(value) < 1e15
            else f"{value:.9g}"
        )

    return (",".join(cell(value) if not math.isinf(value) else str(value) for value in values) + "\n").encode()


def _reopen(path: Path, preamble: str, columns: tuple[str, ...], rows: Iterable[Mapping[str, float]]) -> IO[bytes]:
    with atomic_file(path) as file:
        file.write(f"{preamble}{','.join(columns)}\n".encode())
        file.writelines(_line(row.get(name, math.nan) for name in columns) for row in rows)
    return path.open("ab")


class RunLogs:
    """Opens the logs as they stood at a checkpoint: what was logged later is dropped, since it is redone."""

    def __init__(self, folder: Path, env: str, steps: int, episodes: int) -> None:
        progress, monitor = folder / "progress.csv", folder / "monitor.csv"
        rows = read_table(progress, ["steps", "seconds"]).rows if progress.exists() else []
        rows = [row for row in rows if row["steps"] <= steps]
        played = read_table(monitor, MONITOR_COLUMNS) if monitor.exists() else None
        header = "#" + json.dumps({"t_start": time.time(), "env_id": env})
        if played is not None and played.preamble.startswith('#{"') and played.preamble.endswith("}"):
            header = played.preamble
        self._progress = _reopen(progress, "", PROGRESS_COLUMNS, rows)
        self._monitor = _reopen(monitor, f"{header}\n", MONITOR_COLUMNS, played.rows[:episodes] if played else [])
        self._reports: list[UpdateReport] = []
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._event_file = (folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.acktr").open("wb")
        self._events = RecordWriter(self._event_file)
        self._event(file_version="brain.Event:2")
        # This tells TensorBoard to drop the earlier files' events from here on.
        self._event(step=steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add(self, report: "UpdateReport", seconds: float) -> None:
        self._reports.append(report)
        self._monitor.writelines(_line((total, length, round(seconds, 3))) for total, length in report.episodes)

    def write_row(self, seconds: float, episodes: int, episode_return: float) -> None:
        """Write one row for the updates since the last, if there were any."""
        reports, self._reports = self._reports, []
        if not reports:
            return
        row = {
            "steps": reports[-1].steps,
            "seconds": round(seconds, 3),
            "episodes": episodes,
            "episode_return": episode_return,
        }
        for name in _AVERAGED:
            known = [value for report in reports if not math.isnan(value := getattr(report, name))]
            row[name] = sum(known) / len(known) if known else math.nan
        row |= {"skipped_steps": reports[-1].skipped_steps, "wait_seconds": sum(r.wait_seconds for r in reports)}
        self._progress.write(_line(row[name] for name in PROGRESS_COLUMNS))
        scalars = [
            summary_pb2.Summary.Value(tag=n, simple_value=v)
            for n, v in row.items()
            if n != "steps" and math.isfinite(v)
        ]
        self._event(step=reports[-1].steps, summary=summary_pb2.Summary(value=scalars))
        for file in self._files():
            file.flush()

    def sync(self) -> None:
        """Put the logs on the disk, so that a checkpoint is never ahead of them."""
        for file in self._files():
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        for file in self._files():
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()

    def _files(self) -> tuple[IO[bytes], ...]:
        return self._monitor, self._progress, self._event_file

    def _event(self, **content: Any) -> None:
        self._events.write(event_pb2.Event(wall_time=time.time(), **content).SerializeToString())
