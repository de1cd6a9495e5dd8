"""Environments written for the old Gym API."""

import inspect
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from acktr.envs.wrappers import is_multi_agent, layers
from acktr.errors import InputError


def modernized(env: Any) -> Any:
    """Return a Gymnasium or a parallel PettingZoo environment as it is, and an old one in an adapter."""
    if is_multi_agent(env) and hasattr(env, "agent_iter"):
        raise InputError("The agents of this PettingZoo environment take turns. Give its parallel_env().")
    if is_multi_agent(env) and not getattr(env, "possible_agents", None):
        raise InputError(
            f"{type(env).__name__} has no possible_agents, and the batch needs a row for each. In its constructor, "
            "set possible_agents to a list of every agent that can appear."
        )
    if is_multi_agent(env):
        return env
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise InputError("The factory returned a vector environment. Give that itself, or make a single one.")
    if hasattr(env, "step_async"):
        raise InputError(
            f"{type(env).__name__} is a vector environment, but not Gymnasium's. Give the id or the function that "
            "it was made from; from SuperSuit, ask for base_class='gymnasium'."
        )
    if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
        raise InputError(
            f"{type(env).__name__} is not an environment. Give an id, a Gymnasium environment, "
            "a function that makes one, or a vector environment."
        )
    return env if isinstance(env, gymnasium.Env) and _takes_seed(env) else _OldGymAdapter(env)


def _takes_seed(env: Any) -> bool:
    signatures = [inspect.signature(layer.reset).parameters for layer in (*layers(env), getattr(env, "unwrapped", env))]
    return all("seed" in each or any(p.kind is p.VAR_KEYWORD for p in each.values()) for each in signatures)


def _modern_space(space: Any) -> Space:
    kind = type(space).__name__
    if isinstance(space, Space):
        return space
    if kind == "Box":
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if kind == "Discrete":
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(space.nvec)
    if kind == "MultiBinary":
        return spaces.MultiBinary(space.n)
    if kind == "Tuple":
        return spaces.Tuple([_modern_space(child) for child in space.spaces])
    if kind == "Dict":
        return spaces.Dict([(key, _modern_space(child)) for key, child in space.spaces.items()])
    return space  # refused, with the reason, when the agent is built


class _OldGymAdapter(gymnasium.Env):
    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space, self.action_space = (
            _modern_space(env.observation_space),
            _modern_space(env.action_space),
        )
        if hasattr(env, "action_masks"):
            self.action_masks = env.action_masks

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if _takes_seed(self._env):
            result = self._env.reset(seed=seed)
        else:
            if seed is not None and hasattr(self._env, "seed"):
                self._env.seed(seed)
            result = self._env.reset()
        with_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if with_info and isinstance(self.observation_space, spaces.Tuple):
            with_info = isinstance(result[0], tuple) and result not in self.observation_space
        return result if with_info else (result, {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._env.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> np.ndarray | None:
        takes_mode = "mode" in inspect.signature(self._env.render).parameters
        return self._env.render(mode="rgb_array") if takes_mode else self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
