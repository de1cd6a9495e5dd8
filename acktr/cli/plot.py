"""Draw learning curves, also from baselines' and Stable-Baselines3's monitor files."""

import argparse
import sys
from pathlib import Path

from acktr.cli.parser import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="runs, folders of runs, or monitor files")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    parser.add_argument("--x", choices=("steps", "time"), default="steps", help="the horizontal axis")
    parser.add_argument("--window", type=count("window", 1), default=50, metavar="N", help="episodes to average (50)")


def run(arguments: argparse.Namespace) -> int:
    from acktr.runs.curves import find_curves
    from acktr.runs.plotting import plot_curves

    curves = find_curves(arguments.runs)
    plot_curves(curves, arguments.out, arguments.x, arguments.window)
    for curve in curves:
        if len(curve.returns):
            recent = curve.returns[-arguments.window :].mean()
            print(
                f"{curve.env}, {curve.label}: {len(curve.returns):,} episodes, "
                f"{curve.steps[-1]:,.0f} steps, return {recent:,.2f}"
            )
        else:
            print(f"{curve.env}, {curve.label}: left out, since no episode has ended yet", file=sys.stderr)
    print(f"The plot is {arguments.out}")
    return 0
