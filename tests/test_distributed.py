"""Logical CPU devices stand in for accelerators, and processes on loopback for machines."""

import json
import shutil
import socket
import subprocess
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import ACKTR, evaluate, kfac
from acktr.cli.main import main
from acktr.compute.replicas import Replicas
from acktr.curvature.averages import RunningAverages
from common.commands import finish, log_problems, logged_steps, start_python, wait_until
from common.dense import flat
from common.reference_models import IMMEDIATE, build_optimizer, load_case


def mirrored(count):
    return tf.distribute.MirroredStrategy([f"CPU:{index + 1}" for index in range(count)])


def weights_after_steps(name, strategy=None, size=12, distribute=False, **settings):
    case, rng = load_case(name), np.random.default_rng(0)
    with (strategy or tf.distribute.get_strategy()).scope():
        model, optimizer = build_optimizer(case, **settings)
    for _ in range(4):
        batch = rng.normal(size=(size, *case["input_shape"])), rng.integers(3, size=size)
        if distribute:
            batch = next(iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch))))
        optimizer.step(*batch, mask=np.arange(size) % 5 > 0 if name == "conv" else None)
    for variable in model.weights if strategy else []:
        first, *copies = strategy.experimental_local_results(variable.value)
        assert all(np.array_equal(first.numpy(), copy.numpy()) for copy in copies)
    return flat(model.get_weights())


BLOCKS = ["conv", "rnn_kron_series_1", "rnn_kron_series_2", "scale_shift_full", "scale_shift_diagonal"]
RULES = ["mlp_regular_clipped", "mlp_adam_clipped", "mlp_qmodel", "mlp_qmodel_fixedmu", "adaptive_damping"]


@pytest.mark.parametrize("name", BLOCKS + RULES)
def test_replicas_equal_one_device_on_the_joined_batch(name):
    alone = weights_after_steps(name)
    for count in (2, 4):
        np.testing.assert_allclose(weights_after_steps(name, mirrored(count)), alone, atol=1e-9)


@pytest.mark.parametrize("options", [{"size": 11, "micro_batches": 2}, {"distribute": True}])
def test_uneven_and_already_distributed_batches(options):
    alone = weights_after_steps("mlp_regular", size=options.get("size", 12))
    np.testing.assert_allclose(weights_after_steps("mlp_regular", mirrored(2), **options), alone, atol=1e-9)


@pytest.mark.parametrize("statistic", ["0.input", "0.output", "0.input.lag", "0.output.lag"])
def test_that_comparison_notices_a_statistic_that_is_not_averaged(statistic, monkeypatch):
    alone = weights_after_steps("rnn_kron_series_2")
    total, update, local = Replicas.total, RunningAverages.update, {}

    def remember_first_replica(self, per_replica):
        local["packed"] = np.asarray(per_replica[0][-1])
        return total(self, per_replica)

    def update_from_first_replica(self, statistics, decay):
        names = list(statistics)
        begin = sum(statistics[name][0].size + 1 for name in names[: names.index(statistic)])
        *values, count = local["packed"][begin : begin + statistics[statistic][0].size + 1]
        update(self, {**statistics, statistic: (np.reshape(values, statistics[statistic][0].shape), count)}, decay)

    monkeypatch.setattr(Replicas, "total", remember_first_replica)
    monkeypatch.setattr(RunningAverages, "update", update_from_first_replica)
    assert np.abs(weights_after_steps("rnn_kron_series_2", mirrored(2)) - alone).max() > 1e-5


def test_replicas_draw_different_samples_and_skip_together():
    with mirrored(2).scope():
        kernel = tf.Variable(tf.ones((1, 2)))
        objective = lambda x: (tf.reduce_mean(x @ kernel), kfac.Normal(x @ kernel))
        optimizer = kfac.KfacOptimizer(objective, [kernel], learning_rate=0.1, **IMMEDIATE)
    optimizer.step(np.ones((2, 1), np.float32))
    assert np.linalg.eigvalsh(next(iter(optimizer.get_stats().values())).bprop)[0] > 1e-4  # one sample has rank 1
    before = kernel.numpy()
    assert optimizer.step(np.float32([[1], [np.inf]])).skipped
    assert all(np.array_equal(copy.numpy(), before) for copy in kernel.values)


def test_a_batch_that_a_tpu_cannot_share_equally_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(tf.distribute, "TPUStrategy", tf.distribute.MirroredStrategy)
    with pytest.raises(ValueError, match="batch of 13 does not divide over the TPU's 2 replicas"):
        weights_after_steps("regression", mirrored(2), size=13)


@pytest.mark.parametrize("settings", [{"momentum_type": "qmodel"}, {"jit_compile": True, "learning_rate": 0.1}])
def test_an_lstm_never_asks_for_cudnn_where_its_kernel_would_not_do(settings, monkeypatch):
    model = keras.Sequential([keras.Input((2, 1)), keras.layers.LSTM(2)])
    monkeypatch.setattr("keras.src.backend.rnn.lstm", cudnn := Mock(side_effect=NotImplementedError))
    objective = lambda x: (tf.reduce_mean((y := model(x)) ** 2), kfac.Normal(y))
    optimizer = kfac.KfacOptimizer(objective, model.trainable_variables, cold_steps=0, **settings)
    for statistics in (True, False):
        assert not optimizer.step(np.ones((4, 2, 1), np.float32), statistics=statistics).skipped
    assert not cudnn.called
    model(np.ones((4, 2, 1)))
    assert cudnn.called


