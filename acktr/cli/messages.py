"""What a command prints: each error and warning as one message in its own flags, on streams that cannot end a run."""

import contextlib
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from acktr.errors import InputError, RunError

_VERBS = r"Pass|Give|Set|Turn|Lower|Raise|Use|Leave|See"
# Only advice is reworded. What states the problem may quote paths, values and tracebacks.
_ADVICE = re.compile(rf"(?:^|(?<=[.?] ))(?:(?:If|From replay)[^.,\n]*, )?(?i:{_VERBS}) .*?(?:\.(?=\s|$)|$)", re.M)
_QUOTED = re.compile(r"""(`[^`]*`|(?<![\w=])'[^']*'|"[^"]*")""")
_KEYWORD = r"(?<!\S)([a-z_]+)=(True|False|'[^']*'|\d+(?:\.\d+)?)?(?=[,.;]?(?:\s|$))"
_NAME = re.compile(r"(?<!\S)[a-z]+(?:_[a-z0-9]+)+(?=[,.;]?(?:\s|$))|(?<=\b[Ss]et )[a-z]+|(?<=\b[Tt]urn )[a-z]+")
_PYTHON = re.compile(rf"{_KEYWORD}|\bACKTR[.(]|\bfactory\b|\ba function\b")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # Gymnasium's warnings have them


def guarded(command: Callable[[], int], flags: Mapping[str, str] | None = None) -> int:
    """Run a command, and turn the errors that are raised on purpose into one message and an exit status.

    Errors and warnings give their advice in the `flags`.
    """

    def reworded(message: str) -> str:
        return with_flags(message, flags or {})

    _repair_streams()
    with expendable("stderr"), _plain_warnings(reworded):
        try:
            try:
                return command()
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # whoever read the result has seen enough
            _discard(sys.stdout)
            return 128 + 13
        except (InputError, RunError, OSError) as error:
            print(f"acktr: error: {reworded(str(error))}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            print("acktr: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    """Reword the library's advice, which gives Python's keywords, for a command.

    `flags` maps each keyword that the command has a flag for to how that is typed, as env to "--env ENV".
    """
    return _ADVICE.sub(lambda sentence: _reworded(sentence[0], flags), message)


def _reworded(sentence: str, flags: Mapping[str, str]) -> str:
    def keyword(found: re.Match[str]) -> str:
        if found[1] not in flags or found[2] is None:
            return flags.get(found[1], found[0])
        flag = flags[found[1]].split()[0]
        return flag if found[2] == "True" else f"{flag} {'false' if found[2] == 'False' else found[2]}"

    def name(found: re.Match[str]) -> str:
        return flags[found[0]].split()[0] if flags.get(found[0], "").startswith("--") else found[0]

    if "--" in sentence and not re.search(_KEYWORD + r" \(--|=True", sentence):
        return sentence  # it was written for the command line
    text = re.sub(r" \(--[a-z-]+\)", "", sentence)
    text = re.sub(_KEYWORD, keyword, text)
    text = "".join(part if odd % 2 else _NAME.sub(name, part) for odd, part in enumerate(_QUOTED.split(text)))
    if text != sentence:  # there is a way with flags, so Python's can go
        text = re.sub(r" to ACKTR( or ACKTR)?(\.load)?|; ACKTR\.load takes it too|, or [a-z_]+=(?=\.)", "", text)
    needs_python = "--" not in text and _PYTHON.search(text.partition(", or ")[0])
    return f"From Python, {text[0].lower()}{text[1:]}" if needs_python else text


def _repair_streams() -> None:
    """Open those that were closed, whose numbers our own files would take, and let any character be printed."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # it gets the lowest free number
        if getattr(sys, name) is None:
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard(stream: TextIO) -> None:
    """Send what the stream holds, and all that it is given later, nowhere."""
    with open(os.devnull, "wb") as nowhere, contextlib.suppress(io.UnsupportedOperation):
        os.dup2(nowhere.fileno(), stream.fileno())


class _Expendable:
    """A stream that falls silent when its pipe or terminal is gone, or its disk is full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            _discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            _discard(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def expendable(name: str) -> Iterator[None]:
    """Let no write to "stdout" or "stderr" fail."""
    original = getattr(sys, name)
    setattr(sys, name, stream := _Expendable(original))
    try:
        yield
    finally:
        stream.flush()
        setattr(sys, name, original)


@contextlib.contextmanager
def _plain_warnings(reworded: Callable[[str], str]) -> Iterator[None]:
    """Show each warning once, as one line without its source."""
    shown = set()

    def show(message: Warning | str, *source: Any) -> None:
        text = " ".join(_COLOURS.sub("", str(message)).split()).removeprefix("WARN: ")
        if text not in shown:
            shown.add(text)
            print(f"acktr: warning: {reworded(text)}", file=sys.stderr, flush=True)

    before, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = before
