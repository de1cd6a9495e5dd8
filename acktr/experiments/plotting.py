"""Drawing learning curves: a panel for each environment, and a mean and a band for each group of seeds."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from acktr.errors import InputError
from acktr.experiments.comparison import confidence_interval
from acktr.experiments.curves import FAILED, Curve, state_of
from acktr.experiments.finding import Run
from acktr.storage.archive import atomic_file

FORMATS = (".png", ".svg", ".pdf")
EPISODE_WINDOW = 50
_POINTS = 400
_COLUMNS = 3
_MOST_PANELS = 120
_STYLES = ("-", "--", "-.")  # for when the ten colours are used up
_TOGETHER = 0.97  # a run of which the mean covers this share is not drawn on alone
_BANDS: dict[str, tuple[str, Callable[[np.ndarray], tuple[Any, Any]]]] = {
    "range": ("lowest to highest seed", lambda values: (values.min(0), values.max(0))),
    "std": ("± one standard deviation", lambda v: (v.mean(0) - v.std(0, ddof=1), v.mean(0) + v.std(0, ddof=1))),
    "ci": ("95% interval of the mean", confidence_interval),
}


class Line(NamedTuple):
    """One run. Those with the same environment and label are seeds."""

    env: str
    label: str
    x: np.ndarray
    y: np.ndarray


def check_plot_name(out: Path) -> None:
    if out.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {out}. End the name with {', '.join(FORMATS)}.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give the plot a file name.")


def window_of(curve: Curve, window: int | None) -> int:
    return window or (EPISODE_WINDOW if curve.of_episodes else 1)


def label_of(run: Run) -> str:
    """A failed run is drawn apart, since it would end its group's mean where it failed."""
    return f"{run.label}, {FAILED}" if state_of(run) == FAILED else run.label


def plot_curves(
    curves: Sequence[Curve], out: Path, axis: str = "steps", window: int | None = None, band: str = "range"
) -> Figure:
    if axis == "time" and (untimed := [curve.run.folder for curve in curves if np.isnan(curve.seconds[-1])]):
        raise InputError(f"{untimed[0]} has no monitor file, which is where the times are. Leave out --x time.")
    longest = max(curve.seconds[-1] for curve in curves)
    units = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    unit, size = ("steps", 1) if axis == "steps" else units
    first, window = curves[0], window_of(curves[0], window)
    lines = [
        Line(c.run.env, label_of(c.run), c.steps if axis == "steps" else c.seconds / size, c.smoothed(window))
        for c in sorted(curves, key=lambda curve: (curve.run.env, curve.run.label))
    ]
    smoothing = f", mean of {window} {'episodes' if first.of_episodes else 'rows'}" if window > 1 else ""
    return plot_lines(lines, out, unit, first.column + smoothing, band=band)


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})  # names are text, whatever signs they have
def plot_lines(
    lines: Sequence[Line],
    out: Path,
    x_label: str,
    y_label: str,
    levels: Mapping[str, float] | None = None,
    level_label: str = "",
    band: str = "range",
) -> Figure:
    """`levels` are scores to mark, by environment."""
    panels: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        panels[line.env][line.label].append(line)
    if len(panels) > _MOST_PANELS:
        raise InputError(f"These runs have {len(panels)} environments, and a plot takes {_MOST_PANELS}. Name fewer.")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(line.label for line in lines))}
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    legend_lines = max(sum(len(textwrap.wrap(label, 40)) for label in groups) for groups in panels.values())
    figure = Figure(figsize=(5.2 * columns, (4.1 + 0.17 * legend_lines) * rows), dpi=130, layout="constrained")
    for index, (env, groups) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(rows, columns, index)
        shown = [_draw_group(panel, group, numbers[label], band) for label, group in groups.items()]
        if levels and env in levels:
            shown.append(panel.axhline(levels[env], color="0.4", linestyle="--", linewidth=1, label=level_label))
        panel.set(title=_printable(env), xlabel=x_label, ylabel=_printable(y_label))
        _finish(panel, shown, f"band: {_BANDS[band][0]}" if panel.collections else None)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower())
    return figure


def _draw_group(panel: Axes, group: list[Line], number: int, band: str) -> Artist:
    """The mean goes as far as all seeds do, since it would jump where one drops out. Beyond, each is drawn alone."""
    colour, style = f"C{number % 10}", _STYLES[number // 10 % len(_STYLES)]
    start, end = max(line.x[0] for line in group), min(line.x[-1] for line in group)
    grid = _grid(group, start, end)
    values = np.array([np.interp(grid, line.x, line.y) for line in group])
    name = textwrap.fill(_printable(group[0].label) + (f" ({len(group)} seeds)" if len(group) > 1 else ""), 50)
    (mean,) = panel.plot(grid, values.mean(0), style, color=colour, label=name, marker="o" * (len(grid) == 1))
    if len(group) > 1 and band in _BANDS and len(grid):
        panel.fill_between(grid, *_BANDS[band][1](values), color=colour, alpha=0.2, linewidth=0)
    for line in group:
        if end < _TOGETHER * line.x[-1] or start > end:
            alone = _grid([line], end if start <= end else line.x[0], line.x[-1])
            dot = "." * (len(alone) == 1)
            panel.plot(alone, np.interp(alone, line.x, line.y), ":", color=colour, linewidth=0.8, marker=dot)
    return mean


def _grid(group: Sequence[Line], start: float, end: float) -> np.ndarray:
    """Return where to draw between `start` and `end`: at the lines' own points if they are few."""
    if start > end:
        return np.empty(0)
    if max(len(line.x) for line in group) <= _POINTS:
        own = np.unique(np.clip(np.concatenate([line.x for line in group]), start, end))
        if len(own) <= _POINTS:
            return own
    return np.unique(np.linspace(start, end, _POINTS))


def _finish(panel: Axes, shown: list[Artist], title: str | None) -> None:
    if panel.get_xlabel() == "steps":
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
    options: dict[str, Any] = {"fontsize": "small", "title_fontsize": "small", "alignment": "left", "frameon": False}
    blank = [" "] * len(shown)  # given as labels, those that start with an underscore could be dropped
    legend = panel.legend(shown, blank, title=title, loc="upper left", bbox_to_anchor=(0, -0.2), **options)
    for text, artist in zip(legend.get_texts(), shown, strict=True):
        text.set_text(artist.get_label())


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
