"""Each kind of space is learnt on the defaults, and survives saving, loading and export."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats

from acktr import ACKTR, evaluate
from acktr.callbacks import Evaluate
from acktr.envs.spaces import leaves, nest
from acktr.errors import InputError
from acktr.export import export
from acktr.export.graph import leaf_names
from acktr.policies.actions import ActionCodec
from acktr.policies.distributions import ActionDistribution
from common.toy_envs import Bandit, Masked, Memory


def image(shape, axis, dtype=np.uint8, high=255):
    def observe(cue, rng):
        pixels = np.zeros(shape, dtype)
        np.array_split(pixels, 2, axis)[cue][:] = high
        return pixels

    return {"observation_space": spaces.Box(0, high, shape, dtype), "observe": observe}


def both_needed(cue, rng):
    bit = int(rng.integers(2))
    return {"camera": image((8, 8, 1), 0)["observe"](bit, rng), "inner": {"x": np.float32([bit ^ cue])}}


def near(action, target, scale):
    return 1 - np.abs(np.asarray(action, float) - target).mean() / scale


KINDS = {
    "box matrix float64": {
        "observation_space": spaces.Box(-9, 9, (2, 3), np.float64),
        "observe": lambda c, r: c + r.random((2, 3)) / 9,
    },
    "box scalar int": {"observation_space": spaces.Box(0, 9, (), np.int16), "observe": lambda c, r: np.int16(5 + c)},
    "image channels last": image((12, 9, 3), 0),
    "image channels first float": image((2, 10, 10), 1, np.float32, 1e4),
    "large image": image((50, 48), 0),
    "discrete with start": {"observation_space": spaces.Discrete(3, start=-1), "observe": lambda c, r: -c},
    "multi-discrete": {
        "observation_space": spaces.MultiDiscrete([2, 5]),
        "observe": lambda c, r: np.array([r.integers(2), 3 * c]),
    },
    "multi-binary in a tuple": {
        "observation_space": spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)]),
        "observe": lambda c, r: (np.int8([c, 1]), int(r.integers(2))),
    },
    "image and nested vector": {
        "observation_space": spaces.Dict(
            camera=spaces.Box(0, 255, (8, 8, 1), np.uint8), inner=spaces.Dict(x=spaces.Box(0, 1, (1,)))
        ),
        "observe": both_needed,
    },
    "act discrete with start": {"action_space": spaces.Discrete(3, start=5), "reward": lambda c, a: a == 6 + c},
    "act multi-discrete": {
        "action_space": spaces.MultiDiscrete([3, 4, 2]),
        "reward": lambda c, a: (a == [2, 3 * c, c]).all(),
    },
    "act multi-binary": {
        "action_space": spaces.MultiBinary([2, 2]),
        "reward": lambda c, a: (a == [[c, 1], [0, 1 - c]]).all(),
    },
    "act box off centre": {
        "action_space": spaces.Box(100, 300, (1, 2)),
        "reward": lambda c, a: near(a, [150 + 100 * c, 300], 100),
    },
    "act box unbounded": {
        "action_space": spaces.Box(np.float32([-np.inf, 2]), np.float32([np.inf, np.inf])),
        "reward": lambda c, a: near(a, [c - 2, 4], 1),
    },
    "board": image((8, 8, 12), 1, np.float32, 1),
    "act box wide": {"action_space": spaces.Box(0, 3e6, (1,)), "reward": lambda c, a: near(a, 1e6 + 1.5e6 * c, 2e6)},
    "act integer box": {
        "action_space": spaces.Tuple([spaces.Box(-2, 2, (1,), np.int32), spaces.Box(0, 1000, (), np.int64)]),
        "reward": lambda c, a: ((a[0] == -c).all() + near(a[1], 700, 500)) / 2,
    },
    "act tuple": {
        "action_space": spaces.Tuple([spaces.Discrete(3), spaces.Box(-2, 2, (1,))]),
        "reward": lambda c, a: ((a[0] == 2 * c) + near(a[1], c, 2)) / 2,
    },
    "act dict": {
        "action_space": spaces.Dict(gear=spaces.MultiBinary(1), pedal=spaces.Box(0, 1, (), np.float64)),
        "reward": lambda c, a: ((a["gear"][0] == c) + near(a["pedal"], 0.2, 0.5)) / 2,
    },
}


# Only the observation shows the cue, and only the action earns a reward, so one task tests a kind of each.
PAIRS = [
    ("box matrix float64", "act box off centre"),
    ("box scalar int", "act box wide"),
    ("discrete with start", "act box unbounded"),
    ("multi-discrete", "act tuple"),
    ("multi-binary in a tuple", "act dict"),
    ("image channels last", "act discrete with start"),
    ("image channels first float", "act multi-binary"),
    ("board", "act integer box"),
    ("large image", "act multi-discrete"),
    ("image and nested vector",),
]


def exported_score(agent, folder, env, episodes):
    """Return the mean return of the exported model, which gets each episode's real observations."""
    specs, _ = export(agent, folder)
    model, total = tf.saved_model.load(folder), 0.0
    for episode in range(episodes):
        observation, over = env.reset(seed=1000 + episode)[0], False
        state = [np.zeros(specs["state"].shape[1])] if "state" in specs else []
        while not over:
            arrays = zip(specs.items(), [*leaves(env.observation_space, observation), *state], strict=True)
            outputs = model.act(**{name: tf.constant(np.array([x]), spec.dtype) for (name, spec), x in arrays})
            state = [outputs["next_state"].numpy()[0]] if state else []
            action = [outputs[name].numpy()[0, ...] for name in leaf_names(env.action_space, "action")]
            observation, reward, over, _, _ = env.step(nest(env.action_space, action))
            total += reward
    return total / episodes


