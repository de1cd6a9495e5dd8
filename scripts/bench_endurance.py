"""Speed and memory at the end of a run ten times the usual length, against those near its start.

The machine's speed drifts by more than the effect sought. So one run is paused at nine tenths and a copy of it at one
tenth, and then they take short turns, each for a tenth of the steps.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from acktr.config.parsing import parse_count
from common.commands import finish, logged_steps, start, wait_until

TURN_SECONDS = 0.5
POLL_SECONDS = 0.02


class PausedRun:
    """`acktr train`, which past `first` steps runs only during its turns."""

    def __init__(self, env: str, steps: int, first: int, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder, self._last = folder, first + steps // 10
        self._child = start("train", env, "--steps", steps, "--out", folder, "--checkpoint-seconds", 5)
        stack.callback(self._child.kill)
        wait_until(lambda: logged_steps(folder) >= first, self._child, interval=0.5, timeout=24 * 3600)
        self._process = psutil.Process(self._child.pid)
        self._process.suspend()
        self.megabytes = self._process.memory_info().rss / 1e6
        self._seconds, self._logged = 0.0, logged_steps(folder)
        self._rows: list[tuple[float, int]] = []  # the seconds of its turns at which each new row appeared

    @property
    def done(self) -> bool:
        return self._logged >= self._last

    @property
    def speed(self) -> float:
        (first_seconds, first_steps), *_, (seconds, steps) = self._rows
        return (steps - first_steps) / (seconds - first_seconds)

    def take_turn(self) -> None:
        self._process.resume()
        began = time.perf_counter()
        while time.perf_counter() - began < TURN_SECONDS and not self.done:
            time.sleep(POLL_SECONDS)
            if (steps := logged_steps(self._folder)) > self._logged:
                self._rows.append((self._seconds + time.perf_counter() - began, steps))
                self._logged, self.megabytes = steps, self._process.memory_info().rss / 1e6
            elif self._child.poll() is not None:
                raise SystemExit(finish(self._child)[2])
        self._process.suspend()
        self._seconds += time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="CartPole-v1")
    parser.add_argument("--steps", default="1.5M")
    arguments = parser.parse_args()
    steps = parse_count("steps", arguments.steps, 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        late = PausedRun(arguments.env, steps, steps * 9 // 10, Path(folder, "late"), stack)
        early = PausedRun(arguments.env, steps, steps // 10, Path(folder, "early"), stack)
        while not (late.done or early.done):
            late.take_turn()
            early.take_turn()
    for name, run in (("Second", early), ("Last", late)):
        print(f"{name} tenth: {run.speed:,.0f} steps/s, {run.megabytes:,.0f} MB")
    print(f"Last ÷ second: speed {late.speed / early.speed:.2f}, memory {late.megabytes / early.megabytes:.3f}")


if __name__ == "__main__":
    main()
