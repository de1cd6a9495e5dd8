"""The best agent's file holds the best of the present task, and no better agent is lost."""

import warnings

import keras
import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.callbacks import Evaluate
from acktr.cli.main import main
from common.toy_envs import Bandit, Counter

SMALL = {"num_envs": 2, "rollout_steps": 10, "optimizer": "rmsprop", "hidden_sizes": [4]}
EVALUATED = SMALL | {"eval_every": 20, "eval_episodes": 1}
COUNTER = "common.toy_envs:Counter-v0"


@pytest.fixture(autouse=True)
def nothing_is_set_aside_unless_expected():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*and is now")
        yield


def bandit_agent(env, good, **settings):
    """It is right about both cues, or wrong about both."""
    return ACKTR(env, **SMALL | settings).imitate([0, 1], [0, 1] if good else [1, 0], steps=20)


def score(path):
    return evaluate(ACKTR.load(path, allow_pickle=True), 4).mean_return


def test_a_script_that_is_run_again_replaces_the_best_only_with_a_better_one(tmp_path):
    path, scores = tmp_path / "best.acktr", []
    for good, width in [(False, 4), (True, 4), (False, 8)]:
        agent = bandit_agent(lambda width=width: Bandit(), good, hidden_sizes=[width])
        agent.learn(0, callbacks=Evaluate(20, episodes=4, best_path=path))
        scores.append(score(path))
    assert (scores, list(tmp_path.iterdir())) == ([0, 1, 1], [path])


def test_an_agent_that_appears_at_the_path_is_judged_by_its_play_and_not_its_record(tmp_path):
    path = tmp_path / "best.acktr"
    callback, good, bad = Evaluate(20, episodes=4, best_path=path), *(bandit_agent(Bandit, x) for x in (True, False))
    good.learn(0, callbacks=callback)
    bad.metadata["best_return"] = 99.0
    bad.save(path)
    good.learn(20, callbacks=callback)
    assert score(path) == 1
    good.save(path)
    bad.learn(0, callbacks=Evaluate(20, episodes=4, best_path=path))
    assert (score(path), good.metadata) == (1, {})


@pytest.mark.parametrize("found", ["notes", "another task"])
def test_a_file_that_cannot_be_compared_is_set_aside(found, tmp_path):
    path = tmp_path / "best.acktr"
    path.write_text("notes") if found == "notes" else ACKTR(Bandit, **SMALL).save(path)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="is now best.dropped-1.acktr"):
        ACKTR(Counter, **SMALL).learn(0, callbacks=Evaluate(20, episodes=1, best_path=path))
    assert (score(path), (tmp_path / "best.dropped-1.acktr").read_bytes()) == (6, before)


@pytest.mark.parametrize(
    ("env", "change"),
    [
        (COUNTER, {"env_kwargs": {"length": 2}}),
        (COUNTER, {"wrappers": ["TimeLimit(2)"]}),
        (Counter, {"env": lambda: Counter(2)}),
    ],
)
def test_a_run_that_goes_on_with_another_task_has_that_tasks_best(env, change, tmp_path):
    ACKTR(env, **EVALUATED).learn(20, out=tmp_path)
    with pytest.warns(UserWarning, match="is of another task"):
        ACKTR.load(tmp_path, **change).learn(20, out=tmp_path)
    assert [score(tmp_path / name) for name in ("best.acktr", "best.dropped-1.acktr")] == [3, 6]


def test_an_edited_config_leaves_no_best_of_the_old_task_even_with_no_more_evaluation(tmp_path):
    ACKTR(COUNTER, **EVALUATED).learn(20, out=tmp_path)
    text = (tmp_path / "config.toml").read_text().replace("eval_every = 20", "eval_every = 0")
    (tmp_path / "config.toml").write_text(text.replace("env_kwargs = {}", "env_kwargs = {length = 2}"))
    warnings.simplefilter("default")
    assert main(["resume", str(tmp_path), "--steps", "40"]) == 0
    assert [path.name for path in tmp_path.glob("best*")] == ["best.dropped-1.acktr"]


def pickled_network():
    return keras.Sequential([keras.layers.Dense(4), keras.layers.Lambda(lambda x: 2 * x)])


@pytest.mark.parametrize("network", [None, pickled_network])
def test_a_worse_agent_on_the_same_task_does_not_replace_the_best(network, tmp_path):
    settings = {name: value for name, value in EVALUATED.items() if name != "hidden_sizes"}
    ACKTR(Bandit, network=network, **settings).imitate([0, 1], [0, 1], steps=20).learn(20, out=tmp_path)
    agent = ACKTR.load(tmp_path, env=None if network else lambda: Bandit(), allow_pickle=True)
    agent.imitate([0, 1], [1, 0], steps=200).learn(20, out=tmp_path)
    np.testing.assert_array_equal([score(tmp_path), score(tmp_path / "best.acktr")], [0, 1])


def test_a_run_leaves_a_callbacks_best_in_its_folder(tmp_path):
    agent, callback = ACKTR(COUNTER, **SMALL), Evaluate(20, episodes=1, best_path=tmp_path / "best.acktr")
    agent.learn(20, callbacks=callback, out=tmp_path).learn(20, callbacks=callback, out=tmp_path)
    assert [ACKTR.load(path).steps for path in tmp_path.glob("best*")] == [20]
