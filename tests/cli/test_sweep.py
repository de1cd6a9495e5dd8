import json

import pytest

from acktr.cli import batches
from acktr.cli.main import main
from common.commands import finish, log_problems, start, wait_until
from common.fake_runs import write_run


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Returns the exit status, and the jobs that the words would start."""

    def planning(words):
        jobs = []
        monkeypatch.setattr(batches, "run_jobs", lambda unfinished, *_: jobs.extend(unfinished) or ([], []))
        return main(["sweep", *words.split(), "--out", str(tmp_path / "out")]), jobs

    return planning


def test_environments_seeds_and_settings_are_crossed(planned, tmp_path):
    words = "Pendulum-v1,CartPole-v1 --seeds 3 4 --vary hidden-sizes=8x8,[4,2] --vary gamma=.9 99e-2 --max-kl 0.1"
    _, jobs = planned(words)
    assert [(job.settings, job.env) for job in jobs] == [
        ({"max_kl": 0.1, "gamma": gamma, "hidden_sizes": sizes, "seed": seed}, env)
        for seed in (3, 4)
        for gamma in (0.9, 0.99)
        for sizes in ((8, 8), (4, 2))
        for env in ("Pendulum-v1", "CartPole-v1")
    ]
    assert jobs[-1].path == tmp_path / "out/CartPole-v1/gamma=0.99+hidden_sizes=4x2/seed4"
    shards = [planned(f"{words} --shard {shard}/3")[1] for shard in (1, 2, 3)]
    assert sorted(job.path for shard in shards for job in shard) == sorted({job.path for job in jobs})


def test_steps_and_keywords_of_the_environment_can_be_varied(planned):
    _, jobs = planned("Pendulum-v1 --seeds 0 --env-kwargs a=1 --vary env_kwargs.g=(1,2),x/y,x:y steps=1k")
    assert [(job.settings["env_kwargs"], job.steps) for job in jobs] == [
        ({"a": 1, "g": g}, 1000) for g in ((1, 2), "x/y", "x:y")
    ]
    assert len({job.path.parent.name for job in jobs}) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("CartPol-v1", "CartPole"),
        ("CartPole-v1 --vary gama=0.9,1", "Did you mean 'gamma'"),
        ("CartPole-v1 --vary gamma=0.9,2", "gamma must be at most 1"),
        ("CartPole-v1 --vary gamma=0,9,0,99", "same value twice"),
        ("CartPole-v1 --vary hidden_sizes=64,64", "in brackets"),
        ("CartPole-v1 --vary gamma", "takes NAME=A,B"),
        ("CartPole-v1 --vary gamma=", "no values"),
        ("CartPole-v1 --vary gamma=0.9 gamma=1", "gamma twice"),
        ("CartPole-v1 --vary gamma=0.9,1 --gamma 0.5", "both varied and set"),
        ("CartPole-v1 --vary seed=1,2", "--seeds"),
        ("CartPole-v1 --seed 1", "--seeds"),
        ("CartPole-v1 --seeds 0-9999 --vary gamma=0.9,1", "20,000 runs"),
    ],
)
def test_wrong_input_starts_nothing(words, message, planned, capsys):
    assert planned(words) == (2, [])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--steps 20", "gamma is 0.5 there, not 0.99"),
        ("--gamma 0.5", "steps is 20 there, not 150000"),
        ("--gamma 0.5 --steps 20 --eval-every 5", "eval_every is 0 there"),
    ],
)
def test_a_folder_with_another_run_is_refused(words, message, planned, tmp_path, capsys):
    write_run(tmp_path / "out/CartPole-v1/default/seed0", [1, 2], "CartPole-v1", gamma=0.5)
    assert planned(f"CartPole-v1 {words}") == (2, [])
    assert message in capsys.readouterr().err


def test_a_killed_sweep_goes_on_repeats_no_finished_run_and_names_a_failure(tmp_path, capsys):
    task = ["common.toy_envs:Faulty-v0", "--env-kwargs", "fault=raise", "--vary", "env_kwargs.at=99,1"]
    options = ["--seeds", "0", "--jobs", "1", "--steps", "64", "--num-envs", "2", "--optimizer", "rmsprop"]
    command = ["sweep", *task, *options, "--out", str(tmp_path)]
    first, second = (tmp_path / f"common.toy_envs_Faulty-v0/env_kwargs.at={at}/seed0" for at in (99, 1))
    process = start(*command)
    wait_until((second / "output.txt").exists, process)
    process.kill()
    finish(process)
    before = {path: path.stat().st_mtime_ns for path in first.rglob("*")}

    status, _, err = finish(start(*command))
    assert (status, "1 of 2 runs to do" in err, "the simulator broke" in err) == (1, True, True)
    assert err.endswith(f"env_kwargs.at=1 seed 0: see {second / 'output.txt'}\n")
    assert ({path: path.stat().st_mtime_ns for path in first.rglob("*")}, log_problems(first)) == (before, [])
    assert main(["compare", str(tmp_path), "--json"]) == 0
    groups = json.loads(capsys.readouterr().out)
    assert [(group["settings"], group["mean"]) for group in groups] == [({"env_kwargs.at": 99}, 55)]
