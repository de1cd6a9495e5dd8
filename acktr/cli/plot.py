"""Draw learning curves, also from baselines' and Stable-Baselines3's monitor files."""

import argparse
from pathlib import Path

from acktr.cli.parser import add_curve_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_curve_arguments(parser, column="return", episodes=50)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    parser.add_argument("--x", type=str.lower, choices=("steps", "time"), default="steps", help="the horizontal axis")
    band_help = "lowest to highest seed (default), ± a standard deviation, the mean's 95%% interval, or none"
    bands = ("range", "std", "ci", "none")
    parser.add_argument("--band", type=str.lower, choices=bands, default="range", help=band_help)


def run(arguments: argparse.Namespace) -> int:
    from acktr.runs.curves import RETURN, read_curves
    from acktr.runs.finding import find_runs
    from acktr.runs.plotting import check_plot_name, plot_curves, window_of

    check_plot_name(arguments.out)
    curves = read_curves(find_runs(arguments.runs), arguments.y or RETURN, arguments.frame_skip)
    plot_curves(curves, arguments.out, arguments.x, arguments.window, arguments.band)
    for curve in curves:
        recent = curve.values[-window_of(curve, arguments.window) :].mean()
        name = curve.run.label + ("" if curve.run.seed is None else f", seed {curve.run.seed}")
        print(
            f"{curve.run.env}, {name}: {len(curve.values):,} {'episodes' if curve.of_episodes else 'rows'}, "
            f"{curve.steps[-1]:,.0f} steps, {curve.column} {recent:{',.2f' if abs(recent) >= 0.1 else '.2g'}}"
        )
    print(f"The plot is {arguments.out}")
    return 0
