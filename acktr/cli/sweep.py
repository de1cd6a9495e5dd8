"""Train every combination of environments, seeds and settings, side by side."""

import argparse
import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from acktr.cli import batches, imports, settings, train
from acktr.cli.parser import add_trust_arguments
from acktr.errors import CheckpointError, InputError
from acktr.experiments.jobs import Job, digest_of
from acktr.storage import agent_file
from acktr.storage.directory import as_word, find_agent, folder_name
from acktr.storage.run_config import RunConfig

_MOST_RUNS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acktr sweep ENV... --out DIR [--seeds N...] [--vary NAME=A,B ...] [--SETTING VALUE ...]"
    parser.add_argument(
        "envs", nargs="*", metavar="ENV", help="ids, or module:Id for your own (default: that of --from)"
    )
    vary_help = "a setting, steps or env_kwargs.KEY, with the values to try. Several are crossed"
    parser.add_argument("--vary", nargs="+", action="extend", default=[], metavar="NAME=A,B", help=vary_help)
    batches.add_arguments(parser, "for the runs, as ENV/SETTINGS/seedN")
    add_trust_arguments(parser)
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from acktr.experiments import grids

    axes = grids.read_axes(arguments.vary)
    varied_wrappers = [wrapper for choice in axes.get("wrappers", ()) for wrapper in choice]
    arguments.allow_import = [*(arguments.allow_import or ()), *imports.modules_of(varied_wrappers)]
    with imports.allowed(arguments):
        jobs = _planned(arguments, axes)
        status = batches.exit_status(*batches.run_unfinished("sweep", jobs, _is_finished, arguments))
    if not status:
        done = sum(map(_is_finished, jobs))
        print(f"{done} of {len(jobs)} runs have finished. For the table: acktr compare {as_word(arguments.out)}")
    return status


def _planned(arguments: argparse.Namespace, axes: dict[str, list[Any]]) -> list[Job]:
    """The first seed of everything comes first, so that an unfinished table is as wide as it can be."""
    from acktr.experiments import grids

    base, seeds = settings.requested(arguments), batches.seeds(arguments)
    envs: list[str | None] = [*dict.fromkeys(batches.items(arguments.envs))] or [base.env]
    if arguments.seed is not None:
        raise InputError("Give seeds with --seeds, as in --seeds 0 1 2.")
    if envs == [None] and not base.origin:
        raise InputError("Name an environment, as in `acktr sweep CartPole-v1 --out DIR`.")
    for name in axes.keys() - {"env_kwargs"}:
        if getattr(arguments, name, None) is not None:
            raise InputError(f"{name} is both varied and set by a flag. Remove one.")
    if (total := len(envs) * len(seeds) * grids.count(axes)) > _MOST_RUNS:
        raise InputError(f"That makes {total:,} runs, and a sweep takes at most {_MOST_RUNS:,}.")
    saved = agent_file.read(find_agent(Path(base.origin))) if base.origin else None
    shared = (base.origin, digest_of(saved) if saved else None, arguments.allow_pickle, imports.named(arguments))
    choices, jobs = grids.choices(axes), []
    for choice, folder in zip(choices, grids.folders_of(choices), strict=True):
        for env in envs:
            chosen = grids.applied(choice, base.settings) | {"seed": max(seeds)}
            config = train.checked(RunConfig(env, choice.get("steps", base.steps), chosen, base.origin))
            task = config.env or (saved and saved.env["id"]) or "environment"
            name, path = f"{task} {grids.name_of(choice)}".strip(), arguments.out / folder_name(task) / folder
            jobs.append(Job(name, config.env, config.steps, config.settings, path, *shared))
    if len({job.path for job in jobs}) < len(jobs):
        raise InputError(f"Two of {', '.join(map(str, envs))} would share a folder. Give each its own --out.")
    return [_seeded(job, seed) for seed in seeds for job in jobs]


def _seeded(job: Job, seed: int) -> Job:
    name, path = f"{job.name} seed {seed}", job.path / f"seed{seed}"
    return replace(job, name=name, settings=job.settings | {"seed": seed}, path=path)


def _is_finished(job: Job) -> bool:
    from acktr.experiments.finding import lacks_evaluation

    with contextlib.suppress(CheckpointError):  # `resume` knows what to do about that
        if job.directory.config.exists():
            saved = agent_file.read(job.directory.checkpoint)
            steps = job.steps or RunConfig.read(job.directory.config).steps or 1
            return saved.steps >= steps and not lacks_evaluation(job.path, saved.settings.eval_every, saved.steps)
    return False