def test_the_device_check_reports_each_case():
    status, out, _ = finish(start_python("-m", "scripts.check_device", "--only", "conv", "control"))
    assert status == 0
    assert "| Reference steps | conv | within" in out and "steps/s on CPU:0 |" in out


def test_statistics_are_on_the_host_and_the_step_on_the_models_device():
    with tf.device("CPU:2"):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    objective = lambda x: (tf.reduce_mean(model(x) ** 2), kfac.Normal(model(x)))
    optimizer = kfac.KfacOptimizer(objective, model.trainable_variables, learning_rate=0.1, **IMMEDIATE)
    optimizer.step(np.ones((4, 3), np.float32))
    assert all(isinstance(array, np.ndarray) for array in optimizer._estimator.averages.estimates.values())
    on_device = [*optimizer._stepper.velocity, *optimizer._estimator.basis.values()]
    assert {tensor.backing_device.rpartition("device:")[2] for tensor in on_device} == {"CPU:2"}


@pytest.mark.parametrize(
    ("name", "replicas"), [("conv", 0), ("rnn_kron_series_2", 0), ("mlp_qmodel", 0), ("scale_shift_conv", 2)]
)
def test_xla_gives_the_same_step(name, replicas):
    compiled = weights_after_steps(name, mirrored(replicas) if replicas else None, jit_compile=True)
    np.testing.assert_allclose(compiled, weights_after_steps(name), atol=1e-9)


@pytest.mark.learning
@pytest.mark.parametrize("settings", [{"jit_compile": True}, {"optimizer": "rmsprop", "rollout_steps": 5}])
def test_the_agent_under_a_strategy(settings, tmp_path):
    with mirrored(2).scope():
        agent = ACKTR("CartPole-v1", **settings)
    agent.learn(20_000).save(tmp_path / "agent")
    assert evaluate(ACKTR.load(tmp_path / "agent"), 5).mean_return > 60


@pytest.fixture
def isolated():
    """Start Python processes that see only each other's loopback, if the system allows that.

    TensorFlow's worker server listens on every interface, with no authentication.
    """
    holder, prefix, started = None, [], []
    if shutil.which("ip") and shutil.which("nsenter") and not subprocess.run(["unshare", "-n", "true"]).returncode:
        holder = subprocess.Popen(
            ["unshare", "-n", "sh", "-c", "ip link set lo up; echo; exec sleep 900"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        prefix = ["nsenter", "-n", "-t", str(holder.pid)]

    def launch(*words, env):
        started.append(start_python(*words, env=env, prefix=prefix))
        return started[-1]

    yield launch
    for process in filter(None, [*started, holder]):
        process.kill()
        process.wait()


def cluster():
    """Return the environments of two workers, on free loopback ports."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
    configs = [{"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}} for index in (0, 1)]
    return [{"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"} for config in configs]


WORKER = """
import sys, numpy as np, tensorflow as tf, acktr
from acktr.callbacks import StopAtReturn
with tf.distribute.MultiWorkerMirroredStrategy().scope():
    agent = acktr.ACKTR("CartPole-v1")
if sys.argv[2] == "1":  # another processor: its eigenvalues differ a little
    eigh = np.linalg.eigh
    np.linalg.eigh = lambda matrix: eigh(1.01 * matrix)
first = agent.runner.collect(1).observations
agent.learn(150_000, callbacks=StopAtReturn(490, episodes=20)).save(sys.argv[1])
np.save(sys.argv[1] + ".npy", first)
"""


@pytest.mark.learning
def test_two_workers_solve_cartpole_with_identical_weights(tmp_path, isolated):
    paths = [tmp_path / str(index) for index in (0, 1)]
    workers = [isolated("-c", WORKER, path, path.name, env=env) for path, env in zip(paths, cluster(), strict=True)]
    for worker in workers:
        status, _, err = finish(worker)
        assert status == 0, err
    chief, other = map(ACKTR.load, paths)
    np.testing.assert_array_equal(flat(chief.get_weights()), flat(other.get_weights()))
    assert evaluate(chief, 10).mean_return >= 475
    first, second = (np.load(f"{path}.npy") for path in paths)
    assert first.shape == (1, 8, 4)
    assert (chief.steps % 512, chief.steps, chief.episodes) == (0, other.steps, other.episodes)
    assert not np.isin(first, second).any()


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_worker_dies_the_other_stops_and_the_run_resumes(victim, tmp_path, isolated):
    run, options = tmp_path / "run", ["--strategy", "multi-worker", "--peer-timeout", 15]
    train = [
        "-m",
        "acktr",
        "train",
        "CartPole-v1",
        "--steps",
        "1G",
        "--checkpoint-seconds",
        0.5,
        "--out",
        run,
        *options,
    ]
    workers = [isolated(*train, env=env) for env in cluster()]
    wait_until(lambda: logged_steps(run) > 2000, workers[0])
    workers[victim].kill()
    finish(workers[victim])
    status, _, err = finish(workers[1 - victim])
    assert (status, "nother worker" in err, "acktr resume" in err, "Traceback" in err) == (1, True, True, False), err
    assert err.count("port has no authentication") == 1
    total = ACKTR.load(run / "agent.acktr").steps + 1024
    if victim == 0:  # on fewer machines, too
        assert main(["resume", str(run), "--steps", str(total)]) == 0
    else:
        workers = [isolated("-m", "acktr", "resume", run, "--steps", total, *options, env=env) for env in cluster()]
        assert [finish(worker)[0] for worker in workers] == [0, 0]
    assert (logged_steps(run), log_problems(run)) == (total, [])
