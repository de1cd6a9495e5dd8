"""The short cuts for images that hardly change, against the plain convolutions."""

from itertools import chain

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from acktr import ACKTR
from acktr.policies.cpu import differences, feature_cache, inference
from acktr.policies.cpu.differences import differentiate_by_differences
from acktr.policies.cpu.incremental import IncrementalPass


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Specks(gymnasium.Env):
    """Every array has one element changed, anywhere. Every third picture is the one before, and one is all new."""

    action_space = spaces.Discrete(3)

    def __init__(self, space, flash_at):
        self.observation_space, self._flash_at = space, flash_at
        space.seed(0)
        self._scenery = spaces.flatten(space, space.sample())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._seen = 0, spaces.unflatten(self.observation_space, self._scenery)
        return self._seen, {}

    def step(self, action):
        self._steps += 1
        if self._steps == self._flash_at:
            self._seen = self.observation_space.sample()
        elif self._steps % 3:
            self._seen = spaces.unflatten(self.observation_space, self._scenery)
            for leaf in tf.nest.flatten(self._seen):
                leaf.flat[self.np_random.choice([0, -1, self.np_random.integers(leaf.size)])] = 1
        return self._seen, float(action == 1), False, self._steps == 11, {}


def agent_on(space, flash_at=None, **settings):
    small = {"num_envs": 3, "rollout_steps": 8, "shared_trunk": True, "hidden_sizes": "16"}
    return ACKTR(lambda: Specks(space, flash_at), preset="control", policy_gain=1, **small | settings)


@pytest.fixture
def short_cuts(monkeypatch):
    """Whether each attempt at an incremental pass was made good."""
    outcomes, call = [], IncrementalPass.__call__

    def watched(*arguments):
        outcomes.append((heads := call(*arguments)) is not None)
        return heads

    monkeypatch.setattr(IncrementalPass, "__call__", watched)
    monkeypatch.setattr(inference, "usable_cores", lambda: [0, 1])
    return outcomes


def assert_as_computed_afresh(agent, batch):
    rollout, network = batch.rollout, agent.policy.snapshot().networks[0]
    afresh, _ = network.run(rollout.inputs, None)
    np.testing.assert_allclose(rollout.outputs, afresh.outputs, atol=2e-4)
    np.testing.assert_allclose(rollout.values.ravel(), afresh.values, atol=2e-4)
    for final in rollout.finals:
        np.testing.assert_allclose(final.values, agent.policy.values(final.inputs, None), atol=2e-4)
    return afresh.maps


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (pixels(4, 84, 84), {"center_pixels": True}),
        (pixels(61, 75, 3), {"hidden_sizes": []}),
        (pixels(150, 131), {"num_envs": 1}),
        (pixels(21, 23, 2), {"normalize_layers": True, "hidden_sizes": "16,8"}),
        (spaces.Box(-2, 2, (3, 40, 42)), {}),
        (spaces.Dict(a=pixels(44, 44, 1), b=spaces.Box(0, 1, (3,)), c=pixels(15, 15, 3)), {"center_pixels": True}),
    ],
)
def test_acting_on_the_changes_gives_what_the_whole_network_gives(space, settings, short_cuts):
    with agent_on(space, **settings) as agent:
        agent.learn(agent.settings.batch_size)  # so that the images have a mean
        agent.set_weights([array + 0.1 * (array.ndim == 1) for array in agent.get_weights()])
        short_cuts.clear()
        batch = agent.runner.collect(keep_forward_pass=True)
        assert short_cuts == [True] * 8
        maps = assert_as_computed_afresh(agent, batch)
    for kept, whole in zip(chain(*batch.rollout.cache.towers), chain(*maps), strict=True):
        np.testing.assert_allclose(kept.table.numpy()[kept.index], whole, atol=2e-4)


@pytest.mark.parametrize("kept", [True, False])
def test_a_picture_that_is_all_new_goes_to_the_whole_network(short_cuts, monkeypatch, kept):
    monkeypatch.setattr(feature_cache, "_MOST_MAP_BYTES", 1e9 * kept)
    with agent_on(pixels(48, 48, 1), flash_at=4) as agent:
        batch = agent.runner.collect(keep_forward_pass=True)
        assert short_cuts == [True, True, True, False]
        maps, _ = assert_as_computed_afresh(agent, batch)
    if kept:
        first = batch.rollout.cache.towers[0][0]
        np.testing.assert_allclose(first.table.numpy()[first.index], maps[0], atol=2e-4)
    else:
        assert batch.rollout.cache is None


def test_with_many_cores_the_whole_network_acts(short_cuts, monkeypatch):
    monkeypatch.setattr(inference, "usable_cores", lambda: list(range(16)))
    with agent_on(pixels(48, 48, 1)) as agent:
        assert_as_computed_afresh(agent, agent.runner.collect(keep_forward_pass=True))
    assert not short_cuts


@pytest.mark.parametrize(
    ("shape", "specks", "way"),
    [
        ((9, 84, 84, 4), 40, "sparse"),
        ((5, 38, 47, 3), 40, "sparse"),
        ((1, 36, 36, 1), 0, "sparse"),
        ((5, 38, 47, 3), 40, "plain"),
        ((2, 36, 36, 1), 4, "xla"),
    ],
)
def test_the_gradient_from_differences_is_tensorflows(shape, specks, way, monkeypatch):
    monkeypatch.setattr(differences, "_MOST_CHANGED", float(way != "plain"))
    rng = np.random.default_rng(0)
    images = np.repeat(rng.integers(256, size=(1, *shape[1:]), dtype=np.uint8), shape[0], 0)
    images.flat[rng.integers(images.size, size=specks)] = rng.integers(256, size=specks)
    images[-1, 0, 0] = images[-1, -1, -1] = 7
    mean, kernel = (tf.constant(rng.uniform(0, 255, size), tf.float32) for size in (shape[1:], (8, 8, shape[-1], 5)))
    signal = rng.normal(size=(shape[0], shape[1] // 4 - 1, shape[2] // 4 - 1, 5)).astype(np.float32)

    @tf.function(autograph=False, jit_compile=way == "xla")
    def gradients(images, kernel):
        plain, ours = (tf.nn.conv2d((tf.cast(images, tf.float32) - mean) * 0.02, kernel, 4, "VALID") for _ in range(2))
        differentiate_by_differences(ours.op, images, mean, tf.constant(0.02))
        return [tf.gradients(outputs, kernel, signal)[0] for outputs in (plain, ours)]

    expected, found = gradients(images, kernel)
    operations = gradients.get_concrete_function(images, kernel).graph.get_operations()
    assert any(op.type == "StatelessIf" for op in operations) == (way != "xla")
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_the_kept_maps_change_a_natural_step_only_by_rounding():
    """Its pieces are large enough to be handed to TensorFlow without a copy."""
    moves, settings = [], {"stats_examples": 12, "conv_filters": "4,5,6"}
    for keep in (False, True):
        with agent_on(pixels(4, 84, 84), center_pixels=True, cold_steps=1, cold_learning_rate=0, **settings) as agent:
            agent.update(agent.runner.collect())
            before = agent.get_weights()[: len(agent.policy.variables)]
            agent.update(agent.runner.collect(keep_forward_pass=keep))
            moves.append([after - start for after, start in zip(agent.get_weights(), before, strict=False)])
    for found, expected in zip(*moves, strict=True):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
