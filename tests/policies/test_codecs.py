"""Actions and observations mean what their spaces say."""

import json
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from scipy import special, stats

from acktr import ACKTR
from acktr.envs.spaces import build_space, describe_space, interchangeable, row
from acktr.errors import InputError
from acktr.policies.actions import ActionCodec
from acktr.policies.observations import ObservationCodec
from common.drawn_spaces import BOXES, DISCRETE, nested
from common.released import AGENTS

LARGEST = np.finfo(np.float32).max


@settings(max_examples=80)
@given(nested(DISCRETE | BOXES))
def test_every_action_is_in_its_space_and_its_encoding_gives_it_back(space):
    codec, rng = ActionCodec(space), np.random.default_rng(0)
    outputs = rng.normal(size=(12, codec.num_outputs)) * np.repeat([0.3, 3, 1e25], 4)[:, None]
    log_std = np.zeros(codec.num_continuous)
    with warnings.catch_warnings(action="error"):
        actions = codec.sample(outputs, log_std, None, rng)
    assert all(space.contains(row(space, actions, index)) for index in range(12))
    encoded = codec.encode(actions, 12)
    logits = [np.eye(n)[column] for n, column in zip(codec.options, encoded["discrete"].T, strict=True)]
    again = codec.encode(codec.sample(np.hstack([*logits, encoded["continuous"]]), log_std, None, None), 12)
    np.testing.assert_array_equal(again["discrete"], encoded["discrete"])
    np.testing.assert_allclose(again["continuous"], encoded["continuous"], rtol=1e-5, atol=1e-5)


@settings(max_examples=60)
@given(nested(DISCRETE | BOXES))
def test_a_saved_space_is_equal_and_in_the_same_order(space):
    built = build_space(json.loads(json.dumps(describe_space(space))))
    assert built == space
    assert interchangeable(built, space, with_bounds=True)


@settings(max_examples=60)
@given(nested(DISCRETE))
def test_discrete_observations_are_encoded_as_gymnasium_flattens_them(space):
    codec = ObservationCodec(space, normalize=True)
    space.seed(0)
    observation = space.sample()
    np.testing.assert_array_equal(codec.encode(codec.split(observation)[0])[0][0], spaces.flatten(space, observation))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 3e6, (1,)), [1.5e6, 3e6]),
        (spaces.Box(-1e20, 1e20, (1,), np.float64), [0, 1e20]),
        (spaces.Box(0, 10**9, (1,), np.int64), [5e8, 1e9]),
        (spaces.Box(0, 1e-9, (1,)), [5e-10, 1e-9]),
        (spaces.Box(-LARGEST, LARGEST, (1,)), [0, 1]),
        (spaces.Box(0, LARGEST, (1,)), [1, 2]),
        (spaces.Box(-(2**31), 2**31 - 1, (1,), np.int32), [0, 1]),
        (spaces.Box(-(2**63 - 1), 2**63 - 1, (1,)), [0, 1]),
    ],
)
def test_real_bounds_are_used_and_stand_ins_for_infinity_are_not(space, expected):
    np.testing.assert_allclose(ActionCodec(space).sample(np.array([[0], [1]]), 0, None, None).ravel(), expected, 1e-6)


def test_actions_are_drawn_from_the_distribution_that_the_outputs_describe():
    codec = ActionCodec(spaces.Tuple([spaces.Discrete(3), spaces.Box(-90, 110, (1,)), spaces.Box(0, 1000, (1,), int)]))
    outputs = np.tile([2.0, 0.0, -1.0, 0.2, 0.0012], (20_000, 1))
    picks, reals, wholes = codec.sample(outputs, np.log([0.1, 1e-9]), None, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(picks) / len(picks), special.softmax([2, 0, -1]), atol=0.01)
    np.testing.assert_allclose([reals.mean(), reals.std()], [30, 10], rtol=0.02)
    assert set(wholes.ravel()) == {501}  # from 500.6


def test_the_divergence_of_two_policies_leaves_out_masked_options():
    codec = ActionCodec(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))]))
    old, new = (np.array([[1.0, 0, 5, 0.3]]), np.log([0.5])), (np.array([[0.0, 1, -5, 0.1]]), np.log([0.8]))
    p, q = stats.norm(0.3, 0.5), stats.norm(0.1, 0.8)
    expected = stats.entropy(special.softmax([1, 0]), special.softmax([0, 1])) + p.expect(
        lambda x: p.logpdf(x) - q.logpdf(x)
    )
    assert codec.mean_kl(old, new, np.array([[True, True, False]])) == pytest.approx(expected)


