"""Keeping NumPy's BLAS to one thread, so that it does not fight TensorFlow and the environments for the cores."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy  # noqa: F401  (the controller sees only the libraries that are loaded)
from threadpoolctl import ThreadpoolController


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
