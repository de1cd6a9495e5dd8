"""Training on an environment of your own: walk along a corridor to the door, without walking into a wall."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import acktr
from acktr.callbacks import Evaluate

LENGTH = 8


class Corridor(gymnasium.Env):
    observation_space = spaces.Dict(position=spaces.Discrete(LENGTH), door=spaces.Box(0, LENGTH, (1,)))
    action_space = spaces.Discrete(2)  # left, right

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.door = self.np_random.choice(LENGTH, 2, replace=False)
        self.shortest, self.time = abs(self.position - self.door), 0
        return self.observe()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position += 1 if action else -1
        self.time += 1
        arrived = self.position == self.door
        observation, info = self.observe()
        return observation, arrived * self.shortest / self.time, arrived, self.time == 20, info

    def observe(self) -> tuple[Any, dict[str, Any]]:
        observation = {"position": self.position, "door": np.array([self.door], np.float32)}
        return observation, {"action_mask": np.array([self.position > 0, self.position < LENGTH - 1])}


def main() -> float:
    with acktr.ACKTR(Corridor) as agent:
        agent.learn(50_000, callbacks=Evaluate(5_000, episodes=50, stop_at=1.0))
        score = acktr.evaluate(agent, 100).mean_return
    print(f"Return {score:.2f} after {agent.steps:,} steps. The shortest way always gives 1.")
    return score


if __name__ == "__main__":
    main()
