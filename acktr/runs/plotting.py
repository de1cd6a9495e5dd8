"""Drawing learning curves: a panel for each environment, and a mean and a band for each group of seeds."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from acktr.errors import InputError
from acktr.runs.curves import Curve, smoothed
from acktr.saving.archive import atomic_file

FORMATS = (".png", ".svg", ".pdf")
_POINTS = 400
_COLUMNS = 3
_TOGETHER = 0.99  # runs that got this share of the longest way count as ending with it


class Line(NamedTuple):
    """One run. Those with the same environment and label are seeds."""

    env: str
    label: str
    x: np.ndarray
    y: np.ndarray


def plot_curves(curves: Sequence[Curve], out: Path, axis: str = "steps", window: int = 50) -> Figure:
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {out}. End the name with {', '.join(FORMATS)}.")
    curves = [curve for curve in curves if len(curve.returns)]
    if not curves:
        raise InputError("No episode has ended in these runs yet, so there is nothing to draw.")
    longest = max(curve.seconds[-1] for curve in curves)
    units = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    unit, size = ("steps", 1) if axis == "steps" else units
    lines = [Line(curve.env, curve.label, *smoothed(curve, axis, window)) for curve in curves]
    lines = sorted((line._replace(x=line.x / size) for line in lines), key=lambda line: (line.env, line.label))
    return plot_lines(lines, out, unit, f"return, mean of {window} episodes")


def plot_lines(
    lines: Sequence[Line],
    out: Path,
    x_label: str,
    y_label: str,
    levels: Mapping[str, float] | None = None,
    level_label: str = "",
) -> Figure:
    """`levels` are scores to mark, by environment."""
    envs, labels = list(dict.fromkeys(line.env for line in lines)), list(dict.fromkeys(line.label for line in lines))
    columns, rows = min(len(envs), _COLUMNS), math.ceil(len(envs) / _COLUMNS)
    figure = Figure(figsize=(5.2 * columns, 4.4 * rows), dpi=130, layout="constrained")
    for index, env in enumerate(envs, 1):
        panel = figure.add_subplot(rows, columns, index)
        for number, label in enumerate(labels):
            if group := [(line.x, line.y) for line in lines if (line.env, line.label) == (env, label)]:
                _draw_group(panel, group, label, f"C{number}")
        if levels and env in levels:
            panel.axhline(levels[env], color="0.4", linestyle="--", linewidth=1, label=level_label)
        panel.set(title=env, xlabel=x_label, ylabel=y_label)
        if x_label == "steps":
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.2))
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower())
    return figure


def _draw_group(panel: Axes, group: list[tuple[np.ndarray, np.ndarray]], label: str, colour: str) -> None:
    """The band spans the lowest and highest seed. Where some runs have ended, the rest are drawn."""
    start, ends = max(x[0] for x, _ in group), np.array([x[-1] for x, _ in group])
    grid = np.linspace(start, ends[ends >= max(_TOGETHER * ends.max(), start)].min(), _POINTS)
    values = np.array([np.interp(grid, x, y, right=np.nan) for x, y in group])
    name = textwrap.fill(label + (f" ({len(group)} seeds)" if len(group) > 1 else ""), 50)
    panel.plot(grid, np.nanmean(values, 0), color=colour, label=name, marker="o" if grid[0] == grid[-1] else "")
    if len(group) > 1:
        panel.fill_between(grid, np.nanmin(values, 0), np.nanmax(values, 0), color=colour, alpha=0.2, linewidth=0)
