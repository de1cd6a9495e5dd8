import warnings

import numpy as np
import pytest

from acktr.data.normalizers import RewardScaler, RunningMoments


def test_running_moments_equal_those_of_all_rows():
    rows, moments = 1e6 + np.random.default_rng(0).normal(size=(50, 2)) * [1, 0], RunningMoments((2,))
    for part in np.split(rows, [3, 3, 20]):
        moments.update(part)
    np.testing.assert_allclose([moments.mean, moments.variance], [rows.mean(0), rows.var(0)], atol=1e-9)
    assert moments.standardize(np.array([2e6, 2e6])).tolist() == [10, 0]


@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize(("value", "unit"), [(3e38, 1), (-1e300, 1), (1e5, 1), (1, 1e-9)])
def test_a_stray_observation_leaves_the_moments_alone_with_one_warning(value, unit, batch):
    batches, moments = unit * np.random.default_rng(0).normal(size=(6, 200, 3)), RunningMoments((3,))
    clean = batches.reshape(-1, 3).copy()
    batches[batch, 7, 1] = batches[5, 9] = value
    with pytest.warns(UserWarning, match="outlier") as caught:
        for rows in batches:
            moments.observe(rows)
    assert len(caught) == 1
    np.testing.assert_allclose(moments.variance, clean.var(0), rtol=0.02)


def test_features_that_wake_up_or_grow_are_no_outliers():
    batches = np.random.default_rng(0).normal(size=(6, 200, 4)) * [1, 1e-9, 0, 1]
    batches[3, 5, 1:3] = 20  # a first touch
    batches[4:, :, 3] *= 1e6
    ours, plain = RunningMoments((4,)), RunningMoments((4,))
    with warnings.catch_warnings(action="error"):
        for rows in batches:
            ours.observe(rows), plain.update(rows)
    np.testing.assert_equal(ours.get_state(), plain.get_state())


def scaler_after(batches, ends):
    scaler, shape = RewardScaler(0.99), batches.shape[1:]
    for rewards in batches:
        scaler.observe(rewards, np.full(shape, ends), np.ones(shape, bool))
    return scaler


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize(("value", "batch", "density"), [(1e9, 0, 1), (-1e7, 3, 1), (1e300, 3, 1), (1e9, 0, 0.004)])
def test_a_glitch_leaves_the_scale_alone_and_counts_as_one_deviation(value, batch, density, ends):
    rng = np.random.default_rng(0)
    batches = rng.uniform(0, 10, (6, 32, 16)) * (rng.random((6, 32, 16)) < density)
    clean = scaler_after(batches, ends).deviation
    batches[batch, 3, 3] = value
    with pytest.warns(UserWarning, match="glitch") as caught:
        scaler = scaler_after(batches, ends)
    assert (len(caught), scaler.deviation) == (1, pytest.approx(clean, rel=0.02))
    np.testing.assert_allclose(scaler.scale(np.array([value, 2.0])), [np.sign(value), 2 / scaler.deviation])


def test_a_rare_prize_counts_in_full_and_so_does_a_jackpot_once_it_recurs():
    batches = np.random.default_rng(0).choice([-1.0, 0.0], (40, 32, 16))
    batches[30, 9, 0] = 1000
    with warnings.catch_warnings(action="error"):
        scaler = scaler_after(batches, True)
    assert scaler.scale(np.array(1000.0)) == pytest.approx(1000 / batches.std())
    batches[[30, 35], 9, 0] = 1e9
    with pytest.warns(UserWarning, match="glitch"):
        scaler = scaler_after(batches, True)
    assert scaler.scale(np.array(1e9)) == pytest.approx(np.sqrt(batches.size), rel=0.01)
