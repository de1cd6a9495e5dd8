import functools
import gc
import os

from hypothesis import HealthCheck, settings

from acktr.cli.startup import load_tensorflow

# The tests run side by side on tiny models, where more threads only wait for each other.
for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=6, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    gc.set_threshold(20_000, 20, 50)  # tracing makes millions of objects, and collecting them took much of the time
    load_tensorflow()
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    tf.debugging.disable_traceback_filtering()  # a wrapper around every op, which slows tracing
    tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)  # every op would copy pytest's deep stack
    # CPU:0 is the host. The others stand in for accelerators.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 5)
