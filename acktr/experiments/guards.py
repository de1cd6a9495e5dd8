"""Watching a run from outside the training loop, for an environment that hangs."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from acktr.compute.timeouts import stalls
from acktr.runners.runner import Runner


@contextlib.contextmanager
def watching_for_hangs(runner: Runner, timeout: float, on_hang: Callable[[str], None]) -> Iterator[None]:
    """Call `on_hang` with a description, from another thread, if one call into the environments takes too long.

    A thread can act even if the call is stuck in native code, where no signal handler would run.
    """
    done, training_thread = threading.Event(), threading.get_ident()

    def watch() -> None:
        if stalls(lambda: runner.waiting_since, timeout, done):
            which = "the environments" if runner.envs.current is None else f"environment {runner.envs.current}"
            stack = "".join(traceback.format_stack(sys._current_frames()[training_thread])[-6:]).rstrip()
            on_hang(
                f"{which} hung: no answer in {timeout:g} s (env_timeout).\nTraceback (most recent call last):\n{stack}"
            )

    watcher = threading.Thread(target=watch, name="acktr-watchdog", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
