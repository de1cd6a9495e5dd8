"""Training speed against bare stepping, Stable-Baselines3, SBX and another commit, and where the time goes.

They take turns in one run, so that a machine whose speed drifts affects all alike.
"""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from acktr.cli.startup import load_tensorflow
from common.timing import Stopwatch


class Task(NamedTuple):
    env: str
    peers: tuple[str, ...]
    warm_up: int  # updates, for tracing and the early refreshes
    updates: int  # in each round
    peer_steps: int  # in each round, rounded up to the peer's batch


TASKS = {  # by preset
    "atari": Task("PongNoFrameskip-v4", ("A2C", "PPO"), 160, 20, 2048),
    "mujoco": Task("HalfCheetah-v5", ("A2C", "PPO"), 20, 100, 16_000),
    "replay": Task("HalfCheetah-v5", ("SAC", "SBX SAC"), 250, 256, 640),
}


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


def bare_speed(envs: Any, steps: int) -> float:
    actions = [np.array([envs.single_action_space.sample() for _ in range(envs.num_envs)]) for _ in range(50)]
    start = time.perf_counter()
    for step in range(steps // envs.num_envs):
        envs.step(actions[step % len(actions)])
    return steps / (time.perf_counter() - start)


def watch_parts(agent: Any) -> Stopwatch:
    stopwatch = Stopwatch()
    stopwatch.watch(agent.runner.envs.groups()[0][1], "step", "environments")
    stopwatch.watch(agent.runner, "collect", "acting")
    stopwatch.watch(agent._algorithm, "update", "targets, encoding, measured KL")
    stopwatch.watch(agent._algorithm, "wait", "waiting for the learner's thread")
    for optimizer in agent.optimizers.values():
        stopwatch.watch(optimizer._probe, "measure", "gradient and statistics")
        stopwatch.watch(optimizer._estimator.averages, "update", "running averages")
        stopwatch.watch(optimizer._estimator.refresher, "refresh", "hand-over of decompositions")
        stopwatch.watch(optimizer._stepper, "plain_step", "steps without statistics")
        stopwatch.watch(optimizer._stepper, "natural_step", "preconditioning and step")
    return stopwatch


class Peer:
    """An agent in another process, which is idle between its rounds. Its first line is its `greeting`."""

    def __init__(self, python: Any, script: str, words: list[Any], stack: contextlib.ExitStack, **env: str) -> None:
        self._script, command = script, [python, Path(__file__).with_name(script), *words]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(subprocess.Popen(list(map(str, command)), env=os.environ | env, **pipes))
        self.greeting = self._answer()

    def speed(self) -> float:
        print(file=self._process.stdin, flush=True)
        return float(self._answer())

    def _answer(self) -> str:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline().strip()):
            raise SystemExit(f"{self._script} failed. `make bench` sets up the peers' virtual environment.")
        return line


def training_speed(agent: Any, updates: int) -> float:
    before, start = agent.steps, time.perf_counter()
    agent.learn(updates * agent.settings.batch_size - agent.settings.batch_size // 2)  # a reset is not a step
    for optimizer in agent.optimizers.values() if agent.settings.optimizer == "kfac" else ():
        optimizer._estimator.refresher.pending_result()  # the decomposition under way belongs to our time
    return (agent.steps - before) / (time.perf_counter() - start)


def benchmark(preset: str, arguments: argparse.Namespace) -> None:
    from acktr import ACKTR

    task, settings = TASKS[preset], dict(pair.split("=", 1) for pair in arguments.set)
    with ACKTR(task.env, preset=preset, total_steps=10**7, **settings) as agent, contextlib.ExitStack() as stack:
        batch = agent.settings.batch_size
        library, envs = bare_environments(task.env, agent.settings.num_envs)
        envs.reset()
        others = {f"bare stepping on {library}": lambda: bare_speed(envs, task.updates * batch)}
        for algorithm in task.peers if arguments.peer_python else ():
            words = [algorithm, task.env, arguments.peer_vector_env, task.peer_steps]
            peer = Peer(arguments.peer_python, "peer_sb3.py", words, stack)
            others[f"{peer.greeting} ({arguments.peer_vector_env})"] = peer.speed
        warm_up = (arguments.warm_up or task.warm_up) * batch
        if arguments.checkout:
            words = [task.env, preset, warm_up, task.updates * batch]
            peer = Peer(sys.executable, "peer_checkout.py", words, stack, PYTHONPATH=str(arguments.checkout))
            others[f"the package in {peer.greeting}"] = peer.speed
        agent.learn(warm_up)
        stopwatch, ours = watch_parts(agent), []
        theirs: dict[str, list[float]] = {name: [] for name in others}
        for _ in range(arguments.rounds):
            ours.append(training_speed(agent, task.updates))
            for name, speed in others.items():
                theirs[name].append(speed())
    print(f"{preset} on {task.env}, {agent.settings.num_envs} environments: {np.mean(ours):,.0f} steps/s")
    for name, speeds in theirs.items():
        rounds = ", ".join(f"{ratio:.2f}" for ratio in np.divide(ours, speeds))
        print(f"  {np.mean(ours) / np.mean(speeds):5.2f} × {name}, {np.mean(speeds):,.0f} steps/s (rounds: {rounds})")
    for part, seconds in sorted(stopwatch.seconds.items(), key=lambda item: -item[1]):
        print(f"  {1000 * seconds / (arguments.rounds * task.updates):7.1f} ms an update: {part}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=int, help="updates before the timing starts")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings of the agent")
    parser.add_argument("--peer-python", type=Path, help="the Python of an environment that has the peers")
    parser.add_argument("--peer-vector-env", choices=("dummy", "subproc"), default="dummy", help="how it steps")
    parser.add_argument("--checkout", type=Path, metavar="DIR", help="of another commit, to time with its own presets")
    arguments = parser.parse_args()
    if arguments.checkout and not (arguments.checkout / "acktr" / "__init__.py").exists():
        parser.error(f"{arguments.checkout} does not hold the package acktr")
    load_tensorflow()
    for preset in arguments.presets:
        benchmark(preset, arguments)


if __name__ == "__main__":
    main()
