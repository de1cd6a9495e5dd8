"""Timing parts of a program without changing it."""

import threading
import time
from collections import defaultdict
from typing import Any


class Stopwatch:
    """Adds up the seconds that this thread spends in chosen methods. Time in one that another calls counts once."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._inner = 0.0
        self._thread = threading.get_ident()

    def watch(self, owner: Any, method: str, label: str) -> None:
        original = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*arguments, **keywords)
            outer, self._inner = self._inner, 0.0
            start = time.perf_counter()
            try:
                return original(*arguments, **keywords)
            finally:
                elapsed = time.perf_counter() - start
                self.seconds[label] += elapsed - self._inner
                self._inner = outer + elapsed

        setattr(owner, method, timed)
