"""Threads for work that need not hold up the training loop."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import tensorflow as tf

Result = TypeVar("Result")


class JobQueue:
    """Runs jobs in order. The thread starts with the first job, and never keeps the process alive."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._running: tuple[queue.SimpleQueue, threading.Thread, Callable[[], Any]] | None = None

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        if self._running is None:
            jobs: queue.SimpleQueue = queue.SimpleQueue()
            # The thread holds no reference to its owner, so it also stops when that is dropped unclosed.
            stop = weakref.finalize(self, jobs.put, None)
            worker = threading.Thread(target=_work, args=(jobs,), name=self._name, daemon=True)
            worker.start()
            self._running = jobs, worker, stop
        future: Future[Result] = Future()
        self._running[0].put((job, future))
        return future

    def close(self) -> None:
        """Wait for the jobs, and stop the thread. Another job starts it again."""
        if self._running is not None:
            (_, worker, stop), self._running = self._running, None
            stop()
            worker.join()


class SideWork:
    """One job at a time, on the host, whose failure is raised by whoever waits for it."""

    def __init__(self, name: str) -> None:
        self._queue = JobQueue(name)
        self._pending: Future[Any] | None = None

    def begin(self, job: Callable[[], object]) -> None:
        def on_host() -> None:
            with tf.device("CPU"):  # the caller's device scope does not reach this thread
                job()

        self._pending = self._queue.submit(on_host)

    def wait(self) -> None:
        if self._pending is not None:
            error, self._pending = self._pending.exception(), None  # raised once, so that the owner can still be saved
            if error is not None:
                raise error

    def abandon(self) -> None:
        """Let any job end, even one whose beginning was interrupted, and ignore how it went."""
        self._queue.close()
        self._pending = None

    def close(self) -> None:
        self._queue.close()


def _work(jobs: queue.SimpleQueue) -> None:
    while (item := jobs.get()) is not None:
        job, future = item
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        del item, job, future
