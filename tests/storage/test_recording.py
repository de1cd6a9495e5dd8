"""`learn(out=)`."""

import shutil

import gymnasium
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from acktr import ACKTR, evaluate
from acktr.callbacks import Callback
from acktr.cli.main import main
from acktr.errors import InputError
from acktr.experiments.curves import read_curves
from acktr.experiments.finding import find_runs
from common.commands import log_problems
from common.dense import flat
from common.toy_envs import Counter

SMALL = {"num_envs": 4, "rollout_steps": 25, "optimizer": "rmsprop"}
COUNTER = "common.toy_envs:Counter-v0"


class At(Callback):
    """Calls `actions[steps](callback)`."""

    def __init__(self, actions):
        self.actions = actions

    def on_update(self, agent, report):
        self.actions.get(agent.steps, lambda _: None)(self)


@pytest.fixture(scope="module")
def agent():
    """The tests share one agent, so each counts from the steps that it has."""
    with ACKTR(COUNTER, env_kwargs={"length": 5}, **SMALL) as shared:
        yield shared


def monitor(run):
    return pd.read_csv(run / "monitor.csv", skiprows=1)


def scalars(run, tag):
    return [(e.step, e.value) for e in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(tag)]


def test_evaluation_gives_a_curve_the_best_agent_and_checkpoints_and_survives_resume(tmp_path, capsys):
    run, settings = tmp_path / "run", SMALL | {"rmsprop_learning_rate": 0.01}
    evaluated = ACKTR("CartPole-v1", eval_every=200, eval_episodes=2, keep_every=300, **settings).learn(500, out=run)
    np.testing.assert_array_equal(
        *(flat(a.get_weights()) for a in (evaluated, ACKTR("CartPole-v1", **settings).learn(500)))
    )
    assert main(["resume", str(run), "--steps", "700"]) == 0
    curve = pd.read_csv(run / "evaluations.csv", index_col="steps")["mean_return"]
    assert (list(curve.index), log_problems(run)) == ([200, 400, 500, 600, 700], [])
    assert scalars(run, "eval/mean_return") == list(curve.items())
    best = ACKTR.load(run / "best.acktr")
    assert (best.steps, evaluate(best, 2).mean_return) == (curve.idxmax(), curve.max())
    assert {path.name: ACKTR.load(path).steps for path in (run / "checkpoints").iterdir()} == {
        "300.acktr": 300,
        "600.acktr": 600,
    }
    capsys.readouterr()
    assert main(["eval", str(run), "--best", "--json", "--episodes", "1"]) == 0
    assert f'"trained_steps": {best.steps},' in capsys.readouterr().out


class Reporting(gymnasium.Wrapper):
    """Every fourth episode succeeds."""

    def __init__(self):
        super().__init__(Counter(5))
        self.ended = 0

    def step(self, action):
        *outcome, truncated, _ = self.env.step(action)
        self.ended += truncated
        return *outcome, truncated, {"is_success": self.ended % 4 == 0, "t": 7, "cost, total": 2.5}


def test_info_reaches_every_log_and_the_success_rate_goes_on_after_resume(tmp_path):
    settings = SMALL | {"eval_every": 100, "eval_episodes": 8, "info_keys": ["t"], "rollout_steps": 20}
    ACKTR(Reporting, **settings).learn(80, out=tmp_path)
    assert main(["resume", str(tmp_path), "--steps", "160"]) == 2  # its environment is a pickle
    ACKTR.load(tmp_path, allow_pickle=True, rollout_steps=5).learn(20, out=tmp_path)
    assert monitor(tmp_path)[["info_t", "is_success"]].values.tolist() == [[7, 0]] * 12 + [[7, 1]] * 4 + [[7, 0]] * 4
    progress, evaluations = (pd.read_csv(tmp_path / name) for name in ("progress.csv", "evaluations.csv"))
    assert progress[["success_rate", "episode_t"]].values.tolist() == [[4 / 16, 7], [4 / 20, 7]]
    assert evaluations[["success_rate", "is_success", "t"]].values.tolist() == [[0.25, 0.25, 7]] * 2
    assert scalars(tmp_path, "success_rate")[0] == (80, 0.25)


class Fumbling(gymnasium.Wrapper):
    """Every other episode succeeds at its second step, and has failed again by its end."""

    def __init__(self):
        super().__init__(Counter(5))
        self.taken = 0

    def step(self, action):
        self.taken += 1
        return *self.env.step(action)[:4], {"success": self.taken % 10 == 2}


@pytest.mark.parametrize("has_column", [True, False])
def test_success_in_mid_episode_reaches_every_log_and_goes_on_after_resume(has_column, tmp_path, capsys):
    agent = ACKTR(Fumbling, **SMALL | {"eval_every": 80, "eval_episodes": 4, "rollout_steps": 20})
    agent.learn(80, out=tmp_path, verbose=True)
    assert "success 0%, success once 50%" in capsys.readouterr().err
    assert monitor(tmp_path)["success_once"].tolist() == ([1] * 4 + [0] * 4) * 2
    if not has_column:  # as an older release left it
        first, *rows = (tmp_path / "monitor.csv").read_text().splitlines()
        (tmp_path / "monitor.csv").write_text("\n".join([first, *(row.rpartition(",")[0] for row in rows), ""]))
    ACKTR.load(tmp_path, env=Fumbling, rollout_steps=5).learn(20, out=tmp_path)
    progress, evaluations = (pd.read_csv(tmp_path / name) for name in ("progress.csv", "evaluations.csv"))
    rates = ["success_rate", "success_once_rate"]
    assert progress[rates].values.tolist() == [[0, 0.5], [0, (4 + 8 * has_column) / 20]]
    assert (evaluations[rates].values.tolist(), log_problems(tmp_path)) == ([[0, 0.5]] * 2, [])
    assert scalars(tmp_path, "success_once_rate")[0] == scalars(tmp_path, "eval/success_once_rate")[0] == (80, 0.5)


