"""The flags that say what to train: one for each setting, the steps, a config file, and an agent to start from."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from acktr.cli.parser import count
from acktr.config.files import resolve_settings
from acktr.config.parsing import parse_settings
from acktr.config.settings import Settings
from acktr.config.upgrades import upgraded
from acktr.recording.run_config import RunConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps_help = "such as 1e6, 1M or 500k (default: 150k; 1M for MuJoCo and pixels; 10M for Atari)"
    parser.add_argument("--steps", type=count("steps", 1), metavar="N", help=steps_help)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings; flags override it")
    from_help = "a run or a saved agent: begin a new plan from its weights and settings"
    parser.add_argument("--from", dest="origin", metavar="RUN", help=from_help)
    groups = {
        name: parser.add_argument_group(name) for name in dict.fromkeys(s.metadata["group"] for s in fields(Settings))
    }
    defaults = resolve_settings("control", {})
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
        text = (setting.metadata["help"] + shown).replace("%", "%%")
        groups[setting.metadata["group"]].add_argument(f"--{flag}", help=text, **options)


def flags(arguments: argparse.Namespace) -> dict[str, Any]:
    typed = {setting.name: getattr(arguments, setting.name) for setting in fields(Settings)}
    return parse_settings({name: value for name, value in typed.items() if value is not None})


def requested(arguments: argparse.Namespace) -> RunConfig:
    """Return the config file with the flags on top."""
    file = RunConfig.read(arguments.config) if arguments.config else RunConfig()
    settings = (upgraded(file.settings) if file.is_record else file.settings) | flags(arguments)
    return RunConfig(file.env, arguments.steps or file.steps, settings, arguments.origin or file.origin)
