"""One process of `acktr reproduce`: it trains or resumes a run, and then scores it."""

import sys

from acktr.cli.main import main
from acktr.compute.chatter import without_chatter
from acktr.config.settings import family_of_preset
from acktr.runs.configs import as_json
from acktr.runs.jobs import Job, receive_job
from acktr.suites.catalogue import task_of
from acktr.suites.jobs import ScoredJob
from acktr.suites.results import EVALUATION_EPISODES, PONG_TARGET, SCORED_GAMES, History, Result


def train(job: Job) -> int:
    run, steps = str(job.directory.path.absolute()), f"--steps={job.steps}"
    if job.directory.config.exists():
        return main(["resume", run, steps])
    settings = [f"--{name}={value}" for name, value in job.settings.items()]
    return main(["train", job.env, "--out", run, steps, *settings])


def scored(job: Job) -> Result:
    from acktr.agent import ACKTR
    from acktr.runners.evaluation import evaluate

    history = History.read(job.directory.path)
    with without_chatter(), ACKTR.load(job.directory.checkpoint) as agent:
        if family_of_preset(agent.settings.preset) == "atari":
            score = history.recent_mean(SCORED_GAMES)
        else:
            score = evaluate(agent, EVALUATION_EPISODES).mean_return
    return Result(
        preset=agent.settings.preset,
        env=job.env,
        seed=agent.settings.seed,
        steps=job.steps,
        seconds=round(history.seconds, 1),
        backend=agent.settings.backend,
        score=None if score is None else round(score, 2),
        steps_to_target=history.steps_to(PONG_TARGET) if task_of(job.env) == "Pong" else None,
        curve=history.curve(),
        settings=as_json(agent.settings),
    )


def work(job: Job) -> int:
    if status := train(job):
        return status
    if isinstance(job, ScoredJob):
        scored(job).write(job.result_file)
    return 0


if __name__ == "__main__":
    sys.exit(work(receive_job()))
