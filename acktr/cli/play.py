"""Watch a trained agent in a window, or record it as a video."""

import argparse
from pathlib import Path

from acktr.cli.loading import describe, load_agent, play_episodes
from acktr.cli.parser import add_agent_arguments, add_episode_arguments
from acktr.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_agent_arguments(parser)
    add_episode_arguments(parser, episodes=1)
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif; needs no display")


def run(arguments: argparse.Namespace) -> int:
    from acktr.envs.pixels import has_display
    from acktr.export.video import VideoWriter

    if arguments.video is None:
        if not has_display():
            raise InputError("There is no display to open a window on. Use --video FILE.mp4.")
        with load_agent(arguments) as agent:
            print(describe(play_episodes(agent, arguments, "human"), arguments.max_steps))
        return 0
    with VideoWriter(arguments.video) as writer, load_agent(arguments) as agent:
        result = play_episodes(agent, arguments, "rgb_array", on_step=writer)
    print(f"{describe(result, arguments.max_steps)} The video is {arguments.video}")
    return 0
