import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from acktr.cli.main import main
from acktr.experiments.comparison import interquartile_mean
from acktr.experiments.curves import read_curves
from acktr.experiments.finding import find_runs
from acktr.experiments.jobs import Job, run_jobs
from acktr.experiments.plotting import plot_curves
from common.commands import ROOT
from common.fake_runs import write_monitor, write_run


@pytest.fixture
def compared(tmp_path, capsys):
    def comparing(*words):
        assert main(["compare", str(tmp_path), *words]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in words else text

    return comparing


@pytest.fixture
def sweep(tmp_path):
    for gamma, scores in {0.99: [10, 40, 10], 0.9: [1, 2, 3]}.items():
        for seed, score in enumerate(scores):
            returns = [-99] * 5 + [score - 1, score + 1] * 50
            write_run(tmp_path / f"{gamma}-{seed}", returns, gamma=gamma, seed=seed, workers=seed)
    return tmp_path


def test_runs_are_grouped_by_the_settings_that_differ(sweep, compared):
    low, high = compared("--json")
    assert [low[key] for key in ("env", "settings", "seeds", "scores")] == [
        "A-v0",
        {"gamma": 0.9},
        [0, 1, 2],
        [1, 2, 3],
    ]
    # The standard error is 10, and the 97.5% point of t with two degrees of freedom is 4.303.
    assert [high["mean"], high["low"], high["high"]] == pytest.approx([20, 20 - 43.03, 20 + 43.03], abs=0.01)


def test_text_markdown_and_csv(sweep, compared):
    cells = ["A-v0", "gamma=0.99", "1,050", "20.0", "-23.0 to 63.0", "0: 10.0; 1: 40.0; 2: 10.0"]
    assert re.split(r"  +", compared().splitlines()[2]) == cells
    assert compared("--format", "markdown").splitlines()[3] == f"| {' | '.join(cells)} |"
    row = list(csv.DictReader(compared("--csv").splitlines()))[1]
    assert (row["gamma"], json.loads(row["scores"]), float(row["mean"])) == ("0.99", [10, 40, 10], 20)


def test_a_users_text_stays_text(tmp_path, compared):
    write_run(tmp_path / "run", [1], env="=a|*b*_")
    assert r"| =a\|\*b\*\_ |" in compared("--markdown")
    assert compared("--csv").splitlines()[1].startswith("'=a|*b*_,")


def test_evaluations_are_the_score_only_if_every_run_has_them(sweep, compared):
    for number, folder in enumerate(sorted(sweep.iterdir())):
        assert compared("--json")[0]["scores"] == [1, 2, 3]
        (folder / "evaluations.csv").write_text(f"steps,mean_return,std_return\n500,0,0\n1050,{7 + number},0\n")
    assert compared("--json")[0]["scores"] == [7, 8, 9]
    assert compared("--json", "--y", "return", "--window", "1")[0]["scores"] == [2, 3, 4]


def test_an_unfinished_run_is_not_averaged_with_the_finished(sweep, compared):
    write_run(sweep / "late", [-5], planned=1050, gamma=0.9, seed=3)
    groups = [(group["settings"], group["mean"], group["low"] is None) for group in compared("--json")]
    assert groups[:2] == [({"gamma": 0.9}, 2, False), ({"gamma": 0.9, "unfinished": True}, -5, True)]


def test_runs_that_only_their_folders_tell_apart(tmp_path, compared):
    for name, score in {"wide": 1, "deep": 5}.items():
        for seed in (0, 1):
            write_run(tmp_path / name / f"seed{seed}", [score], seed=seed)
    assert {group["settings"]["folder"]: group["scores"] for group in compared("--json")} == {
        "wide": [1, 1],
        "deep": [5, 5],
    }


def test_an_old_run_does_not_pass_for_one_of_todays_preset(tmp_path, compared):
    config = write_run(tmp_path / "old", [1], preset="mujoco") / "config.toml"
    config.write_text(re.sub(r"(async_critic|image_layout) = .*\n", "", config.read_text()))
    write_run(tmp_path / "new", [2], preset="mujoco", seed=1)
    assert [group["settings"] for group in compared("--json")] == [{"async_critic": False}, {"async_critic": True}]


def test_several_tasks_get_the_interquartile_mean_of_scaled_scores(tmp_path, compared):
    table = {("A-v0", 0.9): [0, 2], ("A-v0", 0.99): [6, 10], ("B-v0", 0.9): [100, 400], ("B-v0", 0.99): [900, 1100]}
    for (env, gamma), scores in table.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path / f"{env}{gamma}-{seed}", [score], env, gamma=gamma, seed=seed)
    # Scaled, they are 0, 0.2, 0, 0.3 and 0.6, 1, 0.8, 1.
    assert [group["overall"]["iqm"] for group in compared("--json")] == pytest.approx([0.1, 0.9] * 2)
    assert "gamma=0.99  0.900" in compared()


