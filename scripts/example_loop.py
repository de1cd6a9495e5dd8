"""A training loop of your own. The agent is given only the spaces, and batches of experience."""

import gymnasium
import numpy as np

import acktr

UPDATES, STEPS = 50, 512


def main() -> float:
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with acktr.ACKTR(**spaces, total_steps=UPDATES * STEPS) as agent:
        for _ in range(UPDATES):
            transitions = []
            for _ in range(STEPS):
                action, _ = agent.predict(observation)
                following, reward, terminated, truncated, _ = env.step(action)
                transitions.append((observation, action, reward, following, terminated, truncated))
                observation = env.reset()[0] if terminated or truncated else following
            # Arrays are [steps, environments, ...], and here there is one environment.
            columns = (np.array(column)[:, None] for column in zip(*transitions, strict=True))
            names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
            report = agent.update(acktr.Batch(**dict(zip(names, columns, strict=True))))
        score = acktr.evaluate(agent, env=env).mean_return
    print(f"Return {score:.0f} of 500 after {report.steps:,} steps.")
    return score


if __name__ == "__main__":
    main()
