"""A run's TensorBoard events."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    """A new file of events in `folder`, for the steps after `steps`. If it is deleted, it is written again."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.acktr"
        self._open(b"")
        self._event(file_version="brain.Event:2")
        # This tells TensorBoard to drop the earlier files' events from here on.
        self._event(step=steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def add(self, steps: int, scalars: Mapping[str, float]) -> None:
        values = [summary_pb2.Summary.Value(tag=n, simple_value=v) for n, v in scalars.items() if math.isfinite(v)]
        self._event(step=steps, summary=summary_pb2.Summary(value=values))

    def flush(self, sync: bool = False) -> None:
        if not self.path.exists():
            with self._file as lost:
                lost.seek(0)
                self._open(lost.read())
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def _open(self, content: bytes) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self._file = self.path.open("w+b")
        self._file.write(content)

    def _event(self, **content: Any) -> None:
        RecordWriter(self._file).write(event_pb2.Event(wall_time=time.time(), **content).SerializeToString())
