"""K-FAC against Keras's AdamW and Muon: the steps and seconds to the best held-out loss that tuned AdamW reaches.

Each optimiser gets the same number of tries on one seed, and its best settings then run on three others.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from acktr.cli.startup import load_tensorflow

TUNING_SEED, SEEDS = 100, (0, 1, 2)
TASK_NAMES = ("autoencoder", "resnet", "transformer", "lstm")
# For each setting, where its grid is centred, and the ratio of neighbouring values.
GRIDS = {
    "adamw": {"learning_rate": (0.01, 2.5), "weight_decay": (0.05, 5)},
    "muon": {"learning_rate": (0.01, 2.5), "weight_decay": (0.05, 5)},
    "kfac": {"damping": (0.01, 3), "norm_constraint": (0.001, 2.5), "output_damping": (0.01, 3)},
}
OUTPUT_DAMPED = (-2, 1, 2)  # a point of K-FAC's grid, whose centre is its defaults
ONLY_A_RATE = {"learning_rate": 0.1}  # which K-FAC's tries have too
Point = tuple[int, ...]
Rank = tuple[float, float]


def settings_at(name: str, point: Point) -> dict[str, float]:
    pairs = zip(GRIDS[name].items(), point, strict=True)
    chosen = {key: centre * ratio**index for (key, (centre, ratio)), index in pairs}
    if name == "kfac":  # all are in the units of the loss, so the first axis scales all. The third begins at "off".
        scale = chosen["damping"] / GRIDS[name]["damping"][0]
        chosen["norm_constraint"] *= scale
        chosen["output_damping"] *= scale * bool(point[2])
    return ONLY_A_RATE | {key: float(f"{value:.2g}") for key, value in chosen.items()}


class Search:
    """Tries `starts` and the grid's centre, then always a neighbour of the best point, those along one axis first."""

    def __init__(
        self, name: str, rank: Callable[[dict[str, float], float], Rank], starts: Sequence[Point] = ()
    ) -> None:
        self._name, self._rank = name, rank
        self.ranks: dict[Point, Rank] = {}
        self.best: Point = (0,) * len(GRIDS[name])
        self._starts = [*starts, self.best]

    @property
    def is_at_edge(self) -> bool:
        """A setting that is off has no lower value to try."""
        values = map(settings_at(self._name, self.best).get, GRIDS[self._name])
        axes = zip(self.best, zip(*self.ranks, strict=True), values, strict=True)
        return any(index == max(tried) or (index == min(tried) and value) for index, tried, value in axes)

    def try_another(self) -> None:
        size = len(self.best)
        moves = [sign * axis for axis in np.eye(size, dtype=int) for sign in (-1, 1)]
        moves += [np.pad(move, (0, size - 2)) for move in itertools.product((-1, 1, -2, 2), repeat=2)]
        points = [*self._starts, *(tuple((move + self.best).tolist()) for move in moves)]
        point = next(point for point in points if point not in self.ranks and min(point[2:], default=0) >= 0)
        settings = settings_at(self._name, point)
        self.ranks[point] = self._rank(settings, self.ranks.get(self.best, (math.inf,))[0])
        self.best = min(self.ranks, key=self.ranks.__getitem__)
        print(f"  tried {self._name} {settings}: {self.ranks[point]}", flush=True)


def tuned(task: Any, tries: int) -> dict[str, dict[str, float]]:
    """AdamW is ranked by its lowest loss, and the others by their steps to that, and then by theirs.

    While any best setting lies at the edge of its grid, all get another try.
    """
    from common.optimizer_race import race

    lowest = []

    def rank_adam(settings: dict[str, float], _: float) -> Rank:
        lowest.append(race(task, "adamw", settings, TUNING_SEED, task.steps).lowest)
        return 0, lowest[-1]

    def rank(name: str, settings: dict[str, float], fewest: float) -> Rank:
        curve = race(task, name, settings, TUNING_SEED, int(min(fewest, task.steps)), target)
        return curve.reaching(target)[0], curve.lowest

    searches = {"adamw": Search("adamw", rank_adam)}
    for _ in range(tries):
        searches["adamw"].try_another()
    target = min(lowest)  # fixed from here on, so that ranks stay comparable
    # K-FAC's defaults are also tried divided by the number of outputs that the loss averages.
    divided = (-round(math.log(task.data()[0][1][0].size, GRIDS["kfac"]["damping"][1])), 0, 0)
    searches["muon"] = Search("muon", functools.partial(rank, "muon"))
    searches["kfac"] = Search("kfac", functools.partial(rank, "kfac"), [divided, OUTPUT_DAMPED])
    while True:
        for search in searches.values():
            while len(search.ranks) < tries:
                search.try_another()
        if not any(search.is_at_edge for search in searches.values()):
            print(f"  Each optimiser had {tries} tries.")
            return {name: settings_at(name, search.best) for name, search in searches.items()}
        tries += 1


def cell(values: Any, digits: int) -> str:
    *each, mean = (f"{x:,.{digits}f}" if math.isfinite(x) else "–" for x in [*values, np.mean(values)])
    return f"{'; '.join(each)}: **{mean}**"


def report(title: str, task: Any, tries: int) -> None:
    from common.optimizer_race import race

    targets: dict[int, float] = {}
    for name, settings in [*tuned(task, tries).items(), ("kfac", ONLY_A_RATE)]:
        # With only a rate it runs to the end, to show whether it diverges.
        at_least = task.steps * (settings is ONLY_A_RATE)
        curves = [race(task, name, settings, seed, task.steps, targets.get(seed, 0), at_least) for seed in SEEDS]
        targets = targets or {seed: curve.lowest for seed, curve in zip(SEEDS, curves, strict=True)}
        steps, seconds = np.transpose([curve.reaching(targets[s]) for s, curve in zip(SEEDS, curves, strict=True)])
        cost = np.mean([(curve.seconds[-1] - curve.start_up) / curve.steps[-1] for curve in curves])
        cells = [title, name, ", ".join(f"{value:g}" for value in settings.values())]
        cells += [cell([curve.lowest for curve in curves], 3), cell(steps, 0), cell(seconds, 1)]
        cells += [f"{np.mean([curve.start_up for curve in curves]):.1f}", f"{1000 * cost:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    last, skipped = cell([curve.losses[-1] for curve in curves], 3), sum(curve.skipped for curve in curves)
    print(f"  With only a rate, the last losses are {last}, and {skipped} steps were skipped.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASK_NAMES, default=TASK_NAMES)
    parser.add_argument("--tries", type=int, default=8, help="the fewest for each optimiser")
    arguments = parser.parse_args()
    load_tensorflow()
    from common.optimizer_tasks import TASKS

    names = ("Model", "Optimiser", "Settings", "Lowest loss", "Steps", "Seconds", "Of which tracing", "ms a step")
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    for title in arguments.tasks:
        report(title, TASKS[title], arguments.tries)


if __name__ == "__main__":
    main()
