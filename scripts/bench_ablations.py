"""Trains the paper's ablations on two MuJoCo tasks, and records each run in docs/results/ablations/ as soon as it ends.

The unchanged presets' runs are those of `acktr reproduce paper-mujoco`.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acktr.experiments.jobs import run_jobs
from acktr.experiments.plotting import Line, plot_lines
from acktr.experiments.report import score_text
from acktr.experiments.results import WINDOW, Result, ScoredJob
from acktr.experiments.suites import find_suite, task_of
from scripts.bench_learning import RESULTS

FOLDER = RESULTS / "ablations"
ENVS = ("HalfCheetah-v5", "Walker2d-v5")
SEEDS = range(3)


class Arm(NamedTuple):
    label: str
    preset: str
    settings: dict[str, Any]


ARMS = {
    "acktr": Arm("ACKTR, batch 2,500", "paper-mujoco", {}),
    "small-batch": Arm("ACKTR, batch 625", "paper-mujoco", {"num_envs": 5, "rollout_steps": 125}),
    "actor-only": Arm("K-FAC for the actor alone", "paper-mujoco", {"critic_optimizer": "rmsprop"}),
    "a2c": Arm("A2C, batch 80", "a2c-mujoco", {}),
    "a2c-large-batch": Arm("A2C, batch 320", "a2c-mujoco", {"num_envs": 64}),
}
ABLATIONS = [name for name, arm in ARMS.items() if arm.settings]


def result_file(name: str, env: str, seed: int) -> Path:
    folder = FOLDER / name if name in ABLATIONS else RESULTS / ARMS[name].preset
    return folder / f"{env}-seed{seed}.json"


def recorded(name: str, env: str) -> list[Result]:
    return [Result.read(path) for seed in SEEDS if (path := result_file(name, env, seed)).exists()]


def table() -> str:
    lines = ["| Task | Agent | Seed: score | Mean | Training return over the whole run |", "|---|---|---|---|---|"]
    for env in ENVS:
        for name, arm in ARMS.items():
            if runs := recorded(name, env):
                each = "; ".join(f"{run.seed}: {score_text(run.score)}" for run in runs)
                mean = score_text(float(np.mean([run.score for run in runs if run.score is not None])))
                area = score_text(np.mean([np.mean(run.curve, axis=0)[1] for run in runs]))
                lines.append(f"| {task_of(env)} | {arm.label} | {each} | **{mean}** | {area} |")
    return "\n".join(lines)


def draw(out: Path) -> None:
    runs = [(arm, run) for env in ENVS for name, arm in ARMS.items() for run in recorded(name, env)]
    lines = [Line(run.env, arm.label, *np.transpose(run.curve)) for arm, run in runs]
    plot_lines(lines, out, "steps", f"training return, mean of {WINDOW} episodes")


def train(name: str, env: str, seed: int, out: Path) -> None:
    suite, arm = find_suite("paper-mujoco"), ARMS[name]
    job = ScoredJob.plan(suite, arm.preset, env, seed, suite.steps, out / name)
    job = replace(job, name=f"{name} {env} seed {seed}", settings=job.settings | arm.settings)
    job.check_directory()
    run_jobs([job], 1, ["-m", "acktr.cli.batches"])
    if (result := job.result()) is None:
        raise SystemExit(f"{job.name} did not finish: see {job.log_file}")
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    result.write(result_file(name, env, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the run directories")
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=ABLATIONS)
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=ENVS)
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.ablations:
            for env in arguments.envs:
                train(name, env, seed, arguments.out)
    print(table())


if __name__ == "__main__":
    main()
