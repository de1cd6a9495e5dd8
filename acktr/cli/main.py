"""The `acktr` command. Exit status: 0 done, 1 the run failed, 2 the input was wrong, 128 + a signal's number."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Sequence

import acktr
from acktr.cli import compare, evaluate, export, play, plot, reproduce, resume, streams, sweep, train
from acktr.cli.parser import Parser
from acktr.errors import InputError, RunError, check_choice

_COMMANDS = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "play": play,
    "sweep": sweep,
    "compare": compare,
    "plot": plot,
    "export": export,
    "reproduce": reproduce,
}
_TRAINING = (train, resume, sweep, reproduce)  # their results are on the disk, so they go on if nobody reads them


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def guarded(command: Callable[[], int]) -> int:
    """Run a command, and turn the errors that are raised on purpose into one message and an exit status."""
    streams.repair_streams()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for `module:Name-v0`, as under `python -m acktr`
    with streams.expendable("stderr"), streams.plain_warnings():
        try:
            try:
                return command()
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # whoever read the result has seen enough
            streams.discard(sys.stdout)
            return 128 + 13
        except (InputError, RunError, OSError) as error:
            print(f"acktr: error: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print("acktr: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT


def _dispatch(words: list[str]) -> int:
    parser = Parser(prog="acktr", description="Actor-critic reinforcement learning with K-FAC natural gradients.")
    parser.add_argument("--version", action="version", version=f"acktr {acktr.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=m.__doc__, description=m.__doc__) for name, m in _COMMANDS.items()
    }
    if not words or words[0].startswith("-"):
        parser.parse(words)
        parser.print_help(sys.stderr)
        return 2
    check_choice("The command", words[0], _COMMANDS)
    command = _COMMANDS[words[0]]
    command.add_arguments(parsers[words[0]])
    arguments = parsers[words[0]].parse(words[1:])
    with streams.expendable("stdout") if command in _TRAINING else contextlib.nullcontext():
        return command.run(arguments)
