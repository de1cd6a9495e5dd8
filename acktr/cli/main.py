"""The `acktr` command. Exit status: 0 done, 1 the run failed, 2 the input was wrong, 128 + a signal's number."""

import contextlib
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

import acktr
from acktr.cli import compare, evaluate, export, imports, play, plot, reproduce, resume, settings, streams, sweep, train
from acktr.cli.advice import with_flags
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
    words = list(sys.argv[1:] if argv is None else argv)
    return guarded(lambda: _dispatch(words), flags_of(words[0]) if words and words[0] in _COMMANDS else {})


def flags_of(command: str) -> dict[str, str]:
    _COMMANDS[command].add_arguments(parser := Parser())
    return parser.flags()


def guarded(command: Callable[[], int], flags: Mapping[str, str] | None = None) -> int:
    """Run a command, and turn the errors that are raised on purpose into one message and an exit status.

    Errors and warnings give their advice in the `flags`.
    """

    def reworded(message: str) -> str:
        return with_flags(message, flags or {})

    streams.repair_streams()
    with streams.expendable("stderr"), streams.plain_warnings(reworded):
        try:
            try:
                return command()
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # whoever read the result has seen enough
            streams.discard(sys.stdout)
            return 128 + 13
        except (InputError, RunError, OSError) as error:
            print(f"acktr: error: {reworded(str(error))}", file=sys.stderr)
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
    if command in (train, sweep) and set(settings.HELP_FLAGS).intersection(words):
        settings.prepare_help(parsers[words[0]], words[1:])
    arguments = parsers[words[0]].parse(words[1:])
    with imports.allowed(arguments), streams.expendable("stdout") if command in _TRAINING else contextlib.nullcontext():
        return command.run(arguments)
