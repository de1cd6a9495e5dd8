"""Centred and halved images, and the convolutions' widths."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from acktr import ACKTR, evaluate
from acktr.errors import InputError, SettingWarning
from acktr.policies.observations import ObservationCodec
from acktr.runs.export import export
from acktr.runs.export.formats import FORMATS
from common.toy_envs import Bandit

SCENERY = np.random.default_rng(0).integers(50, 150, (8, 8, 1), np.uint8)


def with_a_spot(brightness):
    """The cue is one pixel on a busy background."""

    def observe(cue, rng):
        picture = SCENERY.copy()
        picture[2, 3] += brightness * cue
        return picture

    return lambda: Bandit(spaces.Box(0, 255, SCENERY.shape, np.uint8), observe=observe)


@pytest.mark.parametrize(("brightness", "scale"), [(100, 0.5 / (50 / 8)), (2, 0.5 / 4)])
def test_centring_removes_the_background_and_scales_the_rest_within_a_limit(brightness, scale):
    with ACKTR(with_a_spot(brightness), center_pixels=True, num_envs=4, rollout_steps=8, cold_steps=99) as agent:
        agent.learn(640)
    (seen,) = agent.policy.scaling([tf.constant(SCENERY[None])])
    expected = np.zeros(seen.shape)
    expected[0, 2, 3] = -brightness / 2 * scale
    np.testing.assert_allclose(seen, expected, rtol=0.1, atol=1e-6)


def test_a_centred_agent_learns_and_is_the_same_once_loaded_or_exported(tmp_path):
    with ACKTR(with_a_spot(100), center_pixels=True, shared_trunk=True, num_envs=4, rollout_steps=16) as agent:
        assert evaluate(agent.learn(4000), 50).mean_return == 1
    agent.save(tmp_path / "agent")
    loaded, pictures = ACKTR.load(tmp_path / "agent"), [np.stack([SCENERY, SCENERY + 1])]
    np.testing.assert_array_equal(loaded.policy.values(pictures, None), agent.policy.values(pictures, None))
    assert export(loaded, tmp_path / "model")[1] == 0
    with pytest.raises(InputError, match="center_pixels is True in this agent"):
        ACKTR.load(tmp_path / "agent", center_pixels=False)


def test_conv_filters_are_the_kernels_widths():
    picture = spaces.Box(0, 255, (40, 40, 3), np.uint8)

    def make():
        return Bandit(picture, observe=lambda cue, rng: picture.low)

    with ACKTR(make, conv_filters="5,6,7", shared_trunk=True) as agent:
        kernels = [weights.shape for weights in agent.get_weights() if weights.ndim == 4]
    assert kernels == [(8, 8, 3, 5), (4, 4, 5, 6), (3, 3, 6, 7)]
    with pytest.raises(InputError, match=r"GB.*conv_filters"):
        ACKTR(make, conv_filters="1M,1M,1")


@pytest.mark.parametrize(
    ("shape", "to_channels_last"),
    [
        ((4, 40, 40), (0, 2, 3, 1)),
        ((37, 43, 3), (0, 1, 2, 3)),
        ((2, 39, 39, 3), (0, 2, 3, 1, 4)),
        ((36, 41), (0, 1, 2)),
    ],
)
def test_halving_is_the_rounded_mean_of_each_square(shape, to_channels_last):
    images = np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8)
    whole = images.transpose(to_channels_last)
    means = tf.nn.avg_pool2d(whole.reshape(*whole.shape[:3], -1).astype(np.float32), 2, 2, "VALID")
    codec = ObservationCodec(spaces.Box(0, 255, shape, np.uint8), normalize=True, halve=True)
    for given in (images, images.astype(float)):
        np.testing.assert_array_equal(codec.encode([given])[0], np.floor(means + 0.5).astype(np.uint8), strict=True)


def halved_agent(space, **settings):
    return ACKTR(observation_space=space, action_space=spaces.Box(-9, 9, (2,)), halve_pixels=True, **settings)


@pytest.mark.parametrize("name", FORMATS)
def test_a_halving_agent_takes_whole_images_also_once_loaded_or_exported(name, tmp_path):
    for package in FORMATS[name].needs:
        pytest.importorskip(package)
    space = spaces.Box(0, 255, (2, 45, 45), np.uint8, seed=0)
    agent, seen = halved_agent(space, conv_filters="5,6,7", policy_gain=1), np.stack([space.sample(), space.sample()])
    assert agent.get_weights()[0].shape == (4, 4, 2, 5)
    expected = agent.predict(seen, deterministic=True)[0]
    agent.save(tmp_path / "agent")
    export(ACKTR.load(tmp_path / "agent"), tmp_path / "model", name)
    exported = FORMATS[name].open(tmp_path / "model")({"observation": seen})["action"]
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    with pytest.raises(InputError, match="halve_pixels is True in this agent"):
        ACKTR.load(tmp_path / "agent", halve_pixels=False)


@pytest.mark.parametrize(
    ("space", "settings", "reason"),
    [
        (spaces.Box(0, 255, (35, 35, 1), np.uint8), {}, "no 8-bit image of 36"),
        (spaces.Box(0, 1, (40, 40, 1)), {}, "no 8-bit image of 36"),
        (spaces.Box(0, 255, (40, 40, 1), np.uint8), {"network": keras.layers.Flatten}, "your own network"),
    ],
)
def test_what_is_not_halved_gets_a_warning(space, settings, reason):
    with pytest.warns(SettingWarning, match=f"halve_pixels=True has no effect: .*{reason}"):
        assert halved_agent(space, **settings).policy.observations.images[0].shape == space.shape
