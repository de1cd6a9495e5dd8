"""Playing whole episodes with a fixed policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from acktr.config.parsing import parse_count
from acktr.envs.legacy import modernized
from acktr.envs.serial import SerialEnvs
from acktr.envs.sources import Source
from acktr.errors import EnvError, InputError
from acktr.protocols import Agent

MAX_STEPS = 27_000  # half an hour of an Atari game


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    cut: tuple[bool, ...]  # whether the episode was still going at `max_steps`

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))


def evaluate(
    agent: Agent,
    episodes: int = 10,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
    env: Any = None,
    on_step: Callable[[gymnasium.Env], None] | None = None,
) -> Evaluation:
    """Play on `agent.make_env()`, or on `env`, and leave the agent exactly as it was.

    `env` is an environment, used as it is, or an id or a factory, which gets the agent's wrappers. Episode i
    has the seed `seed + i`. `on_step` is called with the environment before each action.
    """
    episodes, max_steps = parse_count("episodes", episodes, 1), parse_count("max_steps", max_steps, 1)
    seed = parse_count("seed", seed, 0)
    source = Source(given=modernized(env)) if isinstance(env, gymnasium.Env) else Source.of(env)
    if isinstance(source.given, gymnasium.vector.VectorEnv):
        raise InputError("evaluate plays one episode at a time. Pass a single environment.")
    made = source.given
    if made is None:
        made = agent.make_env() if env is None else source.make_one(agent.settings)
    envs, rng = SerialEnvs(lambda: made, 1), None if deterministic else np.random.default_rng(seed)
    results = []
    try:
        for episode in range(episodes):
            (outcome,), state, total = envs.reset_each(seed + episode), None, 0.0
            for length in range(1, max_steps + 1):
                if on_step is not None:
                    on_step(made)
                action, state = agent.policy.decide(outcome.observation, state, None, outcome.mask, rng)
                outcome = envs.step_one(action)
                total += outcome.reward
                if not np.isfinite(total):
                    raise EnvError(f"The environment returned a reward that is NaN or infinite at step {length}.")
                if outcome.episode_over:
                    break
            results.append((total, length, not outcome.episode_over))
    finally:
        if source.given is None:
            made.close()
    return Evaluation(*zip(*results, strict=True))
