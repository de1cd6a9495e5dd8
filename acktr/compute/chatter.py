"""Keeping the start-up notices of TensorFlow and MuJoCo off the screen. They come from C++, past `sys.stderr`."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_CHATTER = re.compile(
    rb"\s*$|[IWE]\d{4} \d\d:|WARNING: All log messages before|To enable the following instructions"
    rb"|=== Source Location Trace|external/|WARNING: compiler attribute|INFO: Created TensorFlow Lite"
)
_MUJOCO_LOG = Path("MUJOCO_LOG.TXT")


@contextlib.contextmanager
def without_chatter() -> Iterator[None]:
    """Hold back the process's output, then pass on every line that is not known chatter."""
    had_log = _MUJOCO_LOG.exists()
    with _filtered(1), _filtered(2):
        yield
    if not had_log:
        _MUJOCO_LOG.unlink(missing_ok=True)  # where MuJoCo repeats its notices


@contextlib.contextmanager
def _filtered(descriptor: int) -> Iterator[None]:
    _flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(descriptor), "wb", buffering=0) as original:
        os.dup2(held.fileno(), descriptor)
        try:
            yield
        finally:
            _flush()
            os.dup2(original.fileno(), descriptor)
            held.seek(0)
            with contextlib.suppress(OSError):  # nobody is reading
                original.writelines(line for line in held if not _CHATTER.match(line))


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
