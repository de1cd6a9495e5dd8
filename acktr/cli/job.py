"""One process of `acktr reproduce`: it trains or resumes a run, and then scores it."""

import os
import sys
from pathlib import Path

from acktr.cli.main import main
from acktr.compute.chatter import without_chatter
from acktr.config.settings import family_of_preset
from acktr.suites.catalogue import task_of
from acktr.suites.jobs import Job
from acktr.suites.results import EVALUATION_EPISODES, PONG_TARGET, SCORED_GAMES, History, Result


def train(job: Job) -> int:
    run, steps = str(job.directory.path.absolute()), f"--steps={job.steps}"
    if job.directory.config.exists():
        return main(["resume", run, steps])
    settings = [f"--preset={job.preset}", f"--seed={job.seed}", f"--total-steps={job.budget}"]
    return main(["train", job.env, "--out", run, steps, *settings])


def scored(job: Job) -> Result:
    from acktr.agent import ACKTR
    from acktr.runners.evaluation import evaluate

    history = History.read(job.directory.path)
    with without_chatter(), ACKTR.load(job.directory.checkpoint) as agent:
        if family_of_preset(job.preset) == "atari":
            score = history.recent_mean(SCORED_GAMES)
        else:
            score = evaluate(agent, EVALUATION_EPISODES).mean_return
    return Result(
        preset=job.preset,
        env=job.env,
        seed=job.seed,
        steps=job.steps,
        seconds=round(history.seconds, 1),
        backend=agent.settings.backend,
        score=None if score is None else round(score, 2),
        steps_to_target=history.steps_to(PONG_TARGET) if task_of(job.env) == "Pong" else None,
        curve=history.curve(),
    )


def work(preset: str, env: str, seed: str, steps: str, budget: str, out: str, *cores: str) -> int:
    if hasattr(os, "sched_setaffinity"):  # TensorFlow and the environments then start a thread for each of these
        os.sched_setaffinity(0, map(int, cores))
    job = Job(preset, env, int(seed), int(steps), int(budget), Path(out))
    if status := train(job):
        return status
    scored(job).write(job.result_file)
    return 0


if __name__ == "__main__":
    sys.exit(work(*sys.argv[1:]))
