"""Scoring runs, and gathering the scores of their seeds and of their tasks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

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
from acktr.experiments.intervals import confidence_interval, interquartile_mean
from acktr.experiments.jobs import OUTPUT

SCORED_EPISODES = 100
_NO_VALUE = "no value"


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
