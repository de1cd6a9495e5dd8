import itertools
import threading
import warnings

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import integrate, special

from acktr import ACKTR, Batch, evaluate
from acktr.algorithms.first_order import Adam
from acktr.algorithms.losses import CategoricalHead
from acktr.algorithms.q_actions import draw_noise, values_under
from acktr.config.files import resolve_settings
from acktr.errors import InputError, SettingWarning
from acktr.policies.actions import ActionCodec, HeldNoise
from acktr.policies.distributions import SquashedDistribution, squashed_sample
from acktr.storage.archive import read_archive, write_archive
from common.decision_tasks import Delivery, Stakes
from common.dense import flat
from common.toy_envs import Bandit

SIZES = {"hidden_sizes": [16], "critic_hidden_sizes": [16]}
SMALL = {"preset": "replay", "replay_examples": 32, "warmup_steps": 64, "steps_per_update": 16, "num_envs": 2} | SIZES


def test_the_squashed_density_integrates_to_one():
    noise = np.linspace(-6, 6, 2001, dtype=np.float32)[:, None]
    actions, log_probs = squashed_sample(tf.constant([0.4]), tf.constant([-0.5]), tf.constant(noise))
    assert integrate.trapezoid(np.exp(log_probs), actions[:, 0]) == pytest.approx(1, abs=1e-3)


def test_adam_is_kerass():
    ours, theirs = tf.Variable([1.0, -2.0]), keras.Variable([1.0, -2.0])
    adam = Adam(lambda x: (tf.reduce_sum(x * ours**2), None, None), [ours], learning_rate=lambda _: 0.1, max_norm=None)
    reference = keras.optimizers.Adam(0.1)
    for x in np.float32([[1, 3], [2, 0.1], [0.5, 1]]):
        adam.step(x)
        reference.apply([2 * x * theirs.numpy()], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4)


def aiming():
    """A Dict observation shows where, in bounds of 0 to 4, to aim."""
    seen = spaces.Dict(cue=spaces.Discrete(2), picture=spaces.Box(0, 255, (8, 8), np.uint8))
    observe = lambda cue, rng: {"cue": cue, "picture": np.zeros((8, 8), np.uint8)}
    return Bandit(seen, spaces.Box(0, 4, (1,)), observe, lambda cue, action: -abs(action[0] - 1 - 2 * cue))


def cue_network():
    inputs = {"cue": keras.Input((2,), name="cue"), "picture": keras.Input((8, 8, 1), name="picture")}
    joined = keras.layers.Concatenate()([inputs["cue"], keras.layers.Flatten()(inputs["picture"])])
    return keras.Model(inputs, keras.layers.Dense(8, "tanh")(joined))


@pytest.mark.learning
@pytest.mark.parametrize(
    "options",
    [{"optimizer": "adam", "adam_learning_rate": 0.01, "twin_critic": True}, {"network": cue_network, "max_kl": 0.001}],
)
def test_it_learns_from_dict_observations_and_acts_the_same_once_loaded(options, tmp_path):
    # In so short a plan, an actor with the usual steps can reach a bound before the critic knows better.
    pace = {"steps_per_update": 4, "warmup_steps": 512, "critic_hidden_sizes": [32, 32]}
    with ACKTR(aiming, **SMALL | pace | options) as agent:
        score = evaluate(agent.learn(2400), 10).mean_return
    agent.save(tmp_path / "agent")
    assert evaluate(ACKTR.load(tmp_path / "agent", allow_pickle=True), 10).mean_return == score > -0.35


@pytest.mark.learning
@pytest.mark.parametrize(("truncated", "value"), [(False, 1 + 0.5), (True, 1 / (1 - 0.5))])
def test_the_critic_learns_the_discounted_return_from_batches_of_ones_own(truncated, value):
    box, zeros = spaces.Box(-1, 1, (1,)), np.zeros((16, 2, 1))
    ends, seen = np.tile([[False], [True]], (8, 2)), np.tile([[[0.0]], [[1.0]]], (8, 2, 1))
    options = {"gamma": 0.5, "steps_per_update": 4, "return_steps": 1, "total_steps": 3200}
    agent, rng = ACKTR(observation_space=box, action_space=box, **SMALL | options), np.random.default_rng(0)
    flags = {"terminated": ends & (not truncated), "truncated": ends & truncated, "rewards": np.ones((16, 2))}
    for _ in range(100):
        agent.update(
            Batch(observations=seen, next_observations=zeros + 1, actions=rng.uniform(-1, 1, zeros.shape), **flags)
        )
    assert agent.inspect(np.zeros(1)).values == pytest.approx(value, abs=0.01)


