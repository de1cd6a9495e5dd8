"""An environment that the user built is evaluated and saved as it is, and stays the user's to play with."""

import threading
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from acktr import ACKTR, evaluate
from acktr.config.settings import Settings
from acktr.envs.maker import EnvMaker
from acktr.errors import InputError
from common.toy_envs import Counter, Echo


def played(env, steps=30):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return env


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Hopper-v5", "ale_py:Pong-v4"])
def test_an_unchanged_environment_is_saved_as_its_id_even_after_play(env_id):
    maker = EnvMaker.of(played(gymnasium.make(env_id))).detached()
    assert maker.env_id == env_id.rpartition(":")[2]
    assert maker.make_one(Settings()).spec.kwargs == gymnasium.spec(maker.env_id).kwargs


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_changed_environment_is_evaluated_and_saved_with_its_change(when, tmp_path):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.gravity = 3 if when == "before" else 9.8
    agent = ACKTR(env, rollout_steps=32).learn(1)
    env.unwrapped.gravity = 3
    assert agent.make_env().unwrapped.gravity == 3
    agent.save(tmp_path / "agent")
    assert ACKTR.load(tmp_path / "agent", allow_pickle=True).make_env().unwrapped.gravity == 3


def test_a_changed_table_and_nested_time_limits_are_kept():
    env = gymnasium.make("FrozenLake-v1")
    env.unwrapped.P[14][2] = [(1.0, 15, 7.0, True)]
    assert EnvMaker.of(env).make_one(Settings()).unwrapped.P[14][2] == [(1.0, 15, 7.0, True)]
    limited = wrappers.TimeLimit(gymnasium.make("Pendulum-v1", max_episode_steps=5), 9)
    assert EnvMaker.of(limited).make_one(Settings()).spec.max_episode_steps == 5


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.ClipAction])
def test_a_change_that_no_copy_has_is_refused(wrap):
    env = wrap(gymnasium.make("Hopper-v5"))
    maker = EnvMaker.of(played(env))
    maker.make_one(Settings()).close()
    env.unwrapped.model.opt.gravity[2] = -3
    with pytest.raises(InputError, match=r"model.opt.gravity was changed.*as env="):
        maker.make_one(Settings())


def test_what_a_given_wrapper_has_learnt_is_saved(tmp_path):
    env = wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    with warnings.catch_warnings(action="error"):
        ACKTR(env, rollout_steps=64).learn(1).save(tmp_path / "agent")
    copy = ACKTR.load(tmp_path / "agent", allow_pickle=True).make_env()
    assert copy.obs_rms.count > 64
    np.testing.assert_array_equal(copy.obs_rms.var, env.obs_rms.var)


def test_an_environment_that_can_no_longer_be_pickled_is_copied_as_given_unless_that_loses_something():
    plain, normalized = Counter(), wrappers.NormalizeObservation(Counter())
    makers = [EnvMaker.of(env) for env in (plain, normalized)]
    plain.lock = normalized.unwrapped.lock = threading.Lock()
    played(normalized)
    assert isinstance(makers[0].make_one(Settings()), Counter)
    with pytest.raises(InputError, match=r"NormalizeObservation\.obs_rms"):
        makers[1].make_one(Settings())


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, stack_num=2, img_height=20, img_width=20),
        lambda: gymnasium.make_vec("CartPole-v1", 2),
        lambda: gymnasium.make_vec("Pendulum-v1", 2, "sync", g=3.0),
    ],
)
def test_a_vector_environment_from_an_id_is_evaluated_and_trained_on_after_loading(make, tmp_path):
    ACKTR(make(), hidden_sizes=[2], rollout_steps=2).save(tmp_path / "agent")
    agent = ACKTR.load(tmp_path / "agent")
    assert evaluate(agent, 1, max_steps=3).lengths == (3,)
    assert agent.runner.collect(2).rewards.shape == (2, 2)
    assert getattr(agent.make_env().unwrapped, "g", 3) == 3


def test_a_vector_of_different_tasks_is_not_taken_for_its_first():
    env = gymnasium.make_vec("Pendulum-v1", 2, "sync", max_episode_steps=4)
    env.set_attr("g", [10.0, 3.0])
    agent = ACKTR(env)
    with pytest.raises(InputError, match="as env="):
        evaluate(agent)
    assert evaluate(agent, 3, env=env).lengths == (4, 4, 4)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("disturbance", ["evaluate", "by hand", "none", "a setting"])
def test_training_starts_a_fresh_episode_if_its_environment_was_played_meanwhile(disturbance, vector):
    make = lambda: wrappers.TimeLimit(Counter(length=50), 50)
    env = gymnasium.vector.SyncVectorEnv([make]) if vector else make()
    agent = ACKTR(env)
    agent.runner.collect(5)
    if disturbance == "evaluate":
        evaluate(agent, 1, env=env.envs[0] if vector else env, max_steps=9)
    elif disturbance == "by hand":
        env.step(env.action_space.sample())
    elif disturbance == "a setting":
        (env.envs[0] if vector else env).unwrapped._length = 40
    batch = agent.runner.collect(3)
    start = 0 if disturbance in ("evaluate", "by hand") else 5
    assert batch.observations.ravel().tolist() == [start, start + 1, start + 2]
    assert batch.rewards.ravel().tolist() == [start + 1, start + 2, start + 3]


def test_an_episode_costs_one_reset():
    trained, evaluated = Echo(), Echo()
    agent = ACKTR(trained)
    agent.runner.collect(7)
    evaluate(agent, 4, env=evaluated)
    assert (trained.resets, evaluated.resets) == (3, 4)


@pytest.mark.parametrize("interruption", ["Ctrl-C", "close"])
def test_episodes_after_an_interruption_are_new(interruption, monkeypatch):
    agent = ACKTR("CartPole-v1", num_envs=3)
    starts = agent.runner.collect(1).observations[0]
    if interruption == "close":
        agent.close()
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(agent.runner.envs, "step", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
            agent.runner.collect(1)
    assert not np.isin(agent.runner.collect(1).observations[0], starts).any()


def test_an_environment_that_forgets_its_seed_is_seeded_all_the_same():
    class Forgetful(Counter):
        def reset(self, *, seed=None, options=None):
            return self.np_random.random(1, np.float32), {}

    first, again = (EnvMaker.of(Forgetful).open(Settings(), 2, 0).reset(5)[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    assert first[0] != first[1]


def test_a_wrapper_whose_reset_takes_no_seed_works():
    class Old(gymnasium.Wrapper):
        def reset(self):
            return self.env.reset()

    assert EnvMaker.of(Old(Counter())).open(Settings(), 1, 0).reset(0)[0].tolist() == [[0]]
