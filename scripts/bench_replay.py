"""The replay preset on tasks that it was not tuned on. It prints every seed's score, and needs the extra box2d."""

import argparse

import numpy as np

import acktr
from acktr.cli.startup import load_tensorflow
from acktr.experiments.results import EVALUATION_EPISODES

STEPS = {"Pendulum-v1": 50_000, "LunarLanderContinuous-v3": 200_000, "BipedalWalker-v3": 200_000, "Pusher-v5": 200_000}


def score(env_id: str, preset: str, seed: int) -> float:
    with acktr.ACKTR(env_id, preset=preset, seed=seed) as agent:
        return acktr.evaluate(agent.learn(STEPS[env_id]), EVALUATION_EPISODES).mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--preset", default="replay")
    arguments = parser.parse_args()
    load_tensorflow()
    for env_id in arguments.envs:
        scores = [score(env_id, arguments.preset, seed) for seed in arguments.seeds]
        each = "; ".join(f"{value:,.1f}" for value in scores)
        print(f"{env_id}, {STEPS[env_id]:,} steps: {each}. Mean {np.mean(scores):,.1f}", flush=True)


if __name__ == "__main__":
    main()
