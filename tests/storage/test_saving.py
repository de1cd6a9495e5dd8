import io
import json
import zipfile
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.errors import CheckpointError, InputError
from common.toy_envs import Bandit


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "agent.acktr"
    ACKTR("CartPole-v1").learn(1).save(path)
    return path


def rewritten(source, target, members=(), **header):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        contents = {name: old.read(name) for name in old.namelist()}
        contents["agent.json"] = json.dumps({**json.loads(contents["agent.json"]), **header})
        for name, content in {**contents, **dict(members)}.items():
            new.writestr(name, content)
    return target


def test_the_file_holds_only_arrays_and_json(saved):
    with np.load(saved, allow_pickle=False) as contents:
        assert json.loads(contents["agent.json"])["env"]["id"] == "CartPole-v1"
        assert all(contents[name].dtype.kind in "bif" for name in contents if name != "agent.json")


def test_a_loaded_agent_has_the_progress_and_the_random_state_of_the_saved_one(tmp_path):
    def seen(agent):
        actions = agent.predict(np.zeros((50, 4)))[0].tolist()
        rate = agent.update(batch).learning_rate
        return agent.steps, agent.episodes, agent.recent_return, agent.metadata, actions, rate

    agent = ACKTR("CartPole-v1", target_kl=1e-9, kl_limit=0).learn(1024).imitate(np.eye(4), [0, 1, 0, 1], steps=1)
    agent.learn(1).metadata["note"] = [1, "a"]
    agent.predict(np.zeros(4))
    batch = agent.runner.collect()
    agent.save(tmp_path / "agent")
    assert seen(ACKTR.load(tmp_path / "agent")) == seen(agent)
    reseeded = ACKTR.load(tmp_path / "agent", seed=1)
    assert seen(reseeded)[4] != seen(ACKTR.load(tmp_path / "agent"))[4]


def test_evaluating_leaves_everything_alone(saved):
    agent = ACKTR.load(saved)
    before = agent._algorithm.get_state()
    evaluate(agent, 2, deterministic=False)
    np.testing.assert_equal(agent._algorithm.get_state(), before)


def test_loading_with_another_environment_or_settings(saved):
    agent = ACKTR.load(saved, env=gymnasium.make("CartPole-v1"), gamma=0.5)
    assert (agent.learn(1).settings.num_envs, agent.settings.gamma) == (1, 0.5)
    with pytest.raises(InputError, match="this agent was built for"):
        ACKTR.load(saved, env="Acrobot-v1")
    with pytest.raises(InputError, match="its weights depend on that"):
        ACKTR.load(saved, hidden_sizes=[8])


def test_saving_over_things_keeps_what_is_not_the_files_content(saved, tmp_path):
    agent, path = ACKTR.load(saved), tmp_path / "private"
    path.touch(0o600)
    mode = path.stat().st_mode
    agent.save(path)
    with pytest.raises(InputError, match="is a folder"):
        agent.save(tmp_path)
    with pytest.raises(InputError, match="the very file"):
        agent.save(path, keep_old_as=path)
    assert (list(tmp_path.iterdir()), path.stat().st_mode, ACKTR.load(path).steps) == ([path], mode, agent.steps)


