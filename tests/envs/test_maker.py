import dataclasses

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from acktr import ACKTR, evaluate
from acktr.envs.backends.pool import StackedEnvs
from acktr.envs.backends.serial import SerialEnvs
from acktr.envs.backends.vector import VectorEnvs
from acktr.errors import EnvError, InputError
from common.dense import flat
from common.toy_envs import Counter, Faulty, OldGym

SOURCES = {
    "id": lambda: ACKTR("common.toy_envs:Counter-v0", num_envs=2),
    "instance": lambda: ACKTR(Counter()),
    "class": lambda: ACKTR(Counter, num_envs=2),
    "lambda in workers": lambda: ACKTR(lambda: Counter(), num_envs=3, workers=2),
    **{
        mode.value: lambda mode=mode: ACKTR(SyncVectorEnv([Counter] * 2, autoreset_mode=mode)) for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_transitions(source):
    with SOURCES[source]() as agent:
        batch = agent.runner.collect(12)
    steps = batch.counted[:, -1].nonzero()[0][:6]
    assert batch.observations[steps, -1, 0].tolist() == [0, 1, 2] * 2
    assert batch.rewards[steps, -1].tolist() == [1, 2, 3] * 2
    assert batch.truncated[steps, -1].tolist() == [False, False, True] * 2
    assert set(batch.episodes) == {(6, 3)}
    last = batch.rewards.shape[1] - 1
    finals = {f.step: f.observations[0][f.rows.index(last), 0] for f in batch.rollout.finals if last in f.rows}
    assert [finals[t] for t in steps[2::3]] == [3, 3]


def test_reset_steps_enter_neither_loss_nor_statistics():
    agents = [ACKTR(SyncVectorEnv([Counter] * 2)) for _ in range(2)]
    batch = agents[0].runner.collect(16)
    junk = ~batch.valid
    changed = dataclasses.replace(
        batch,
        observations=np.where(junk[..., None], 500, batch.observations),
        actions=np.where(junk, 1 - batch.actions, batch.actions),
        rewards=np.where(junk, 77, batch.rewards),
    )
    assert agents[0].update(batch).steps == agents[1].update(changed).steps == 24
    np.testing.assert_array_equal(*(flat(agent.get_weights()) for agent in agents))


def test_one_instance_keeps_the_batch_size_and_stays_open():
    env = gymnasium.make("CartPole-v1", max_episode_steps=7)
    env.unwrapped.close = lambda: pytest.fail("closed the user's environment")
    with ACKTR(env) as agent:
        assert (agent.settings.num_envs, agent.settings.batch_size) == (1, ACKTR("CartPole-v1").settings.batch_size)
        assert evaluate(agent, 1).lengths == (7,)
    with pytest.raises(InputError, match="Pass a factory"):
        ACKTR(env, num_envs=4)


def test_old_gym_trains():
    env = OldGym()
    agent = ACKTR(env).learn(3000)
    assert evaluate(agent, 1).returns == (2,)
    assert isinstance(env.seeded_with, int)
    batch = agent.runner.collect(4)
    assert (batch.truncated.sum(), batch.terminated.sum()) == (2, 0)


def test_keywords_and_wrappers():
    agent = ACKTR(
        "common.toy_envs:Counter-v0", env_kwargs="length=4", wrappers=["ClipReward(max_reward=2)"], frame_stack=2
    )
    assert evaluate(agent, 1).returns == (7,)
    assert agent.observation_space.shape == (2, 1)


def test_an_id_registered_by_the_script_works_in_workers():
    gymnasium.register("Local-v0", lambda: Counter(length=2))
    with ACKTR("Local-v0", num_envs=1, workers=1) as agent:
        assert agent.runner.collect(2).episodes == ((3, 2),)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Hopper-v2", {}, "Hopper-v2 is retired. Use Hopper-v5"),
        ("Taxi-v3", {}, "is retired. Use Taxi-v4"),
        ("CartPole", {}, "needs a version. Use CartPole-v1"),
        ("cartpol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("nowhere:Thing-v0", {}, "Cannot import 'nowhere'"),
        (3, {}, "int is not an environment"),
        ("CartPole-v1", {"env_kwargs": {"gravity": 1}}, "unexpected keyword argument 'gravity'"),
        ("CartPole-v1", {"wrappers": ["os:system"]}, "has no Gymnasium wrapper 'system'"),
        ("CartPole-v1", {"wrappers": ["TimeLimit(len('a'))"]}, "Cannot read the arguments"),
        ("CartPole-v1", {"backend": "ale"}, "needs an Atari id"),
        ("CartPole-v1", {"num_envs": "1M", "rollout_steps": "1M"}, r"need about [\d,.]+ GB"),
        ("CartPole-v1", {"hidden_sizes": "1M,1M"}, r"need about [\d,.]+ GB"),
    ],
)
def test_wrong_environments(env, settings, message):
    with pytest.raises(InputError, match=message):
        ACKTR(env, **settings)


@pytest.mark.parametrize(("fault", "what"), [("nan", "an observation"), ("inf_reward", "a reward")])
def test_nan_names_the_environment_and_the_step_and_changes_nothing(fault, what):
    Faulty.made = 0
    agent = ACKTR(lambda: Faulty(fault, only=2), num_envs=4, rollout_steps=32).learn(1)
    before = agent._algorithm.get_state()
    with pytest.raises(EnvError, match=f"at step 37: environment 2 returned {what} that is NaN"):
        agent.learn(1000)
    np.testing.assert_equal(agent._algorithm.get_state(), before)
    assert agent.learn(1).steps == 256


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)in worker 0 \(environments 0–1\), environment 0 raised.*toy_envs.py.*the simulator broke"),
        ("exit", r"worker 0 \(environments 0–1\) died with exit status 3"),
        ("hang", r"(?s)worker 0 \(environments 0–1\) hung.*toy_envs.py.* in step"),
    ],
)
def test_a_failing_worker_is_named_and_no_process_is_left(fault, message):
    before = set(psutil.Process().children(recursive=True))
    agent = ACKTR(lambda: Faulty(fault, at=3), num_envs=4, workers=2, env_timeout=3)
    with pytest.raises(EnvError, match=message):
        agent.learn(1000)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_three_lives_are_three_returns_and_one_unclipped_episode():
    class Lives(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"lives": 3}

        def step(self, action):
            observation, _, over, _, _ = super().step(action)
            return observation, 7.0, over, False, {"lives": 3 - int(observation[0])}

    agent = ACKTR(Counter, num_envs=1, clip_rewards=True, normalize_rewards=False)
    agent.runner.envs = SerialEnvs(lambda: Lives(truncates=False), 1, lives_end_returns=True)
    batch = agent.runner.collect(3)
    assert batch.terminated.all()
    report = agent.update(batch)
    assert report.episodes == ((21, 3),)
    assert report.value_loss == pytest.approx(1, abs=0.05)  # every target is the clipped reward


