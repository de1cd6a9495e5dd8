"""Comparing runs: their scores, the means and intervals over seeds and tasks, and the table in each format."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from acktr.experiments.configs import as_typed
from acktr.experiments.curves import (
    EVALUATION,
    FAILED,
    RETURN,
    UNFINISHED,
    Curve,
    columns_of,
    last_step,
    read_curves,
    state_of,
)
from acktr.experiments.finding import Run, describe
from acktr.experiments.jobs import OUTPUT

SCORED_EPISODES = 100
_NO_VALUE = "no value"
_RESAMPLES = 5000
Rows = list[list[str]]


@dataclass(frozen=True)
class Overall:
    """The interquartile mean of one choice of settings over several tasks, with its interval."""

    iqm: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class LeftOut:
    """A run that is not in the mean of its settings."""

    seed: int | None
    reason: str  # "failed", "unfinished" or "no value"
    run: str


@dataclass(frozen=True, kw_only=True)
class Group:
    """The seeds of one environment under one choice of settings. The lists have an item for each run."""

    env: str
    settings: dict[str, Any]  # those in which the compared runs differ
    seeds: list[int | None]
    scores: list[float]
    mean: float
    low: float | None  # None with one seed
    high: float | None
    steps: list[int]
    runs: list[str]
    column: str
    overall: Overall | None = None
    left_out: list[LeftOut] = field(default_factory=list)  # the other seeds of these settings


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    notes: list[str]  # what the figures mean
    unscored: list[tuple[str, dict[str, Any], list[LeftOut]]]  # the environments and settings with no finished run


def compare(runs: Sequence[Run], column: str | None, window: int | None, frame_skip: int | None = None) -> Comparison:
    """A score is the mean of a column's last `window` values: by default 100 episodes, or one row of another log."""
    evaluated = [EVALUATION in columns for run in runs if (columns := columns_of(run))]
    curves = read_curves(runs, column or (EVALUATION if all(evaluated) else RETURN), frame_skip)
    window = window or (SCORED_EPISODES if curves[0].of_episodes else 1)
    states = {run.folder: state_of(run) for run in runs}
    groups, left_out = _groups(curves, window, states), _left_out(runs, curves, states)
    groups = [replace(g, left_out=left_out.pop((g.env, _key(g.settings)), ({}, []))[1]) for g in groups]
    notes = [f"A score is {_meaning(curves[0], window)}. The interval is Student's t over the seeds."]
    if column is None and any(evaluated) and not all(evaluated):
        notes.append("Only some runs were evaluated while they trained. --y eval compares those.")
    if any(UNFINISHED in group.settings for group in groups):
        notes.append("Runs that lack some of their steps or their last evaluation stand apart, as unfinished.")
    if any(len(_by_seed(group.seeds, group.scores)) < len(group.seeds) for group in groups):
        notes.append("Runs with the same seed count as one, with the mean of their scores.")
    if failed := [str(folder) for folder, state in states.items() if state == FAILED]:
        notes.append(
            f"The means leave out {len(failed)} failed run(s), and may flatter. See {OUTPUT} in {', '.join(failed)}."
        )
    groups, overall_notes = _with_overall(groups)
    return Comparison(groups, notes + overall_notes, [(env, *each) for (env, _), each in left_out.items()])


def _left_out(
    runs: Sequence[Run], curves: Sequence[Curve], states: Mapping[Path, str | None]
) -> dict[tuple[str, str], tuple[dict[str, Any], list[LeftOut]]]:
    """Return the settings and the runs that are not in their mean, by environment and key."""
    scored, found = {curve.run.folder for curve in curves}, dict[tuple[str, str], Any]()
    for run in sorted(runs, key=lambda run: run.seed or 0):
        if reason := states[run.folder] or (run.folder not in scored and _NO_VALUE):
            _, members = found.setdefault((run.env, _key(run.distinction)), (run.distinction, []))
            members.append(LeftOut(run.seed, reason, str(run.folder)))
    return found


def _meaning(curve: Curve, window: int) -> str:
    if curve.of_episodes:
        return f"the mean {curve.column} of the last {window} training episodes"
    if curve.column == EVALUATION and window == 1:
        return "the mean return in the last evaluation"
    return f"the last {curve.column}" if window == 1 else f"the mean of the last {window} values of {curve.column}"


def _groups(curves: Sequence[Curve], window: int, states: Mapping[Path, str | None]) -> list[Group]:
    members = defaultdict(list)
    for curve in curves:
        run, reached = curve.run, last_step(curve.run)
        settings = run.distinction | ({UNFINISHED: True} if states[run.folder] else {})
        members[run.env, _key(settings)].append((curve, settings, reached or int(curve.steps[-1])))
    groups = [_group(seeds, window) for seeds in members.values()]
    return sorted(groups, key=lambda group: (group.env, [_order(*item) for item in group.settings.items()]))


