import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, Settings, evaluate
from acktr.envs.maker import EnvMaker
from acktr.envs.masks import MaskReader
from acktr.errors import InputError
from common.toy_envs import Counter, Relay

FIVE_STEPS = {"env": "common.toy_envs:Counter-v0", "env_kwargs": {"length": 5}}


@pytest.mark.parametrize(
    "given",
    [
        lambda: FIVE_STEPS,
        lambda: FIVE_STEPS | {"workers": 1},
        lambda: {"env": lambda: Counter(5)},
        lambda: {"env": Counter(5)},
    ],
    ids=["id", "worker", "factory", "environment"],
)
def test_a_step_sums_its_rewards_and_stops_at_the_episodes_end(given):
    with ACKTR(**given(), num_envs=1, action_repeat=2) as agent:
        batch = agent.runner.collect(4)
        assert batch.observations.ravel().tolist() == [0, 2, 4, 0]
        assert batch.rewards.ravel().tolist() == [1 + 2, 3 + 4, 5, 1 + 2]
        assert batch.truncated.ravel().tolist() == [False, False, True, False]
        assert batch.episodes == ((15, 3),)
        assert evaluate(agent, 1).lengths == (3,)


def test_a_saved_agent_repeats_its_actions_once_on_whatever_it_is_given(tmp_path):
    ACKTR(**FIVE_STEPS, num_envs=1, action_repeat=2).save(tmp_path / "agent")
    agent = ACKTR.load(tmp_path / "agent")
    own_vector = gymnasium.vector.SyncVectorEnv([agent.make_env])
    for env in (None, Counter(5), lambda: Counter(5), agent.make_env(), agent.make_env, own_vector):
        result = evaluate(agent, 1, env=env)
        assert (result.returns, result.lengths) == ((15,), (3,))
    assert ACKTR.load(tmp_path / "agent", agent.make_env()).runner.collect(2).rewards.ravel().tolist() == [3, 7]
    assert evaluate(ACKTR.load(tmp_path / "agent", action_repeat=5), 1).lengths == (1,)
    with pytest.raises(InputError, match="already repeats actions 2 times"):
        ACKTR(agent.make_env(), action_repeat=3)


def test_time_limits_count_the_environments_steps_and_stacks_the_agents():
    settings = Settings(action_repeat=2, frame_stack=3, wrappers=("TimeLimit(5)",))
    env = EnvMaker.of(lambda: gymnasium.wrappers.TransformObservation(Counter(9), np.copy, None)).make_one(settings)
    env.reset()
    *_, (seen, _, _, truncated, _) = (env.step(0) for _ in range(3))
    assert (seen.ravel().tolist(), truncated) == ([2, 4, 5], True)


def test_a_vector_environment_is_refused_with_the_reason():
    vector = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with pytest.raises(InputError, match="action_repeat=2 does not apply to a vector environment"):
        ACKTR(vector, action_repeat=2)
    with pytest.raises(InputError, match="action_repeat=2 does not apply to a vector environment"):
        evaluate(ACKTR("CartPole-v1", num_envs=1, action_repeat=2), env=vector)


def test_the_repeat_stops_when_the_mask_forbids_the_action():
    env = EnvMaker("Taxi-v4").make_one(Settings(action_repeat=9))
    env.reset(seed=0)
    taxi = env.unwrapped
    taxi.s = taxi.encode(1, 2, 0, 1)
    state, reward, *_ = env.step(0)  # south, as far as the wall below row 4
    assert (tuple(taxi.decode(state))[:2], reward) == ((4, 2), -3)


def test_a_mask_is_read_for_each_part_of_an_action():
    space = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(-1, 1), spaces.MultiDiscrete([2, 3])])
    flags = np.array([[1, 0, 0, 1, 1, 1, 0]] * 4, bool)
    actions = (np.array([5, 6, 5, 5]), np.zeros((4, 1)), np.array([[1, 1], [1, 1], [0, 1], [1, 2]]))
    assert MaskReader(space).allows(flags, actions).tolist() == [True, False, False, False]


def test_a_step_of_a_game_is_that_many_times_four_frames():
    maker, settings = EnvMaker("PongNoFrameskip-v4"), Settings(frame_stack=4, action_repeat=3)
    assert maker.choose_backend(settings) == "gymnasium"
    with contextlib.closing(maker.make_one(settings)) as env:
        first = env.reset(seed=0)[1]["episode_frame_number"]
        assert env.step(0)[4]["episode_frame_number"] - first == 12
    with pytest.raises(InputError, match="ale needs an Atari id and no action_repeat"):
        maker.choose_backend(Settings(action_repeat=3, backend="ale"))


class Together(Relay):
    """Both agents earn their action for three steps."""

    def reset(self, seed=None):
        self.agents, self._time = [0, 1], 0
        return {0: 0, 1: 0}, {}

    def step(self, actions):
        self._time += 1
        self.agents = self.agents if self._time < 3 else []
        return dict.fromkeys(actions, 0), actions, dict.fromkeys(actions, not self.agents), {}, {}


def test_pettingzoos_agents_repeat_until_one_leaves_or_joins():
    env = EnvMaker.of(Together).make_one(Settings(action_repeat=2))
    env.reset()
    assert [env.step({0: 1, 1: 2})[1] for _ in range(2)] == [{0: 2, 1: 4}, {0: 1, 1: 2}]
    assert evaluate(ACKTR(Together, num_envs=1, action_repeat=2), 1).lengths == (2,)
    env = EnvMaker.of(Relay).make_one(Settings(action_repeat=2))
    env.reset()
    assert (env.step({0: 0})[1], env.agents) == ({0: 1}, [0, 1])
