"""Environments in groups, which the runner steps side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from acktr.envs.base import Envs, Step


class LanedEnvs(Envs):
    """Any thread can step a group. Its observations are one array, it has no masks, and its steps are all valid."""

    def __init__(self, groups: Sequence[Envs]) -> None:
        ends = np.cumsum([group.num_envs for group in groups]).tolist()
        self._lanes = [(slice(end - group.num_envs, end), group) for end, group in zip(ends, groups, strict=True)]
        self.num_envs, self.facts = ends[-1], groups[0].facts
        self.observation_space, self.action_space = groups[0].observation_space, groups[0].action_space

    def lanes(self) -> list[tuple[slice, Envs]]:
        return self._lanes

    def reset(self, seed: int) -> tuple[Any, None]:
        return np.concatenate([group.reset(seed + rows.start)[0] for rows, group in self._lanes]), None

    def step(self, actions: Any) -> Step:
        steps = {rows.start: group.step(actions[rows]) for rows, group in self._lanes}

        def arrays(name: str) -> np.ndarray:
            return np.concatenate([getattr(step, name) for step in steps.values()])

        def by_row(name: str) -> dict[int, Any]:
            return {first + row: item for first, step in steps.items() for row, item in getattr(step, name).items()}

        joined: dict[str, Any] = {name: by_row(name) for name in ("final_observations", "infos", "successes")}
        joined |= {
            name: arrays(name) for name in ("observations", "rewards", "terminated", "truncated", "episode_over")
        }
        return Step(masks=None, **joined)

    def close(self) -> None:
        for _, group in self._lanes:
            group.close()
