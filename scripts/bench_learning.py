"""Trains small tasks with the defaults on fixed seeds, and records each run in docs/results/ as soon as it ends.

With no task named, it prints the table of what is recorded.
"""

import argparse
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil

import acktr
from acktr.callbacks import Callback
from acktr.cli.startup import load_tensorflow
from acktr.experiments.configs import as_json
from acktr.experiments.results import WINDOW

if TYPE_CHECKING:
    from acktr.agent import ACKTR
    from acktr.algorithms.base import UpdateReport

RESULTS = Path(__file__).parent.parent / "docs" / "results"
CURVE_POINTS = 50


class Task(NamedTuple):
    steps: int
    seeds: range
    episodes: int  # of deterministic evaluation


TASKS = {
    "CartPole-v1": Task(150_000, range(5), 20),
    "Acrobot-v1": Task(200_000, range(3), 100),
    "Pendulum-v1": Task(500_000, range(3), 100),
    "LunarLander-v3": Task(500_000, range(3), 100),
    "FrozenLake-v1": Task(500_000, range(3), 500),
    "MountainCarContinuous-v0": Task(200_000, range(3), 20),
    "Taxi-v4": Task(200_000, range(3), 100),
}


class Recorder(Callback):
    """Keeps (steps, mean of the last 32 returns, resident megabytes) at even intervals and at the end."""

    def __init__(self, interval: int) -> None:
        self._interval, self._due = interval, interval
        self.returns: list[float] = []
        self.curve: list[tuple[int, float, int]] = []

    def on_update(self, agent: "ACKTR", report: "UpdateReport") -> None:
        self.returns += [episode.total_reward for episode in report.episodes]
        if agent.steps >= self._due and self.returns:
            self._due += self._interval
            self.on_end(agent)

    def on_end(self, agent: "ACKTR") -> None:
        recent = round(float(np.mean(self.returns[-WINDOW:])), 2)
        self.curve.append((agent.steps, recent, psutil.Process().memory_info().rss // 10**6))


def run(env_id: str, seed: int) -> dict[str, Any]:
    task, start = TASKS[env_id], time.monotonic()
    recorder = Recorder(task.steps // CURVE_POINTS)
    with acktr.ACKTR(env_id, seed=seed) as agent:
        agent.learn(task.steps, callbacks=recorder, verbose=True)
        seconds = round(time.monotonic() - start)
        score = acktr.evaluate(agent, task.episodes).mean_return
    return {
        "env": env_id,
        "seed": seed,
        "steps": agent.steps,
        "seconds": seconds,
        "score": round(score, 2),
        "curve": recorder.curve,
        "settings": as_json(agent.settings),
    }


def table() -> str:
    lines = ["| Task | Steps | Each seed, from 0 | Mean |", "|---|---|---|---|"]
    for env_id in TASKS:
        runs = [json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{env_id}-seed*.json"))]
        if runs:
            scores = [run["score"] for run in runs]
            digits = 2 if max(map(abs, scores)) < 10 else 1 if max(map(abs, scores)) < 100 else 0
            *each, mean = (f"{score:,.{digits}f}" for score in [*scores, np.mean(scores)])
            lines.append(f"| {env_id} | {runs[0]['steps'] / 1e6:.2f}M | {'; '.join(each)} | {mean} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}")
    tasks = parser.parse_args().tasks
    if unknown := set(tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    if tasks:
        load_tensorflow()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for env_id in tasks:
        for seed in TASKS[env_id].seeds:
            (RESULTS / f"{env_id}-seed{seed}.json").write_text(json.dumps(run(env_id, seed)) + "\n")
    print(table())


if __name__ == "__main__":
    main()
