"""Train a suite of environments and seeds, and set the scores beside the published ones."""

import argparse
import sys
from pathlib import Path

from acktr.cli import batches
from acktr.cli.parser import count
from acktr.experiments.jobs import has_failed
from acktr.experiments.suite_jobs import ScoredJob
from acktr.experiments.suites import SUITES, Suite, find_suite
from acktr.storage.archive import atomic_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", help=", ".join(SUITES))
    batches.add_arguments(parser, "for the runs, the table and the curves")
    envs_help = "names such as Pong, or ids (default: the suite's)"
    parser.add_argument("--envs", nargs="+", action="extend", metavar="ENV", help=envs_help)
    parser.add_argument(
        "--steps", type=count("steps", 1), metavar="N", help="of each run (default: 1M, or 10M for Atari)"
    )
    parser.add_argument("--no-control", action="store_true", help="leave out the runs of a suite's control")


def run(arguments: argparse.Namespace) -> int:
    suite = find_suite(arguments.suite.lower().replace("_", "-"))
    jobs = _planned(suite, arguments)
    failed, received = batches.run_unfinished(suite.name, jobs, lambda job: job.result() is not None, arguments)
    _report(suite, jobs, arguments.out)
    return batches.exit_status(failed, received)


def _planned(suite: Suite, arguments: argparse.Namespace) -> list[ScoredJob]:
    """The first seed of everything comes first, so that an unfinished table is as wide as it can be."""
    envs = dict.fromkeys(map(suite.find_env, batches.items(arguments.envs))) if arguments.envs else suite.envs
    presets, steps = suite.presets[: 1 if arguments.no_control else None], arguments.steps or suite.steps
    return [
        ScoredJob.plan(suite, preset, env, seed, steps, arguments.out)
        for seed in batches.seeds(arguments)
        for preset in presets
        for env in envs
    ]


def _report(suite: Suite, jobs: list[ScoredJob], out: Path) -> None:
    """Report on every finished run, other shards' too."""
    from acktr.experiments.report import draw, table

    results = [result for job in jobs if (result := job.result())]
    if not results:
        return
    missing = [job for job in jobs if job.result() is None]
    text = table(
        suite,
        results,
        [(job.task, job.settings["preset"], job.settings["seed"]) for job in missing if has_failed(job.path)],
    )
    if missing:
        text += f"- **Incomplete:** {len(missing)} of the {len(jobs)} runs have not finished.\n"
    files = [out / f"{suite.name}.md", out / f"{suite.name}.png"]
    with atomic_file(files[0]) as file:
        file.write(text.encode())
    print(text, end="")
    print(f"Wrote {' and '.join(map(str, files[: 1 + draw(suite, results, files[1])]))}", file=sys.stderr)
