"""Measures the CPU time and memory of `plot` on long logs, and of `compare` and `plot` on many runs.

The logs are made up. Each command runs in a process of its own, whose start is part of its time.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from common.commands import finish, start
from common.fake_runs import FOREIGN_HEADER, write_monitor, write_run


def measured(*words: object) -> str:
    process = start(*words)
    assert process.stdout is not None
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(finish(process)[2])
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1e3:,.0f} MB"


def long_log(folder: Path, rows: int) -> Path:
    """It is written piece by piece, since a new process's peak memory starts from that of its parent."""
    rng = np.random.default_rng(0)
    with (write_monitor(folder, FOREIGN_HEADER + "r,l,t\n") / "monitor.csv").open("a") as file:
        for first in range(0, rows, 10_000):
            file.writelines(
                f"{n},{n},{i / 1000}\n" for i, n in enumerate(rng.integers(10, 500, 10_000).tolist(), first)
            )
    return folder


def many_runs(folder: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    for index in range(count):
        write_run(
            folder / str(index), rng.integers(0, 500, 2000).tolist(), gamma=1 - index % 10 / 100, seed=index // 10
        )
    return folder


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out = ("--out", folder / "plot.png")
        for rows in (500_000, 5_000_000):
            size = (long_log(folder / "long", rows) / "monitor.csv").stat().st_size
            print(f"plot, {rows:,} episodes in {size / 1e6:.0f} MB: {measured('plot', folder / 'long', *out)}")
        for count in (10, 100, 400):
            runs = many_runs(folder / str(count), count)
            times = f"compare {measured('compare', runs)}; plot {measured('plot', runs, *out)}"
            print(f"{count} runs of 2,000 episodes: {times}")


if __name__ == "__main__":
    main()
