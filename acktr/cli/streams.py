"""Standard streams that cannot end a run, and warnings as one line."""

import contextlib
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # Gymnasium's warnings have them


def repair_streams() -> None:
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


def discard(stream: TextIO) -> None:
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
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)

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
def plain_warnings(reworded: Callable[[str], str]) -> Iterator[None]:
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
