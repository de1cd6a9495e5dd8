"""Running `acktr` as a user does, and checking a run's logs."""

import csv
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


def start(*words: Any, **options: Any) -> subprocess.Popen[str]:
    return start_python("-m", "acktr", *words, **options)


def start_python(
    *words: Any, env: Mapping[str, str] | None = None, prefix: Sequence[str] = (), **options: Any
) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        **options,
    )


def finish(process: subprocess.Popen[str], timeout: float = 240) -> tuple[int, str, str]:
    """Return the exit status, stdout and stderr."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_until(
    condition: Callable[[], Any], process: subprocess.Popen[str], interval: float = 0.05, timeout: float = 240
) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise RuntimeError(f"The command ended or stalled first: {finish(process)}")
        time.sleep(interval)


def logged_steps(run: Path) -> int:
    """Return the steps of the last whole row of progress.csv."""
    lines = (run / "progress.csv").read_text().split("\n")[1:-1] if (run / "progress.csv").exists() else []
    return int(lines[-1].split(",")[0]) if lines else 0


def log_problems(run: Path) -> list[str]:
    """Return what is wrong with a finished run's logs: rows that are broken, repeated, out of order or missing."""
    progress = list(csv.DictReader((run / "progress.csv").read_text().splitlines()))
    episodes = list(csv.DictReader((run / "monitor.csv").read_text().splitlines()[1:]))
    if any(None in row or None in row.values() for row in progress + episodes):
        return ["a row has the wrong number of cells"]
    checks = {
        "steps repeat or go back": all(int(a["steps"]) < int(b["steps"]) for a, b in itertools.pairwise(progress)),
        "seconds go back": all(float(a["seconds"]) <= float(b["seconds"]) for a, b in itertools.pairwise(progress)),
        "episode times go back": all(float(a["t"]) <= float(b["t"]) for a, b in itertools.pairwise(episodes)),
        "episodes are missing or repeated": len(episodes) == int(progress[-1]["episodes"]),
        "episodes have more steps than the run": sum(int(row["l"]) for row in episodes) <= int(progress[-1]["steps"]),
    }
    return [problem for problem, holds in checks.items() if not holds]
