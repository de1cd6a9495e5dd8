"""Score against minutes on DeepMind Control: the replay preset, its Adam control and SBX's SAC, one run at a time.

Pin it to one core. It skips the runs that are finished, and records all that it finds in docs/results/minutes.csv.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from acktr.experiments.plotting import Line, plot_lines
from acktr.experiments.report import score_text
from acktr.experiments.suites import find_suite
from acktr.storage.tables import read_table
from scripts.bench_learning import RESULTS

RECORD = RESULTS / "minutes.csv"
TASKS = ("CheetahRun-v1", "WalkerRun-v1", "AcrobotSwingup-v1", "ReacherHard-v1")
LEARNERS = {"replay": "replay (K-FAC)", "adam-replay": "replay with Adam", "sbx": "SBX's SAC"}
_ROUND = 8  # episodes that end together, one in each environment


def monitor_file(out: Path, learner: str, task: str, seed: int) -> Path:
    return out / learner / f"{task}-seed{seed}" / "monitor.csv"


def rounds(monitor: Path) -> pd.DataFrame:
    """Return the steps, the seconds and the mean training return at the end of each round of episodes."""
    episodes = read_table(monitor, ["r", "l", "t"]).rows
    each = episodes.groupby(np.arange(len(episodes)) // _ROUND)
    columns = {"steps": each["l"].sum().cumsum().astype(int), "seconds": each["t"].max(), "return": each["r"].mean()}
    return pd.DataFrame(columns).round(1)


def train(out: Path, task: str, seed: int, peer_python: str) -> None:
    """Ours have the suite's steps, and SBX has the seconds that `replay` took."""
    ours = ["reproduce", "dmc", "--envs", task, "--seeds", str(seed), "--jobs", "1", "--out", str(out)]
    subprocess.run([sys.executable, "-m", "acktr", *ours], check=True)
    if (monitor := monitor_file(out, "sbx", task, seed)).exists():
        return
    monitor.parent.mkdir(parents=True, exist_ok=True)
    seconds = rounds(monitor_file(out, "replay", task, seed))["seconds"].max()
    unfinished = monitor.with_name("unfinished.monitor.csv")
    arguments = map(str, (task, find_suite("dmc").action_repeat, seed, seconds, unfinished))
    subprocess.run([peer_python, "-m", "scripts.peer_dmc", *arguments], check=True)
    unfinished.rename(monitor)


def record(out: Path) -> None:
    runs = [
        rounds(monitor_file(out, learner, task, seed)).assign(task=task, learner=learner, seed=seed)
        for task in TASKS
        for learner in LEARNERS
        for seed in sorted(int(file.parent.name.split("seed")[1]) for file in out.glob(f"sbx/{task}-*/monitor.csv"))
    ]
    pd.concat(runs)[["task", "learner", "seed", "steps", "seconds", "return"]].to_csv(RECORD, index=False)


def table() -> str:
    """Each task is scored at the second at which its shortest run ended."""
    rows = [["Task", "Seconds", *LEARNERS.values()], ["---"] * (2 + len(LEARNERS))]
    means = []
    for task, runs in pd.read_csv(RECORD).groupby("task", sort=False):
        end = runs.groupby(["learner", "seed"])["seconds"].max().min()
        scores = [
            {seed: np.interp(end, run["seconds"], run["return"]) for seed, run in seeds.groupby("seed")}
            for _, seeds in runs.groupby("learner", sort=False)
        ]
        means.append([np.mean(list(each.values())) for each in scores])
        cells = ["; ".join(f"{seed}: {score_text(score)}" for seed, score in each.items()) for each in scores]
        cells = [f"{cell}. **{score_text(mean)}**" for cell, mean in zip(cells, means[-1], strict=True)]
        rows.append([str(task), f"{end:.0f}", *cells])
    rows.append(["Mean", "", *(f"**{score_text(mean)}**" for mean in np.mean(means, axis=0))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(out: Path) -> None:
    lines = [
        Line(task, LEARNERS[learner], run["seconds"].to_numpy() / 60, run["return"].to_numpy())
        for (task, learner, _), run in pd.read_csv(RECORD).groupby(["task", "learner", "seed"], sort=False)
    ]
    plot_lines(lines, out, "minutes on one core", f"training return, mean of {_ROUND} episodes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--peer-python", required=True, help="of an environment with scripts/peer-requirements.txt")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for task in arguments.tasks:
            train(arguments.out, task, seed, arguments.peer_python)
    record(arguments.out)
    print(table())


if __name__ == "__main__":
    main()
