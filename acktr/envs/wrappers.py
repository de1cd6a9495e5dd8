"""What can be told about an environment from its wrappers and its class."""

import re
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv

RUNNING_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class Facts(NamedTuple):
    family: str = "control"  # the default preset
    normalizers: tuple[str, ...] = ()  # the wrappers that keep running statistics out of our reach
    num_agents: int = 1  # the agents in one environment


def layers(env: Any) -> list[Any]:
    """Return the wrappers from the outermost in, and then the environment itself."""
    found, core = [env], getattr(env, "unwrapped", env)
    while found[-1] is not core and hasattr(found[-1], "env"):
        found.append(found[-1].env)
    return found


def is_multi_agent(env: Any) -> bool:
    """Whether it is one of PettingZoo's, with several agents."""
    return hasattr(env, "step") and callable(getattr(env, "action_space", None))


def is_envpool(env: Any) -> bool:
    return any(kind.__module__.startswith("envpool") for kind in type(env).__mro__)


def members(env: Any) -> list[Any]:
    """Return the single environments of a vector environment, if they are in this process."""
    return list(getattr(layers(env)[-1], "envs", ())) if isinstance(env, VectorEnv) else []


def all_have(env: Any, name: str) -> bool:
    """Whether the environments behind a vector environment, in any process, have an attribute."""
    call = getattr(layers(env)[-1], "call", None) if isinstance(env, VectorEnv) else None
    return call is not None and all(call("has_wrapper_attr", name))


def facts_of(env: Any) -> Facts:
    if is_multi_agent(env):
        return Facts(num_agents=len(env.possible_agents))
    chain = [layer for part in [env, *members(env)[:1]] for layer in layers(part)]
    names = [type(layer).__name__ for layer in chain if _hides_statistics(layer)]
    names += [name for attribute, name in RUNNING_STATISTICS.items() if not members(env) and all_have(env, attribute)]
    modules = " ".join(kind.__module__ for kind in type(chain[-1]).__mro__)
    frames = len(getattr(env, "single_observation_space", env.observation_space).shape or ()) > 2
    if "mujoco" in modules or all_have(env, "do_simulation"):
        return Facts("mujoco", tuple(names))
    is_game = "ale_py" in modules or "atari" in modules or all_have(env, "ale")
    return Facts("atari" if frames and is_game else "control", tuple(names))


def can_freeze(layer: Any, attribute: str) -> bool:
    """Whether it keeps running statistics under that name, in the way of Gymnasium's own wrappers."""
    moments = getattr(layer, "__dict__", {}).get(attribute)
    return all(hasattr(moments, name) for name in ("count", "mean", "var")) and hasattr(layer, "update_running_mean")


def _hides_statistics(layer: Any) -> bool:
    if kept := RUNNING_STATISTICS.keys() & getattr(layer, "__dict__", ()):
        return not all(can_freeze(layer, attribute) for attribute in kept)
    is_wrapper = layer is not getattr(layer, "unwrapped", layer)
    return is_wrapper and bool(re.search(r"Running\w*Norm|Norm\w*Running", type(layer).__name__))
