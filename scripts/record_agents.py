"""Saves a small agent of every shape, and run directories, for every later release to open. Run it at a release."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from acktr.cli.main import main as acktr_main
from acktr.cli.startup import load_tensorflow
from common.released import facts, replay_entries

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
REPLAY = {"preset": "replay", "hidden_sizes": [6], "critic_hidden_sizes": [6], "num_envs": 2, "policy_gain": 1.0}
REPLAY |= {"memory_size": 150, "warmup_steps": 32, "replay_examples": 16}
REPLAY_SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "float64": ("common.released:Wide-v0", {}),
    "adam-twins": ("Pendulum-v1", {"preset": "adam-replay", "twin_critic": True}),
}


def custom_network() -> Any:
    import keras

    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.LayerNormalization()])


def record_on_policy(out: Path) -> None:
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


def record_replay(out: Path) -> None:
    """Each memory is saved in several pieces, and has wrapped round. NAME.npz has the entries that it held."""
    from acktr import ACKTR

    known = {}

    def note(name: str, agent: ACKTR) -> None:
        known[name] = facts(agent) | {"memory_steps": agent.memory_steps}
        np.savez(out / f"{name}.npz", allow_pickle=False, **replay_entries(agent))

    for name, (env, settings) in REPLAY_SHAPES.items():
        with ACKTR(env, **REPLAY | settings) as agent:
            for _ in range(4):
                agent.learn(64).save(out / name / "agent.acktr", memory=True)
            note(name, agent)
    with ACKTR("Pendulum-v1", **REPLAY | {"checkpoint_seconds": 0, "eval_every": 256, "eval_episodes": 1}) as agent:
        note("run", agent.learn(448, out=out / "run"))
    (out / "facts.json").write_text(json.dumps(known) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="such as tests/storage/agents/version-1")
    out = parser.parse_args().out
    load_tensorflow()
    record_on_policy(out)
    record_replay(out.with_name(f"{out.name}-replay"))


if __name__ == "__main__":
    main()
