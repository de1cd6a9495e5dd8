"""Speed and memory near the start and at the end of a run ten times the usual length."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from acktr.runs.tables import read_table
from common.commands import finish, logged_steps, start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", nargs="?", default="CartPole-v1")
    parser.add_argument("--steps", default="1.5M")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, memory = Path(folder) / "run", []
        process = start("train", arguments.env, "--steps", arguments.steps, "--out", run, "--checkpoint-seconds", 5)
        while process.poll() is None:
            memory.append((logged_steps(run), psutil.Process(process.pid).memory_info().rss / 1e6))
            time.sleep(1)
        status, _, err = finish(process)
        if status:
            raise SystemExit(err)
        rows = read_table(run / "progress.csv", ["steps", "seconds"]).rows
    steps, seconds = np.array([(row["steps"], row["seconds"]) for row in rows]).T
    edges = np.linspace(0, steps[-1], 11)
    speeds = np.diff(edges) / np.diff(np.interp(edges, steps, seconds))
    sizes = np.interp((edges[1:] + edges[:-1]) / 2, *np.transpose(memory))
    for tenth, (speed, size) in enumerate(zip(speeds, sizes, strict=True), 1):
        print(f"tenth {tenth:2}: {speed:7,.0f} steps/s  {size:5,.0f} MB")
    print(f"Last tenth ÷ second: speed {speeds[-1] / speeds[1]:.2f}, memory {sizes[-1] / sizes[1]:.3f}")


if __name__ == "__main__":
    main()
