"""Print one table over any runs: every seed, and the mean and its interval for each choice of settings."""

import argparse
import sys

from acktr.cli.parser import add_curve_arguments

_FORMATS = ("text", "markdown", "csv", "json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_curve_arguments(parser, column="eval if every run has it, or else return", episodes=100)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", type=str.lower, choices=_FORMATS, help="default: text")
    for name in _FORMATS[1:]:
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"--format {name}")


def run(arguments: argparse.Namespace) -> int:
    from acktr.experiments.comparison import compare
    from acktr.experiments.finding import find_runs
    from acktr.experiments.tabulating import FORMATS

    runs = find_runs(arguments.runs, across_tasks=True)
    comparison = compare(runs, arguments.y, arguments.window, arguments.frame_skip)
    print(FORMATS[arguments.format or "text"](comparison), end="")
    if arguments.format in ("csv", "json"):
        print("\n".join(comparison.notes), file=sys.stderr)
    return 0