def learn_until(agent, target, steps=40_000):
    """Return the score on fresh episodes, after training until it seems reached or the steps are used up."""
    agent.learn(steps, callbacks=Evaluate(2000, episodes=30, stop_at=target))
    return evaluate(agent, 100, seed=1000).mean_return


@pytest.mark.learning
@pytest.mark.parametrize("pair", PAIRS, ids=", ".join)
def test_space_is_learnt_saved_and_exported(pair, tmp_path):
    make = lambda: Bandit(**{key: value for kind in pair for key, value in KINDS[kind].items()})
    with ACKTR(make, seed=0) as agent:
        assert evaluate(agent, 100).mean_return < 0.85
        # A step moves the mean by a share of σ, and the unbounded target is over four σ away.
        score = learn_until(agent, 0.96, 100_000 if "act box unbounded" in pair else 40_000)
        assert score > 0.93
        agent.save(tmp_path / "agent")
    loaded = ACKTR.load(tmp_path / "agent")
    assert (loaded.observation_space, loaded.action_space) == (agent.observation_space, agent.action_space)
    assert evaluate(loaded, 100, seed=1000, env=make()).mean_return == score
    assert exported_score(loaded, tmp_path / "model", make(), 100) == pytest.approx(score, abs=1e-5)


def test_multi_discrete_starts_uniform():
    agent = ACKTR(lambda: Bandit(**KINDS["act multi-discrete"]))
    assert agent.update(agent.runner.collect()).entropy == pytest.approx(np.log(24), abs=1e-3)


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))), spaces.OneOf([spaces.Discrete(2)])]
)
@pytest.mark.parametrize("role", ["observation", "action"])
def test_other_spaces_are_refused_when_the_agent_is_built(space, role):
    with pytest.raises(InputError, match=f"The {role} space holds .* no fixed numeric shape"):
        ACKTR(lambda: Bandit(**{f"{role}_space": space}))


def test_the_scale_of_observations_and_rewards_does_not_matter():
    def trained(observations, shift, rewards):
        def make():
            env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: r * rewards)
            space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
            return gymnasium.wrappers.TransformObservation(env, lambda x: x.astype(float) * observations + shift, space)

        return np.concatenate([variable.numpy().ravel() for variable in ACKTR(make).learn(1500).policy.variables])

    usual = trained(1, 0, 1)
    np.testing.assert_allclose(trained(1e-9, 0, 1e6), usual, atol=2e-3)
    np.testing.assert_allclose(trained(1e6, 1e9, 1e-9), usual, atol=2e-3)