def test_a_run_removes_only_the_parts_that_a_killed_run_left(agent, tmp_path):
    left = [".agent.acktr.77.partial", ".monitor.csv.77.partial"]
    others = [".notes.partial", ".clip.mp4.77.partial", ".mine.acktr.77.partial"]
    for name in left + others:
        (tmp_path / name).touch()
    agent.learn(0, out=tmp_path)
    assert {path.name for path in tmp_path.glob(".*.partial")} == set(others)


def test_a_run_does_not_take_the_place_of_another_agent_that_was_saved_in_its_folder(tmp_path):
    first, second = (ACKTR(COUNTER, seed=seed, **SMALL) for seed in (0, 1))
    first.save(tmp_path / "agent.acktr")
    with pytest.raises(InputError, match="not this agent's"):
        second.learn(100, out=tmp_path)
    assert first.learn(100).learn(100, out=tmp_path).steps == ACKTR.load(tmp_path).steps == 200


def test_a_short_run_has_a_row_for_each_update_and_episodes_stand_where_they_ended(agent, tmp_path):
    first = agent.steps
    agent.learn(300, out=tmp_path).learn(100, out=tmp_path)
    assert (pd.read_csv(tmp_path / "progress.csv")["steps"] - first).tolist()[-4:] == [100, 200, 300, 400]
    (curve,) = read_curves(find_runs([tmp_path]))
    np.testing.assert_allclose(curve.steps - first, np.repeat(np.arange(20, 401, 20), 4), atol=8)


def test_a_callback_records_numbers_of_its_own(agent, tmp_path):
    class Noting(At):
        def on_end(self, agent):
            self.record("final", 9)

    noting = Noting({agent.steps + 200: lambda self: [self.record("a, b", value) for value in (1, np.float32(2))]})
    agent.learn(300, callbacks=noting, out=tmp_path)
    rows = pd.read_csv(tmp_path / "progress.csv")[["a, b", "final"]].fillna(0).values.tolist()
    assert (rows[-3:], scalars(tmp_path, "a, b")) == ([[0, 0], [1.5, 0], [0, 9]], [(agent.steps - 100, 1.5)])
    with pytest.raises(InputError, match="has a column 'entropy' already"):
        agent.learn(1, callbacks=At({agent.steps + 100: lambda self: self.record("entropy", 1)}), out=tmp_path)
    with pytest.warns(UserWarning, match="no logs"):
        agent.learn(1, callbacks=noting)


def test_a_callback_that_raises_leaves_the_run_saved_and_no_other_agent_may_use_it(agent, tmp_path):
    with pytest.raises(ZeroDivisionError):
        agent.learn(500, callbacks=At({agent.steps + 200: lambda _: 1 / 0}), out=tmp_path)
    assert (ACKTR.load(tmp_path).steps, len(monitor(tmp_path))) == (agent.steps, 40)
    for other in (ACKTR.load(tmp_path / "agent.previous.acktr"), ACKTR(COUNTER, **SMALL)):
        with pytest.raises(InputError, match="already holds a run"):
            other.learn(100, out=tmp_path)


@pytest.mark.parametrize("edit", ["replace", "in place", "add a column", "delete", "spoil"])
@pytest.mark.filterwarnings("ignore:.*has been written again")
def test_an_editor_that_saves_an_old_copy_of_a_log_loses_no_episode(edit, agent, tmp_path):
    path, opened = tmp_path / "monitor.csv", []

    def save(_):
        if edit in ("replace", "delete"):
            path.unlink()
        text = opened[0].replace("r,l,t\n15,", "r,l,t,note\n15,").replace("\n15", ",x\n15").replace("note,x", "note")
        if edit != "delete":
            path.write_text({"add a column": text, "spoil": "my notes"}.get(edit, opened[0]))

    actions = {agent.steps + 200: lambda _: opened.append(path.read_text()), agent.steps + 400: save}
    agent.learn(500, callbacks=At(actions), out=tmp_path)
    rows = monitor(tmp_path)
    assert (len(rows), rows["t"].is_monotonic_increasing, rows["t"].value_counts().max()) == (100, True, 4)
    assert list(rows.get("note", pd.Series()).dropna()) == ["x"] * 19 * (edit == "add a column")
    assert [path.read_text() for path in tmp_path.glob("monitor.edited-*")] == ["my notes"] * (edit == "spoil")


def test_a_run_whose_folder_is_removed_leaves_the_next_run_there_alone(agent, tmp_path):
    run, rescued = tmp_path / "r", tmp_path / "r-rescued"

    def replace(_):
        shutil.rmtree(run)
        ACKTR("CartPole-v1", **SMALL).learn(0, out=run)

    with pytest.warns(UserWarning, match=f"goes on in {rescued}"):
        agent.learn(400, callbacks=At({agent.steps + 300: replace}), out=run)
    assert (ACKTR.load(run).steps, len(monitor(run))) == (0, 0)
    assert (ACKTR.load(rescued).steps, len(monitor(rescued)), len(scalars(rescued, "entropy"))) == (agent.steps, 80, 4)
    assert "Counter-v0" in (rescued / "config.toml").read_text()


def test_settings_that_need_a_folder_say_so():
    with pytest.warns(UserWarning) as said:
        ACKTR(COUNTER, eval_every=100, keep_every=100, **SMALL).learn(0)
    assert [str(warning.message).split()[0] for warning in said] == ["eval_every", "keep_every"]
