"""Timeouts that leave out the time for which the process was suspended, as by Ctrl-Z or a cluster's scheduler."""

import threading
from collections.abc import Callable

_SLICE = 0.25  # seconds. The waits are counted, not the clock, so a suspension uses up only one of them.


def happens_within(timeout: float, wait: Callable[[float], bool]) -> bool:
    """`wait` waits for at most so many seconds, and returns whether the thing has happened."""
    while timeout > 0:
        if wait(min(timeout, _SLICE)):
            return True
        timeout -= _SLICE
    return False


def stalls(waiting_since: Callable[[], float | None], timeout: float, done: threading.Event) -> bool:
    """Block until one call has been under way for `timeout` seconds, and return True. Or until `done`."""

    def moves_on(began: float | None) -> bool:
        return happens_within(timeout, lambda seconds: done.wait(seconds) or began is None or waiting_since() != began)

    while not done.is_set():
        if not moves_on(waiting_since()):
            return True
    return False
