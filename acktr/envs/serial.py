"""Environments stepped one after another in this process."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space

from acktr.envs.base import Envs, Step
from acktr.envs.masks import find_mask, mask_method, stack_masks
from acktr.envs.spaces import map_leaves, row, stack
from acktr.errors import EnvError


class Outcome(NamedTuple):
    """One environment's part of a `Step`."""

    observation: Any
    mask: np.ndarray | None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    final_observation: Any = None
    episode_over: bool = False


def joined(space: Space, outcomes: Sequence[Outcome]) -> Step:
    observations, masks, rewards, terminated, truncated, finals, over = zip(*outcomes, strict=True)
    finals_by_env = {index: final for index, final in enumerate(finals) if final is not None}
    flags = (np.array(terminated), np.array(truncated))
    return Step(
        stack(space, observations), stack_masks(list(masks)), np.array(rewards), *flags, finals_by_env, np.array(over)
    )


class Player:
    """One environment, which resets in the step that ends its episode."""

    def __init__(self, env: gymnasium.Env, lives_end_returns: bool) -> None:
        self.env = env
        self._masks = mask_method(env)
        self._lives_end_returns = lives_end_returns

    def reset(self, seed: int | None) -> Outcome:
        observation, info = self.env.reset(seed=seed)
        self._lives = info.get("lives", 0)
        return Outcome(observation, find_mask(observation, info, self._masks))

    def step(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, float) else float(np.asarray(reward).item())
        if terminated or truncated:
            # Copied, since an environment may write the next episode into the same array.
            final = None if terminated else map_leaves(np.array, self.env.observation_space, observation)
            return Outcome(*self.reset(None)[:2], reward, bool(terminated), not terminated, final, True)
        lost_life = self._lives_end_returns and info["lives"] < self._lives
        self._lives = info.get("lives", 0)
        return Outcome(observation, find_mask(observation, info, self._masks), reward, lost_life)


class SerialEnvs(Envs):
    """`first` is the number that the first of these environments has in messages."""

    def __init__(
        self, make: Callable[[], gymnasium.Env], count: int, *, first: int = 0, lives_end_returns: bool = False
    ) -> None:
        self._players = [Player(make(), lives_end_returns) for _ in range(count)]
        self._first = first
        self.num_envs = count
        self.observation_space = self._players[0].env.observation_space
        self.action_space = self._players[0].env.action_space
        if len({id(player.env.unwrapped) for player in self._players}) < count:
            raise ValueError("The factory returned the same environment twice. Make a new one in each call.")

    def reset(self, seed: int) -> tuple[Any, np.ndarray | None]:
        step = joined(self.observation_space, self.reset_each(seed))
        return step.observations, step.masks

    def step(self, actions: Any) -> Step:
        return joined(self.observation_space, self.step_each(actions))

    def reset_each(self, seed: int) -> list[Outcome]:
        return self._each(lambda player, index: player.reset(seed + self._first + index))

    def step_each(self, actions: Any) -> list[Outcome]:
        if isinstance(actions, np.ndarray):
            return self._each(lambda player, index: player.step(actions[index]))
        return self._each(lambda player, index: player.step(row(self.action_space, actions, index)))

    def step_one(self, action: Any) -> Outcome:
        """Step the only environment."""
        (outcome,) = self._each(lambda player, _: player.step(action))
        return outcome

    def close(self) -> None:
        for player in self._players:
            player.env.close()

    def _each(self, call: Callable[[Player, int], Outcome]) -> list[Outcome]:
        outcomes = []
        try:
            for index, player in enumerate(self._players):
                self.current = self._first + index
                outcomes.append(call(player, index))
        except (Exception, SystemExit) as error:
            raise EnvError(f"environment {self.current} raised {error!r}.\n{traceback.format_exc().rstrip()}") from None
        finally:
            self.current = None
        return outcomes
