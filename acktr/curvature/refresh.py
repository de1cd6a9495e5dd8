"""When the eigenbases are renewed, and their hand-over from the worker to the device."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np
import tensorflow as tf

from acktr.compute.background import JobQueue
from acktr.compute.replicas import Replicas
from acktr.curvature.averages import RunningAverages
from acktr.curvature.blocks.block import Arrays, Block
from acktr.curvature.eigen import decompose, diagonal_eigh


class Refresher:
    """At each refresh step, install the decomposition begun at the previous one and begin the next.

    Waiting for a late result, instead of taking whatever is ready, makes the weights depend on the seed alone.
    """

    def __init__(self, in_background: bool, replicas: Replicas, device: str) -> None:
        self._in_background = in_background
        self._replicas = replicas
        self._device = device
        self._queue = JobQueue("acktr-eigen")
        self._pending: Future[Arrays] | None = None
        self._warned = False
        self.basis: dict[str, tf.Tensor] = {}

    def refresh(self, blocks: Sequence[Block], averages: RunningAverages, damping: float) -> float:
        """Return the seconds spent waiting."""
        start = time.perf_counter()
        job = functools.partial(decompose, blocks, averages.estimates, damping)
        if not self._in_background or not self.basis:
            basis = self._outcome(job)
            self._install(basis if basis or self.basis else job(diagonal_eigh))
        else:
            if self._pending is not None:
                self._install(self._outcome(self._pending.result))
            self._pending = self._queue.submit(job)
        return time.perf_counter() - start

    def pending_result(self) -> Arrays:
        """Wait for the decomposition in flight, and return it without installing it."""
        return self._outcome(self._pending.result) if self._pending else {}

    def restore(self, basis: Arrays, pending: Arrays) -> None:
        self.basis = self._to_device(basis)
        done: Future[Arrays] = Future()
        done.set_result(pending)
        self._pending = done

    def close(self) -> None:
        self._queue.close()

    def _outcome(self, result: Callable[[], Arrays]) -> Arrays:
        """Return the result, or nothing if the solver failed."""
        try:
            return result()
        except Exception as error:
            if not self._warned:
                self._warned = True
                message = f"An eigendecomposition failed ({error!r}). Training goes on with the previous basis."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return {}

    def _install(self, basis: Arrays) -> None:
        if self._replicas.num_workers > 1:
            # Eigenvectors differ between processors, so every worker takes the chief's.
            basis = basis or {name: np.asarray(tensor) for name, tensor in self.basis.items()}
            basis = dict(zip(basis, self._replicas.from_chief(list(basis.values())), strict=True))
        if basis:
            self.basis = self._to_device(basis)

    def _to_device(self, basis: Arrays) -> dict[str, tf.Tensor]:
        place = (
            tf.constant if self._device.endswith("/device:CPU:0") else tf.identity
        )  # the first costs a fifth as much
        with tf.device(self._device):
            return {name: place(array) for name, array in basis.items()}
