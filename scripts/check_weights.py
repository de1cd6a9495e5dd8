"""Prints a digest of the weights after a short seeded run of each preset, and of some other shapes of agent.

A change that should alter no behaviour prints the same lines before and after, on one machine.
"""

import argparse
import hashlib
from typing import Any

from acktr.cli.startup import load_tensorflow

PONG, HOPPER, PENDULUM = "PongNoFrameskip-v4", "Hopper-v5", "Pendulum-v1"
RUNS: dict[str, tuple[str, int, dict[str, Any]]] = {  # the environment, the updates and the settings
    "control": ("CartPole-v1", 20, {}),
    "mujoco": ("HalfCheetah-v5", 20, {}),
    "atari": (PONG, 10, {"num_envs": 4}),
    "pixels": ("common.released:Picture-v0", 8, {"preset": "pixels", "num_envs": 4}),
    "paper-mujoco": (HOPPER, 4, {"preset": "paper-mujoco"}),
    "paper-atari": (PONG, 13, {"preset": "paper-atari", "num_envs": 2}),
    "a2c-mujoco": (HOPPER, 30, {"preset": "a2c-mujoco"}),
    "a2c-atari": (PONG, 8, {"preset": "a2c-atari", "num_envs": 4}),
    "replay": (HOPPER, 12, {"preset": "replay", "warmup_steps": 500, "memory_size": 1200}),
    "adam-replay": (PENDULUM, 8, {"preset": "adam-replay", "warmup_steps": 300, "twin_critic": True}),
    "rare-events": ("common.rare_events:RareCrash-v0", 25, {}),
    "async-actor": (PENDULUM, 8, {"async_actor": True, "shared_trunk": True, "num_envs": 2}),
    "lstm": (PENDULUM, 8, {"lstm_size": 4, "num_envs": 2, "sequence_length": 4}),
    "masks": ("Taxi-v4", 8, {"num_envs": 2}),
    "cut-momentum": (PENDULUM, 8, {"momentum": 0.5, "kl_limit": 0.05}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RUNS)}")
    names = parser.parse_args().names or RUNS
    load_tensorflow()
    from acktr import ACKTR

    for name in names:
        env, updates, settings = RUNS[name]
        with ACKTR(env, seed=1, **settings) as agent:
            weights = agent.learn(updates * agent.settings.batch_size).get_weights()
        print(name, hashlib.sha256(b"".join(array.tobytes() for array in weights)).hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