@pytest.mark.learning
def test_the_critic_learns_the_mean_of_a_skewed_reward_beside_a_certain_one_with_layers_of_one_length():
    box, seen = spaces.Box(-1, 1, (1,)), np.tile([[[0.0], [1.0]]], (16, 1, 1))
    rewards = np.stack([np.ones(16), np.arange(16) % 4 == 0], 1) * [1, 8]
    options = {"steps_per_update": 4, "total_steps": 16_000, "replay_examples": 128}
    agent, rng = ACKTR(observation_space=box, action_space=box, **SMALL | options), np.random.default_rng(0)
    same = {"rewards": rewards, "terminated": np.ones((16, 2), bool), "truncated": np.zeros((16, 2), bool)}
    for _ in range(200):
        agent.update(Batch(observations=seen, next_observations=seen, actions=rng.uniform(-1, 1, seen.shape), **same))
    certain, skewed = agent.inspect(seen[0]).values
    assert certain == pytest.approx(1, abs=0.02)
    assert skewed == pytest.approx(2, abs=0.4)  # its median is 0
    kernel, bias = agent.get_weights()[4:6]  # the critic's, eight steps after they were last scaled
    assert np.linalg.norm([*kernel, bias]) == pytest.approx(np.sqrt(2 * 2), rel=0.3)


def test_renormalizing_changes_no_value():
    box, seen = spaces.Box(-1, 1, (2,)), np.random.default_rng(0).uniform(-1, 1, (5, 2))
    agent = ACKTR(observation_space=box, action_space=box, normalize_observations=False, **SMALL)
    weights = agent.get_weights()[: len(agent.policy.variables)]
    for array in weights:
        array[...] = np.random.default_rng(0).normal(size=array.shape)
    agent.set_weights(weights)
    before = agent.inspect(seen).values
    agent.policy.networks[1].renormalize()
    assert np.linalg.norm(agent.get_weights()[4]) < np.linalg.norm(weights[4]) / 2
    np.testing.assert_allclose(agent.inspect(seen).values, before, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "of_actor", "of_targets"),
    [
        ({"caution": 0.5, "caution_in_targets": 0.2}, 3 - 0.5 * 2, 3 - 0.1 * 2),
        ({"twin_critic": True, "caution": 0.25, "caution_in_targets": 1, "pessimism": 1}, 3 - 0.25 * 2, 3 - 0.25 * 2),
    ],
)
def test_the_actor_takes_caution_times_sigma_off_the_value_and_the_targets_their_share(options, of_actor, of_targets):
    box, one_step = spaces.Box(-1, 1, (1,)), {"warmup_steps": 16, "head_start": False, "actor_period": 1, "num_envs": 1}
    still = {"critic_max_kl": 1e-12, "gamma": 0.5, "return_steps": 1, "critic_atoms": 0, "twin_critic": False}
    still |= {"dynamics_coef": 0}
    agent = ACKTR(observation_space=box, action_space=box, **SMALL | one_step | still | options)
    for network, mean in zip(agent.policy.networks[1:], (3, 7), strict=False):
        network.value_head.set_weights([np.zeros((16, 2)), np.array([mean, 1 + np.log(2)])])
    zeros, never = np.zeros((16, 1, 1)), np.zeros((16, 1), bool)
    agent.set_weights(agent.get_weights())  # for the target networks
    report = agent.update(
        Batch(
            observations=zeros,
            next_observations=zeros,
            actions=zeros,
            rewards=zeros[..., 0],
            terminated=never,
            truncated=never,
        )
    )
    errors = np.array([3, 7][: 1 + agent.settings.twin_critic]) - 0.5 * of_targets
    assert report.value_loss == pytest.approx(np.mean(errors**2), rel=0.002)
    assert -report.policy_loss - 0.01 * report.entropy == pytest.approx(of_actor, abs=0.01)


def test_an_agent_saved_without_caution_in_targets_keeps_all_its_caution_there(tmp_path):
    box = spaces.Box(-1, 1, (1,))
    ACKTR(observation_space=box, action_space=box, caution=1, caution_in_targets=0.5, **SMALL).save(
        tmp_path / "agent.acktr"
    )
    header, arrays = read_archive(tmp_path / "agent.acktr")
    assert header["settings"].pop("caution_in_targets") == 0.5
    write_archive(tmp_path / "agent.acktr", header, arrays)
    assert ACKTR.load(tmp_path / "agent.acktr").settings.caution_in_targets == 1


def short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=20)


def test_a_seed_gives_the_same_weights_however_slow_the_thread_is():
    def weights(delay):
        with ACKTR(short_pendulum, **SMALL) as agent:
            step, threads = agent.optimizers["critic"].step, set()

            def slow(*batch, **keywords):
                threads.add(threading.current_thread().name)
                threading.Event().wait(delay)
                return step(*batch, **keywords)

            agent.optimizers["critic"].step = slow
            learnt = flat(agent.learn(320).get_weights())
        assert threads == {"acktr-learner"}
        return learnt

    np.testing.assert_array_equal(weights(0), weights(0.03))


