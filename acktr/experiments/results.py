"""What is kept of a finished run: its score and a short curve, as a small JSON file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from acktr.errors import InputError
from acktr.storage.archive import atomic_file

EVALUATION_EPISODES = 20  # deterministic ones make a MuJoCo score
SCORED_GAMES = 100  # the last training games make an Atari score
WINDOW = 32  # episodes in each point of a curve
PONG_TARGET = 18
_CURVE_POINTS = 50


@dataclass(frozen=True, kw_only=True)
class Result:
    preset: str
    env: str
    seed: int
    steps: int  # that were asked for; the last batch may go a little past them
    seconds: float  # of training
    backend: str
    score: float | None  # None if no game had ended
    steps_to_target: int | None  # on Pong: when the last 32 games first averaged +18
    curve: list[tuple[int, float]]  # steps, and the mean of the last 32 training returns
    settings: dict[str, Any] | None = None  # all of them; release 0.1.0 wrote none

    def write(self, path: Path) -> None:
        with atomic_file(path) as file:
            file.write(json.dumps(asdict(self)).encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> "Result":
        try:
            return cls(**json.loads(path.read_text("utf-8-sig")))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}. Delete it, and the run will be scored again.") from None


@dataclass(frozen=True)
class History:
    """A run's episodes, and the logged rows that say how many had ended by which step."""

    returns: np.ndarray
    steps: np.ndarray
    episodes: np.ndarray
    seconds: float

    @classmethod
    def read(cls, run: Path) -> "History":
        from acktr.storage.tables import read_table  # pandas would slow every command's start

        rows = read_table(run / "progress.csv", ["steps", "episodes", "seconds"]).rows
        returns = read_table(run / "monitor.csv", ["r"]).rows["r"].to_numpy()
        steps, episodes = (np.array([0, *rows[name]]) for name in ("steps", "episodes"))
        return cls(returns, steps, episodes, float(rows["seconds"].iloc[-1]))

    def recent_mean(self, count: int) -> float | None:
        return float(self.returns[-count:].mean()) if len(self.returns) else None

    def curve(self) -> list[tuple[int, float]]:
        marks = np.linspace(0, self.steps[-1], _CURVE_POINTS + 1)
        ended = np.interp(marks, self.steps, self.episodes).astype(int)
        return [
            (int(mark), round(float(self.returns[max(end - WINDOW, 0) : end].mean()), 2))
            for mark, end in zip(marks, ended, strict=True)
            if end
        ]

    def steps_to(self, target: float) -> int | None:
        """Return the first logged step by which 32 episodes in a row had averaged `target`."""
        sums = np.concatenate([[0], np.cumsum(self.returns)])
        (starts,) = np.nonzero(sums[WINDOW:] - sums[:-WINDOW] >= target * WINDOW)
        return int(self.steps[np.searchsorted(self.episodes, starts[0] + WINDOW)]) if len(starts) else None
