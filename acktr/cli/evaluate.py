"""Play whole episodes with a trained agent, and print its mean return."""

import argparse
import json

from acktr.cli.loading import describe, load_agent, play_episodes
from acktr.cli.parser import add_agent_arguments, add_episode_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_arguments(parser)
    add_episode_arguments(parser, episodes=10)
    keys_help = "numbers to report from each episode's last info (default: the run's)"
    parser.add_argument("--info-keys", nargs="+", action="extend", metavar="KEY", help=keys_help)
    parser.add_argument("--json", action="store_true", help="print the result as JSON, with every episode")


def run(arguments: argparse.Namespace) -> int:
    with load_agent(arguments) as agent:
        result = play_episodes(agent, arguments)
    facts = {
        "mean_return": result.mean_return,
        "std_return": result.std_return,
        "episodes": len(result.returns),
        "cut_episodes": sum(result.cut),
        "max_steps": arguments.max_steps,
        "deterministic": not arguments.stochastic,
        "trained_steps": agent.steps,
        "returns": result.returns,
        "lengths": result.lengths,
        "success_rate": result.success_rate,
        "success_once_rate": result.success_once_rate,
        "mean_info": result.mean_info,
    }
    print(json.dumps(facts) if arguments.json else describe(result, arguments.max_steps))
    return 0
