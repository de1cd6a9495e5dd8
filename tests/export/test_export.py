"""Each format, run by its own runtime, gives the actions of `predict`."""

import errno
import shutil
import warnings

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from acktr import ACKTR
from acktr.cli.main import main
from acktr.errors import InputError, RunError
from acktr.export import export
from acktr.export.formats import FORMATS
from acktr.export.graph import PolicyGraph
from common.released import AGENTS

OBSERVATIONS = spaces.Dict(
    action_mask=spaces.Dict(pick=spaces.MultiBinary((2, 3)), bits=spaces.Box(0, 2, (2,), np.int8)),
    camera=spaces.Box(0, 255, (2, 9, 9), np.uint8),
    far=spaces.Box(1e4, 1e4 + 50, (2,), np.float64),
    kind=spaces.MultiDiscrete([2, 3], start=[-1, 4]),
)
ACTIONS = spaces.Dict(
    bits=spaces.MultiBinary(2),
    free=spaces.Discrete(3, start=5),
    pick=spaces.MultiDiscrete([3, 3]),
    push=spaces.Box(0.1, 3e6, (2,), np.float64),
)


def sampled(space, size):
    batched = gymnasium.vector.utils.batch_space(space, size)
    batched.seed(size)
    return batched.sample()


@pytest.fixture(scope="module")
def everything():
    """A recurrent, convolutional and masked agent, with normalisers that have learnt."""
    options = {"hidden_sizes": [8], "lstm_size": 4, "policy_gain": 1, "center_pixels": True}
    agent = ACKTR(observation_space=OBSERVATIONS, action_space=ACTIONS, **options)
    codec = agent.policy.observations
    codec.observe(codec.split(sampled(OBSERVATIONS, 50))[0], np.ones(50, bool), list)
    agent.policy.sync()
    return agent


def needs(name):
    for package in FORMATS[name].needs:
        pytest.importorskip(package)


@pytest.mark.parametrize(("name", "file"), [("savedmodel", "[a]b*"), ("onnx", "p.ONNX"), ("litert", "p.tflite")])
def test_three_steps_in_the_runtime_are_those_of_predict(everything, name, file, tmp_path):
    needs(name)
    specs, _ = export(everything, tmp_path / "[new]" / file)
    assert [(path.name, path.is_dir()) for path in (tmp_path / "[new]").iterdir()] == [(file, name == "savedmodel")]
    run = FORMATS[name].open((tmp_path / "[new]" / file).rename(tmp_path / "model"))
    ours, theirs = None, np.zeros((7, 8), np.float32)
    for step in range(3):
        observations = {
            key: tf.nest.map_structure(lambda a: a[-7:], x) for key, x in sampled(OBSERVATIONS, 7 + step).items()
        }
        observations["far"] = observations["far"].astype(np.float32).astype(float)
        expected, ours = everything.predict(observations, ours, deterministic=True)
        given = {f"observation_action_mask_{key}": x for key, x in observations.pop("action_mask").items()}
        given |= {f"observation_{key}": x for key, x in observations.items()} | {"state": theirs}
        outputs = run({key: x.astype(specs[key].dtype.as_numpy_dtype) for key, x in given.items()})
        theirs = outputs["next_state"]
        for key in ACTIONS:
            np.testing.assert_allclose(outputs[f"action_{key}"], expected[key], atol=30 * (key == "push"))
    assert set(outputs) == {"next_state", *(f"action_{key}" for key in ACTIONS)}


