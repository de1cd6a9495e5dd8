"""Drawing learning curves: a panel for each environment, and a mean and a band for each group of seeds."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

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


def plot_curves(curves: Sequence[Curve], out: Path, axis: str = "steps", window: int = 50) -> Figure:
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {out}. End the name with {', '.join(FORMATS)}.")
    curves = [curve for curve in curves if len(curve.returns)]
    if not curves:
        raise InputError("No episode has ended in these runs yet, so there is nothing to draw.")
    envs, labels = sorted({curve.env for curve in curves}), sorted({curve.label for curve in curves})
    columns, rows = min(len(envs), _COLUMNS), math.ceil(len(envs) / _COLUMNS)
    figure = Figure(figsize=(5.2 * columns, 4.4 * rows), dpi=130, layout="constrained")
    longest = max(curve.seconds[-1] for curve in curves)
    unit, seconds = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    for index, env in enumerate(envs, 1):
        panel = figure.add_subplot(rows, columns, index)
        for number, label in enumerate(labels):
            if group := [smoothed(curve, axis, window) for curve in curves if (curve.env, curve.label) == (env, label)]:
                _draw_group(panel, [(x if axis == "steps" else x / seconds, y) for x, y in group], label, f"C{number}")
        panel.set(title=env, xlabel="steps" if axis == "steps" else unit, ylabel=f"return, mean of {window} episodes")
        if axis == "steps":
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
    grid = np.linspace(max(x[0] for x, _ in group), max(x[-1] for x, _ in group), _POINTS)
    values = np.array([np.interp(grid, x, y, right=np.nan) for x, y in group])
    name = textwrap.fill(label + (f" ({len(group)} seeds)" if len(group) > 1 else ""), 50)
    panel.plot(grid, np.nanmean(values, 0), color=colour, label=name, marker="o" if grid[0] == grid[-1] else "")
    if len(group) > 1:
        panel.fill_between(grid, np.nanmin(values, 0), np.nanmax(values, 0), color=colour, alpha=0.2, linewidth=0)
