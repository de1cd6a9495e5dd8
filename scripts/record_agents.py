"""Saves a small agent of every shape, and one run directory, for every later release to open. Run it at a release."""

import argparse
import json
from pathlib import Path
from typing import Any

from acktr.cli.main import main as acktr_main
from acktr.cli.startup import load_tensorflow
from common.released import facts

SMALL = {"hidden_sizes": [6], "num_envs": 2, "rollout_steps": 16, "policy_gain": 1.0}
PAPER = {"preset": "paper-mujoco", "critic_steps": 3, "critic_cold_steps": 4}
PICTURE = {"preset": "atari", "frame_stack": 1, "conv_filters": [2, 2, 2], "cold_steps": 1, "micro_batches": 2}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "convolutions": ("common.released:Picture-v0", PICTURE),
    "shared-trunk": ("Pendulum-v1", {"shared_trunk": True, "momentum": 0.5}),
    "lstm": ("Pendulum-v1", {"lstm_size": 3, "sequence_length": 4}),
    "masks": ("common.toy_envs:Masked-v0", {}),
    "nested": ("common.released:Nested-v0", {}),
    "board": ("common.released:Board-v0", {"shared_trunk": True, "stats_examples": 16}),
    "custom": ("Pendulum-v1", {}),
    "rmsprop": ("Pendulum-v1", {"optimizer": "rmsprop"}),
    "paper-critic": ("Pendulum-v1", PAPER),
}


def custom_network() -> Any:
    import keras

    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.LayerNormalization()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="such as tests/saving/agents/version-1")
    out = parser.parse_args().out
    load_tensorflow()
    from acktr import ACKTR

    for name, (env, settings) in SHAPES.items():
        with ACKTR(env, network=custom_network if name == "custom" else None, **SMALL | settings) as agent:
            agent.learn(4 * agent.settings.batch_size).save(out / f"{name}.acktr")
    flags = ["--hidden-sizes=6", "--num-envs=2", "--checkpoint-seconds=0", "--steps=256"]
    acktr_main(["train", "CartPole-v1", "--out", str(out / "run"), *flags])
    known = {}
    for path in [*sorted(out.glob("*.acktr")), out / "run" / "agent.acktr"]:
        with ACKTR.load(path) as agent:
            known[path.relative_to(out).as_posix()] = {"saved": facts(agent), "trained_on": facts(agent.learn(1))}
    (out / "facts.json").write_text(json.dumps(known) + "\n", "utf-8")


if __name__ == "__main__":
    main()