@pytest.mark.parametrize("name", FORMATS)
def test_a_mask_of_its_own_is_an_input(name, tmp_path, capsys):
    needs(name)
    agent = AGENTS / "version-1" / "masks.acktr"
    assert main(["export", str(agent), "--out", str(tmp_path / "p"), "--format", name]) == 0
    assert "action_mask: bool [None, 5]" in capsys.readouterr().out
    given = {"observation": np.zeros((5, 1), np.float32), "action_mask": np.eye(5, dtype=bool)}
    assert FORMATS[name].open(tmp_path / "p")(given)["action"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", FORMATS)
def test_a_replay_agents_actions_are_squashed_as_in_predict(name, tmp_path):
    needs(name)
    agent = ACKTR("Pendulum-v1", preset="replay", hidden_sizes=[8], policy_gain=3, normalize_observations=False)
    export(agent, tmp_path / "p", name)
    seen = sampled(agent.observation_space, 20)
    expected = agent.predict(seen, deterministic=True)[0]
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(FORMATS[name].open(tmp_path / "p")({"observation": seen})["action"], expected, atol=1e-4)


@pytest.mark.parametrize("output", ["action_pick", "action_push", "next_state"])
def test_a_model_that_differs_is_not_kept(everything, output, tmp_path, monkeypatch):
    graph = PolicyGraph(everything.policy, narrow=False)

    def run(given):
        outputs = {name: x.numpy() for name, x in graph.act({k: tf.constant(v) for k, v in given.items()}).items()}
        return outputs | {output: np.roll(outputs[output], 1, 0)}

    monkeypatch.setitem(FORMATS, "savedmodel", FORMATS["savedmodel"]._replace(write=lambda *_: 0, open=lambda _: run))
    with pytest.raises(RunError, match="differs from predict"):
        export(everything, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("where", ["tensorflow", "copy"])
def test_a_full_disk_gives_one_line_and_leaves_nothing(where, tmp_path, monkeypatch):
    def full(*_, **__):
        if where == "copy":
            raise OSError(errno.ENOSPC, "No space left on device")
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device\n[Op:SaveV2]")

    monkeypatch.setattr(*((shutil, "move") if where == "copy" else (tf.saved_model, "save")), full)
    with pytest.raises(RunError, match=r"^Cannot write .*model: No space left on device$"):
        export(ACKTR("CartPole-v1", num_envs=1), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_name_that_says_another_format_is_refused(everything, tmp_path):
    with pytest.raises(InputError, match="says onnx, but the format is litert"):
        export(everything, tmp_path / "p.onnx", "litert")


def test_a_layer_that_litert_lacks_is_named(tmp_path):
    network = lambda: keras.Sequential([keras.layers.Dense(2), keras.layers.Lambda(tf.math.bessel_i0e)])
    with pytest.raises(RunError, match=r"LiteRT cannot express this network.*BesselI0e"):
        export(ACKTR("CartPole-v1", num_envs=1, network=network), tmp_path / "p.tflite")


@pytest.mark.parametrize("name", ["onnx", "litert"])
def test_inputs_and_outputs_are_in_the_order_of_the_spaces(name, tmp_path):
    needs(name)
    seen = spaces.Dict([(key, spaces.Box(-1, 1, (size,))) for size, key in enumerate("zam", 1)])
    taken = spaces.Tuple([spaces.Box(index, index + 0.5, (1,)) for index in range(11)])
    agent = ACKTR(observation_space=seen, action_space=taken, hidden_sizes=[4], lstm_size=2)
    export(agent, tmp_path / "p", name)
    given = [np.zeros((1, size), np.float32) for size in (1, 2, 3, 4)]
    if name == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "p")
        outputs = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), given, strict=True)})
    else:
        with warnings.catch_warnings(action="ignore"):
            interpreter = tf.lite.Interpreter(str(tmp_path / "p"))
        interpreter.allocate_tensors()
        for each, x in zip(interpreter.get_input_details(), given, strict=True):
            interpreter.set_tensor(each["index"], x)
        interpreter.invoke()
        outputs = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    assert [int(output.item()) for output in outputs[:-1]] == list(range(11))
    assert outputs[-1].shape == (1, 4)


def test_a_time_stamp_is_exported_whole_or_refused(tmp_path):
    agent = ACKTR(observation_space=spaces.Box(0, 2e9, (1,), np.float64), action_space=spaces.Box(-1, 1, (1,)))
    seen = 1.7e9 + np.array([[-30.0], [30.0]])
    agent.imitate(seen, [[-0.5], [0.5]], steps=60)
    export(agent, tmp_path / "p")
    np.testing.assert_allclose(
        FORMATS["savedmodel"].open(tmp_path / "p")({"observation": seen})["action"], [[-0.5], [0.5]], atol=0.1
    )
    with pytest.raises(RunError, match="differs from predict"):
        export(agent, tmp_path / "p.tflite")
