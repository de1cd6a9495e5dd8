"""The processor time of an update with the defaults, for ever wider observations, as a multiple of the first."""

import argparse
import time

import numpy as np
from gymnasium import spaces

import acktr
from acktr.cli.startup import load_tensorflow


def update_seconds(features: int, updates: int) -> float:
    """The time includes that of the eigensolver's thread."""
    rng, shape = np.random.default_rng(0), (32, 16)
    seen, never = rng.standard_normal((*shape, features), np.float32), np.zeros(shape, bool)
    given = {"actions": rng.integers(2, size=shape), "rewards": rng.random(shape)}
    batch = acktr.Batch(observations=seen, next_observations=seen, terminated=never, truncated=never, **given)
    with acktr.ACKTR(observation_space=spaces.Box(-9, 9, (features,)), action_space=spaces.Discrete(2)) as agent:
        for _ in range(3):
            agent.update(batch)
        start = time.process_time()
        for _ in range(updates):
            agent.update(batch)
    return (time.process_time() - start) / updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, nargs="+", default=[200, 500, 1000, 1100, 2000, 4000, 4200])
    parser.add_argument("--updates", type=int, default=28)
    arguments = parser.parse_args()
    load_tensorflow()
    first = 0.0
    for features in arguments.features:
        seconds = update_seconds(features, arguments.updates)
        first = first or seconds
        print(f"{features:6,} features: {1000 * seconds:6.1f} ms, {seconds / first:.1f} ×", flush=True)


if __name__ == "__main__":
    main()