@pytest.mark.parametrize(("head_start", "alone"), [(True, 64 // 16), (False, 0)])
def test_only_a_new_critic_has_a_head_start(head_start, alone, tmp_path):
    def steps(agent):
        return agent.optimizers["critic"].steps, agent.optimizers["actor"].steps

    with ACKTR(short_pendulum, head_start=head_start, **SMALL) as agent:
        with pytest.warns(SettingWarning, match="inside the warm-up"):
            assert steps(agent.learn(32)) == (0, 0)
        assert steps(agent.learn(64)) == (alone + 4, 2)
        agent.save(tmp_path / "agent.acktr")
    with ACKTR.load(tmp_path / "agent.acktr", env=short_pendulum) as loaded:
        assert steps(loaded.learn(64)) == (alone + 6, 3)


def test_a_warm_up_that_the_memory_or_the_plan_cuts_short_gets_a_warning():
    with pytest.warns(SettingWarning, match="ends after 32 steps"):
        agent = ACKTR(short_pendulum, memory_size=64, **SMALL)
    with agent:
        assert agent.learn(32).optimizers["actor"].steps == 1
    with pytest.warns(SettingWarning, match="8,000 steps all go to the warm-up"):
        ACKTR(short_pendulum, preset="replay", total_steps=8000, warmup_steps=9000).close()


def test_training_that_ends_inside_the_warm_up_gets_a_warning(tmp_path):
    with ACKTR(short_pendulum, **SMALL) as agent:
        with pytest.warns(SettingWarning, match="nothing was learnt.* warmup_steps from 64") as caught:
            agent.learn(32)
        assert [each.filename for each in caught] == [__file__]
        with warnings.catch_warnings(action="error", category=SettingWarning):
            agent.learn(0).learn(32).save(tmp_path / "agent.acktr")
    without_memory = ACKTR.load(tmp_path / "agent.acktr", env=short_pendulum)
    with without_memory, pytest.warns(SettingWarning, match="nothing was learnt"):
        without_memory.learn(32)


def test_a_time_stamp_is_learnt_from_as_the_same_numbers_around_zero_are():
    def trained(offset):
        seen = spaces.Box(offset - 30, offset + 30, (1,), np.float64)
        observe = lambda cue, rng: np.array([offset + 30.0 * cue - 15])
        env = lambda: Bandit(seen, spaces.Box(-1, 1, (1,)), observe, lambda cue, action: action[0] * (2 * cue - 1))
        with ACKTR(env, **SMALL) as agent:
            return agent.learn(256).predict(offset + np.array([[-15.0], [15.0]]), deterministic=True)[0]

    around_zero = trained(0)
    assert np.ptp(around_zero) > 0.02
    np.testing.assert_allclose(trained(1.7e9), around_zero, atol=0.002)


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        (spaces.Box(0, np.inf, (1,)), {}, "that are bounded"),
        (spaces.Box(0, 1, (1,)), {"lstm_size": 4}, "no LSTM"),
        (spaces.Box(0, 1, (1,)), {"shared_trunk": True}, "Turn shared_trunk off"),
        (spaces.Box(0, 1, (1,)), {"memory_size": 100, "warmup_steps": 200}, "at least warmup_steps"),
        (spaces.Box(0, 1, (1,)), {"memory_size": 10**11}, "GB of memory.*memory_size"),
    ],
)
def test_what_replay_cannot_do_is_refused_when_the_agent_is_built(actions, options, message):
    with pytest.raises(InputError, match=message):
        ACKTR(observation_space=spaces.Discrete(2), action_space=actions, preset="replay", **options)


@pytest.mark.parametrize(
    ("given", "planned", "pace"),
    [
        ({}, 10**7, (10_000, 16)),
        ({}, 0, (10_000, 16)),
        ({}, 250_000, (5000, 8)),
        ({}, 10_000, (1000, 1.6)),
        ({}, 400, (100, 1)),
        ({"hindsight": 0.8}, 250_000, (5000, 4)),
        ({"warmup_steps": 7, "steps_per_update": 0.5}, 10**6, (7, 0.5)),
    ],
)
def test_the_pace_follows_the_budget_unless_it_is_set(given, planned, pace):
    assert resolve_settings("replay", given).pace(planned) == pytest.approx(pace)


def test_the_categorical_target_has_the_mean_of_the_scalar_one_unless_that_lies_beyond_the_atoms():
    head, rng = CategoricalHead(51), np.random.default_rng(0)
    logits, weights = np.float32(3 * rng.normal(size=(4, 2, 51))), np.float32([[1, 0], [0, 1], [0.5, 0.5], [1, 0]])
    rewards, discounts = np.float32([0.33, -1.01, 0.07, 9]), np.float32([0.9, 0.5, 0, 0.5])
    targets = head.targets(tf.constant(logits), weights, rewards, discounts).numpy()
    atoms = np.linspace(-5, 5, 51)
    means = rewards + discounts * (weights * (special.softmax(logits, -1) @ atoms)).sum(1)
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(targets @ atoms, np.minimum(means, 5), atol=1e-4)
    np.testing.assert_allclose(targets[2, 25:27], [0.65, 0.35], atol=1e-5)


def test_the_gradient_through_masked_choices_and_a_continuous_action_is_that_of_the_expectation():
    codec = ActionCodec(spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (1,))]))
    size, rng, legal = 40_000, np.random.default_rng(0), np.float32([1, 0, 1, 1, 1])
    table, outputs = np.float32(rng.normal(size=(3, 2))), tf.Variable([0.5, 2, -1, 1, 0, 0.3, -9])
    q = lambda a: tf.reduce_sum((a[:, :3] @ table) * a[:, 3:5], 1) * (2 + a[:, 5])
    noise = draw_noise(codec, rng, size)
    with tf.GradientTape(persistent=True) as tape:
        pi = SquashedDistribution(codec, outputs * tf.ones([size, 1]), tf.constant(np.tile(legal, (size, 1))))
        actions = pi.sample(noise[1])[0]
        estimate = tf.reduce_mean(values_under(pi, q, actions, *noise[2:]))
        first, second = tf.nn.softmax(tf.gather(outputs, [0, 2])), tf.nn.softmax(outputs[3:5])
        pairs = itertools.product(range(2), range(2))
        exact = sum(first[i] * second[j] * table[2 * i, j] for i, j in pairs) * (2 + tf.tanh(outputs[5]))
    assert not actions.numpy()[:, 1].any()
    ours, theirs = (tf.convert_to_tensor(tape.gradient(value, outputs)).numpy() for value in (estimate, exact))
    assert np.abs(theirs).max() > 0.1
    np.testing.assert_allclose(ours, theirs, atol=0.01)


