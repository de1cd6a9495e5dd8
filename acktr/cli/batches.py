"""What `reproduce` and `sweep` share: the flags for many runs, and running those that are unfinished."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from acktr.cli.parser import count
from acktr.config.parsing import parse_count
from acktr.errors import InputError, RunError
from acktr.experiments.jobs import Job, jobs_that_fit, run_jobs

_MOST_SEEDS = 10_000
SomeJob = TypeVar("SomeJob", bound=Job)


def add_arguments(parser: argparse.ArgumentParser, out_help: str) -> None:
    parser.epilog = "Give the same command again to go on: it skips finished runs and resumes the others."
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=out_help)
    parser.add_argument("--seeds", nargs="+", action="extend", metavar="N", help="such as 0 1 2, or 0-9 (default: 0-2)")
    parser.add_argument("--jobs", type=count("jobs", 1), metavar="N", help="runs at once (default: one for each core)")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="run only the I-th of N parts, counted from 1")


def items(words: Sequence[str]) -> list[str]:
    """Return the items of a list typed with spaces, commas or both."""
    return [item for word in words for item in re.findall(r"[^\s,]+", word)] or list(words)


def seeds(arguments: argparse.Namespace) -> list[int]:
    found: list[int] = []
    for item in items(arguments.seeds or ["0-2"]):
        ends = re.fullmatch(r"(\d+)[-–](\d+)", item)
        first, last = (parse_count("A seed", end, 0) for end in (ends.groups() if ends else (item, item)))
        if not 0 <= last - first < _MOST_SEEDS:
            raise InputError(f"The seeds {item} must rise, and be at most {_MOST_SEEDS:,}. Write them as in 0-9.")
        found += range(first, last + 1)
    return list(dict.fromkeys(found))


def run_unfinished(
    title: str, jobs: Sequence[SomeJob], finished: Callable[[SomeJob], bool], arguments: argparse.Namespace
) -> tuple[list[Job], list[int]]:
    """Run what is left of this shard. Return the jobs that failed and the signals received."""
    own = jobs[_shard(arguments.shard)]
    if arguments.out.exists() and not arguments.out.is_dir():
        raise InputError(f"{arguments.out} is a file. Give --out a folder.")
    for job in jobs:
        job.check_directory()
    unfinished, at_once = [job for job in own if not finished(job)], arguments.jobs or jobs_that_fit()
    print(f"{title}: {len(unfinished)} of {len(own)} runs to do, up to {at_once} at a time", file=sys.stderr)
    return run_jobs(unfinished, at_once, ["-m", "acktr.cli.job"])


def exit_status(failed: Sequence[Job], received: Sequence[int]) -> int:
    if received:
        print("Stopped and saved. Give the same command to go on.", file=sys.stderr)
        return 128 + received[0]
    if failed:
        named = "".join(f"\n  {job.name}: see {job.log_file}" for job in failed)
        raise RunError(f"{len(failed)} of the runs failed. The same command tries them again.{named}")
    return 0


def _shard(text: str) -> slice:
    parts = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise InputError(f"--shard is {text!r}. Write I/N with I from 1 to N, as in 3/12.")
    return slice(int(parts[1]) - 1, None, int(parts[2]))
