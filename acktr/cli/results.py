"""The commands that read the logs of runs: `compare` and `plot`."""

import argparse
import sys
from pathlib import Path

from acktr.cli.parser import Command, count

_FORMATS = ("text", "markdown", "csv", "json")


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    _add_curve_arguments(parser, column="eval if every run has it, or else return", episodes=100)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", type=str.lower, choices=_FORMATS, help="default: text")
    for name in _FORMATS[1:]:
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"--format {name}")


def _compare(arguments: argparse.Namespace) -> int:
    from acktr.experiments.comparison import FORMATS, compare
    from acktr.experiments.finding import find_runs

    runs = find_runs(arguments.runs, across_tasks=True)
    comparison = compare(runs, arguments.y, arguments.window, arguments.frame_skip)
    print(FORMATS[arguments.format or "text"](comparison), end="")
    if arguments.format in ("csv", "json"):
        print("\n".join(comparison.notes), file=sys.stderr)
    return 0


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    _add_curve_arguments(parser, column="return, or eval if only that is in every run", episodes=50)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    parser.add_argument("--x", type=str.lower, choices=("steps", "time"), default="steps", help="the horizontal axis")
    band_help = "lowest to highest seed (default), ± a standard deviation, the mean's 95%% interval, or none"
    bands = ("range", "std", "ci", "none")
    parser.add_argument("--band", type=str.lower, choices=bands, default="range", help=band_help)


def _plot(arguments: argparse.Namespace) -> int:
    from acktr.experiments.curves import EVALUATION, RETURN, columns_of, read_curves, state_of
    from acktr.experiments.finding import find_runs
    from acktr.experiments.plotting import check_plot_name, plot_curves, window_of

    check_plot_name(arguments.out)
    runs = find_runs(arguments.runs)
    columns = [names for run in runs if (names := columns_of(run))]
    default = next((name for name in (RETURN, EVALUATION) if all(name in names for names in columns)), RETURN)
    curves = read_curves(runs, arguments.y or default, arguments.frame_skip)
    plot_curves(curves, arguments.out, arguments.x, arguments.window, arguments.band)
    for curve in curves:
        recent = curve.values[-window_of(curve, arguments.window) :].mean()
        name = curve.run.label + ("" if curve.run.seed is None else f", seed {curve.run.seed}")
        name += f", {state}" if (state := state_of(curve.run)) else ""
        print(
            f"{curve.run.env}, {name}: {len(curve.values):,} {'episodes' if curve.of_episodes else 'rows'}, "
            f"{curve.steps[-1]:,.0f} steps, {curve.column} {recent:{',.2f' if abs(recent) >= 0.1 else '.2g'}}"
        )
    print(f"The plot is {arguments.out}")
    return 0


def _add_curve_arguments(parser: argparse.ArgumentParser, column: str, episodes: int) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="runs, folders of runs, or monitor files")
    y_help = (
        f"return, length, eval, eval/NAME, success_rate, success_once_rate or any logged column (default: {column})"
    )
    parser.add_argument("--y", metavar="COLUMN", help=y_help)
    window_help = f"values to average (default: {episodes} episodes, or one row of another log)"
    parser.add_argument("--window", type=count("window", 1), metavar="N", help=window_help)
    skip_help = "divides the episode lengths of other toolkits (default: 4 for Stable-Baselines3 on NoFrameskip games)"
    parser.add_argument("--frame-skip", type=count("frame-skip", 1), metavar="N", help=skip_help)


COMPARE = Command(
    "Print one table over any runs: every seed, and the mean and its interval for each choice of settings.",
    _add_compare_arguments,
    _compare,
)
PLOT = Command(
    "Draw learning curves, also from baselines' and Stable-Baselines3's monitor files.", _add_plot_arguments, _plot
)