def test_held_noise_lasts_by_zipfs_law_until_the_episode_ends_or_the_reward_changes():
    noise, draws = HeldNoise(np.random.default_rng(0), 0.0, 3, 4), []
    for step in range(5000):
        draws.append(noise.gumbel(size=(3, 1))[:, 0])
        noise.next_step(np.array([False, True, False]), np.array([0, 0, 1 + step]))
    lasting, cut, paid = ([len(list(run)) for _, run in itertools.groupby(column)] for column in np.transpose(draws))
    law = 1 / np.arange(1, 5) ** 2
    np.testing.assert_allclose(np.bincount(lasting)[1:] / len(lasting), law / law.sum(), atol=0.02)
    assert set(cut) == set(paid) == {1}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=2),
        spaces.MultiBinary(3),
        spaces.Dict(a=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 4, (2,))]), b=spaces.Discrete(1)),
    ],
)
def test_any_bounded_action_space_trains_resumes_and_is_described_as_it_is_sampled(space, tmp_path):
    env = lambda: Bandit(action_space=space, reward=lambda cue, action: spaces.flatten(space, action)[0])
    with ACKTR(env, **SMALL) as agent:
        agent.learn(160).save(tmp_path / "agent", memory=True)
    loaded = ACKTR.load(tmp_path / "agent", env)
    assert (loaded.memory_steps, agent.optimizers["actor"].skipped_steps) == (160, 0)
    actions = agent.predict(np.zeros(3000, int))[0]
    seen = loaded.inspect(np.zeros(3000, int), actions)
    assert -seen.log_probs.mean() == pytest.approx(seen.entropy[0], abs=0.05)
    assert loaded.inspect(0).values == loaded.inspect(0, agent.predict(0, deterministic=True)[0]).values
    loaded.imitate(np.zeros(3000, int), actions, steps=2).close()


@pytest.mark.learning
def test_a_masked_choice_and_a_continuous_action_are_learnt_together():
    with ACKTR(Delivery, preset="replay", gamma=0.5, steps_per_update=8) as agent:  # an illegal action would raise
        assert evaluate(agent.learn(16_000), 50).mean_return > 5.5


@pytest.mark.learning
def test_a_risk_with_a_positive_mean_is_taken():
    with ACKTR(Stakes, preset="replay", steps_per_update=16) as agent:
        stakes = agent.learn(16_000).predict(np.arange(20)[:, None] / 20, deterministic=True)[0]
    assert 0.3 * stakes.sum() > 5
