"""Small environments whose best behaviour is known. Those with an id are `common.toy_envs:Name-v0`."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Transition = tuple[Any, float, bool, bool, dict[str, Any]]


class Bandit(gymnasium.Env):
    """One step. `observe(cue, rng)` shows a cue of 0 or 1, and `reward(cue, action)` is at most 1."""

    def __init__(
        self,
        observation_space: gymnasium.Space | None = None,
        action_space: gymnasium.Space | None = None,
        observe: Callable[[int, np.random.Generator], Any] = lambda cue, rng: cue,
        reward: Callable[[int, Any], float] = lambda cue, action: action == cue,
    ) -> None:
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self._observe, self._reward = observe, reward

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self._observation = self._observe(self.cue, self.np_random)
        return self._observation, {}

    def step(self, action: Any) -> Transition:
        if action not in self.action_space:
            raise ValueError(f"{action!r} is not in {self.action_space}")
        return self._observation, float(self._reward(self.cue, action)), True, False, {}


class Counter(gymnasium.Env):
    """Observes 0, 1, 2, ... and rewards each step with the new count. It ends at `length`, cut off if `truncates`."""

    def __init__(self, length: int = 3, truncates: bool = True) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 1000, (1,)), spaces.Discrete(2)
        self._length, self._truncates = length, truncates

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._count = np.zeros(1, np.float32)  # then changed in place, as some environments do
        return self._count, {}

    def step(self, action: Any) -> Transition:
        self._count += 1
        over = bool(self._count[0] == self._length)
        return self._count, float(self._count[0]), over and not self._truncates, over and self._truncates, {}


class Memory(gymnasium.Env):
    """A cue at step 0, to be repeated at step 5."""

    def __init__(self, image: bool = False) -> None:
        self.observation_space = spaces.Box(0, 255, (8, 8, 1), np.uint8) if image else spaces.Box(0, 255, (2,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        observation = self._blank()
        np.split(observation, 2)[self._cue][:] = 255
        return observation, {}

    def step(self, action: Any) -> Transition:
        self._time += 1
        return self._blank(), float(self._time == 6 and action == self._cue), self._time == 6, False, {}

    def _blank(self) -> np.ndarray:
        return np.zeros(self.observation_space.shape or (), self.observation_space.dtype)


class Masked(gymnasium.Env):
    """Rewards the highest legal action, and raises at an illegal one. The mask changes at each step and reset."""

    def __init__(self, convention: str = "info") -> None:
        self._convention = convention
        self.action_space, plain = spaces.Discrete(5), spaces.Box(0, 1, (1,))
        in_observation = convention == "observation"
        self.observation_space = spaces.Dict(x=plain, action_mask=spaces.MultiBinary(5)) if in_observation else plain
        if convention == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time = 0
        return self._observe()

    def step(self, action: Any) -> Transition:
        if not self.mask[action]:
            raise ValueError(f"action {action} is illegal under {self.mask}")
        reward = float(action == self.mask.nonzero()[0].max())
        self._time += 1
        observation, info = self._observe()
        return observation, reward, self._time == 3, False, info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0, 0], np.int8))
        x = np.zeros(1, np.float32)
        observation = {"x": x, "action_mask": self.mask} if self._convention == "observation" else x
        return observation, {"action_mask": self.mask} if self._convention == "info" else {}


class Faulty(Counter):
    """Fails at step `at` of its life. With `marker`, only while that file exists; with `only`, only that copy."""

    made = 0

    def __init__(self, fault: str, at: int = 37, only: int | None = None, marker: str | None = None) -> None:
        super().__init__(length=10)
        self._fault, self._at, self._marker, self._steps = fault, at, marker, 0
        self._chosen = only in (None, Faulty.made)
        Faulty.made += 1

    def step(self, action: Any) -> Transition:
        observation, reward, *rest = super().step(action)
        self._steps += 1
        if self._chosen and self._steps == self._at and (self._marker is None or os.path.exists(self._marker)):
            if self._fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            if self._fault == "exit":
                os._exit(3)
            if self._fault == "hang":
                subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", str(self._marker)])
                time.sleep(600)
            if self._fault == "suspend":
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(1.2)
            observation = observation * (np.nan if self._fault == "nan" else 1)
            reward *= np.inf if self._fault == "inf_reward" else 1
        return (observation, reward, *rest)  # type: ignore[return-value]


class OldGym:
    """The API of Gym before 0.26, with spaces that are not Gymnasium's: the best action is 1."""

    class Discrete:
        n = 2

    observation_space = action_space = Discrete()

    def seed(self, seed: int) -> None:
        self.seeded_with = seed

    def reset(self) -> int:
        self._time = 0
        return 0

    def step(self, action: int) -> tuple[int, float, bool, dict[str, Any]]:
        self._time += 1
        return 1, float(action), self._time == 2, {"TimeLimit.truncated": self._time == 2}


class Echo(Counter):
    """Keeps its keywords, counts its resets, and reports in its last info whether its last action was 1."""

    def __init__(self, flag: bool = True, **keywords: Any) -> None:
        super().__init__()
        self.flag, self.keywords, self.resets = flag, keywords, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.resets += 1
        return super().reset()[0], {"is_success": False, "count": 0}

    def step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"is_success": action == 1, "count": reward, "cost": {"fuel": np.array([2 * reward], "f4")}, "name": "x"}
        return observation, reward, terminated, truncated, info


class Relay:
    """PettingZoo's parallel API. Agent i plays from step i to step i + 2, sees its number, and should say it."""

    def __init__(self) -> None:
        self.possible_agents, self.unwrapped = [0, 1, 2], self

    def observation_space(self, agent: int) -> gymnasium.Space:
        return spaces.Discrete(3)

    def action_space(self, agent: int) -> gymnasium.Space:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None) -> tuple[dict[int, int], dict[int, Any]]:
        self.agents, self._time = [0], 0
        return {0: 0}, {0: {}}

    def step(self, actions: dict[int, int]) -> tuple[dict[int, Any], ...]:
        if sorted(actions) != self.agents:
            raise ValueError(f"{self.agents} are playing, but {list(actions)} acted")
        self._time += 1
        self.agents = [agent for agent in self.possible_agents if agent <= self._time < agent + 2]
        seen = {agent: agent for agent in [*actions, *self.agents]}
        rewards = {agent: float(action == agent) for agent, action in actions.items()}
        left = {agent: agent not in self.agents for agent in seen}
        infos = {agent: {"success": rewards.get(agent, 0.0)} for agent in seen}
        return seen, rewards, {a: left[a] and a < 2 for a in seen}, {a: left[a] and a == 2 for a in seen}, infos

    def close(self) -> None:
        pass


for _kind in (Counter, Memory, Masked, Faulty, Echo):
    gymnasium.register(f"{_kind.__name__}-v0", f"common.toy_envs:{_kind.__name__}")
