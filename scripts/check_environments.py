"""Trains for one update, saves, loads and evaluates on every MuJoCo, Box2D, classic-control and toy-text id that
Gymnasium can make, and on every Atari game. The networks and batches are tiny, and the episodes are cut short.
"""

import argparse
import re
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium

from acktr.cli.startup import load_tensorflow
from acktr.envs.backends.atari import register_games
from acktr.envs.registry import quietly

FAMILIES = ("mujoco", "box2d", "classic_control", "toy_text")
TINY = {"num_envs": 2, "rollout_steps": 4, "hidden_sizes": [4]}
TINY_CONVOLUTIONS = {"conv_filters": [2, 2, 2], "micro_batches": 1, "cold_steps": 0}


def all_ids() -> list[str]:
    register_games()
    homes = tuple(f"gymnasium.envs.{family}" for family in FAMILIES)
    specs = gymnasium.registry.values()
    return [spec.id for spec in specs if str(spec.entry_point).startswith(homes) or spec.namespace == "ALE"]


def can_be_made(env_id: str) -> bool:
    try:
        with quietly():
            gymnasium.make(env_id).close()
    except (ImportError, gymnasium.error.DependencyNotInstalled):
        return False
    return True


def check(env_id: str, path: Path) -> str:
    """Return the preset and the backend that it ran on."""
    from acktr import ACKTR, evaluate

    settings = TINY | (TINY_CONVOLUTIONS if env_id.startswith(("ALE/", "CarRacing")) else {})
    with ACKTR(env_id, **settings) as agent:
        agent.learn(agent.settings.batch_size).save(path)
        assert all(each.steps and not each.skipped_steps for each in agent.optimizers.values()), "no step was taken"
        expected = evaluate(agent, 1, max_steps=10)
    with ACKTR.load(path) as loaded:
        assert evaluate(loaded, 1, max_steps=10) == expected, "the loaded agent plays differently"
    return f"{agent.settings.preset} on {agent.settings.backend}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the ids in which this regular expression is found")
    pattern = parser.parse_args().pattern
    load_tensorflow()
    warnings.simplefilter("error", UserWarning)
    ids = [env_id for env_id in all_ids() if re.search(pattern, env_id)]
    usable, failed = [env_id for env_id in ids if env_id.startswith("ALE/") or can_be_made(env_id)], []
    with tempfile.TemporaryDirectory() as folder:
        for env_id in usable:
            try:
                print(f"{env_id}: {check(env_id, Path(folder) / 'agent.acktr')}", flush=True)
            except Exception as error:
                failed.append(env_id)
                print(f"{env_id} FAILED: {error!r}", flush=True)
    print(f"{len(usable) - len(failed)} of {len(usable)} passed, in {time.process_time():.0f} CPU seconds.")
    print(f"Gymnasium cannot make: {', '.join(sorted(set(ids) - set(usable))) or 'none'}.")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
