"""Draw learning curves, also from baselines' and Stable-Baselines3's monitor files."""

import argparse
from pathlib import Path

from acktr.cli.parser import add_curve_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_curve_arguments(parser, column="return, or eval if only that is in every run", episodes=50)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")
    parser.add_argument("--x", type=str.lower, choices=("steps", "time"), default="steps", help="the horizontal axis")
    band_help = "lowest to highest seed (default), ± a standard deviation, the mean's 95%% interval, or none"
    bands = ("range", "std", "ci", "none")
    parser.add_argument("--band", type=str.lower, choices=bands, default="range", help=band_help)


def run(arguments: argparse.Namespace) -> int:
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
