"""Inputs that users reported against other toolkits. sb2 and sb3 are the two Stable-Baselines."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, evaluate
from acktr.errors import EnvError
from common.toy_envs import Bandit, Counter

SMALL = {"num_envs": 8, "rollout_steps": 8, "hidden_sizes": [8]}
UNIT = spaces.Box(0, 1, (1,))
CASES = {
    "sb3 2207, a MultiDiscrete action of two axes": {
        "action_space": spaces.MultiDiscrete([[2, 3], [3, 2]]),
        "reward": lambda cue, action: action[1, 0] == 2 * cue,
    },
    "sb3 1392, a Box action of two axes": {
        "action_space": spaces.Box(-1, 1, (2, 3)),
        "reward": lambda cue, action: (action[1, 0] > 0) == cue,
    },
    "sb3 1836, a MultiDiscrete observation of two axes": {
        "observation_space": spaces.MultiDiscrete([[2, 3], [4, 2]]),
        "observe": lambda cue, rng: np.array([[0, 1], [3 * cue, 1]]),
    },
    "sb2 61, a Discrete observation in an array": {"observe": lambda cue, rng: np.array([cue])},
    "sb2 273, keys in another order than the space's": {
        "observation_space": spaces.Dict([("a", UNIT), ("b", UNIT)]),
        "observe": lambda cue, rng: dict(sorted({"a": [cue], "b": [1 - cue]}.items(), reverse=rng.random() < 0.5)),
    },
    "tensorforce 453, twelve numbered actions after loading": {
        "action_space": spaces.Dict([(str(index), spaces.Discrete(2)) for index in range(12)]),
        "reward": lambda cue, action: action["10"] == cue,
    },
}


@pytest.mark.learning
@pytest.mark.parametrize("case", CASES)
def test_it_learns_and_plays_the_same_once_loaded(case, tmp_path):
    env = lambda: Bandit(**CASES[case])
    with ACKTR(env, **SMALL) as agent:
        agent.learn(2500).save(tmp_path / "agent")
    assert evaluate(ACKTR.load(tmp_path / "agent", env), 20).mean_return == 1


def test_sb2_242_an_observation_of_another_shape_is_named():
    env = lambda: Bandit(spaces.Box(0, 1, (7, 3, 5)), observe=lambda cue, rng: np.zeros(5))
    with pytest.raises(EnvError, match=r"shape \(8, 5\).*\(7, 3, 5\)"):
        ACKTR(env, **SMALL).learn(64)


def test_baselines_1161_fractions_in_a_uint8_space_are_not_lost():
    space = spaces.Box(0, 255, (1, 512), np.uint8)
    env = lambda: Bandit(space, observe=lambda cue, rng: np.full((1, 512), 0.2 + cue / 2))
    assert evaluate(ACKTR(env, **SMALL).learn(1500), 20).mean_return == 1


def test_spinningup_50_a_reward_stands_with_the_observation_that_was_acted_on():
    batch = ACKTR(Counter, **SMALL).runner.collect()
    np.testing.assert_array_equal(batch.rewards, batch.observations[..., 0] + 1)


def test_sb3_447_a_vector_evaluation_does_not_favour_short_episodes():
    envs = gymnasium.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)])
    assert sorted(evaluate(ACKTR(Counter, **SMALL), 4, env=envs).lengths) == [1, 1, 9, 9]


def test_jiminy_818_stacking_keeps_the_keys_of_an_unsorted_dict_apart():
    space = spaces.Dict([("z", UNIT), ("a", spaces.Box(5, 6, (1,)))])
    env = lambda: Bandit(space, observe=lambda cue, rng: {"z": np.float32([cue]), "a": np.float32([5])})
    agent = ACKTR(env, frame_stack=2, **SMALL)
    assert (agent.runner.collect().observations["a"] == 5).all()
    assert evaluate(agent.learn(1500), 20).mean_return == 1
