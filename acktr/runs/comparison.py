"""Scoring runs, and gathering the scores of their seeds and of their tasks."""

import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from acktr.runs.curves import EVALUATION, RETURN, Curve, columns_of, last_step, read_curves
from acktr.runs.finding import Run, describe
from acktr.runs.intervals import confidence_interval, interquartile_mean

SCORED_EPISODES = 100
UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Overall:
    """The interquartile mean of one choice of settings over several tasks, with its interval."""

    iqm: float
    low: float | None
    high: float | None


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


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    notes: list[str]  # what the figures mean


def compare(runs: Sequence[Run], column: str | None, window: int | None, frame_skip: int | None = None) -> Comparison:
    """A score is the mean of a column's last `window` values: by default 100 episodes, or one row of another log."""
    evaluated = [EVALUATION in columns_of(run) for run in runs]
    curves = read_curves(runs, column or (EVALUATION if all(evaluated) else RETURN), frame_skip)
    window = window or (SCORED_EPISODES if curves[0].of_episodes else 1)
    groups = _groups(curves, window)
    notes = [f"A score is {_meaning(curves[0], window)}. The interval is Student's t over the seeds."]
    if column is None and any(evaluated) and not all(evaluated):
        notes.append("Only some runs were evaluated while they trained. --y eval compares those.")
    if any(UNFINISHED in group.settings for group in groups):
        notes.append("Runs that have not reached their steps stand apart, as unfinished.")
    groups, overall_notes = _with_overall(groups)
    return Comparison(groups, notes + overall_notes)


def _meaning(curve: Curve, window: int) -> str:
    if curve.of_episodes:
        return f"the mean {curve.column} of the last {window} training episodes"
    if curve.column == EVALUATION and window == 1:
        return "the mean return in the last evaluation"
    return f"the last {curve.column}" if window == 1 else f"the mean of the last {window} values of {curve.column}"


def _groups(curves: Sequence[Curve], window: int) -> list[Group]:
    members = defaultdict(list)
    for curve in curves:
        run, reached = curve.run, last_step(curve.run)
        unfinished = reached is not None and reached < run.config.get("steps", 0)
        settings = run.distinction | ({UNFINISHED: True} if unfinished else {})
        members[run.env, _key(settings)].append((curve, settings, reached or int(curve.steps[-1])))
    groups = [_group(seeds, window) for seeds in members.values()]
    return sorted(groups, key=lambda group: (group.env, [_order(*item) for item in group.settings.items()]))


def _group(members: list[tuple[Curve, dict[str, Any], int]], window: int) -> Group:
    curves, settings, steps = zip(*sorted(members, key=lambda member: member[0].run.seed or 0), strict=True)
    scores, seeds = [float(curve.values[-window:].mean()) for curve in curves], [curve.run.seed for curve in curves]
    known = [seed for seed in seeds if seed is not None]
    if len(set(known)) < len(known):
        where = f"{curves[0].run.env} {describe(settings[0])}".strip()
        warnings.warn(f"{where} has a seed twice, which makes its interval too narrow.", stacklevel=1)
    low, high = map(float, confidence_interval(scores)) if len(scores) > 1 else (None, None)
    return Group(
        env=curves[0].run.env,
        settings=settings[0],
        seeds=seeds,
        scores=scores,
        mean=float(np.mean(scores)),
        low=low,
        high=high,
        steps=list(steps),
        runs=[str(curve.run.folder) for curve in curves],
        column=curves[0].column,
    )


def _key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def _order(name: str, value: Any) -> tuple[str, list[tuple[float, str]]]:
    items = value if isinstance(value, list) else [value]
    return name, [(item, "") if isinstance(item, int | float) else (0, str(item)) for item in items]


def _with_overall(groups: list[Group]) -> tuple[list[Group], list[str]]:
    """Add the interquartile mean for each choice of settings that has been run on all the tasks of the widest."""
    choices: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for group in groups:
        if UNFINISHED not in group.settings:
            choices[_key(group.settings)][group.env] = np.array(group.scores)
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
