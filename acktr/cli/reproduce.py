"""Train a suite of environments and seeds, and set the scores beside the published ones."""

import argparse
import re
import sys
from pathlib import Path

from acktr.cli.parser import count
from acktr.compute.cores import usable_cores
from acktr.config.memory import memory_limit
from acktr.config.parsing import parse_count
from acktr.errors import InputError, RunError
from acktr.saving.archive import atomic_file
from acktr.suites.catalogue import SUITES, Suite, find_suite
from acktr.suites.jobs import Job, run_jobs

_BYTES_A_JOB = 2e9
_MOST_SEEDS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Give the same command again to go on: it skips finished runs and resumes the others."
    parser.add_argument("suite", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs, the table and the curves")
    parser.add_argument("--envs", nargs="+", metavar="ENV", help="names such as Pong, or ids (default: the suite's)")
    parser.add_argument("--seeds", nargs="+", default=["0-2"], metavar="N", help="such as 0 1 2, or 0-9 (default: 0-2)")
    parser.add_argument(
        "--steps", type=count("steps", 1), metavar="N", help="of each run (default: 1M for MuJoCo, 10M for Atari)"
    )
    parser.add_argument("--jobs", type=count("jobs", 1), metavar="N", help="runs at once (default: one for each core)")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="run only the I-th of N parts, counted from 1")
    parser.add_argument("--no-control", action="store_true", help="leave out the A2C runs of a paper suite")


def run(arguments: argparse.Namespace) -> int:
    suite = find_suite(arguments.suite.lower().replace("_", "-"))
    jobs = _planned(suite, arguments)
    own = jobs[_shard(arguments.shard)]
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InputError(f"{arguments.out} is a file. Give --out a folder.")
    for job in jobs:
        job.check_directory()
    unfinished = [job for job in own if job.result() is None]
    at_once = arguments.jobs or max(1, min(len(usable_cores()), int(memory_limit() / _BYTES_A_JOB)))
    print(f"{suite.name}: {len(unfinished)} of {len(own)} runs to do, up to {at_once} at a time", file=sys.stderr)
    failed, received = run_jobs(unfinished, at_once, _job_arguments)
    _report(suite, jobs, arguments.out)
    if received:
        print("Stopped and saved. Give the same command to go on.", file=sys.stderr)
        return 128 + received[0]
    if failed:
        raise RunError(
            f"{len(failed)} of the runs failed; see {failed[0].log_file}. The same command tries them again."
        )
    return 0


def _planned(suite: Suite, arguments: argparse.Namespace) -> list[Job]:
    """The first seed of everything comes first, so that an unfinished table is as wide as it can be."""
    envs = dict.fromkeys(map(suite.find_env, _items(arguments.envs))) if arguments.envs else suite.envs
    presets, steps = suite.presets[: 1 if arguments.no_control else None], arguments.steps or suite.steps
    return [
        Job(preset, env, seed, steps, max(steps, suite.steps), arguments.out)
        for seed in _seeds(arguments.seeds)
        for preset in presets
        for env in envs
    ]


def _items(words: list[str]) -> list[str]:
    return [item for word in words for item in re.findall(r"[^\s,]+", word)] or words


def _seeds(words: list[str]) -> list[int]:
    seeds: list[int] = []
    for item in _items(words):
        ends = re.fullmatch(r"(\d+)[-–](\d+)", item)
        first, last = (parse_count("A seed", end, 0) for end in (ends.groups() if ends else (item, item)))
        if not 0 <= last - first < _MOST_SEEDS:
            raise InputError(f"The seeds {item} must rise, and be at most {_MOST_SEEDS:,}. Write them as in 0-9.")
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def _shard(text: str) -> slice:
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise InputError(f"--shard is {text!r}. Write I/N with I from 1 to N, as in 3/12.")
    return slice(int(parts[1]) - 1, None, int(parts[2]))


def _job_arguments(job: Job, cores: list[int]) -> list[str]:
    words = job.preset, job.env, job.seed, job.steps, job.budget, job.out, *cores
    return ["-m", "acktr.cli.job", *map(str, words)]


def _report(suite: Suite, jobs: list[Job], out: Path) -> None:
    """Report on every finished run, other shards' too."""
    from acktr.suites.report import draw, table

    results = [result for job in jobs if (result := job.result())]
    if not results:
        return
    text = table(suite, results)
    if len(results) < len(jobs):
        text += f"- **Incomplete:** {len(jobs) - len(results)} of the {len(jobs)} runs have not finished.\n"
    files = [out / f"{suite.name}.md", out / f"{suite.name}.png"]
    with atomic_file(files[0]) as file:
        file.write(text.encode())
    print(text, end="")
    print(f"Wrote {' and '.join(map(str, files[: 1 + draw(suite, results, files[1])]))}", file=sys.stderr)
