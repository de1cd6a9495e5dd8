import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from acktr import ACKTR
from acktr.cli.main import main
from acktr.config.files import config_text, resolve_settings
from acktr.experiments import diagnosis
from acktr.experiments.diagnosis import RunLog, from_logs

NOISE = np.random.default_rng(0).normal(size=400)
TIME = np.linspace(0, 1, 400)
GOOD = 100 * np.minimum(2 * TIME, 1) + 10 * NOISE


def logged(path, returns=GOOD, length=100, settings=None, **columns):
    steps = length * len(returns)
    progress = {"steps": steps * TIME, "seconds": 50 * TIME, "entropy": 0.7 - 0.4 * TIME, "explained_variance": 0.8}
    progress |= {"skipped_steps": 0, "env_seconds": 0.05}
    pd.DataFrame(progress | columns).to_csv(path / "progress.csv", index=False)
    pd.DataFrame({"r": returns, "l": length, "t": 0}).to_csv(path / "monitor.csv", index=False)
    (path / "config.toml").write_text(config_text("CartPole-v1", steps, resolve_settings("control", settings or {})))
    return RunLog.read(path)


@pytest.mark.parametrize(
    ("name", "log", "words"),
    [
        ("no_return_differed", {"returns": np.full(400, -200)}, "all 400 episodes returned -200.*--preset replay"),
        ("still_improving", {"returns": 100 * TIME + NOISE}, r"from (69|70).* to (89|90).*--steps 120000`"),
        ("fell_from_its_best", {"returns": np.where(TIME < 0.8, GOOD, 20)}, "is 20 now.*--max-kl 0.0013"),
        ("certain_early", {"entropy": np.where(TIME < 0.1, 0.7, 0.001)}, "began at 0.70.*--entropy-coef 0.2"),
        ("critic_explains_nothing", {"explained_variance": 0.02}, "explained 2%.*--lstm-size"),
        ("short_horizon", {"length": 3000}, "3,000 steps.*100 steps ahead.*--gamma 0.9999 "),
        ("skipped_steps", {"skipped_steps": 7 * (TIME > 0.5)}, "7 gradient step"),
        ("slow_environment", {"env_seconds": 0.12}, "96% of the time.*--preset replay"),
    ],
)
def test_each_trouble_in_the_logs_is_found_alone_with_flags_that_exist(name, log, words, tmp_path, capsys):
    (finding,) = from_logs(logged(tmp_path, **log))
    assert finding.name == name
    assert re.search(words, str(finding), re.S)
    for span in re.findall("`(--.*?)`", finding.advice):
        with pytest.raises(SystemExit, match="0"):
            main(["train", "CartPole-v1", *shlex.split(span), "--help"])


@pytest.mark.parametrize(
    "log",
    [
        {},
        {"returns": 50 * NOISE},
        {"returns": GOOD[:3]},
        {"returns": np.minimum(1000 * TIME, 500), "explained_variance": -1},  # solved, with nothing left to explain
        {"entropy": 0.6 - 3 * TIME},  # of continuous actions
        {"env_seconds": np.nan},  # not logged
    ],
)
def test_nothing_is_found_in_a_good_run_or_in_noise(log, tmp_path):
    assert from_logs(logged(tmp_path, **log)) == []


def test_an_action_that_is_only_often_at_a_bound_is_not_stuck(tmp_path):
    run, flips = logged(tmp_path), np.trunc(10 * NOISE).clip(-1, 1)[:, None]
    assert diagnosis._actions_at_bounds(run, flips) is None
    assert "1 of 2" in diagnosis._actions_at_bounds(run, np.c_[flips, np.sign(NOISE)]).evidence


def test_a_quick_gain_and_then_nothing_suggests_a_longer_horizon(tmp_path):
    run = logged(tmp_path)
    assert diagnosis._early_gain(run, [[1.0] * 1000]) is None
    assert diagnosis._early_gain(run, [[-1.0] * 50 + [0.0] * 950]) is None
    assert diagnosis._early_gain(run, [[1.0] * 90 + [0.01] * 910]).evidence.startswith("91% of the return")


@pytest.mark.parametrize(
    "flags",
    [
        "--critic-steps 3",
        "--shared-trunk true",
        "--preset replay --warmup-steps 400 --steps-per-update 8",
        "--preset replay --warmup-steps 400 --steps-per-update 8 --head-start false",
    ],
)
def test_the_horizon_is_the_one_that_the_agent_has_reached(flags, tmp_path):
    ramp = "--steps 1024 --num-envs 4 --rollout-steps 8 --gamma 0.999 --horizon-ramp 150 --horizon-growth 10"
    assert main(["train", "CartPole-v1", *f"{ramp} {flags}".split(), "--out", str(tmp_path)]) == 0
    agent = ACKTR.load(tmp_path)
    steps = (agent.optimizers.get("critic") or agent.optimizers["shared"]).steps
    assert RunLog.read(tmp_path).horizon == pytest.approx(1 / (1 - agent.settings.gamma_after(steps)), rel=0.15)


def test_train_ends_with_the_findings_in_its_logs_and_diagnose_also_plays(tmp_path, capsys):
    assert main(["train", "MountainCar-v0", "--steps", "3500", "--out", str(tmp_path / "car")]) == 0
    assert "No return differed: all 16 episodes returned -200" in capsys.readouterr().err
    seconds = RunLog.read(tmp_path / "car").progress
    assert 0 < seconds["env_seconds"].sum() < seconds["seconds"].iloc[-1]

    assert main(["train", "common.troubled_tasks:Corridor-v0", "--steps", "2k", "--out", str(tmp_path / "run")]) == 0
    capsys.readouterr()
    assert main(["diagnose", str(tmp_path / "run"), "--json"]) == 0
    findings = {finding.pop("name"): finding for finding in json.loads(capsys.readouterr().out)}
    assert findings["greedy_play_is_worse"].keys() == {"evidence", "advice"}
    assert "score -100" in findings["greedy_play_is_worse"]["evidence"]


def test_logs_without_an_agent_are_still_read_and_an_agent_without_logs_is_refused(tmp_path, capsys):
    assert main(["diagnose", str(tmp_path)]) == 2
    assert "not a run directory" in capsys.readouterr().err
    logged(tmp_path)
    assert main(["diagnose", str(tmp_path)]) == 0
    said = capsys.readouterr()
    assert (said.out, "Only the logs were read" in said.err) == ("Nothing found in 400 episodes.\n", True)
