"""PettingZoo's parallel environments. Each agent is one row of the batch, and all share the policy."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from acktr.envs.base import Outcome
from acktr.envs.infos import numbers_in, one_number, success_in
from acktr.envs.masks import MaskReader, or_waiting
from acktr.envs.spaces import map_leaves
from acktr.errors import InputError


class MultiAgentEnv:
    """One environment, which resets when its last agent is done. An absent agent's steps are not valid."""

    def __init__(self, env: Any, auto_reset: bool) -> None:
        self.env, self._auto_reset, self._agents = env, auto_reset, list(env.possible_agents)
        self.observation_space = _common(env.observation_space, self._agents, "observation", "pad_observations_v0")
        self.action_space = _common(env.action_space, self._agents, "action", "pad_action_space_v0")
        self._masks = MaskReader(self.action_space)
        space = copy.deepcopy(self.observation_space)
        space.seed(0)
        self._absent = space.sample()  # what an absent agent is shown. Nothing is learnt from it.

    def reset(self, seed: int | None) -> list[Outcome]:
        observations, infos = self.env.reset(seed=seed)
        self.playing, self._infos = set(self.env.agents), infos
        return [self._view(agent, observations, infos) for agent in self._agents]

    def step(self, actions: Sequence[Any]) -> list[Outcome]:
        acting = self.playing
        chosen = {agent: action for agent, action in zip(self._agents, actions, strict=True) if agent in acting}
        observations, rewards, terminated, truncated, infos = self.env.step(chosen)
        self.playing = {agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))}
        self._infos, outcomes = infos, []
        for agent in self._agents:
            outcome = self._view(agent, observations, infos)._replace(valid=agent in acting)
            if agent in acting:
                reward, success = one_number(rewards.get(agent, 0.0)), success_in(infos.get(agent, {}))
                outcome = outcome._replace(reward=reward, success=success)
            if agent in acting and agent not in self.playing:
                cut = bool(truncated.get(agent) and not terminated.get(agent) and agent in observations)
                final = map_leaves(np.array, self.observation_space, observations[agent]) if cut else None
                ending: dict[str, Any] = {"final_observation": final, "info": numbers_in(infos.get(agent, {}))}
                outcome = outcome._replace(terminated=not cut, truncated=cut, **ending)
            outcomes.append(outcome)
        if self.playing or not self._auto_reset:
            return outcomes
        starts = self.reset(None)
        return [
            outcome._replace(observation=start.observation, mask=start.mask)
            for outcome, start in zip(outcomes, starts, strict=True)
        ]

    def latest_infos(self) -> list[dict[str, float]]:
        return [numbers_in(self._infos.get(agent, {})) for agent in self._agents]

    def _view(self, agent: Any, observations: Any, infos: Any) -> Outcome:
        if agent not in self.playing:
            return Outcome(self._absent, None)
        mask = self._masks.find(observations[agent], infos.get(agent, {}))
        return Outcome(observations[agent], None if mask is None else or_waiting(mask))


def _common(space_of: Any, agents: list[Any], role: str, wrapper: str) -> Any:
    first = space_of(agents[0])
    for agent in agents:
        if space_of(agent) != first:
            raise InputError(
                f"The agents share one policy, but the {role} space of {agents[0]} is {first} and that of {agent} is "
                f"{space_of(agent)}. SuperSuit's {wrapper} makes them equal."
            )
    return first
