"""Training speed against bare environment stepping, and where an update's time goes.

Bare and training phases alternate in one process, so that a machine whose speed drifts affects both alike.
"""

import argparse
import importlib.util
import time
from typing import Any

import numpy as np

from acktr.cli.startup import load_tensorflow
from common.timing import Stopwatch

# Updates to warm up for (tracing, and the early refreshes), and updates in each round.
TASKS = {"PongNoFrameskip-v4": (160, 20), "HalfCheetah-v5": (20, 60)}


def bare_environments(env_id: str, count: int) -> tuple[str, Any]:
    """Return the library's own vector environment, with nothing of ours around it."""
    if env_id.startswith("Pong"):
        from ale_py.vector_env import AtariVectorEnv

        return "ALE", AtariVectorEnv("pong", count)
    if importlib.util.find_spec("envpool"):
        import envpool

        return "EnvPool", envpool.make_gymnasium(env_id, num_envs=count)
    import gymnasium

    return "Gymnasium", gymnasium.make_vec(env_id, count, "sync")


def bare_seconds(envs: Any, steps: int) -> float:
    actions = [np.array([envs.single_action_space.sample() for _ in range(envs.num_envs)]) for _ in range(50)]
    start = time.perf_counter()
    for step in range(steps // envs.num_envs):
        envs.step(actions[step % len(actions)])
    return time.perf_counter() - start


def watch_parts(agent: Any) -> Stopwatch:
    stopwatch = Stopwatch()
    stopwatch.watch(agent.runner.envs, "step", "environments")
    stopwatch.watch(agent.runner, "collect", "acting")
    stopwatch.watch(agent._learner, "update", "targets, encoding, measured KL")
    for optimizer in agent.optimizers.values():
        stopwatch.watch(optimizer._probe, "measure", "gradient and statistics")
        stopwatch.watch(optimizer._averages, "update", "running averages")
        stopwatch.watch(optimizer._refresher, "refresh", "hand-over of decompositions")
        stopwatch.watch(optimizer._stepper, "natural_step", "preconditioning and step")
    return stopwatch


def benchmark(env_id: str, rounds: int, warm_up: int | None, settings: dict[str, str]) -> None:
    from acktr import ACKTR

    usual_warm_up, updates = TASKS[env_id]
    with ACKTR(env_id, total_steps=10**7, **settings) as agent:
        batch = agent.settings.batch_size
        library, envs = bare_environments(env_id, agent.settings.num_envs)
        envs.reset()
        agent.learn((warm_up or usual_warm_up) * batch)
        stopwatch, bare, training, first = watch_parts(agent), [], [], agent.steps
        for _ in range(rounds):
            bare.append(updates * batch / bare_seconds(envs, updates * batch))
            before, start = agent.steps, time.perf_counter()
            agent.learn(updates * batch - batch // 2)
            training.append((agent.steps - before) / (time.perf_counter() - start))
    ratios = np.divide(training, bare)
    print(f"{env_id}, {agent.settings.num_envs} environments, bare on {library}")
    print(f"  bare {np.mean(bare):,.0f} steps/s, training {np.mean(training):,.0f} steps/s")
    print(f"  ratio {np.mean(training) / np.mean(bare):.3f} (rounds: {', '.join(f'{r:.3f}' for r in ratios)})")
    for part, seconds in sorted(stopwatch.seconds.items(), key=lambda item: -item[1]):
        print(f"  {1000 * seconds * batch / (agent.steps - first):7.1f} ms an update: {part}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--warm-up", type=int, help="updates before the timing starts")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings of the agent")
    arguments = parser.parse_args()
    load_tensorflow()
    for env_id in arguments.envs:
        benchmark(env_id, arguments.rounds, arguments.warm_up, dict(pair.split("=", 1) for pair in arguments.set))


if __name__ == "__main__":
    main()
