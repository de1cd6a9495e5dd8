"""The environment that trains and the one that plays are the same task."""

import contextlib
import dataclasses

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.config.settings import Settings
from acktr.envs.backends import atari
from acktr.envs.backends.serial import SerialEnvs
from acktr.envs.maker import EnvMaker
from acktr.errors import InputError

PONG = "PongNoFrameskip-v4"
atari.register_games()


def register(name, like, **changes):
    spec = gymnasium.spec(like)
    keywords = spec.kwargs | changes.pop("kwargs", {})
    gymnasium.registry[name] = dataclasses.replace(spec, id=name, kwargs=keywords, **changes)


register("HardPong-v0", PONG, kwargs={"difficulty": 3})
register("ShortPong-v0", PONG, max_episode_steps=7)
register("RamPong-v0", PONG, kwargs={"obs_type": "ram"})
gymnasium.register("BarePong-v0", "ale_py.env:AtariEnv", kwargs={"game": "pong"})


@contextlib.contextmanager
def both(env_id, **options):
    """Yield the backend, one training environment, and the playing one behind the same interface."""
    maker, settings = EnvMaker(env_id), Settings(**options)
    playing = SerialEnvs(lambda: maker.make_one(settings), 1, lives_end_returns=maker.lives_end_returns)
    with contextlib.closing(maker.open(settings, 1, 0)) as training, contextlib.closing(playing):
        assert (training.observation_space.shape, training.action_space) == (
            playing.observation_space.shape,
            playing.action_space,
        )
        yield maker.choose_backend(settings), training, playing


def actions_for(envs, steps):
    space = gymnasium.vector.utils.batch_space(envs.action_space, 1)
    space.seed(0)
    return [space.sample() for _ in range(steps)]


@pytest.mark.parametrize(
    ("env_id", "options", "backend", "length"),
    [
        (PONG, {"env_kwargs": {"max_episode_steps": 25}}, "ale", 25),
        (PONG, {"env_kwargs": {"max_episode_steps": 25}, "backend": "gymnasium"}, "gymnasium", 25),
        (PONG, {"env_kwargs": {"max_num_frames_per_episode": 50, "full_action_space": True}}, "ale", 13),
        (PONG, {"env_kwargs": {"max_num_frames_per_episode": 0}}, "ale", None),
        (PONG, {"env_kwargs": {"continuous": True}}, "gymnasium", None),
        ("BreakoutNoFrameskip-v4", {}, "ale", None),
        ("ALE/Backgammon-v5", {"env_kwargs": {"repeat_action_probability": 0.0}}, "ale", None),
        ("ShortPong-v0", {}, "ale", 7),
        ("HardPong-v0", {}, "gymnasium", None),
        ("RamPong-v0", {}, "gymnasium", None),
        ("Taxi-v4", {"env_kwargs": {"max_episode_steps": 9}, "workers": 1, "env_timeout": 1e7}, "gymnasium", 9),
        ("Acrobot-v1", {"wrappers": ("TimeLimit(11)",)}, "gymnasium", 11),
    ],
)
def test_training_and_playing_side_by_side(env_id, options, backend, length, monkeypatch):
    monkeypatch.setattr(atari, "_MOST_NOOPS", 0)  # the two draw that number differently
    with both(env_id, frame_stack=4, **options) as (chosen, training, playing):
        assert chosen == backend
        training.reset(0), playing.reset(0)
        ends = []
        for number, actions in enumerate(actions_for(training, 60), 1):
            ours, theirs = training.step(actions), playing.step(actions)
            for name in ("rewards", "terminated", "truncated", "episode_over", "masks"):
                np.testing.assert_equal(getattr(ours, name), getattr(theirs, name), err_msg=f"{name} at {number}")
            np.testing.assert_allclose(ours.observations, theirs.observations, atol=2 * (backend == "ale"))
            assert ours.infos == theirs.infos
            ends += [number] * bool(ours.episode_over[0])
    assert ends == ([] if length is None else list(range(length, 61, length)))


def test_registered_keywords_reach_the_game():
    with both("HardPong-v0", frame_stack=4) as (_, training, _):
        assert training._envs[0].env.unwrapped._game_difficulty == 3
    with pytest.warns(UserWarning, match="ale cannot run HardPong-v0 as registered"):
        assert EnvMaker("HardPong-v0").choose_backend(Settings(backend="ale")) == "gymnasium"


def test_an_id_that_sets_no_stickiness_is_as_sticky_in_training_as_in_play(monkeypatch):
    from ale_py import vector_env

    made, native = {}, vector_env.AtariVectorEnv
    monkeypatch.setattr(vector_env, "AtariVectorEnv", lambda *a, **k: made.update(k) or native(*a, **k))
    with both("BarePong-v0", frame_stack=4) as (_, _, playing):
        game = playing._envs[0].env.unwrapped
        assert made["repeat_action_probability"] == game.ale.getFloat("repeat_action_probability") == 0.25


