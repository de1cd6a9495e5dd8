"""Masks mean what they mean to Gymnasium's `sample(mask=)`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from acktr import ACKTR, evaluate
from acktr.config.settings import Settings
from acktr.envs.maker import EnvMaker
from acktr.envs.masks import MaskReader
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from common.drawn_spaces import DISCRETE, nested
from common.toy_envs import Bandit, Masked


def random_mask(space, rng):
    """Return a mask as Gymnasium takes it, with a Dict's keys in another order."""
    if isinstance(space, spaces.Dict):
        return {key: random_mask(space[key], rng) for key in reversed(list(space))}
    if isinstance(space, spaces.Tuple):
        return tuple(random_mask(child, rng) for child in space)
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(3, size=space.shape, dtype=np.int8)

    def flags(n):
        if np.ndim(n):
            return tuple(map(flags, n))
        return (rng.permutation(n) <= rng.integers(n)).astype(np.int8)

    return flags(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def values_taken(codec, actions):
    """Return which options of each choice occur among the actions."""
    choices = np.concatenate([codec.encode(action, 1)["discrete"] for action in actions])
    return [set(column) for column in choices.T.tolist()]


@settings(max_examples=40)
@given(nested(DISCRETE | st.just(spaces.Box(0, 1, (2,)))), st.integers(0, 99))
def test_a_mask_allows_exactly_what_gymnasium_samples(space, seed):
    rng, codec = np.random.default_rng(seed), ActionCodec(space)
    if not codec.options:
        return
    mask = random_mask(space, rng)
    space.seed(seed)
    theirs = values_taken(codec, [space.sample(mask) for _ in range(60)])
    outputs, log_std = np.zeros((60, codec.num_outputs)), np.zeros(codec.num_continuous)
    ours = codec.sample(outputs, log_std, codec.read_masks(None, mask, (60,)), rng)
    assert [set(column) for column in codec.encode(ours, 60)["discrete"].T.tolist()] == theirs


@settings(max_examples=15)
@given(nested(DISCRETE), st.sampled_from(AutoresetMode), st.sampled_from(["info", "method", "attribute"]))
def test_a_vector_environment_gives_the_masks_of_its_members(space, mode, convention):
    class Changing(Bandit):
        def reset(self, **options):
            observation, _ = super().reset(**options)
            self.mask = random_mask(space, self.np_random)
            if convention != "info":
                self.action_masks = (lambda: self.mask) if convention == "method" else self.mask
            return observation, {"action_mask": self.mask} if convention == "info" else {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    make = lambda: Changing(action_space=space)
    vector = SyncVectorEnv([make] * 3, autoreset_mode=mode)
    single = EnvMaker.of(make).open(Settings(), 3, 0)
    envs = EnvMaker.of(vector).open(Settings(), 3, 0)
    np.testing.assert_array_equal(envs.reset(0)[1], single.reset(0)[1])
    masks = [envs.step(vector.action_space.sample()).masks for _ in range(1 + (mode is AutoresetMode.NEXT_STEP))][-1]
    np.testing.assert_array_equal(masks, [MaskReader(space).read(member.mask) for member in vector.envs])


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (spaces.MultiDiscrete([3, 3]), np.array([[1, 0, 0], [0, 1, 1]]), "100011"),
        (spaces.MultiDiscrete([2, 3]), [[1, 0], [0, 1, 1]], "10011"),
        (spaces.MultiDiscrete([2, 3]), np.array([[1, 0, 0], [0, 1, 1]]), "10011"),
        (spaces.MultiDiscrete([2, 3]), [1, 0, 0, 1, 1], "10011"),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 0]), np.int8([0, 1, 1])), "10011"),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (spaces.MultiBinary(3), np.array([[1, 0], [0, 1], [1, 1]], bool), "100111"),
        (spaces.Discrete(4), np.array([[0, 1], [0, 0]]), "0100"),
        (spaces.Discrete(2), (False, True), "01"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (None, np.int8([0, 1])), "1101"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), np.array([[1, 0], [0, 1]]), "1001"),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"b": [0, 1]}, "1101"),
    ],
)
def test_other_forms_of_a_mask_alone_and_in_a_batch(space, mask, flags):
    codec, expected = ActionCodec(space), [flag == "1" for flag in flags]
    assert codec.read_masks(None, mask, ()).tolist() == [expected]
    assert codec.read_masks(None, [mask] * 5, (5,)).tolist() == [expected] * 5


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [0, 0, 0], "allows no action"),
        (spaces.Discrete(3), [1, 1], "one flag for each of its 3"),
        (spaces.Discrete(3), np.array([0, -np.inf, 0]), "negative number"),
        (spaces.MultiDiscrete([3, 3]), np.ones((3, 2)), "one flag for each of its 6"),
        (spaces.MultiDiscrete([2, 3]), (np.ones(3), np.ones(2)), "one flag for each of its 5"),
        (spaces.MultiBinary(3), np.ones(3, bool), "one flag for each of its 6"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": [1, 1]}, r"has the keys \['b'\]"),
        (spaces.Box(0, 1, (2,)), [1, 1], "its 0 discrete options"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(space, mask, message):
    with pytest.raises(InputError, match=message):
        ActionCodec(space).read_masks(None, mask, ())


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_masks_in_the_observations_of_a_vector_environment(mode):
    batch = ACKTR(SyncVectorEnv([lambda: Masked("observation")] * 3, autoreset_mode=mode)).runner.collect(20)
    np.testing.assert_array_equal(batch.action_masks[batch.counted], batch.observations["action_mask"][batch.counted])


def test_the_newest_of_stacked_masks_counts():
    agent = ACKTR(lambda: Masked("observation"), frame_stack=5, num_envs=5)
    batch = agent.runner.collect(9)  # the environment raises at an illegal action
    np.testing.assert_array_equal(batch.action_masks, batch.observations["action_mask"][:, :, -1])
    observations = {key: array[-1] for key, array in batch.observations.items()}
    assert batch.action_masks[-1, range(5), agent.predict(observations)[0]].all()


def test_an_agent_that_was_trained_with_masks_demands_them():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    agent, copy = ACKTR(taxi, num_envs=2, rollout_steps=4).learn(1), ACKTR(taxi, num_envs=2)
    copy.set_weights([array.copy() for array in agent.get_weights()])
    for call in (agent.predict, copy.predict, agent.inspect, lambda seen: agent.imitate([seen], [0])):
        with pytest.raises(InputError, match="action_mask=True to allow every action"):
            call(7)
    free = agent.inspect([7, 8], action_mask=True).probabilities
    np.testing.assert_array_equal(free, agent.inspect([7, 8], action_mask=np.ones(6)).probabilities)

    class Unmasked(gymnasium.Wrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {}

        def step(self, action):
            return *self.env.step(action)[:4], {}

    assert evaluate(agent, 1, max_steps=3).lengths == (3,)
    with pytest.raises(InputError, match="the environment gave none"):
        evaluate(agent, 1, max_steps=3, env=Unmasked(gymnasium.make(taxi)))


def test_a_dict_of_masks_goes_by_key_in_training_and_evaluation():
    class Reordered(gymnasium.Wrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {"action_mask": {"b": np.int8([0, 0, 1]), "a": np.int8([1, 0, 0])}}

    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3))
    agent = ACKTR(lambda: Reordered(Bandit(action_space=space, reward=lambda _, a: a == {"a": 0, "b": 2})))
    assert agent.runner.collect(4).rewards.all()
    assert evaluate(agent, 20, deterministic=False).mean_return == 1
