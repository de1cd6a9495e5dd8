"""Small agents of every shape, as a release saved them. `scripts.record_agents` writes them and the tests open them."""

import json
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

AGENTS = Path(__file__).parent.parent / "tests" / "storage" / "agents"
_STEPS = 12  # of each agent's recorded play

SPACES: dict[str, tuple[gymnasium.Space, gymnasium.Space]] = {
    "Picture": (spaces.Box(0, 255, (2, 36, 36), np.uint8), spaces.Discrete(3)),
    "Board": (spaces.Box(0, 1, (8, 8, 12)), spaces.Box(0, 3e6, (2,))),
    "Wide": (
        spaces.Dict(
            place=spaces.Box(-30, 30, (2,), np.float64),
            stock=spaces.Box(0, 99, (1,), np.int64),
            kind=spaces.Discrete(3),
        ),
        spaces.Box(-2, 2, (2,)),
    ),
    "Nested": (
        spaces.Dict(place=spaces.Box(-2, 5, (3,)), kind=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
        spaces.Dict(push=spaces.Box(-2, 4, (2,)), pick=spaces.MultiDiscrete([2, 3])),
    ),
}


class Noise(gymnasium.Env):
    """Observes and rewards at random, for five steps."""

    def __init__(self, name: str) -> None:
        self.observation_space, self.action_space = SPACES[name]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        return self._observe(), self.np_random.normal(), False, self._time == 5, {}

    def _observe(self) -> Any:
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


for _name in SPACES:
    gymnasium.register(f"{_name}-v0", "common.released:Noise", kwargs={"name": _name})


def play(agent: Any) -> list[list[float]]:
    """Return the agent's most likely actions, flattened, along one seeded walk that they do not steer."""
    env, actions, state, over = agent.make_env(), [], None, True
    env.action_space.seed(0)
    for step in range(_STEPS):
        if over:
            (observation, info), state = env.reset(seed=step), None
        mask = info.get("action_mask")
        action, state = agent.predict(observation, state, deterministic=True, action_mask=mask)
        actions.append(np.asarray(spaces.flatten(env.action_space, action)).tolist())
        observation, _, terminated, truncated, info = env.step(env.action_space.sample(mask))
        over = terminated or truncated
    env.close()
    return actions


def facts(agent: Any) -> dict[str, Any]:
    """Return what must be the same whenever the agent is opened."""
    sums = [float(np.abs(weights).sum()) for weights in agent.get_weights()[: len(agent.policy.variables)]]
    return {"steps": agent.steps, "episodes": agent.episodes, "actions": play(agent), "weight_sums": sums}


def recorded(version: int) -> dict[str, Any]:
    """Return each agent's facts, as saved and after one more update."""
    return json.loads((AGENTS / f"version-{version}" / "facts.json").read_text("utf-8"))


def replay_entries(agent: Any) -> dict[str, np.ndarray]:
    """Return every entry of the agent's replay memory, oldest first."""
    assert agent.memory_steps
    memory = agent._algorithm.replay_buffer
    return memory.entries(memory.first, memory.count)
