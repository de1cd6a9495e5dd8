"""Carry on a run from its last checkpoint, or extend a finished one."""

import argparse
import contextlib
import sys
from pathlib import Path

from acktr.cli import devices
from acktr.cli.parser import count
from acktr.errors import InputError
from acktr.runs.configs import read_run_config
from acktr.runs.directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="the run directory; its config.toml gives the settings")
    parser.add_argument("--steps", type=count("steps", 1), metavar="TOTAL", help="a new total for the whole run")
    devices.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    directory = RunDirectory(arguments.run)
    if not directory.config.is_file():
        raise InputError(f"{directory.path} is not a run directory: it has no {directory.config.name}.")
    env, steps, settings = read_run_config(directory.config)
    steps = arguments.steps or steps
    if env is None or steps is None:
        raise InputError(f"{directory.config} lacks `env` or `steps`. Put them back.")
    if settings.get("total_steps"):
        settings["total_steps"] = max(settings["total_steps"], steps)
    chief = devices.is_chief(arguments)

    with directory.locked() if chief else contextlib.nullcontext(), devices.chosen(arguments):
        from acktr.agent import ACKTR
        from acktr.compute.chatter import without_chatter
        from acktr.runs.training import train_as_helper, train_run

        with without_chatter():
            agent = directory.load_latest(set_aside=chief, env=env, **settings) or ACKTR(env, **settings)
        with agent:
            if agent.steps >= steps:
                finished = (
                    f"{directory.path} has {agent.steps:,} steps already. To extend it, give --steps a larger total."
                )
                if arguments.steps and agent.steps - steps >= agent.settings.batch_size:
                    raise InputError(finished)
                print(finished)
                return 0
            if not chief:
                return train_as_helper(agent, env, steps)
            print(f"{env}: resuming {directory.path} at step {agent.steps:,}, with new episodes", file=sys.stderr)
            return train_run(directory, agent, env, steps, devices.flags(arguments))
