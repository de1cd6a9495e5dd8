import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from acktr import Batch
from acktr.data.replay_buffer import ReplayBuffer


def new_buffer(capacity, dtype=np.float32):
    return ReplayBuffer(capacity, [spaces.Box(0, 1e6, (1,), dtype)], {"action": ((1,), "f4")})


def counting(now, rewards=None, **flags):
    """Return steps whose [T, N] observation counts up, and is also their action and, unless given, their reward."""
    seen, never = now[..., None], np.zeros(now.shape, bool)
    flags = {"terminated": never, "truncated": never} | flags
    rewards = now if rewards is None else rewards
    return Batch(observations=seen, next_observations=seen + 1, actions=seen, rewards=rewards, **flags)


def add(buffer, batch):
    now = batch.observations.reshape(-1, 1)
    buffer.add(batch, [now], [now + 1], batch.rewards, {"action": now})


def walk(rng, start, length, size):
    """Return counting steps with episodes' ends and invalid steps, and the counts that follow."""
    ended, valid = rng.random((length, size)) < 0.2, rng.random((length, size)) < 0.9
    ended |= ~valid
    seen = np.zeros((length + 1, size))
    seen[0] = start
    for t in range(length):
        seen[t + 1] = seen[t] + np.where(ended[t], 10, 1)
    is_even = seen[:-1] % 2 == 0
    return counting(seen[:-1], terminated=ended & is_even, truncated=ended & ~is_even, valid=valid), seen[-1]


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(12, 90), st.integers(1, 3), st.integers(2, 7))
def test_it_gives_back_runs_of_real_steps_and_holds_each_observation_once(seed, capacity, size, length):
    rng, buffer, last = np.random.default_rng(seed), new_buffer(capacity), np.arange(size) * 1e4
    taken, observed = {}, set()
    for _ in range(6):
        steps, last = walk(rng, last, length, size)
        undo, before = buffer.restore_point(), buffer.entries(buffer.first, buffer.count)
        add(buffer, walk(rng, last + 5000, length, size)[0])
        undo()
        np.testing.assert_equal(buffer.entries(buffer.first, buffer.count), before)
        add(buffer, steps)
        taken |= dict(zip(steps.rewards[steps.valid], steps.terminated[steps.valid], strict=True))
        observed |= {*steps.rewards[steps.valid], *steps.rewards[steps.valid] + 1}
    assert buffer.count == len(observed)
    sample = buffer.sample(2000, 3, rng)
    starts = sample.observations[0][:, 0]
    assert len(set(starts)) == buffer.steps
    assert buffer.steps == len(taken) if buffer.count <= capacity else buffer.steps < capacity
    lengths = np.array([next((k for k in (1, 2) if start + k not in taken), 3) for start in starts])
    np.testing.assert_array_equal(sample.lengths, lengths)
    np.testing.assert_array_equal(sample.rewards, (starts[:, None] + range(3)) * (np.arange(3) < lengths[:, None]))
    np.testing.assert_array_equal(sample.next_observations[0][:, 0], starts + lengths)
    np.testing.assert_array_equal(sample.actions["action"][:, 0], starts)
    assert sample.terminated.tolist() == [taken[end] for end in starts + lengths - 1]


@pytest.mark.parametrize(("recency", "share"), [(1, 1 / 16), (2, 1 / 4), (4, 1 / 2)])
def test_recency_sets_the_share_of_samples_from_the_newest_sixteenth(recency, share):
    buffer = new_buffer(2000)
    add(buffer, counting(np.arange(1600.0)[:, None]))
    drawn = buffer.sample(20_000, 1, np.random.default_rng(0), recency).actions["action"]
    assert np.mean(drawn >= 1500) == pytest.approx(share, rel=0.08)


@pytest.mark.parametrize(
    ("declared", "given", "offset"),
    [("f8", "f8", 1.7e9), ("f4", "f8", 1.7e9), ("i8", "i8", 2**60), ("i4", "i8", 2**40), ("i8", "f4", 0.5)],
)
def test_it_gives_back_observations_and_rewards_exactly(declared, given, offset):
    buffer, counts, known = new_buffer(30, np.dtype(declared).type), np.arange(10)[:, None], set()
    for start in (0, offset):
        now, rewards = counts.astype(given) + start, 1e9 + counts
        add(buffer, counting(now, rewards))
        known |= set(zip(now.ravel().tolist(), rewards.ravel().tolist(), strict=True))
    sample = buffer.sample(500, 1, np.random.default_rng(0))
    assert set(zip(sample.observations[0].ravel().tolist(), sample.rewards.ravel().tolist(), strict=True)) == known
