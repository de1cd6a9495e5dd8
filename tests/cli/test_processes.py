"""The commands in processes of their own: signals, faults, and files that must stand alone."""

import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

from acktr import ACKTR
from acktr.cli.main import main
from common.commands import ROOT, finish, log_problems, logged_steps, start, wait_until
from common.toy_envs import Bandit

SMALL = ["--num-envs", 4, "--rollout-steps", 25]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_costs_at_most_the_time_since_the_last_checkpoint(number, tmp_path):
    run = tmp_path / "my run"
    process = start("train", "CartPole-v1", "--steps", "1G", "--out", run, *SMALL)
    wait_until(lambda: logged_steps(run), process)
    process.send_signal(number)
    status, _, err = finish(process)
    saved = ACKTR.load(run / "agent.acktr").steps
    if number != signal.SIGKILL:
        assert (status, saved) == (128 + number, logged_steps(run))
        assert f"acktr resume '{run}'" in err
    assert main(["resume", str(run), "--steps", str(saved + 300)]) == 0
    assert (logged_steps(run), log_problems(run)) == (saved + 300, [])


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, "the simulator broke"),
        ("hang", 0, "environment 0 hung"),
        ("hang", 2, "worker 0 (environments 0–1) hung"),
    ],
)
def test_a_failing_environment_stops_the_run_saved_and_tidy(fault, workers, message, tmp_path):
    marker, run = tmp_path / "marker", tmp_path / "run"
    marker.touch()
    options = ["--env-kwargs", f"fault={fault}", f"marker={marker}", "--workers", workers, "--env-timeout", 3, *SMALL]
    status, _, err = finish(start("train", "common.toy_envs:Faulty-v0", "--steps", 300, "--out", run, *options))
    assert status == 1
    assert all(text in err for text in ("Faulty-v0 failed", message, "toy_envs.py", "saved at step 100"))
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(marker) in (p.info["cmdline"] or [])]
    marker.unlink()
    assert (main(["resume", str(run)]), logged_steps(run), log_problems(run)) == (0, 300, [])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_that_is_suspended_in_a_step_has_not_hung(workers, tmp_path):
    options = ["--env-kwargs", "fault=suspend", "--num-envs", 1, "--workers", workers, "--env-timeout", 3]
    process = start("train", "common.toy_envs:Faulty-v0", "--steps", 64, "--out", tmp_path / "run", *options)
    parent = psutil.Process(process.pid)
    wait_until(lambda: psutil.STATUS_STOPPED in [p.status() for p in (parent, *parent.children())], process)
    parent.suspend()
    time.sleep(3.2)
    for each in (parent, *parent.children()):
        each.resume()
    status, _, err = finish(process)
    assert (status, logged_steps(tmp_path / "run")) == (0, 64), err


def test_mujoco_trains_without_chatter_or_litter(tmp_path):
    status, out, err = finish(start("train", "HalfCheetah-v5", "--steps", 100, "--out", "run", *SMALL, cwd=tmp_path))
    assert (status, len(out.splitlines()), len(err.splitlines())) == (0, 1, 3), out + err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


LOAD = """
import sys, numpy as np, acktr
np.save(sys.argv[3], acktr.ACKTR.load(sys.argv[1]).predict(np.load(sys.argv[2]), deterministic=True)[0])
"""
SERVE = """
import sys
sys.modules["acktr"] = sys.modules["gymnasium"] = None
import numpy as np, tensorflow as tf
serve, observations = tf.saved_model.load(sys.argv[1]).signatures["serving_default"], np.load(sys.argv[2])
actions = [[serve(observation=observations[i : i + n])["action"] for i in range(0, 100, n)] for n in (1, 7)]
np.save(sys.argv[3], [np.concatenate(parts) for parts in actions])
"""


def test_a_new_process_and_the_export_give_the_same_actions(tmp_path):
    box = gymnasium.spaces.Box
    task = (
        box(0, 2000, (2,)),
        box(-3, 5, (1,)),
        lambda c, r: np.float32(1000 + c + r.random(2)),
        lambda c, a: -abs(a[0] - 3 * c),
    )
    agent = ACKTR(lambda: Bandit(*task)).learn(4000)
    observations = np.float32(1000 + 2 * np.random.default_rng(0).random((100, 2)))
    expected = agent.predict(observations, deterministic=True)[0]
    assert np.ptp(expected) > 1
    agent.save(tmp_path / "agent")
    np.save(tmp_path / "in.npy", observations)
    assert main(["export", str(tmp_path / "agent"), "--out", str(tmp_path / "model")]) == 0
    for code, path in [(LOAD, "agent"), (SERVE, "model")]:
        subprocess.run(
            [sys.executable, "-c", code, *(tmp_path / name for name in (path, "in.npy", "out.npy"))],
            check=True,
            cwd=ROOT,
        )
        assert np.abs(np.load(tmp_path / "out.npy") - expected).max() < 1e-5


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&- <&-"])
def test_a_run_trains_on_when_nobody_can_read_its_output(redirection, tmp_path):
    shell = ["bash", "-c", f'set -o pipefail; "$@" {redirection}', "bash"]
    status, _, _ = finish(start("train", "CartPole-v1", "--steps", 200, "--out", tmp_path, *SMALL, prefix=shell))
    assert (status, ACKTR.load(tmp_path).steps, log_problems(tmp_path)) == (0, 200, [])


def test_help_on_a_console_that_lacks_some_characters():
    status, out, _ = finish(start("train", "--help", env={"PYTHONIOENCODING": "ascii"}))
    assert (status, "--gae-lambda" in out) == (0, True)
