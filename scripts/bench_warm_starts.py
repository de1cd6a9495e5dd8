"""Starting from an old agent's weights, or from demonstrations, against starting afresh. It prints every seed."""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import acktr
from acktr.callbacks import Callback
from acktr.cli.startup import load_tensorflow

EPISODES = 20
Figures = dict[str, float]


class Scores(Callback):
    """Keeps a run's evaluations by their steps, and stops at one that is `enough`."""

    def __init__(self, enough: float) -> None:
        self.enough = enough
        self.by_steps: dict[int, float] = {}

    def on_evaluation(self, agent: Any, evaluation: Any) -> None:
        self.by_steps[agent.steps] = evaluation.mean_return
        if evaluation.mean_return >= self.enough:
            agent.stop()


def scores(agent: Any, steps: int, enough: float = math.inf) -> dict[int, float]:
    with agent:
        agent.learn(steps, callbacks=(kept := Scores(enough)))
    return kept.by_steps


def first(by_steps: dict[int, float], target: float) -> float:
    return min((steps for steps, score in by_steps.items() if score >= target), default=math.inf)


def save_trained(env: str, seed: int, steps: int, path: Path) -> None:
    with acktr.ACKTR(env, seed=seed) as agent:
        agent.learn(steps).save(path)


def swapped_cartpole() -> gymnasium.Env:
    return gymnasium.wrappers.TransformAction(gymnasium.make("CartPole-v1"), lambda action: 1 - action, None)


def swap(seed: int, path: Path) -> Figures:
    """Return the steps until CartPole with its actions swapped scores 475."""
    steps, watched = 150_000, {"eval_every": 1024, "eval_episodes": 10}
    save_trained("CartPole-v1", seed, steps, path)
    agents = {
        "fresh": acktr.ACKTR(swapped_cartpole, seed=seed, **watched),
        "restart": acktr.ACKTR.load(path, swapped_cartpole, restart=True, **watched),
    }
    return {name: first(scores(agent, steps, 475), 475) for name, agent in agents.items()}


def gravity(seed: int, path: Path) -> Figures:
    """Return scores with g = 12: a fresh agent's, and those of one that was trained with g = 10."""
    steps, heavy = 150_000, {"env_kwargs": {"g": 12.0}, "eval_every": 10_000, "eval_episodes": EPISODES}
    fresh = scores(acktr.ACKTR("Pendulum-v1", seed=seed, **heavy), steps)
    save_trained("Pendulum-v1", seed, steps, path)
    restarted, target = scores(acktr.ACKTR.load(path, restart=True, **heavy), steps), fresh[max(fresh)]
    marks = [min(step for step in fresh if step >= mark) for mark in (10_000, 70_000, steps)]
    curves = {"fresh": fresh, "restart": restarted}
    figures = {f"{name} after {mark:,} steps": curve[mark] for name, curve in curves.items() for mark in marks}
    return figures | {"restart's steps to its own seed's fresh score": first(restarted, target)}


def balance(seen: np.ndarray) -> Any:
    return int(seen @ [0.1, 0.5, 10, 2] > 0)


def swing_up(seen: np.ndarray) -> Any:
    cos, sin, speed = seen
    lacking = 15 * (1 - cos) - speed**2 / 2  # the energy that the top needs
    torque = -10 * math.atan2(sin, cos) - 2 * speed if cos > 0.85 else lacking * speed
    return np.clip([torque], -2, 2).astype(np.float32)


def imitation(env_id: str, expert: Callable[[np.ndarray], Any], seed: int, path: Path) -> Figures:
    """The clone is scored on other episodes than it was shown, and the expert on those same ones."""
    env, seen, actions, returns = gymnasium.make(env_id), [], [], np.zeros(2 * EPISODES)
    for episode in range(2 * EPISODES):
        is_shown, ended = episode >= EPISODES, False
        observation, _ = env.reset(seed=episode + 1000 * (seed + 1) * is_shown)
        while not ended:
            action = expert(observation)
            if is_shown:
                seen.append(observation)
                actions.append(action)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode], ended = returns[episode] + float(reward), terminated or truncated
    with acktr.ACKTR(env_id, seed=seed) as agent:
        cloned = acktr.evaluate(agent.imitate(np.array(seen), np.array(actions)), EPISODES).mean_return
        later = acktr.evaluate(agent.learn(100_000), EPISODES).mean_return
    return {"expert": returns[:EPISODES].mean(), "clone": cloned, "after 100k steps": later}


CASES: dict[str, Callable[[int, Path], Figures]] = {
    "swap": swap,
    "gravity": gravity,
    "imitate-cartpole": partial(imitation, "CartPole-v1", balance),
    "imitate-pendulum": partial(imitation, "Pendulum-v1", swing_up),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    load_tensorflow()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows = [CASES[case](seed, Path(folder) / "old.acktr") for seed in arguments.seeds]
        for name in rows[0]:
            each = [row[name] for row in rows]
            print(f"{case}, {name}: {'; '.join(f'{x:,.1f}' for x in each)}. Mean {np.mean(each):,.1f}", flush=True)


if __name__ == "__main__":
    main()
