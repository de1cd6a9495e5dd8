"""Trains on MiniGrid (`pip install minigrid`). Its observations hold a sentence, which a wrapper drops."""

from acktr import ACKTR, evaluate


def main() -> float:
    numeric = "FilterObservation(['image', 'direction'])"
    with ACKTR("minigrid:MiniGrid-Empty-Random-5x5-v0", wrappers=[numeric]) as agent:
        agent.learn(15_000)
        result = evaluate(agent, episodes=20, deterministic=False)
    print(f"Mean return {result.mean_return:.2f}, in {sum(result.lengths) / 20:.1f} steps an episode")
    return result.mean_return


if __name__ == "__main__":
    main()