def test_native_atari_logs_whole_unclipped_games():
    with ACKTR("SpaceInvadersNoFrameskip-v4", num_envs=1, hidden_sizes=[8]) as agent:
        batch = agent.runner.collect(1200)
    total, length = batch.episodes[0]
    assert batch.terminated[:length].sum() == 3
    assert batch.terminated[length - 1]
    assert total == batch.rewards[:length].sum()
    assert batch.rewards.max() >= 5
    stacks = batch.observations[:, 0]
    for start in (0, length):  # a game's first frame stands for those before it
        assert stacks[start, -1].any()
        assert (stacks[start] == stacks[start, -1]).all()
    following = np.delete(np.arange(1, length + 5), length - 1)  # a lost life does not clear the stack
    np.testing.assert_array_equal(stacks[following, :-1], stacks[following - 1, 1:])


@pytest.mark.parametrize(("env_id", "sticky"), [("PongNoFrameskip-v4", 0.0), ("ALE/Pong-v5", 0.25)])
def test_both_spellings_of_pong(env_id, sticky, monkeypatch):
    from ale_py import vector_env

    made, native = {}, vector_env.AtariVectorEnv
    monkeypatch.setattr(vector_env, "AtariVectorEnv", lambda *a, **k: made.update(k) or native(*a, **k))
    with ACKTR(env_id, num_envs=2, rollout_steps=4, hidden_sizes=[8]) as agent:
        frames = agent.learn(8).runner.envs._frames
        assert (agent.learn(8).runner.envs._frames - frames).tolist() == [16, 16]
    assert (agent.settings.preset, agent.settings.backend, made["repeat_action_probability"]) == (
        "atari",
        "ale",
        sticky,
    )
    env = agent.make_env()
    observation, before = env.reset(seed=0)
    assert env.step(agent.predict(observation)[0])[4]["episode_frame_number"] - before["episode_frame_number"] == 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


def test_native_and_single_atari_show_the_same_picture():
    with ACKTR("BreakoutNoFrameskip-v4", num_envs=1, hidden_sizes=[8]) as agent:
        native = agent.runner.collect(1).observations[0, 0]
    single, _ = agent.make_env().reset(seed=0)
    assert np.mean(np.abs(native.astype(int) - single) > 8) < 0.005


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_mujoco(backend):
    if backend == "envpool":
        pytest.importorskip("envpool")
    with ACKTR("InvertedPendulum-v5", backend=backend, num_envs=4, rollout_steps=128).learn(30_000) as agent:
        assert (agent.settings.preset, agent.action_space) == ("mujoco", agent.make_env().action_space)
        assert evaluate(agent, 3, max_steps=100).mean_return > 80


def test_a_users_envpool():
    envpool = pytest.importorskip("envpool")
    agent = ACKTR(envpool.make_gymnasium("CartPole-v1", num_envs=8, seed=0)).learn(15_000)
    assert evaluate(agent, 3, env="CartPole-v1").mean_return > 100


def test_stacking_outside_the_environments_is_gymnasiums():
    def make(depth=None):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=3)
        return gymnasium.wrappers.FrameStackObservation(env, depth) if depth else env

    ours = StackedEnvs(VectorEnvs(gymnasium.vector.SyncVectorEnv([make] * 2), owned=True), 3)
    theirs = VectorEnvs(gymnasium.vector.SyncVectorEnv([lambda: make(3)] * 2), owned=True)
    assert ours.observation_space == theirs.observation_space
    np.testing.assert_equal(ours.reset(0), theirs.reset(0))
    for actions in np.random.default_rng(0).normal(size=(9, 2, 1)):
        np.testing.assert_equal(tuple(ours.step(actions)), tuple(theirs.step(actions)))
