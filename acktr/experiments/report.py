"""A suite's table and curves."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from acktr.experiments.comparison import confidence_interval
from acktr.experiments.plotting import Line, plot_lines
from acktr.experiments.results import EVALUATION_EPISODES, PONG_TARGET, SCORED_GAMES, SUCCESS_EPISODES, WINDOW, Result
from acktr.experiments.suites import Suite, task_of

Groups = dict[tuple[str, str, int], list[Result]]  # by environment, preset and steps


def table(suite: Suite, results: Sequence[Result], failed: Sequence[tuple[str, str, int]] = ()) -> str:
    """Return Markdown: a row for each environment, preset and length of run, and then what the figures mean.

    `failed` has the environment, the preset and the seed of each run that ended in an error.
    """
    groups = _grouped(suite, results)
    names = ["Task", "Preset", "Steps", "Seed: score", "Mean", "95% interval", *(p.name for p in suite.published)]
    lost: dict[tuple[str, str], list[str]] = {}
    for env, preset, seed in failed:
        lost.setdefault((env, preset), []).append(f"{seed}: failed")
    rows = [names, ["---"] * len(names), *(_row(suite, group, lost.pop(key[:2], [])) for key, group in groups.items())]
    rows += [[*key, "–", "; ".join(seeds), *["–"] * (len(names) - 4)] for key, seeds in lost.items()]
    notes = _notes(suite, groups) + ["**Failed runs** are in no mean or ratio, so those may flatter."] * bool(failed)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" + "".join(f"- {note}\n" for note in notes)


def draw(suite: Suite, results: Sequence[Result], out: Path) -> bool:
    """Draw the training curves, and return whether there were any."""
    lines = [Line(result.env, _label(suite, result), *np.transpose(result.curve)) for result in results if result.curve]
    reference = suite.published[0]
    scores = {} if suite.by_success else reference.scores
    levels = {line.env: scores[task_of(line.env)] for line in lines if task_of(line.env) in scores}
    if lines:
        label = reference.name if reference.own_steps else f"{reference.name} at {_millions(suite.steps)}"
        plot_lines(lines, out, "steps", f"training return, mean of {WINDOW} episodes", levels, label)
    return bool(lines)


def _label(suite: Suite, result: Result) -> str:
    """A run beyond the budget has other schedules, so it is not one more seed."""
    return result.preset + f" for {_millions(result.steps)}" * (result.steps > suite.budget(result.env))


def _grouped(suite: Suite, results: Sequence[Result]) -> Groups:
    envs = list(dict.fromkeys([*suite.envs, *(result.env for result in results)]))
    groups: Groups = {}
    for result in sorted(results, key=lambda r: (envs.index(r.env), suite.presets.index(r.preset), -r.steps, r.seed)):
        groups.setdefault((result.env, result.preset, result.steps), []).append(result)
    return groups


def _scores(group: list[Result]) -> list[float]:
    return [result.score for result in group if result.score is not None]


def _row(suite: Suite, group: list[Result], failed: list[str]) -> list[str]:
    """A published figure stands only beside runs of its own steps, unless its source says that it had others."""
    scores, first = _scores(group), group[0]
    interval = " to ".join(map(score_text, confidence_interval(scores))) if len(scores) > 1 else "–"
    return [
        first.env,
        first.preset,
        _millions(first.steps),
        "; ".join([*(f"{result.seed}: {score_text(result.score)}" for result in group), *failed]),
        f"**{score_text(float(np.mean(scores)))}**" if scores else "–",
        interval,
        *(score_text(suite.published_scores(p, first.steps).get(task_of(first.env))) for p in suite.published),
    ]


def _notes(suite: Suite, groups: Groups) -> list[str]:
    results = [result for group in groups.values() for result in group]
    simulator = "EnvPool" if suite.name == "dmc" else "Gymnasium"
    notes = [
        f"A score is the mean of the last {SCORED_GAMES} whole training games."
        if suite.family == "atari"
        else f"A score is the final policy's mean over {EVALUATION_EPISODES} deterministic episodes on {simulator}."
    ]
    if suite.by_success:
        notes = [f"A score is the per cent of {SUCCESS_EPISODES} deterministic episodes that end in success."]
    notes[0] += " The interval is Student's t over the seeds."
    if suite.action_repeat > 1:
        notes.append(
            f"A step is one action, taken {suite.action_repeat} times. The sources count each of those as a step."
        )
    budget = "each task has a budget of its own." if suite.budgets else f"the budget is {_millions(suite.steps)} steps."
    if not suite.published[0].own_steps:
        longer = "".join(f" or {_millions(int(steps))}" for steps in suite.published[0].longer)
        budget += f" The published figures had just that{longer}, so they are left out beside runs of another length."
    if any(result.steps < suite.budget(result.env) for result in results):
        notes.append(f"**Cut short:** {budget}")
    if any(result.steps > suite.budget(result.env) for result in results):
        notes.append(f"**Run longer:** {budget}")
    for task, variant in suite.variants.items():
        if any(result.env == task for result in results):
            keywords = ", ".join(f"`{key}={value!r}`" for key, value in variant.env_kwargs.items())
            notes.append(f"{task} is {variant.env} with {keywords}, as the published runs had it. The ratios use it.")
    for (env, preset), runs in itertools.groupby(results, lambda result: (result.env, result.preset)):
        if task_of(env) == "Pong":
            each = (f"{r.seed}: {_millions(r.steps_to_target) if r.steps_to_target else 'not reached'}" for r in runs)
            notes.append(
                f"Steps until {WINDOW} games of Pong averaged +{PONG_TARGET} with {preset}, by seed: {'; '.join(each)}."
            )
    summary = _mean_notes(suite, groups) if suite.same_scale else _ratio_note(suite, groups)
    return [*notes, *summary, *(f"{p.name}: {p.source}." for p in suite.published)]


def _mean_notes(suite: Suite, groups: Groups) -> list[str]:
    """Return the mean over the suite's own tasks, for each preset and length of run that has all of them."""
    notes = []
    for preset, steps in dict.fromkeys(key[1:] for key in groups):
        scores = [_scores(groups.get((env, preset, steps), [])) for env in suite.envs]
        if all(scores):
            theirs = "".join(
                f"; {p.name} {score_text(float(np.mean([found[task_of(env)] for env in suite.envs])))}"
                for p in suite.published
                if (found := suite.published_scores(p, steps))
            )
            ours = score_text(float(np.mean([np.mean(each) for each in scores])))
            notes.append(f"Mean of the {len(scores)} tasks at {_millions(steps)}: {preset} **{ours}**{theirs}.")
    return notes


def _ratio_note(suite: Suite, groups: Groups) -> list[str]:
    """Ratios mean something only among positive scores after the same steps."""
    reference, replaced = suite.published[0], {variant.env for variant in suite.variants.values()}
    if reference.own_steps:
        return []
    pairs = [
        (np.mean(_scores(group) or [0]), reference.scores.get(task_of(env), 0), steps)
        for (env, preset, steps), group in groups.items()
        if preset == suite.presets[0] and task_of(env) in reference.scores and env not in replaced
    ]
    if len(pairs) < 2 or not all(ours > 0 and theirs > 0 and steps == suite.steps for ours, theirs, steps in pairs):
        return []
    ratios = [ours / theirs for ours, theirs, _ in pairs]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    return [f"Mean ÷ {reference.name}: {each}. Their geometric mean is **{stats.gmean(ratios):.2f}**."]


def score_text(score: float | None) -> str:
    return "–" if score is None else f"{score:,.{int(abs(score) < 100)}f}".replace("-", "−")


def _millions(steps: int) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 100_000 else f"{steps:,}"
