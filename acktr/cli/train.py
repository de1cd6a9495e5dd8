"""Train an agent, and keep its settings, logs and checkpoints in a run directory."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from acktr.cli import devices
from acktr.cli.parser import count
from acktr.config.files import resolve_settings
from acktr.config.parsing import parse_settings
from acktr.config.settings import Settings, family_of_preset
from acktr.errors import InputError
from acktr.runs.configs import read_run_config
from acktr.runs.directory import RunDirectory

_DEFAULT_STEPS = {"control": 150_000, "mujoco": 1_000_000, "pixels": 1_000_000, "atari": 10_000_000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acktr train ENV [--steps N] [--seed N] [--out DIR] [--config FILE] [--SETTING VALUE ...]"
    parser.epilog = "Defaults are those of the control preset. A run's config.toml shows the values that it used."
    parser.add_argument("env", nargs="?", metavar="ENV", help="a Gymnasium id, or module:Id for one of your own")
    steps_help = "such as 1e6, 1M or 500k (default: 150k; 1M for MuJoCo and pixels; 10M for Atari)"
    parser.add_argument("--steps", type=count("steps", 1), metavar="N", help=steps_help)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run directory (default: runs/ENV-seedN)")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings; flags override it")
    devices.add_arguments(parser)
    groups = {
        name: parser.add_argument_group(name) for name in dict.fromkeys(s.metadata["group"] for s in fields(Settings))
    }
    defaults = Settings()
    for setting in fields(Settings):
        default, flag = getattr(defaults, setting.name), setting.name.replace("_", "-")
        options: dict[str, Any] = {"metavar": "|".join(setting.metadata["choices"]) or "N"}
        if isinstance(default, bool):
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
            groups[setting.metadata["group"]].add_argument(
                f"--no-{flag}", dest=setting.name, action="store_const", const=False, help=argparse.SUPPRESS
            )
        elif isinstance(default, tuple | dict):
            options = {"nargs": "+", "action": "extend", "metavar": "VALUE"}
        shown = "" if default in ((), {}) else f" ({str(default).lower().strip('()')})"
        groups[setting.metadata["group"]].add_argument(f"--{flag}", help=setting.metadata["help"] + shown, **options)


def run(arguments: argparse.Namespace) -> int:
    from acktr.envs.sources import Source

    env, steps, settings = read_run_config(arguments.config) if arguments.config else (None, None, {})
    flags = {s.name: value for s in fields(Settings) if (value := getattr(arguments, s.name)) is not None}
    env, settings = arguments.env or env, settings | parse_settings(flags)
    if env is None:
        raise InputError("Name an environment, as in `acktr train CartPole-v1`.")
    # Whatever can be checked before the slow import is.
    resolve_settings(Source(env).family, settings)
    steps, total = arguments.steps or steps, settings.get("total_steps")
    if steps and total and steps > total:
        raise InputError(f"steps ({steps:,}) is more than total_steps ({total:,}), where the schedules reach zero.")
    chief = devices.is_chief(arguments)
    if chief and arguments.out:
        RunDirectory(arguments.out).check_unused()

    with devices.chosen(arguments):
        from acktr.agent import ACKTR
        from acktr.compute.chatter import without_chatter
        from acktr.runs.training import train_as_helper, train_run

        with without_chatter():
            agent = ACKTR(env, **settings)
        with agent:
            steps = steps or total or _DEFAULT_STEPS[family_of_preset(agent.settings.preset)]
            if not chief:
                return train_as_helper(agent, env, steps)
            directory = (
                RunDirectory(arguments.out) if arguments.out else RunDirectory.claim_new(env, agent.settings.seed)
            )
            with directory.locked():
                directory.check_unused()
                used = agent.settings
                print(
                    f"{env}: preset {used.preset}, {used.num_envs} environments on {used.backend}, "
                    f"into {directory.path}",
                    file=sys.stderr,
                )
                return train_run(directory, agent, env, steps, devices.flags(arguments))
