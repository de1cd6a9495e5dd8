"""One process of `acktr reproduce` or `acktr sweep`: it trains or resumes a run, and scores it if it is a suite's."""

import argparse
import sys

from acktr.cli import resume, train
from acktr.cli.main import flags_of, guarded
from acktr.compute.chatter import without_chatter
from acktr.config.settings import family_of_preset
from acktr.experiments.configs import as_json
from acktr.experiments.jobs import Job, receive_job
from acktr.experiments.results import EVALUATION_EPISODES, PONG_TARGET, SCORED_GAMES, History, Result
from acktr.experiments.suite_jobs import ScoredJob
from acktr.experiments.suites import task_of
from acktr.storage.directory import Claim
from acktr.storage.run_config import RunConfig

_WAIT_SECONDS = 60  # for the same run of a command that was just killed, which is saving


def bring_to_its_steps(job: Job) -> int:
    Claim(job.directory, _WAIT_SECONDS).close()
    options = {"device": "auto", "strategy": None, "allow_pickle": job.allow_pickle, "allow_import": job.allow_import}
    if job.directory.config.exists():
        return resume.run(argparse.Namespace(run=job.path, steps=job.steps, **options))
    config = RunConfig(job.env, job.steps, job.settings, job.origin)
    return train.start(config, argparse.Namespace(out=job.path, **options))


def scored(job: ScoredJob) -> Result:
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
        env=job.task,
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
    if status := bring_to_its_steps(job):
        return status
    if isinstance(job, ScoredJob):
        scored(job).write(job.result_file)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(lambda: work(receive_job()), flags_of("sweep")))
