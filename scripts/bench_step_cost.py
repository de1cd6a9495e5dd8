"""What a step of the paper's ACKTR costs against one of A2C, with the same network and batches, on Breakout.

They take turns in one run. Pin it to one core, so that the decompositions in the background count too.
"""

import argparse

import numpy as np

from acktr.cli.startup import load_tensorflow
from scripts.bench_speed import training_speed

ENV = "BreakoutNoFrameskip-v4"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    load_tensorflow()
    from acktr import ACKTR

    with ACKTR(ENV, preset="paper-atari", total_steps=10**7) as ours:
        s = ours.settings
        alike = {"num_envs": s.num_envs, "rollout_steps": s.rollout_steps, "micro_batches": s.micro_batches}
        with ACKTR(ENV, preset="a2c-atari", total_steps=10**7, **alike) as control:
            ours.learn(8 * s.refresh_period * s.batch_size)  # until then, refreshes are more frequent
            control.learn(2 * s.batch_size)
            speeds = [[training_speed(agent, s.refresh_period) for agent in (ours, control)] for _ in range(rounds)]
    ours_ms, control_ms = 1000 * s.batch_size / np.transpose(speeds)
    each = ", ".join(f"{ratio:.2f}" for ratio in ours_ms / control_ms)
    print(f"An update of {s.batch_size} steps: ACKTR {ours_ms.mean():.0f} ms, A2C {control_ms.mean():.0f} ms")
    print(f"ACKTR ÷ A2C: {ours_ms.mean() / control_ms.mean():.2f} (rounds: {each})")


if __name__ == "__main__":
    main()
