"""Train every combination of environments, seeds and settings, side by side."""

import argparse
import contextlib
from dataclasses import replace

from acktr.cli import batches, settings, train
from acktr.errors import CheckpointError, InputError
from acktr.recording.directory import as_word, folder_name
from acktr.recording.run_config import RunConfig
from acktr.runs.jobs import Job
from acktr.saving import agent_file

_MOST_RUNS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acktr sweep ENV... --out DIR [--seeds N...] [--vary NAME=A,B ...] [--SETTING VALUE ...]"
    parser.add_argument("envs", nargs="*", metavar="ENV", help="Gymnasium ids, or module:Id for your own")
    vary_help = "a setting, steps or env_kwargs.KEY, with the values to try. Several are crossed"
    parser.add_argument("--vary", nargs="+", action="extend", default=[], metavar="NAME=A,B", help=vary_help)
    batches.add_arguments(parser, "for the runs, as ENV/SETTINGS/seedN")
    settings.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    jobs = _planned(arguments)
    status = batches.exit_status(*batches.run_unfinished("sweep", jobs, _is_finished, arguments))
    if not status:
        done = sum(map(_is_finished, jobs))
        print(f"{done} of {len(jobs)} runs have finished. For the table: acktr compare {as_word(arguments.out)}")
    return status


def _planned(arguments: argparse.Namespace) -> list[Job]:
    """The first seed of everything comes first, so that an unfinished table is as wide as it can be."""
    from acktr.runs import grids

    base, axes, seeds = settings.requested(arguments), grids.read_axes(arguments.vary), batches.seeds(arguments)
    envs = list(dict.fromkeys(batches.items(arguments.envs))) or [base.env or ""]
    if arguments.seed is not None:
        raise InputError("Give seeds with --seeds, as in --seeds 0 1 2.")
    for name in axes.keys() - {"env_kwargs"}:
        if getattr(arguments, name, None) is not None:
            raise InputError(f"{name} is both varied and set by a flag. Remove one.")
    if (total := len(envs) * len(seeds) * grids.count(axes)) > _MOST_RUNS:
        raise InputError(f"That makes {total:,} runs, and a sweep takes at most {_MOST_RUNS:,}.")
    jobs = []
    for choice in grids.choices(axes):
        for env in envs:
            chosen = grids.applied(choice, base.settings) | {"seed": max(seeds)}
            config = train.checked(RunConfig(env, choice.get("steps", base.steps), chosen, base.origin))
            if config.env is None:
                raise InputError(f"No id makes the environment of {base.origin}. Name one to sweep on.")
            name, folder = f"{config.env} {grids.name_of(choice)}".strip(), folder_name(config.env)
            path = arguments.out / folder / grids.folder_of(choice)
            jobs.append(Job(name, config.env, config.steps, config.settings, path, base.origin))
    return [_seeded(job, seed) for seed in seeds for job in jobs]


def _seeded(job: Job, seed: int) -> Job:
    name, path = f"{job.name} seed {seed}", job.path / f"seed{seed}"
    return replace(job, name=name, settings=job.settings | {"seed": seed}, path=path)


def _is_finished(job: Job) -> bool:
    with contextlib.suppress(CheckpointError):  # `resume` knows what to do about that
        if job.directory.config.exists():
            steps = job.steps or RunConfig.read(job.directory.config).steps or 1
            return agent_file.read(job.directory.checkpoint).steps >= steps
    return False