def test_a_factory_runs_only_when_allowed(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    touch = Touch()
    ACKTR(lambda: (touch, Bandit())[1]).save(tmp_path / "agent")
    agent = ACKTR.load(tmp_path / "agent")
    assert agent.predict(0)[0] in (0, 1)
    with pytest.raises(CheckpointError, match="allow_pickle=True"):
        agent.make_env()
    agent.save(tmp_path / "again")
    assert not (tmp_path / "ran").exists()
    assert ACKTR.load(tmp_path / "again", allow_pickle=True).learn(1).steps
    assert (tmp_path / "ran").exists()


def functional():
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(4, "gelu", kernel_regularizer="l2")(inputs)
    return keras.Model(inputs, keras.layers.LayerNormalization()(keras.layers.Add()([inputs, hidden])))


@pytest.mark.parametrize("form", ["model", "factory"])
@pytest.mark.parametrize("kind", ["plain", "own layer"])
def test_custom_networks(kind, form, tmp_path):
    class Doubled(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    make = functional if kind == "plain" else lambda: keras.Sequential([keras.layers.Dense(3), Doubled()])
    agent, observations = ACKTR("CartPole-v1", network=make() if form == "model" else make).learn(1), np.eye(4)
    agent.save(tmp_path / "agent")
    options = [{}] if kind == "plain" else [{"allow_pickle": True}, {"network": make}]
    if kind != "plain":
        with pytest.raises(CheckpointError, match="allow_pickle=True"):
            ACKTR.load(tmp_path / "agent")
    for option in options:
        ACKTR.load(tmp_path / "agent", **option).save(tmp_path / "again")
        pair = ACKTR.load(tmp_path / "again", **option).policy.snapshot(), agent.policy.snapshot()
        outputs = [policy.act(policy.observations.encode([observations]), None)[0].outputs for policy in pair]
        np.testing.assert_array_equal(*outputs)


def npy(header, data=b""):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"fortran_order": False, **header})
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s, t: t.write_bytes(s.read_bytes()[:5000]), "is truncated or damaged"),
        (lambda s, t: t.write_bytes(b""), "is truncated or damaged"),
        (
            lambda s, t: t.write_bytes(s.read_bytes()[:9000] + b"xxxx" + s.read_bytes()[9004:]),
            "is truncated or damaged",
        ),
        (lambda s, t: t.write_text("hello"), "is not a saved acktr agent"),
        (lambda s, t: zipfile.ZipFile(t, "w").close(), "but not a saved acktr agent"),
        (lambda s, t: None, "Cannot open"),
        (lambda s, t: rewritten(s, t, version=99), "version 99.*Upgrade acktr"),
        (lambda s, t: rewritten(s, t, {"x.npy": bytes(10**8)}), "claims to unpack to"),
        (lambda s, t: rewritten(s, t, {"x.npy": npy({"descr": "<f8", "shape": (10**13,)})}), "claims to be float64"),
        (lambda s, t: rewritten(s, t, {"x.npy": npy({"descr": "|O", "shape": ()}, bytes(99))}), "claims to be object"),
        (lambda s, t: rewritten(s, t, settings={}), "is damaged"),
        (
            lambda s, t: rewritten(s, t, observation_space={"type": "MultiBinary", "dtype": "int8", "shape": [10**12]}),
            "claims the shape",
        ),
        (
            lambda s, t: rewritten(
                s, t, network={"keras": [{"module": "pathlib", "class_name": "Path", "config": {}}]}
            ),
            "other than Keras's own",
        ),
        (
            lambda s, t: rewritten(
                s, t, network={"keras": [{"module": "keras.layers", "class_name": "Lambda", "config": {}}]}
            ),
            "other than Keras's own",
        ),
    ],
)
def test_bad_files_get_a_clear_error(saved, tmp_path, damage, message):
    damage(saved, tmp_path / "bad")
    with pytest.raises(CheckpointError, match=message):
        ACKTR.load(tmp_path / "bad")


def test_layers_that_the_file_has_no_weights_for_are_refused_unbuilt(saved, tmp_path, monkeypatch):
    settings = json.loads(zipfile.ZipFile(saved).read("agent.json"))["settings"]
    wide = {"keras": [keras.saving.serialize_keras_object(keras.layers.Dense(12_000))]}
    monkeypatch.setattr("acktr.agent.build_algorithm", None)
    for header in ({"settings": settings | {"hidden_sizes": [12_000] * 2}}, {"network": wide}):
        with pytest.raises(CheckpointError, match="a layer of 12,000 units"):
            ACKTR.load(rewritten(saved, tmp_path / "bad", **header))


def test_a_network_factorys_own_error_comes_through(tmp_path):
    ACKTR("CartPole-v1", network=functional).save(tmp_path / "agent")
    with pytest.raises(KeyError, match="width"):
        ACKTR.load(tmp_path / "agent", network=lambda: {}["width"])
