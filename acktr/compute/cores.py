"""The cores that this process may use, and keeping NumPy's BLAS from fighting TensorFlow for them."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy  # noqa: F401  (the controller sees only the libraries that are loaded)
from threadpoolctl import ThreadpoolController

FEW_CORES = 4  # up to so many, it pays to act on one of them and leave the others to the environments


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class _SharedLimit:
    """The limit is one setting for the whole process, so the first thread in sets it and the last out lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    @functools.cached_property
    def _controller(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit = self._controller.limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


single_threaded_blas = _SharedLimit().hold
