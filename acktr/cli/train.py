"""Train an agent, and keep its settings, logs and checkpoints in a run directory."""

import argparse
import contextlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from acktr.cli import devices, imports, settings
from acktr.cli.parser import add_trust_arguments
from acktr.compute.chatter import without_chatter
from acktr.config.files import resolve_settings
from acktr.errors import InputError
from acktr.experiments.configs import default_steps
from acktr.storage import agent_file
from acktr.storage.directory import Claim, RunDirectory, find_agent, folder_name
from acktr.storage.run_config import RunConfig

if TYPE_CHECKING:
    from acktr.agent import ACKTR


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acktr train ENV [--steps N] [--seed N] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    parser.add_argument("env", nargs="?", metavar="ENV", help="a Gymnasium id, or module:Id for one of your own")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run directory (default: runs/ENV-seedN)")
    add_trust_arguments(parser)
    devices.add_arguments(parser)
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config = settings.requested(arguments)
    return start(replace(config, env=arguments.env or config.env), arguments)


def checked(config: RunConfig) -> RunConfig:
    """Check all that can be checked before the slow import."""
    from acktr.envs.maker import EnvMaker

    if config.origin:
        config = _with_saved_environment(config, agent_file.read(find_agent(Path(config.origin))))
    elif config.env is None:
        raise InputError("Name an environment, as in `acktr train CartPole-v1`.")
    family = EnvMaker(config.env).family
    if not config.origin:
        resolve_settings(family, config.settings)
    steps, total = config.steps, config.settings.get("total_steps")
    if steps and total and steps > total:
        raise InputError(f"steps ({steps:,}) is more than total_steps ({total:,}), where the schedules reach zero.")
    return config


def _with_saved_environment(config: RunConfig, saved: agent_file.SavedAgent) -> RunConfig:
    """A warm start is on its agent's task unless it names another. `env` stays None if no id alone makes that."""
    if config.env not in (None, saved.env["id"]):
        return config
    keywords = saved.settings.env_kwargs | config.settings.get("env_kwargs", {})
    settings = config.settings | ({"env_kwargs": keywords} if "env_kwargs" in config.settings else {})
    return replace(config, env=config.env or (None if saved.env.get("raw") else saved.env["id"]), settings=settings)


def new_agent(config: RunConfig, allow_pickle: bool) -> "ACKTR":
    from acktr.agent import ACKTR

    with without_chatter():
        if config.origin is None:
            return ACKTR(config.env, **config.settings)
        path = find_agent(Path(config.origin))
        return ACKTR.load(path, config.env, restart=True, allow_pickle=allow_pickle, **config.settings)


def start(config: RunConfig, arguments: argparse.Namespace) -> int:
    """`arguments` has `out`, `allow_pickle` and the devices."""
    config, chief = checked(config), devices.is_chief(arguments)
    if chief and arguments.out:
        RunDirectory(arguments.out).check_unused()
    with devices.chosen(arguments), new_agent(config, arguments.allow_pickle) as agent:
        from acktr.experiments.training import train_as_helper, train_run

        used, name = agent.settings, agent.env_maker.name
        config = replace(config, steps=config.steps or default_steps(used))
        if not chief:
            return train_as_helper(agent, config)
        default = Path("runs", folder_name(f"{name}-seed{used.seed}"))
        directory = RunDirectory(arguments.out) if arguments.out else RunDirectory.make_new(default)
        with contextlib.closing(Claim(directory)) as claim:
            directory.check_unused()
            origin = f", from {config.origin}" if config.origin else ""
            print(
                f"{name}: preset {used.preset}, {used.num_envs} environments on {used.backend}{origin}, "
                f"into {directory.path}",
                file=sys.stderr,
            )
            return train_run(claim, agent, config, devices.flags(arguments) + imports.flags(arguments))