@pytest.mark.parametrize(
    ("env_id", "hidden"),
    [("Humanoid-v4", 2), ("HumanoidStandup-v4", 2), ("Humanoid-v5", 2), ("Hopper-v4", 1), ("HalfCheetah-v5", 1)],
)
def test_envpool_and_gymnasium_side_by_side(env_id, hidden):
    pytest.importorskip("envpool")
    with both(env_id) as (backend, training, playing):
        assert backend == "envpool"
        (first,), _ = training.reset(0)
        playing.reset(0)
        # They draw their starts differently, so give Gymnasium that of EnvPool, but for the unobserved position.
        robot = playing._envs[0].env.unwrapped
        shown = robot.model.nq - hidden
        robot.set_state(np.r_[robot.data.qpos[:hidden], first[:shown]], first[shown : shown + robot.model.nv])
        for actions in actions_for(training, 12):
            ours, theirs = training.step(actions), playing.step(actions)
            np.testing.assert_allclose(ours.observations, theirs.observations, atol=0.1)
            np.testing.assert_allclose(ours.rewards, theirs.rewards, atol=1e-3)


def test_envpool_is_not_used_where_it_would_differ(monkeypatch):
    pytest.importorskip("envpool")
    with pytest.raises(InputError, match="Cannot make Pusher-v4"):
        EnvMaker("Pusher-v4").open(Settings(), 1, 0)
    hopper = EnvMaker("Hopper-v5")
    assert hopper.choose_backend(Settings(info_keys=("x_position",))) == "envpool"
    assert hopper.choose_backend(Settings(info_keys=("reward_survive",))) == "gymnasium"
    changed = dataclasses.replace(gymnasium.spec("Hopper-v5"), kwargs={"healthy_reward": 5})
    monkeypatch.setitem(gymnasium.registry, "Hopper-v5", changed)
    assert hopper.choose_backend(Settings()) == "gymnasium"


def test_mujoco_keeps_drawing_after_another_environment_is_closed_and_follows_the_robot():
    maker, settings = EnvMaker("HalfCheetah-v5"), Settings(pixels=True, env_kwargs={"width": 84, "height": 84})
    try:
        envs = maker.open(settings, 1, 0)
    except InputError as error:
        pytest.skip(str(error))
    before, _ = envs.reset(0)
    with contextlib.closing(maker.make_one(settings)) as other:
        other.reset()
    np.testing.assert_array_equal(envs.reset(0)[0], before)
    assert before.std() > 10

    def change_when_moved_away(settings):
        with contextlib.closing(maker.make_one(settings)) as env:
            env.reset(seed=0)
            here = env.render().astype(int)
            env.unwrapped.set_state(env.unwrapped.data.qpos + 8 * np.eye(9)[0], env.unwrapped.data.qvel)
            warmth = [(frame[..., 0] > frame[..., 2] + 20).sum() for frame in (here, env.render().astype(int))]
        return warmth[1] / warmth[0]  # the robot is all that is not grey

    assert change_when_moved_away(settings) > 0.8
    assert change_when_moved_away(dataclasses.replace(settings, tracking_camera=False)) < 0.2


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("flag=FALSE", False), ("flag=no", False), ("flag=Off", False), ("flag=TRUE", True), ({"flag": "false"}, False)],
)
def test_truth_values_as_people_type_them(typed, expected):
    assert ACKTR("common.toy_envs:Echo-v0", env_kwargs=typed, num_envs=1).make_env().unwrapped.flag is expected


@pytest.mark.parametrize("given", [False, True])
def test_keywords_keep_their_types_in_a_saved_agent(given, tmp_path):
    keywords = {"goal": (3, 4), "prices": {1: 12, (0, 1): None}, "walls": {(1, 2)}, "cap": np.inf, "k": np.float32(2)}
    env_id = "common.toy_envs:Echo-v0"
    agent = ACKTR(gymnasium.make(env_id, **keywords)) if given else ACKTR(env_id, env_kwargs=keywords)
    agent.save(tmp_path / "agent")
    ACKTR.load(tmp_path / "agent").save(tmp_path / "again")
    assert repr(ACKTR.load(tmp_path / "again").make_env().unwrapped.keywords) == repr(keywords)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: gymnasium.make("InvertedPendulum-v5"),
        lambda: gymnasium.make_vec("InvertedPendulum-v5", 1, "async", vector_kwargs={"context": "forkserver"}),
    ],
    ids=["factory", "async"],
)
def test_a_mujoco_task_gets_its_preset_however_it_is_given(make):
    env = make()
    with ACKTR(env) as agent:
        assert agent.settings.preset == "mujoco"
    getattr(env, "close", lambda: None)()


def test_a_recurrent_agent_forgets_at_a_lost_life_in_evaluation_too(monkeypatch):
    keywords = {"obs_type": "ram", "frameskip": 4}
    agent = ACKTR("SpaceInvadersNoFrameskip-v4", env_kwargs=keywords, lstm_size=2, num_envs=1, hidden_sizes=[2])
    lives, cleared, decide = [], [], agent.policy.decide

    def spy(observation, state, start, *rest):
        cleared.append(start is not None and bool(start[0]))
        return decide(observation, state, start, *rest)

    monkeypatch.setattr(agent.policy, "decide", spy)
    evaluate(agent, 1, max_steps=350, on_step=lambda env: lives.append(env.unwrapped.ale.lives()))
    assert any(cleared)
    assert cleared[1:] == (np.diff(lives) < 0).tolist()


def test_a_misspelt_truth_value_and_another_action_space_are_refused():
    with pytest.raises(InputError, match="is_slippery is true or false, but gets 'flase'"):
        ACKTR("FrozenLake-v1", env_kwargs={"is_slippery": "flase"})
    agent = ACKTR("Pendulum-v1", wrappers=["RescaleAction(-1, 1)"], num_envs=1)
    with pytest.raises(InputError, match="does not fit: its action space is Box"):
        evaluate(agent, 1, env=gymnasium.make("Pendulum-v1"))
