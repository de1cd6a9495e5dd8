"""Watching a run from outside the training loop: for signals, and for an environment that hangs."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from acktr.runners.runner import Runner

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` at a signal, and yield the list of those received. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        stop()

    # Under nohup, a hang-up is meant to be ignored.
    wanted = [n for n in _STOP_SIGNALS if n == signal.SIGINT or signal.getsignal(n) is not signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def watching_for_hangs(runner: Runner, timeout: float, on_hang: Callable[[str], None]) -> Iterator[None]:
    """Call `on_hang` with a description, from another thread, if one call into the environments takes too long.

    A thread can act even if the call is stuck in native code, where no signal handler would run.
    """
    done, training_thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(min(1.0, timeout / 2)):
            since = runner.waiting_since
            if since is not None and time.monotonic() - since > timeout:
                which = "the environments" if runner.envs.current is None else f"environment {runner.envs.current}"
                stack = "".join(traceback.format_stack(sys._current_frames()[training_thread])[-6:]).rstrip()
                on_hang(
                    f"{which} hung: no answer in {timeout:g} s (env_timeout).\n"
                    f"Traceback (most recent call last):\n{stack}"
                )
                return

    watcher = threading.Thread(target=watch, name="acktr-watchdog", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
