"""K-FAC against Keras's AdamW and Muon: the steps and seconds to the best held-out loss that tuned AdamW reaches.

Each optimiser gets the same number of tries on one seed, and its best settings then run on three others. The searches
take most of the time, so what they found is kept in docs/results/optimizer.toml, and `--tune` runs them again.
"""

import argparse
import itertools
import math
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from acktr.cli.startup import load_tensorflow

TUNING_SEED, SEEDS = 100, (0, 1, 2)
TRIES = {"autoencoder": 16, "resnet": 8, "transformer": 8, "lstm": 11}  # until no rival's best is at its tries' edge
TUNED = Path(__file__).parents[1] / "docs" / "results" / "optimizer.toml"
# For each setting, where its grid is centred, and the ratio of neighbouring values.
GRIDS = {
    "adamw": {"learning_rate": (0.01, 2.5), "weight_decay": (0.05, 5)},
    "muon": {"learning_rate": (0.01, 2.5), "weight_decay": (0.05, 5)},
    "kfac": {
        "damping": (0.01, 3),
        "norm_constraint": (0.001, 2.5),
        "weight_decay": (0.01, 3),
        "output_damping": (0.01, 3),
    },
}
OUTPUT_DAMPED = (-2, 1, 1, 2)  # a point of K-FAC's grid, whose centre is its defaults
ONLY_A_RATE = {"learning_rate": 0.1}  # which K-FAC's tries have too
Point = tuple[int, ...]
Rank = tuple[float, float]


def settings_at(name: str, point: Point) -> dict[str, float]:
    pairs = zip(GRIDS[name].items(), point, strict=True)
    chosen = {key: centre * ratio**index for (key, (centre, ratio)), index in pairs}
    if name == "kfac":  # the first axis scales all that is in the units of the loss. The last two begin at "off".
        scale = chosen["damping"] / GRIDS[name]["damping"][0]
        chosen["norm_constraint"] *= scale
        chosen["weight_decay"] *= bool(point[2])
        chosen["output_damping"] *= scale * bool(point[3])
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


def tuned(name: str, task: Any, tries: int, adamw: dict[str, float] | None) -> dict[str, float]:
    """AdamW is ranked by its lowest loss, and the others by their steps to that, and then by theirs."""
    from common.optimizer_race import race

    def rank(settings: dict[str, float], fewest: float) -> Rank:
        curve = race(task, name, settings, TUNING_SEED, int(min(fewest, task.steps)), target)
        return curve.reaching(target)[0], curve.lowest

    target = 0.0 if name == "adamw" or adamw is None else race(task, "adamw", adamw, TUNING_SEED, task.steps).lowest
    # K-FAC's defaults are also tried divided by the number of outputs that the loss averages.
    divided = (-round(math.log(task.data()[0][1][0].size, GRIDS["kfac"]["damping"][1])), 0, 0, 0)
    search = Search(name, rank, [divided, OUTPUT_DAMPED] if name == "kfac" else [])
    for _ in range(tries):
        search.try_another()
    return settings_at(name, search.best)


def cell(values: Any, digits: int) -> str:
    *each, mean = (f"{x:,.{digits}f}" if math.isfinite(x) else "–" for x in [*values, np.mean(values)])
    return f"{'; '.join(each)}: **{mean}**"


def report(title: str, task: Any, chosen: dict[str, dict[str, float]]) -> None:
    from common.optimizer_race import race

    targets: dict[int, float] = {}
    for name, settings in [*chosen.items(), ("kfac", ONLY_A_RATE)]:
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
    parser.add_argument("--tasks", nargs="+", choices=TRIES, default=list(TRIES))
    parser.add_argument("--tune", nargs="+", choices=GRIDS, default=[], help="search these optimisers' settings anew")
    arguments = parser.parse_args()
    load_tensorflow()
    from common.optimizer_tasks import TASKS

    names = ("Model", "Optimiser", "Settings", "Lowest loss", "Steps", "Seconds", "Of which tracing", "ms a step")
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")
    found = tomllib.loads(TUNED.read_text("utf-8"))
    for title in arguments.tasks:
        for name in (name for name in GRIDS if name in arguments.tune):
            found[title][name] = tuned(name, TASKS[title], TRIES[title], found[title].get("adamw"))
            TUNED.write_text(tomli_w.dumps(found), "utf-8")
        report(title, TASKS[title], found[title])


if __name__ == "__main__":
    main()