def _group(members: list[tuple[Curve, dict[str, Any], int]], window: int) -> Group:
    curves, settings, steps = zip(*sorted(members, key=lambda member: member[0].run.seed or 0), strict=True)
    scores, seeds = [float(curve.values[-window:].mean()) for curve in curves], [curve.run.seed for curve in curves]
    samples = _by_seed(seeds, scores)
    low, high = map(float, confidence_interval(samples)) if len(samples) > 1 else (None, None)
    return Group(
        env=curves[0].run.env,
        settings=settings[0],
        seeds=seeds,
        scores=scores,
        mean=float(np.mean(samples)),
        low=low,
        high=high,
        steps=list(steps),
        runs=[str(curve.run.folder) for curve in curves],
        column=curves[0].column,
    )


def _by_seed(seeds: Sequence[int | None], scores: Sequence[float]) -> list[float]:
    """Return one score for each seed: runs that share a seed are not independent, so they count as one."""
    shared = defaultdict(list)
    for index, (seed, score) in enumerate(zip(seeds, scores, strict=True)):
        shared[f"run {index}" if seed is None else seed].append(score)
    return [float(np.mean(each)) for each in shared.values()]


def _key(settings: dict[str, Any]) -> str:
    return describe(dict(sorted(settings.items())))


def _order(name: str, value: Any) -> tuple[str, list[tuple[float, str]]]:
    items = value if isinstance(value, list) else [value]
    return name, [(item, "") if isinstance(item, int | float) else (0, str(item)) for item in items]


def _with_overall(groups: list[Group]) -> tuple[list[Group], list[str]]:
    """Add the interquartile mean for each choice of settings that has been run on all the tasks of the widest."""
    choices: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for group in groups:
        if UNFINISHED not in group.settings:
            choices[_key(group.settings)][group.env] = np.array(_by_seed(group.seeds, group.scores))
    tasks = max(map(list, choices.values()), key=len, default=[])
    if len(tasks) < 2:
        return groups, []
    whole = {key: [scores[task] for task in tasks] for key, scores in choices.items() if set(tasks) <= set(scores)}
    scale = "The scores are not scaled, since there is only one choice of settings."
    if len(whole) > 1:
        pooled = [np.concatenate(scores) for scores in zip(*whole.values(), strict=True)]
        whole = {
            key: [(own - every.min()) / (np.ptp(every) or 1) for own, every in zip(scores, pooled, strict=True)]
            for key, scores in whole.items()
        }
        scale = "Each task's scores are first scaled, so that its lowest run is 0 and its highest 1."
    overall = {key: Overall(*interquartile_mean(scores)) for key, scores in whole.items()}
    notes = [f"The interquartile mean is over all seeds of {', '.join(tasks)}, with a stratified bootstrap. {scale}"]
    notes += ["Settings that lack one of those tasks have none."] * (len(whole) < len(choices))
    return [replace(g, overall=overall.get(_key(g.settings)) if g.env in tasks else None) for g in groups], notes


def confidence_interval(scores: Any) -> tuple[Any, Any]:
    """Return Student's 95% interval for the mean over the first axis, mean ± t · s / √n."""
    half = stats.t.ppf(0.975, len(scores) - 1) * np.std(scores, axis=0, ddof=1) / np.sqrt(len(scores))
    return np.mean(scores, axis=0) - half, np.mean(scores, axis=0) + half


def interquartile_mean(tasks: Sequence[np.ndarray]) -> tuple[float, float | None, float | None]:
    """Return the mean of the middle half of all tasks' scores, and its 95% interval (Agarwal et al., 2021).

    The interval is a percentile bootstrap that resamples the seeds of each task apart. It needs two seeds of each.
    """

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    if min(map(len, tasks)) < 2:
        return float(statistic(*tasks)), None, None
    drawn = stats.bootstrap(tasks, statistic, n_resamples=_RESAMPLES, batch=500, method="percentile", random_state=0)
    return float(statistic(*tasks)), float(drawn.confidence_interval.low), float(drawn.confidence_interval.high)


def _as_text(comparison: Comparison) -> str:
    def aligned(rows: Rows) -> str:
        rows = [[" ".join(cell.split()) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)

    return "\n".join([*map(aligned, _tables(comparison)), "".join(f"{note}\n" for note in comparison.notes)])


def _as_markdown(comparison: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))

    def table(rows: Rows) -> str:
        lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
        return "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in lines)

    return "\n".join([*map(table, _tables(comparison)), "".join(f"- {escaped(note)}\n" for note in comparison.notes)])


def _as_csv(comparison: Comparison) -> str:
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


def _as_json(comparison: Comparison) -> str:
    return json.dumps([asdict(group) for group in comparison.groups], indent=1) + "\n"


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "text": _as_text,
    "markdown": _as_markdown,
    "csv": _as_csv,
    "json": _as_json,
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