def test_each_normaliser_learns_from_the_valid_rows_of_its_own_leaf():
    rng, valid = np.random.default_rng(0), np.arange(30) % 3 > 0
    boxes = [spaces.Box(0, 9, (2,)), spaces.Box(0, 9, (2, 8, 9)), spaces.Box(0, 255, (8, 9), np.uint8)]
    vector, maps, pixels = arrays = [rng.uniform(0, 9, (30, *box.shape)).astype(box.dtype) for box in boxes]
    codec = ObservationCodec(spaces.Tuple(boxes), normalize=True, center_pixels=True)
    codec.observe(arrays, valid, list)
    inputs = codec.encode([array[valid] for array in arrays])
    np.testing.assert_allclose(inputs[0], stats.zscore(vector[valid]), atol=1e-5)
    np.testing.assert_allclose(inputs[1], stats.zscore(maps[valid], axis=(0, 2, 3)).transpose(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_allclose(codec.parts[2].background.mean[..., 0], pixels[valid].mean(0))


def test_values_outside_a_discrete_space_are_refused():
    space = spaces.Discrete(3, start=1)
    for value in (0, 4):
        with pytest.raises(InputError, match="outside its space"):
            ObservationCodec(space, True).encode([np.array([value])])
        with pytest.raises(InputError, match="outside its space"):
            ActionCodec(space).encode(np.array([value]), 1)


@pytest.mark.parametrize(
    ("shape", "layout", "picture"),
    [
        ((8, 8, 12), "auto", (0, 1)),
        ((12, 8, 8), "auto", (1, 2)),
        ((9, 9, 9), "auto", (0, 1)),
        ((4, 8, 8, 12), "auto", (1, 2)),
        ((8, 12, 8, 8), "auto", (2, 3)),
        ((3, 10, 20), "auto", (1, 2)),
        ((10, 20, 3), "auto", (0, 1)),
        ((8, 8, 12), "channels_first", (1, 2)),
        ((9, 10, 20), "channels_last", (0, 1)),
        ((8, 8, 12), "shorter_end", (1, 2)),
    ],
)
def test_which_axes_are_the_picture(shape, layout, picture):
    codec = ObservationCodec(spaces.Box(0, 1e4, shape), False, False, layout)
    places = np.indices(shape)
    (image,) = codec.encode([100.0 * places[picture[0]][None] + places[picture[1]]])
    rows, columns = np.indices(image.shape[1:])[:2]
    np.testing.assert_array_equal(image[0], 100 * rows + columns)


def test_a_new_agent_has_the_new_reading_and_an_old_one_keeps_its_own_when_saved_again(tmp_path):
    ACKTR.load(AGENTS / "version-1" / "board.acktr").save(tmp_path / "old")
    ACKTR("common.released:Board-v0").save(tmp_path / "new")
    for name, shape, radius in [("old", (8, 12, 8), 1), ("new", (8, 8, 12), 1.5e6)]:
        policy = ACKTR.load(tmp_path / name).policy
        assert (policy.observations.images[0].shape, policy.actions.parts[0].radius[0]) == (shape, radius)


def test_an_unreadable_key_is_named_with_the_wrapper_that_drops_it():
    space = spaces.Dict(image=spaces.Box(0, 1, (2,)), mission=spaces.Text(9))
    with pytest.raises(InputError, match=r"Text under \['mission'\].*FilterObservation\(\['image'\]\)"):
        ObservationCodec(space, True)


def test_an_image_that_does_not_fit_its_bytes_is_refused():
    codec = ObservationCodec(spaces.Box(0, 255, (8, 8, 1), np.uint8), True)
    with warnings.catch_warnings(action="error"):
        codec.encode([np.ones((1, 8, 8, 1))]), codec.encode([np.full((1, 8, 8, 1), 200.5)])
    for value in (0.5, -3, 1000):
        with pytest.raises(InputError, match="see another picture"):
            codec.encode([np.full((1, 8, 8, 1), value)])


def test_spaces_that_differ_in_meaning_are_not_interchangeable():
    a, b = ("a", spaces.Discrete(2)), ("b", spaces.Discrete(3))
    assert interchangeable(spaces.Dict([a, b]), spaces.Dict([b, a]), with_bounds=False)
    assert not interchangeable(spaces.Dict([a, b]), spaces.Dict([b, a]), with_bounds=True)
    assert not interchangeable(spaces.Box(0, 1e-9), spaces.Box(0, 5e-9), with_bounds=True)
    assert not interchangeable(spaces.Discrete(200_000), spaces.Discrete(200_001), with_bounds=False)


def test_a_space_that_is_too_large_is_refused_before_anything_is_built():
    huge, small = spaces.Box(0, 1, (2**27 + 1,), np.uint8), spaces.Discrete(2)
    for seen, taken in [(huge, small), (small, huge), (small, spaces.Discrete(10**12))]:
        with pytest.raises(InputError, match="the limit is 2²⁷"):
            ACKTR(observation_space=seen, action_space=taken)
