import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from acktr import ACKTR, evaluate
from acktr.data.sampler import sample_minibatches
from acktr.envs.backends import pool
from acktr.envs.goals import GoalFunctions
from acktr.errors import InputError, SettingWarning
from common.goal_tasks import Dials

# No gradient step falls due, and so nothing is traced.
IDLE = {
    "preset": "replay",
    "steps_per_update": 10**6,
    "warmup_steps": 1,
    "hidden_sizes": [4],
    "critic_hidden_sizes": [4],
}
DIALS = "common.goal_tasks:Dials-v0"


def two_dials():
    return gymnasium.wrappers.TimeLimit(Dials(2), 9)


def drawn(agent, count=4):
    algorithm, rng = agent._algorithm, np.random.default_rng(0)
    buffers = algorithm.replay_buffer, algorithm.recorded
    return sample_minibatches(count, buffers, algorithm.hindsight, algorithm._reward_scaler, agent.settings, rng)


def assert_as_the_environment_would_step(sample):
    env = Dials(2)
    for row, action in enumerate(sample.actions["choices"][:, 0]):
        env._positions, env._code = (leaf[row].copy() for leaf in sample.observations)
        reached, reward, terminated, *_ = env.step(action)
        assert [leaf[row].tolist() for leaf in sample.next_observations] == [x.tolist() for x in reached.values()]
        assert (sample.rewards[row, 0], sample.terminated[row]) == (reward, terminated)


@pytest.mark.parametrize("kind", ["factory", "workers", "single", *AutoresetMode])
def test_a_relabelled_step_is_one_that_the_environment_would_take(kind, tmp_path):
    env = {"factory": two_dials, "workers": two_dials, "single": two_dials()}.get(kind)
    env = env or SyncVectorEnv([two_dials] * 4, autoreset_mode=kind)
    with ACKTR(env, workers=2 * (kind == "workers"), **IDLE) as agent:
        assert (agent.settings.hindsight, agent.settings.gamma) == (0.8, 0.95)
        sample = drawn(agent.learn(500))
        agent.save(tmp_path / "agent", memory=True)
    assert_as_the_environment_would_step(sample)
    assert 0.25 < sample.terminated.mean() < 0.6
    assert {-1.5, -1, -0.5, 0} == set(sample.rewards[:, 0])
    with ACKTR.load(tmp_path / "agent", two_dials, workers=0) as loaded:
        np.testing.assert_equal(drawn(loaded.learn(0)), sample)


class Line(gymnasium.Env):
    """Counts up through an episode of five steps, from a hundred that is the episode's own. Its goal never varies."""

    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 1e6, (1,)), desired_goal=spaces.Box(-1, 1e6, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32([100 * self.np_random.integers(1000)])
        return {"achieved_goal": self.place, "desired_goal": np.float32([-1])}, {}

    def step(self, action):
        self.place = self.place + 1
        return {"achieved_goal": self.place, "desired_goal": np.float32([-1])}, 0.0, False, self.place[0] % 100 == 5, {}

    def compute_reward(self, achieved, desired, info):
        return 7.0 * (achieved == desired).all(-1)


def test_goals_come_evenly_from_the_rest_of_the_episode_and_are_told_apart_by_the_networks():
    with ACKTR(Line, hindsight=0.5, rollout_steps=5, **IDLE) as agent:
        sample = drawn(agent.learn(400), 40)
    now, goal = (leaf[:, 0] for leaf in sample.observations)
    assert ((goal >= 0).reshape(40, -1).mean(1) == 0.5).all()
    ahead = (goal - now)[(goal >= 0) & (now % 100 == 1)]
    np.testing.assert_allclose(np.bincount(ahead.astype(int)) / len(ahead), [0, 0.25, 0.25, 0.25, 0.25], atol=0.05)
    assert np.ptp(agent.policy.observations.encode(sample.observations)[0][:, 1]) > 1
    assert agent._algorithm._reward_scaler.scale(sample.rewards).max() == pytest.approx(4 * (1 - 0.95))


@pytest.mark.parametrize(
    "method",
    [
        lambda a, d, info: float(np.linalg.norm(a - d) < info["within"]),
        lambda a, d, info: 1.0 * (np.linalg.norm(a - d, axis=1) < [each["within"] for each in info]),
        lambda a, d, info: 1.0 * (np.linalg.norm(a - d) < 0.5) * np.ones(np.shape(a)[:-1]),  # wrong on a batch
    ],
)
def test_compute_reward_may_be_written_for_one_goal_or_for_a_batch(method):
    env = Line()
    env.compute_reward = method
    rewards = GoalFunctions(env).rewards(np.eye(3), np.eye(3)[[0, 0, 2]], [{"within": 0.5}] * 3)
    assert rewards.tolist() == [1, 0, 1]


class NeverEnds(Dials):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, False, truncated, info


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (DIALS, {"wrappers": ["ClipReward(min_reward=-1)"]}, "gives -1.5 for a step that paid -1, .*hindsight to 0"),
        (lambda: NeverEnds(1), {}, "compute_terminated ends an episode that went on"),
    ],
)
def test_what_would_teach_another_task_is_refused_before_anything_is_learnt(env, options, message):
    with ACKTR(env, **IDLE | options) as agent, pytest.raises(InputError, match=message):
        agent.learn(128)
    assert agent.memory_steps == 0


def test_hindsight_can_be_turned_off_and_is_missed_aloud(monkeypatch, tmp_path):
    with ACKTR(DIALS, hindsight=0, wrappers=["ClipReward(min_reward=-1)"], **IDLE) as agent:
        assert agent.learn(128).settings.gamma == 0.995
        agent.save(tmp_path / "agent")
    with pytest.raises(InputError, match="buffer lacks what hindsight needs"):
        ACKTR.load(tmp_path / "agent", hindsight=0.8)
    with pytest.raises(InputError, match="needs a Dict observation with achieved_goal"):
        ACKTR("CartPole-v1", hindsight=0.5, **IDLE)
    monkeypatch.delattr(Line, "compute_reward")
    with pytest.warns(SettingWarning, match="not relabelled.*compute_reward"):
        ACKTR(Line, **IDLE).close()


@pytest.mark.skipif(not pool.is_installed(), reason="needs the extra envpool")
@pytest.mark.parametrize(
    ("task", "keywords"), [("FetchReach-v4", {"distance_threshold": 0.15}), ("FetchPushDense-v4", {})]
)
def test_envpools_fetch_tasks_get_the_reward_that_their_steps_pay(task, keywords):
    with ACKTR(task, env_kwargs=keywords, **IDLE) as agent:
        assert len(set(drawn(agent.learn(500)).rewards[:, 0])) > 1
        assert agent._algorithm.hindsight._wrong == 0 < agent._algorithm.hindsight._checked


@pytest.mark.learning
def test_a_sparse_goal_with_discrete_actions_is_learnt():
    with ACKTR(DIALS, preset="replay", steps_per_update=6) as agent:
        assert evaluate(agent.learn(14_000), 50).success_rate > 0.8
