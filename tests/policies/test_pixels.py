"""Centred images, and the convolutions' widths."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from acktr import ACKTR, evaluate
from acktr.errors import InputError
from acktr.export import export
from acktr.policies.observations import ObservationCodec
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


@pytest.mark.learning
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


@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_channels_move_last_however_the_frames_lie_in_memory(channels):
    codec = ObservationCodec(spaces.Box(0, 255, (channels, 9, 11), np.uint8), False, layout="channels_first")
    frames = np.random.default_rng(0).integers(256, size=(6, channels, 9, 11), dtype=np.uint8)
    repeated = np.broadcast_to(frames[0], frames.shape)
    for batch in (frames, frames[:1], frames[:0], frames[::-2, ::-1, ::-1], np.asfortranarray(frames), repeated):
        np.testing.assert_array_equal(codec.encode([batch])[0], batch.transpose(0, 2, 3, 1), strict=True)
