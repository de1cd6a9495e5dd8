"""Ending a worker whose peers are gone. A collective op would otherwise wait for them for ever."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from acktr.compute import replicas
from acktr.compute.timeouts import stalls
from acktr.experiments.training import exit_now

_ADVICE = "The last checkpoint is whole. Run `acktr resume DIR --strategy multi-worker` on every worker."


@contextlib.contextmanager
def watching_peers(timeout: float) -> Iterator[contextlib.AbstractContextManager[None]]:
    """Exit with a message if an exchange fails or takes over `timeout` seconds. Yields a block that counts as one."""
    done = threading.Event()

    def watch() -> None:
        if stalls(lambda: replicas.EXCHANGES.waiting_since, timeout, done):
            exit_now(f"Another worker has not answered for {timeout} s (--peer-timeout). {_ADVICE}")

    threading.Thread(target=watch, name="acktr-peers", daemon=True).start()
    try:
        yield replicas.EXCHANGES.waiting()
    except (
        tf.errors.UnavailableError,
        tf.errors.AbortedError,
        tf.errors.CancelledError,
        tf.errors.DeadlineExceededError,
    ) as error:
        exit_now(f"The connection to another worker was lost ({type(error).__name__}). {_ADVICE}")
    finally:
        done.set()
