"""What crosses between the host and a device. XLA's CPU device stands in for a GPU: it has memory of its own.

TensorFlow logs each copy, and reads the flags for that only at its start. So the steps run in another process.
"""

import re
from importlib.metadata import version

import pytest

from common.commands import finish, start_python

FLAGS = {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices", "TF_CPP_VMODULE": "xla_device_context=2"}
PROGRAM = """
import sys, keras, numpy as np, tensorflow as tf
from gymnasium import spaces
from acktr import ACKTR, kfac
from common.toy_envs import Bandit

def logged(name, function):
    print(f"\\n<{name}>", file=sys.stderr, flush=True)
    function()
    print(f"\\n</{name}>", file=sys.stderr, flush=True)

with tf.device("/device:XLA_CPU:0"):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)])

    def objective(x):
        return tf.reduce_mean(model(x) ** 2), [kfac.Normal(model(x))], None

    settings = {"learning_rate": 0.01, "cold_steps": 0, "async_refresh": False}
    optimizer = kfac.KfacOptimizer(objective, model.trainable_variables, **settings)
    batch = np.random.default_rng(0).random((10, 3), np.float32)
    orders = {"refresh": (True, True), "statistics": (True, False), "plain": (False, False)}
    for prefix in "traced ", "":
        for name, (statistics, refresh) in orders.items():
            logged(prefix + name, lambda: optimizer.step(batch, statistics=statistics, refresh=refresh))
    held = [*optimizer._stepper.velocity, *optimizer._estimator.basis.values(), *(v.value for v in model.weights)]
    print({tensor.device.split("device:")[1] for tensor in held})
    print({type(average).__name__ for average in optimizer._estimator.averages.estimates.values()})

    seen = lambda cue, rng: np.full((8, 8), 200 * cue, np.uint8)
    env = lambda: Bandit(spaces.Box(0, 255, (8, 8), np.uint8), observe=seen)
    small = {"hidden_sizes": [7], "num_envs": 4, "rollout_steps": 2, "micro_batches": 1}
    agent = ACKTR(env, preset="pixels", kl_limit=1e9, unbiased_steps=False, **small).learn(8)  # one whole step each
    logged("agent", lambda: agent.learn(8))
"""


@pytest.fixture(scope="module")
def printed():
    status, out, err = finish(start_python("-c", PROGRAM, env=FLAGS | {"TF_CPP_MIN_LOG_LEVEL": "0"}))
    assert status == 0, err[-1500:]
    return out, err


def copies(printed, name):
    """Return the shapes that went to the device, and those that came back."""
    if version("tensorflow").startswith("2.20."):
        pytest.skip("TensorFlow 2.20 does not log its copies")
    log = printed[1].split(f"<{name}>")[1].split(f"</{name}>")[0]
    return [re.findall(rf"{way} .*\[([\d,]*)\]$", log, re.M) for way in ("CPUTensorToDevice", "DeviceTensorToCPU")]


def test_the_step_is_on_the_device_and_the_averages_are_on_the_host(printed):
    assert printed[0].splitlines() == ["{'XLA_CPU:0'}", "{'ndarray'}"]


def test_a_plain_step_sends_its_batch_and_reads_one_short_vector(printed):
    sent, read = copies(printed, "plain")
    assert (sent, read) == (["10,3"], ["5"])


def test_all_statistics_come_in_one_copy_and_only_a_refresh_sends_eigenbases(printed):
    sizes = (3 + 1, 6, 6 + 1, 1)  # of the factors
    packed = sum(size**2 + 1 for size in sizes)  # each with its count
    bases = {f"{size},{size}" for size in sizes}
    for name, expected in ("statistics", set()), ("refresh", bases):
        sent, read = copies(printed, name)
        assert read == ["2", str(packed), "5"]
        assert {shape for shape in sent if "," in shape} == {"10,3"} | expected


def test_an_update_of_a_convolutional_agent_reads_no_weights_and_little_else(printed):
    _, read = copies(printed, "agent")
    assert not [shape for shape in read if shape.count(",") > 1 or "7" in shape.split(",")]
    assert 3 <= len(read) <= 14, read