def test_the_bootstrap_resamples_within_each_task():
    assert interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
    tasks, rng = [np.arange(8.0), 3 * np.arange(8.0)], np.random.default_rng(1)
    drawn = np.sort(np.hstack([rng.choice(task, (20_000, 8)) for task in tasks]))[:, 4:12].mean(1)
    assert interquartile_mean(tasks)[1:] == pytest.approx(np.percentile(drawn, [2.5, 97.5]), abs=0.26)


def test_comparing_and_plotting_do_not_import_tensorflow(sweep):
    code = (
        "import sys; sys.modules['tensorflow'] = sys.modules['keras'] = None; from acktr.cli.main import main; "
        "sys.exit(main(['compare', sys.argv[1]]) or main(['plot', sys.argv[1], '--out', sys.argv[1] + '/a.svg']))"
    )
    subprocess.run([sys.executable, "-c", code, sweep], check=True, cwd=ROOT, capture_output=True)
    assert (sweep / "a.svg").exists()


def test_failed_seeds_are_shown_however_far_they_came(tmp_path, compared):
    runs = [tmp_path / f"A-v0/default/seed{seed}" for seed in range(5)]
    for seed, returns in enumerate([[1, 3], [9], [], []]):
        write_run(runs[seed], returns, planned=20, seed=seed)
    jobs = [Job("", "A-v0", 20, {}, runs[seed]) for seed in (1, 2, 4)]
    run_jobs(jobs, 2, ["-c", "raise SystemExit(1)"])
    whole, partial = compared("--json")
    reasons = {1: "failed", 2: "failed", 3: "unfinished", 4: "failed"}
    assert (whole["scores"], partial["scores"]) == ([2], [9])
    assert {run["seed"]: run["reason"] for run in whole["left_out"]} == reasons
    for form in ("text", "markdown", "csv"):
        assert "1: failed; 2: failed; 3: unfinished; 4: failed" in compared("--format", form)
    (panel,) = plot_curves(read_curves(find_runs(runs[:2])), tmp_path / "a.svg").axes
    assert [line.get_label() for line in panel.lines] == ["ACKTR", "ACKTR, failed"]


def test_keywords_that_look_alike_stay_apart(tmp_path, compared):
    for number, tag in enumerate([1, "1", None, "None"]):
        write_run(tmp_path / f"{number}", [number], env_kwargs={"tag": tag}, seed=number)
    shown = {line.split()[1].removeprefix("env_kwargs.tag=") for line in compared().splitlines()[1:5]}
    assert shown == {"1", "'1'", "None", "'None'"}


def test_a_repeated_seed_does_not_narrow_the_interval(sweep, compared):
    before = compared("--json")[1]
    shutil.copytree(sweep / "0.99-0", sweep / "0.99-3")
    after = compared("--json")[1]
    assert [after[key] for key in ("mean", "low", "high")] == [before[key] for key in ("mean", "low", "high")]


@pytest.mark.parametrize(
    ("place", "monitor"), [(".", None), ("eval", None), ("eval", "."), ("eval_logs", "."), ("eval", "eval")]
)
def test_the_evaluations_of_stable_baselines3(place, monitor, tmp_path, compared):
    for seed in (1, 2):
        run = tmp_path / f"ppo/Game-v0_{seed}"
        (run / place).mkdir(parents=True)
        arrays = {"results": [[0, 0], [seed, 3 * seed]], "successes": [[False, False], [True, seed == 2]]}
        np.savez(run / place / "evaluations.npz", timesteps=[30, 60], ep_lengths=[[1, 1], [4, 6]], **arrays)
        if monitor:
            write_monitor(run / monitor, "r,l,t\n7,60,1\n")
    (group,) = compared("--json")
    assert [group[key] for key in ("env", "seeds", "scores", "steps")] == ["Game-v0", [1, 2], [2, 4], [60, 60]]
    assert compared("--json", "--y", "eval/success_rate")[0]["scores"] == [0.5, 1]
    plot = ["plot", str(tmp_path), "--out", str(tmp_path / "a.svg")]
    assert (main(plot), main([*plot, "--x", "time"])) == (0, 0 if monitor == "." else 2)
