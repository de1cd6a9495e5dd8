"""A γ that rises over the first gradient steps."""

import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, Batch
from acktr.config.files import resolve_settings
from acktr.errors import SettingWarning

BOX = spaces.Box(-1, 1, (1,))
SHAPE = {"observation_space": BOX, "action_space": BOX, "num_envs": 2, "rollout_steps": 16, "hidden_sizes": [16]}
ON_POLICY = {
    "own critic": {"unbiased_steps": False, "critic_steps": 2},
    "shared trunk": {"unbiased_steps": False, "shared_trunk": True, "normalize_advantages": False},
}


def two_step_episodes(rng):
    """Each step earns 1, so the first observation, 0, is worth 1 + γ."""
    seen = np.tile([[[0.0]], [[1.0]]], (8, 2, 1))
    return Batch(
        observations=seen,
        next_observations=np.ones_like(seen),
        actions=rng.uniform(-1, 1, seen.shape),
        rewards=np.ones((16, 2)),
        terminated=seen[..., 0] == 1,
        truncated=np.zeros((16, 2), bool),
    )


@pytest.mark.parametrize(
    ("preset", "ramp", "expected"), [("replay", 40_000, [100, 125, 200, 200]), ("atari", 3000, [50, 87.5, 200, 200])]
)
def test_the_horizon_grows_over_its_ramp_unless_gamma_is_given(preset, ramp, expected):
    settings, given = resolve_settings(preset, {}), resolve_settings(preset, {"gamma": 0.995})
    horizons = [1 / (1 - settings.gamma_after(share * ramp)) for share in (0, 0.5, 1, 25)]
    assert horizons == pytest.approx(expected)
    assert given.gamma_after(0) == 0.995


@pytest.mark.parametrize(("ramp", "value"), [(10**9, 1 + 0.5), (1, 1 + 0.75)])
def test_the_replay_targets_have_the_ramps_gamma(ramp, value):
    small = {"replay_examples": 32, "warmup_steps": 64, "steps_per_update": 4, "total_steps": 1600}
    sizes = {"hidden_sizes": [16], "critic_hidden_sizes": [16]}
    agent = ACKTR(**SHAPE | sizes, **small, preset="replay", gamma=0.75, horizon_ramp=ramp)
    rng = np.random.default_rng(0)
    for _ in range(50):
        agent.update(two_step_episodes(rng))
    assert agent.inspect(np.zeros(1)).values == pytest.approx(value, abs=0.06)


@pytest.mark.parametrize("kind", ON_POLICY)
@pytest.mark.parametrize(("ramp", "value"), [(10**9, 1 + 0.2), (5, 1 + 0.8)])
def test_the_on_policy_returns_have_the_ramps_gamma(kind, ramp, value):
    agent = ACKTR(**SHAPE, **ON_POLICY[kind], gamma=0.8, horizon_ramp=ramp, horizon_growth=4, total_steps=6400)
    rng = np.random.default_rng(0)
    for _ in range(200):
        agent.update(two_step_episodes(rng))
    assert agent.inspect(np.zeros(1)).values == pytest.approx(value, abs=0.06)


def test_a_loaded_agent_goes_on_along_the_ramp(tmp_path):
    agent, rng = ACKTR(**SHAPE, shared_trunk=True, gamma=0.8, horizon_ramp=6), np.random.default_rng(0)
    for _ in range(4):
        agent.update(two_step_episodes(rng))
    agent.save(tmp_path / "agent.acktr")
    loaded, batch = ACKTR.load(tmp_path / "agent.acktr"), two_step_episodes(rng)
    assert loaded.update(batch).value_loss == pytest.approx(agent.update(batch).value_loss, rel=1e-4)


def test_a_growth_without_a_ramp_gets_a_message():
    with pytest.warns(SettingWarning, match="horizon_growth=3.0 has no effect: horizon_ramp is 0"):
        ACKTR(**SHAPE, horizon_growth=3)
