import dataclasses
import sys

import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.cli import batches
from acktr.cli.main import main
from acktr.config.files import resolve_settings
from acktr.envs.backends import pool
from acktr.experiments.comparison import confidence_interval
from acktr.experiments.jobs import run_jobs
from acktr.experiments.report import draw, table
from acktr.experiments.results import History, Result, ScoredJob
from acktr.experiments.suites import SUITES, find_suite, task_of
from common.commands import log_problems
from scripts import bench_ablations, publish_results


def result(score, env="Hopper-v5", seed=0, **changes):
    fields = {"preset": "mujoco", "steps": 10**6, "seconds": 1, "backend": "gymnasium", "steps_to_target": None}
    return Result(env=env, seed=seed, score=score, curve=[], **fields | changes)


@pytest.fixture
def started(monkeypatch):
    """The jobs that the command starts. Each gets its seed as its score."""
    jobs = []

    def pretend(unfinished, *_):
        for job in unfinished:
            jobs.append(job)
            job.directory.path.mkdir(parents=True, exist_ok=True)
            preset, seed = job.settings["preset"], job.settings["seed"]
            result(seed, job.task, seed, preset=preset, steps=job.steps).write(job.result_file)
        return [], []

    monkeypatch.setattr(batches, "run_jobs", pretend)
    return jobs


def test_a_run_is_trained_skipped_extended_and_never_mixed_with_another(tmp_path, capsys):
    command = ["reproduce", "mujoco", "--envs", "reacher", "--seeds", "7", "--out", str(tmp_path)]
    job = ScoredJob.plan(find_suite("mujoco"), "mujoco", "Reacher-v5", 7, 500, tmp_path)
    assert main([*command, "--steps", "500"]) == 0
    text = capsys.readouterr().out
    assert text == (tmp_path / "mujoco.md").read_text()
    assert "Cut short" in text
    assert (tmp_path / "mujoco.png").read_bytes().startswith(b"\x89PNG")
    agent = ACKTR.load(job.directory.checkpoint)
    assert (agent.settings.seed, agent.settings.total_steps) == (7, 10**6)
    assert job.result().score == pytest.approx(evaluate(agent, 20).mean_return, abs=0.01)
    assert job.result().settings["damping"] == agent.settings.damping

    assert main([*command, "--steps", "500"]) == 0
    assert "0 of 1 runs to do" in capsys.readouterr().err

    longer = dataclasses.replace(job, steps=agent.steps + 1)
    assert longer.result() is None
    assert batches.work(longer) == 0
    assert f"at step {agent.steps:,}" in capsys.readouterr().err
    assert log_problems(job.directory.path) == []

    assert main([*command, "--steps", "500"]) == 2
    assert "more than 500" in capsys.readouterr().err
    assert main([*command, "--steps", "2M"]) == 2
    assert "total_steps is 1000000 there, not 2000000" in capsys.readouterr().err


def test_shards_cover_the_list_once_and_report_on_all_of_it(started, tmp_path, capsys):
    for shard in range(1, 6):
        assert main(["reproduce", "paper-mujoco", "--out", str(tmp_path), "--shard", f"{shard}/5"]) == 0
        assert ("Incomplete" in capsys.readouterr().out) == (shard < 5)
    assert len(started) == len({job.path for job in started}) == 2 * 6 * 3
    assert {job.steps for job in started} == {10**6}


