"""The setting `action_repeat`: one step takes an action several times, and its reward is the sum.

The repeat stops early at an episode's end, and when a mask forbids the action.
"""

from collections import defaultdict
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from acktr.envs.infos import one_number
from acktr.envs.masks import MaskReader, mask_method
from acktr.envs.wrappers import is_multi_agent, layers, members
from acktr.errors import InputError


def with_action_repeat(env: Any, repeats: int) -> Any:
    """Return the environment with that action repeat. One from `make_env` has it already, and is returned as it is."""
    present = action_repeat_of(env)
    if present == repeats or repeats == 1:
        return env
    if present > 1:
        raise InputError(f"action_repeat is {repeats}, but this environment already repeats actions {present} times.")
    if isinstance(env, VectorEnv):
        raise InputError(
            f"action_repeat={repeats} does not apply to a vector environment, whose members cannot stop one by one at "
            "their episodes' ends. Give the id, or a function that makes one environment."
        )
    return MultiAgentActionRepeat(env, repeats) if is_multi_agent(env) else ActionRepeat(env, repeats)


def action_repeat_of(env: Any) -> int:
    """Return the action repeat that `with_action_repeat` gave an environment, or a vector environment's members."""
    chain = layers(next(iter(members(env)), env))
    return next((layer.repeats for layer in chain if isinstance(layer, ActionRepeat | MultiAgentActionRepeat)), 1)


class ActionRepeat(gymnasium.Wrapper):
    """As Gymnasium's `RepeatAction`, which knows nothing of masks."""

    def __init__(self, env: gymnasium.Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats, self._masks = repeats, MaskReader(env.action_space)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += one_number(reward)
            if terminated or truncated:
                break
            if not self._masks.allows(self._masks.find(observation, info, mask_method(self.env)), action):
                break
        return observation, total, terminated, truncated, info


class MultiAgentActionRepeat:
    """For a PettingZoo parallel environment. The repeat also stops when any agent leaves or joins."""

    def __init__(self, env: Any, repeats: int) -> None:
        self.env, self.repeats = env, repeats
        self._masks = {agent: MaskReader(env.action_space(agent)) for agent in env.possible_agents}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "env"), name)  # `self.env` would recurse while unpickling

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        totals: dict[Any, float] = defaultdict(float)
        for _ in range(self.repeats):
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
            for agent, reward in rewards.items():
                totals[agent] += one_number(reward)
            if set(self.env.agents) != actions.keys() or any(terminated.values()) or any(truncated.values()):
                break
            masks = {agent: self._masks[agent].find(observations[agent], infos.get(agent, {})) for agent in actions}
            if not all(self._masks[agent].allows(masks[agent], action) for agent, action in actions.items()):
                break
        return observations, dict(totals), terminated, truncated, infos
