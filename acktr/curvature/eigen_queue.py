"""Eigendecomposition on the host, in a worker thread."""

import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from acktr.blas import single_threaded_blas
from acktr.curvature.blocks import Arrays, Block, Eigensolver


def checked_eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    if not (np.isfinite(values).all() and np.isfinite(vectors).all()):
        raise np.linalg.LinAlgError("the eigenvalues are not finite")
    return values, vectors


def diagonal_eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A solver that cannot fail: it ignores everything off the diagonal."""
    return matrix.diagonal().copy(), np.eye(len(matrix), dtype=matrix.dtype)


def decompose(blocks: Sequence[Block], statistics: Arrays, damping: float, eigh: Eigensolver = checked_eigh) -> Arrays:
    """Return the basis: everything that the blocks need to solve. A shared factor is decomposed once."""
    basis: Arrays = {}
    # One thread also makes the result independent of the number of cores.
    with single_threaded_blas():
        for factor in dict.fromkeys(factor for block in blocks for factor in block.factors):
            basis |= factor.decompose(statistics[factor.name], eigh)
        for block in blocks:
            basis |= block.derive(statistics, basis, damping, eigh)
    return basis


class EigenQueue:
    """A queue of depth one and its worker. The thread starts with the first job, and never keeps the process alive."""

    def __init__(self) -> None:
        self._worker: threading.Thread | None = None

    def submit(self, job: Callable[[], Arrays]) -> Future[Arrays]:
        if self._worker is None:
            self._jobs: queue.SimpleQueue = queue.SimpleQueue()
            self._worker = threading.Thread(target=_work, args=(self._jobs,), name="acktr-eigen", daemon=True)
            self._worker.start()
            # The thread holds no reference to its owner, so it also stops when that is dropped unclosed.
            self._stop = weakref.finalize(self, self._jobs.put, None)
        future: Future[Arrays] = Future()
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
