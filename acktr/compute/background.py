"""A thread for work that need not hold up the training loop."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


class JobQueue:
    """Runs jobs in order. The thread starts with the first job, and never keeps the process alive."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._worker: threading.Thread | None = None

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        if self._worker is None:
            self._jobs: queue.SimpleQueue = queue.SimpleQueue()
            self._worker = threading.Thread(target=_work, args=(self._jobs,), name=self._name, daemon=True)
            self._worker.start()
            # The thread holds no reference to its owner, so it also stops when that is dropped unclosed.
            self._stop = weakref.finalize(self, self._jobs.put, None)
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        if self._worker is not None:
            self._stop()
            self._worker.join()
            self._worker = None


def _work(jobs: queue.SimpleQueue) -> None:
    while (item := jobs.get()) is not None:
        job, future = item
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        del item, job, future
