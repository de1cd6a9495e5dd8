"""Carry on a run from its last checkpoint, or extend a finished one."""

import argparse
import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from acktr.cli import devices, imports, train
from acktr.cli.parser import add_trust_arguments, count
from acktr.compute.chatter import without_chatter
from acktr.config.upgrades import upgraded
from acktr.errors import InputError
from acktr.storage.directory import Claim, RunDirectory
from acktr.storage.run_config import RunConfig

if TYPE_CHECKING:
    from acktr.agent import ACKTR


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="the run directory; its config.toml gives the settings")
    parser.add_argument("--steps", type=count("steps", 1), metavar="TOTAL", help="a new total for the whole run")
    add_trust_arguments(parser)
    devices.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    directory = RunDirectory(arguments.run)
    config, steps = _planned(directory, arguments.steps)
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(contextlib.closing(Claim(directory))) if devices.is_chief(arguments) else None
        stack.enter_context(devices.chosen(arguments))
        from acktr.experiments.finding import lacks_evaluation
        from acktr.experiments.resuming import load_latest
        from acktr.experiments.training import train_as_helper, train_run

        options = {"env": config.env, "allow_pickle": arguments.allow_pickle, **config.settings}
        with without_chatter():
            agent = load_latest(directory, set_aside=claim is not None, **options)
        if agent is None:
            settings = upgraded(config.settings) if config.is_record else config.settings
            agent = train.new_agent(train.checked(replace(config, settings=settings)), arguments.allow_pickle)
        stack.enter_context(agent)
        if agent.steps >= steps:
            finished = f"{directory.path} has {agent.steps:,} steps already. To extend it, give --steps a larger total."
            if arguments.steps and agent.steps - steps >= agent.settings.batch_size:
                raise InputError(finished)
            if claim is not None and lacks_evaluation(directory.path, agent.settings.eval_every, agent.steps):
                _evaluate(claim, agent, config)
            print(finished)
            return 0
        if claim is None:
            return train_as_helper(agent, config)
        with without_chatter():
            agent.runner  # noqa: B018  (an environment that cannot be opened is refused before any log is touched)
        name = agent.env_maker.name
        print(f"{name}: resuming {directory.path} at step {agent.steps:,}, with new episodes", file=sys.stderr)
        return train_run(claim, agent, config, devices.flags(arguments) + imports.flags(arguments))


def _evaluate(claim: Claim, agent: "ACKTR", config: RunConfig) -> None:
    """Make up the evaluation after the last step, which failed or was cut off."""
    from acktr.runners.evaluation import evaluate
    from acktr.storage.recorder import Recorder

    print(f"Evaluating {claim.shown}, which has no evaluation at step {agent.steps:,}", file=sys.stderr)
    with without_chatter():
        env = agent.make_env()
    with contextlib.closing(env):
        result = evaluate(agent, agent.settings.eval_episodes, env=env)
    with contextlib.closing(Recorder(claim, agent, config, agent.env_maker.name)) as recorder:
        recorder.add_evaluation(result, 0.0)
        recorder.save()


def _planned(directory: RunDirectory, steps: int | None) -> tuple[RunConfig, int]:
    if not directory.config.is_file():
        raise InputError(f"{directory.path} is not a run directory: it has no {directory.config.name}.")
    config = RunConfig.read(directory.config)
    if not (steps := steps or config.steps):
        raise InputError(f"{directory.config} lacks `steps`. Put it back, or give --steps.")
    if total := config.settings.get("total_steps"):
        config = replace(config, settings=config.settings | {"total_steps": max(total, steps)})
    return replace(config, steps=steps), steps