@pytest.mark.parametrize("convention", ["info", "observation", "method"])
def test_no_illegal_action_in_training_evaluation_or_export(convention, tmp_path):
    agent = ACKTR(lambda: Masked(convention))
    assert learn_until(agent, 3) > 2.9  # the environment raises at an illegal action
    evaluate(agent, 30, deterministic=False)
    specs, _ = export(agent, tmp_path / "model")
    inputs = {name: np.eye(5) if "mask" in name else np.zeros((5, 1)) for name in specs}
    model = tf.saved_model.load(tmp_path / "model")
    actions = model.act(**{n: tf.cast(x, specs[n].dtype) for n, x in inputs.items()})
    np.testing.assert_array_equal(actions["action"], np.arange(5))


@pytest.mark.learning
@pytest.mark.parametrize("settings", [{}, {"shared_trunk": True, "rollout_steps": 21, "env_kwargs": {"image": True}}])
def test_a_cue_is_remembered_with_an_lstm(settings, tmp_path):
    agent = ACKTR("common.toy_envs:Memory-v0", lstm_size=16, **settings)
    assert learn_until(agent, 1.0) > 0.9
    for optimizer in agent.optimizers.values():
        (gates,) = (stats for name, stats in optimizer.get_stats().items() if name.endswith("lstm/kernel"))
        assert (gates.kind, gates.approximation) == ("repeated_dense", "kron_indep")
    agent.save(tmp_path / "agent")
    assert evaluate(ACKTR.load(tmp_path / "agent"), 50).mean_return > 0.9
    assert exported_score(agent, tmp_path / "model", agent.make_env(), 20) > 0.9


def test_the_cue_is_gone_when_it_is_asked_for():
    env = Memory()
    lasts = [(env.reset(seed=seed), [env.step(0) for _ in range(5)][-1][0])[1] for seed in range(9)]
    assert not np.ptp(lasts, axis=0).any()  # so only memory can beat chance


def test_the_state_clears_when_an_episode_ends():
    agent = ACKTR(Memory, lstm_size=4, num_envs=2, rollout_steps=32, normalize_observations=False).learn(1)
    states = agent.runner.collect(12).rollout.states  # from step 32 on; episodes start at 36 and 42
    assert [not state.any() for state in states] == [t in (4, 10) for t in range(12)]
    observations = np.float32([[255, 0], [255, 0]])
    fresh = agent.predict(observations)[1]
    cleared = agent.predict(observations, fresh, episode_start=[True, False])[1]
    assert np.array_equal(cleared[0], fresh[0])
    assert not np.array_equal(cleared[1], fresh[1])


def test_a_clipped_action_has_the_probability_of_its_tail():
    codec = ActionCodec(spaces.Box(0, 4, (1,)))
    distribution = ActionDistribution(codec, tf.fill([3, 1], 0.3), tf.math.log([0.5]), None)
    normal = stats.norm(0.3, 0.5)
    actual = distribution.log_probability(codec.encode(np.float32([[0], [3], [4]]), 3))
    np.testing.assert_allclose(actual, [normal.logcdf(-1), normal.logpdf(0.5), normal.logsf(1)], rtol=1e-5)


def test_continuous_control_from_pixels():
    with ACKTR("Pendulum-v1", pixels=True, num_envs=2, rollout_steps=8, cold_steps=0, hidden_sizes=[16]) as agent:
        before = agent.get_weights()[: len(agent.policy.variables)]
        agent.learn(32)
        observation, _ = agent.make_env().reset(seed=0)
    assert (agent.settings.preset, observation.shape, observation.dtype) == ("pixels", (3, 84, 84), np.uint8)
    assert observation.std() > 0
    assert agent.predict(observation)[0] in agent.action_space
    assert not any(np.array_equal(old, new) for old, new in zip(before, agent.get_weights(), strict=False))
