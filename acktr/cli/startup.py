"""Preparing a process that is ours alone for TensorFlow."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

from acktr.compute.chatter import without_chatter


def load_tensorflow() -> None:
    """Import TensorFlow quietly. What the user has set in the environment stands."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD, where it is also much faster
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with without_chatter(), _uncollected():
        import tensorflow as tf

        tf.config.list_physical_devices()
    tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Keep what TensorFlow's import makes from the garbage collector, which would search it in vain until the exit."""
    if "tensorflow" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
