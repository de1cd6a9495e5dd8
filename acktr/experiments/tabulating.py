"""A comparison as text, Markdown, CSV or JSON."""

import csv
import io
import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict, astuple

from acktr.experiments.comparison import Comparison, Group, LeftOut
from acktr.experiments.configs import as_typed
from acktr.experiments.finding import describe

Rows = list[list[str]]


def as_text(comparison: Comparison) -> str:
    def aligned(rows: Rows) -> str:
        rows = [[" ".join(cell.split()) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)

    return "\n".join([*map(aligned, _tables(comparison)), "".join(f"{note}\n" for note in comparison.notes)])


def as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))

    def table(rows: Rows) -> str:
        lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
        return "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in lines)

    return "\n".join([*map(table, _tables(comparison)), "".join(f"- {escaped(note)}\n" for note in comparison.notes)])


def as_csv(comparison: Comparison) -> str:
    """A row for each group, with a column for each setting that differs."""

    def cell(value: object) -> object:
        if isinstance(value, list | dict):
            return json.dumps(value)
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    groups, text = comparison.groups, io.StringIO()
    names = list(dict.fromkeys(name for group in groups for name in group.settings))
    overall = ["iqm", "iqm_low", "iqm_high"] * any(group.overall for group in groups)
    left_out = ["left_out"] * any(group.left_out for group in groups)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, ["env", *names, "seeds", "scores", "mean", "low", "high", *overall, *left_out]))
    for group in groups:
        figures = [group.seeds, group.scores, group.mean, group.low, group.high]
        figures += astuple(group.overall) if group.overall else [None] * len(overall)
        figures += ["; ".join(map(_reason, group.left_out))] * len(left_out)
        settings = {name: as_typed(name, v) if isinstance(v, str) else v for name, v in group.settings.items()}
        writer.writerow(map(cell, [group.env, *map(settings.get, names), *figures]))
    return text.getvalue()


def as_json(comparison: Comparison) -> str:
    return json.dumps([asdict(group) for group in comparison.groups], indent=1) + "\n"


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "json": as_json,
}


def _tables(comparison: Comparison) -> list[Rows]:
    groups = comparison.groups
    largest: dict[str, float] = {}
    for group in groups:
        largest[group.env] = max(largest.get(group.env, 0), *map(abs, group.scores))
    header = ["Task", "Settings", "Steps", "Mean", "95% interval", "Seed: score"]
    tables = [[header, *(_row(group, largest[group.env]) for group in groups)]]
    tables[0] += [
        [env, describe(settings) or "-", "-", "-", "-", "; ".join(map(_reason, runs))]
        for env, settings, runs in comparison.unscored
    ]
    if overall := {describe(group.settings) or "-": group.overall for group in groups if group.overall}:
        size = max(abs(each.iqm) for each in overall.values())
        rows = [[name, _figure(o.iqm, size), _interval(o.low, o.high, size)] for name, o in overall.items()]
        tables.append([["Settings", "Interquartile mean", "95% interval"], *rows])
    return tables


def _row(group: Group, size: float) -> list[str]:
    each = (
        _figure(score, size) if seed is None else f"{seed}: {_figure(score, size)}"
        for seed, score in zip(group.seeds, group.scores, strict=True)
    )
    return [
        group.env,
        describe(group.settings) or "-",
        " to ".join(f"{steps:,}" for steps in sorted({min(group.steps), max(group.steps)})),
        _figure(group.mean, size),
        _interval(group.low, group.high, size),
        "; ".join([*each, *map(_reason, group.left_out)]),
    ]


def _reason(run: LeftOut) -> str:
    return run.reason if run.seed is None else f"{run.seed}: {run.reason}"


def _interval(low: float | None, high: float | None, size: float) -> str:
    return "-" if low is None or high is None else f"{_figure(low, size)} to {_figure(high, size)}"


def _figure(value: float, size: float) -> str:
    """Return it with the decimals that give a number of that `size` three digits."""
    return f"{value:z,.{max(0, 2 - math.floor(math.log10(size or 1)))}f}"
