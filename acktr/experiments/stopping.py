"""Stopping a run from outside its training loop: at a signal, a hung environment or a lost worker."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from acktr.compute.timeouts import stalls

if TYPE_CHECKING:
    from acktr.runners.runner import Runner

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PEER_ADVICE = "The last checkpoint is whole. Run `acktr resume DIR --strategy multi-worker` on every worker."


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
def watching_for_hangs(runner: "Runner", timeout: float, on_hang: Callable[[str], None]) -> Iterator[None]:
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


@contextlib.contextmanager
def watching_peers(timeout: float) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Exit with a message if an exchange fails or takes over `timeout` seconds. Yields a block that counts as one.

    A collective op would otherwise wait for ever for a worker that is gone.
    """
    import tensorflow as tf

    from acktr.compute import replicas

    done = threading.Event()

    def watch() -> None:
        if stalls(lambda: replicas.EXCHANGES.waiting_since, timeout, done):
            exit_now(f"Another worker has not answered for {timeout} s (--peer-timeout). {_PEER_ADVICE}")

    threading.Thread(target=watch, name="acktr-peers", daemon=True).start()
    try:
        yield replicas.EXCHANGES.waiting()
    except (
        tf.errors.UnavailableError,
        tf.errors.AbortedError,
        tf.errors.CancelledError,
        tf.errors.DeadlineExceededError,
    ) as error:
        exit_now(f"The connection to another worker was lost ({type(error).__name__}). {_PEER_ADVICE}")
    finally:
        done.set()


def exit_now(message: str) -> NoReturn:
    """End the process and its children with status 1, for when some thread is stuck and cannot be unwound."""
    print(f"acktr: error: {message}", file=sys.stderr, flush=True)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