def test_lists_as_people_type_them(started, tmp_path):
    words = ["--envs", "pong,Breakout", "PongNoFrameskip-v4", "--seeds", "3-4,", "9", "3", "--no_control"]
    assert main(["reproduce", "paper_atari", "--out", str(tmp_path), *words]) == 0
    assert [(job.settings["preset"], job.settings["seed"], job.env) for job in started] == [
        ("paper-atari", seed, f"{game}NoFrameskip-v4") for seed in (3, 4, 9) for game in ("Pong", "Breakout")
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mujco"], "Did you mean 'mujoco'"),
        (["mujoco", "--envs", "Hoper"], "Did you mean 'Hopper'"),
        (["mujoco", "--envs", "CartPole-v1"], "not one of the mujoco environments"),
        (["mujoco", "--seeds", "5-2"], "must rise"),
        (["mujoco", "--seeds", "1.5"], "whole number"),
        (["mujoco", "--seeds", "1e30"], "seed must be below"),
        (["mujoco", "--shard", "0/4"], "from 1 to N"),
    ],
)
def test_wrong_input_starts_nothing(words, message, started, tmp_path, capsys):
    assert main(["reproduce", *words, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_result_from_the_first_release_opens(tmp_path):
    (tmp_path / "result.json").write_text(
        '{"preset": "mujoco", "env": "Hopper-v5", "seed": 0, "steps": 1000000, "seconds": 1, "backend": "gymnasium",'
        ' "score": 7.5, "steps_to_target": null, "curve": []}'
    )
    assert Result.read(tmp_path / "result.json") == result(7.5)


def test_the_interval_is_students():
    # s = 1, and the 97.5% point of t with two degrees of freedom is 4.303.
    assert confidence_interval([1, 2, 3]) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)


def test_the_table():
    runs = [result(8 * 787, "Humanoid-v5"), result(5318, seed=1), result(5118)]
    text = table(find_suite("mujoco"), runs)
    row = "| Hopper-v5 | mujoco | 1M | 0: 5,118; 1: 5,318 | **5,218** | 3,947 to 6,489 | 2,609 | 3,618 |"
    assert text.splitlines()[2] == row
    assert "2.00, 8.00. Their geometric mean is **4.00**" in text
    assert "Tuned PPO: Tianshou" in text
    assert "Cut short" not in text
    assert "geometric" not in table(find_suite("mujoco"), [dataclasses.replace(run, steps=10) for run in runs])


@pytest.mark.parametrize(("steps", "note"), [(300_000, "Cut short"), (2_000_000, "Run longer")])
def test_a_mean_and_a_published_figure_are_only_of_runs_of_one_length(steps, note):
    runs = [result(3000), result(1000, seed=1, steps=steps), result(4000, "Ant-v5")]
    text = table(find_suite("mujoco"), runs)
    *hoppers, ant = text.splitlines()[2:5]
    assert set(hoppers) == {
        "| Hopper-v5 | mujoco | 1M | 0: 3,000 | **3,000** | – | 2,609 | 3,618 |",
        f"| Hopper-v5 | mujoco | {steps / 1e6:g}M | 1: 1,000 | **1,000** | – | – | – |",
    }
    assert ant.endswith("| 3,258 | 4,982 |")
    assert f"**{note}:** the budget is 1M steps. The published figures" in text


def test_a_history_counts_the_agents_steps_and_not_the_episodes_lengths():
    returns = np.array([-21] * 10 + [21] * 40)
    history = History(returns, steps=np.array([0, 100, 200, 300]), episodes=np.array([0, 39, 40, 50]), seconds=1)
    # Two losses in 32 games average 18.4, and three 17.1. That is the 40th game.
    assert (history.steps_to(18), history.steps_to(21), history.steps_to(22)) == (200, 300, None)
    assert history.recent_mean(100) == 21 * 30 / 50
    assert history.curve()[-1] == (300, 21)


def test_a_source_with_budgets_of_its_own_gets_no_ratio_and_no_claim_about_them():
    same = {"preset": "control", "seed": 0, "seconds": 1, "backend": "", "steps_to_target": None, "curve": []}
    for steps in (1000, 10**6):
        runs = [Result(env=env, score=250, steps=steps, **same) for env in ("CartPole-v1", "BipedalWalker-v3")]
        text = table(find_suite("control"), runs)
        assert "| 0: 250 | **250** | – | 288 |" in text
        assert ("Cut short" in text, "left out" in text, "geometric" in text) == (steps == 1000, False, False)


@pytest.mark.parametrize("name", SUITES)
def test_every_task_of_a_suite_exists_and_has_a_published_figure(name):
    if name in ("dmc", "goals") and not pool.is_installed():
        pytest.skip("needs the extra envpool")
    suite = find_suite(name)
    assert [suite.find_env(env) for env in suite.envs] == suite.envs
    assert {task_of(suite.find_env(task_of(env))) for env in suite.envs} == set(map(task_of, suite.envs))
    optimizers = [resolve_settings(preset, {}).optimizer for preset in suite.presets]
    assert optimizers in (["kfac"], ["kfac", "rmsprop"], ["kfac", "adam"])


def test_the_table_shows_failed_seeds(started, tmp_path, monkeypatch):
    command = ["reproduce", "mujoco", "--out", str(tmp_path), "--envs", "Hopper"]
    assert main([*command, "--seeds", "0"]) == 0
    monkeypatch.setattr(batches, "run_jobs", lambda jobs, *_: run_jobs(jobs, 2, ["-c", "raise SystemExit(1)"]))
    assert main([*command, "Ant", "--seeds", "0-1"]) == 1
    text = (tmp_path / "mujoco.md").read_text()
    assert "| 0: 0.0; 1: failed |" in text
    assert "| Ant-v5 | mujoco | – | 0: failed; 1: failed |" in text


@pytest.mark.skipif(not pool.is_installed(), reason="needs the extra envpool")
def test_dmc_repeats_actions_and_has_published_means_at_two_budgets(started, tmp_path, capsys):
    assert main(["reproduce", "dmc", "--out", str(tmp_path / "short")]) == 0
    assert {(job.settings["action_repeat"], job.steps) for job in started} == {(2, 100_000)}
    assert "8 tasks at 0.1M: replay **1.0**; SimbaV2 579; TD-MPC2 526; SAC 188." in capsys.readouterr().out
    assert main(["reproduce", "dmc", "--steps", "500k", "--seeds", "4", "--out", str(tmp_path / "long")]) == 0
    text = capsys.readouterr().out
    assert "| CheetahRun-v1 | replay | 0.5M | 4: 4.0 | **4.0** | – | 920 | 844 | 730 |" in text
    assert "8 tasks at 0.5M: replay **4.0**; SimbaV2 757; TD-MPC2 754; SAC 501." in text
    for suite, env in [("dmc", "Hopper-v5"), ("dmc", "FetchPush-v4"), ("replay", "CheetahRun-v1")]:
        assert main(["reproduce", suite, "--envs", env, "--out", str(tmp_path)]) == 2
        assert f"{env} is not one of the" in capsys.readouterr().err


def test_dmc_without_envpool_starts_nothing(started, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert (main(["reproduce", "dmc", "--out", str(tmp_path)]), started) == (2, [])
    assert "pip install 'acktr[envpool]'" in capsys.readouterr().err


def test_suites_that_share_a_preset_are_published_apart(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("<!-- table: dmc -->\n<!-- end -->")
    for name, path in {"RESULTS": tmp_path, "PLOTS": tmp_path, "PAGE": page}.items():
        monkeypatch.setattr(publish_results, name, path)
    monkeypatch.setattr(bench_ablations, "draw", lambda path: None)
    assert "| Task | Preset |" in publish_results.rebuilt_page()  # with no runs yet
    runs = [
        result(5, "CheetahRun-v1", preset="replay", steps=steps, settings={"action_repeat": 2})
        for steps in (100_000, 500_000)
    ] + [result(5, preset="replay", settings={"seed": 0})]
    for run in runs:
        (folder := tmp_path / str(run.steps) / "replay" / f"{run.env}-seed0").mkdir(parents=True)
        run.write(folder / "result.json")
    monkeypatch.setattr(sys, "argv", ["publish_results", *(str(tmp_path / str(run.steps)) for run in runs)])
    publish_results.main()
    assert sorted(publish_results.recorded("dmc"), key=lambda run: run.steps) == runs[:2]
    assert publish_results.recorded("replay") == runs[2:]
    assert page.read_text("utf-8").count("| CheetahRun-v1 |") == 2


def test_a_run_beyond_the_budget_is_not_drawn_as_one_more_seed(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("acktr.experiments.report.plot_lines", lambda lines, *_: drawn.extend(lines))
    runs = [dataclasses.replace(result(1, steps=steps), curve=[(steps, 1)]) for steps in (10**5, 10**6, 3 * 10**6)]
    draw(find_suite("mujoco"), runs, tmp_path / "curves.png")
    assert [line.label for line in drawn] == ["mujoco", "mujoco", "mujoco for 3M"]
