"""The parts of the paper's algorithms that the default presets leave out."""

import dataclasses

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR, Batch
from acktr.algorithms.first_order import RmsProp
from acktr.algorithms.schedule import Schedule
from acktr.config.files import resolve_settings
from acktr.errors import InputError
from acktr.kfac import KfacOptimizer
from common.dense import flat

SMALL = {"num_envs": 2, "rollout_steps": 12, "critic_steps": 3, "critic_cold_steps": 2, "hidden_sizes": [8]}


def weights_of(agent):
    """Without the statistics and the marker that follow them."""
    return agent.get_weights()[: len(agent.policy.variables)]


def short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


def from_spaces(**settings):
    box = gymnasium.spaces.Box
    return ACKTR(observation_space=box(-np.inf, np.inf, (3,)), action_space=box(-1, 1, (2,)), **settings)


def one_episode(rewards, **fields):
    length = len(rewards)
    observations = np.random.default_rng(0).normal(size=(length + 1, 1, 3))
    return Batch(
        observations=observations[:-1],
        next_observations=observations[1:],
        actions=np.zeros((length, 1, 2)),
        rewards=np.reshape(rewards, (length, 1)),
        terminated=np.arange(length)[:, None] == length - 1,
        truncated=np.zeros((length, 1)),
        **fields,
    )


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [
        (0.03, 0.0041, 0.02),
        (0.03, 0.0039, 0.03),
        (0.03, 0.0011, 0.03),
        (0.03, 0.0009, 0.045),
        (0.9, 0, 1),
        (1e-8, 1, 1e-8),
    ],
)
def test_the_rate_follows_the_measured_kl(rate, kl, expected):
    progress = Schedule(rate_factor=rate / 0.03)
    paper = resolve_settings("paper-mujoco", {})
    progress.adapt_rate(kl, paper.target_kl, paper.learning_rate)
    assert 0.03 * progress.rate_factor == pytest.approx(expected)


def test_the_papers_agent_adapts_its_rate_and_keeps_it_in_a_saved_file(tmp_path):
    with ACKTR(short_pendulum, preset="paper-mujoco", target_kl=1e-12, **SMALL) as agent:
        rates = [agent.update(agent.runner.collect()).learning_rate for _ in range(3)]
        agent.save(tmp_path / "agent")
        batch = agent.runner.collect()
        loaded = ACKTR.load(tmp_path / "agent")
        rates += [each.update(batch).learning_rate for each in (agent, loaded)]
    assert rates == pytest.approx([0.03, 0.03 / 1.5, 0.03 / 1.5**2, 0.03 / 1.5**3, 0.03 / 1.5**3])
    np.testing.assert_array_equal(flat(agent.get_weights()), flat(loaded.get_weights()))


def test_the_papers_critic_sees_two_observations_the_policy_and_the_episodes_step():
    with ACKTR(short_pendulum, preset="paper-mujoco", initial_log_std=-1, **SMALL) as agent:
        agent.policy.observations.observe([np.random.default_rng(0).normal(size=(9, 2, 3))], np.ones(9, bool), list)
        batch = agent.runner.collect()
    kernel, bias, mean_kernel, mean_bias, _, critic_kernel, critic_bias, value_kernel, value_bias = weights_of(agent)
    for weights, norm in [(kernel, 1), (mean_kernel, 0.1), (critic_kernel, 1), (value_kernel, 1)]:
        np.testing.assert_allclose(np.linalg.norm(weights, axis=0), norm, rtol=1e-5)
    np.testing.assert_array_equal(batch.observations[1:5, :, 0], batch.observations[:4, :, 1])
    assert batch.episode_steps[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 1]

    (inputs,) = agent.policy.observations.encode([batch.observations[:, 0]])
    mean = np.tanh(inputs @ kernel + bias) @ mean_kernel + mean_bias
    seen = np.column_stack([inputs, mean, np.full(12, np.exp(-1)), np.arange(12) % 5 / 10, np.ones(12)])
    hidden = seen @ critic_kernel + critic_bias
    values = np.where(hidden > 0, hidden, np.expm1(hidden)) @ value_kernel + value_bias
    found = agent.inspect(batch.observations[:, 0], episode_steps=batch.episode_steps[:, 0]).values
    np.testing.assert_allclose(found, values[:, 0], atol=1e-5)


def test_a_batch_of_ones_own_needs_the_episodes_steps_for_that_critic():
    agent, batch = from_spaces(critic_extra_inputs=True), one_episode([1, 2, 3])
    before = agent._algorithm.get_state()
    with pytest.raises(InputError, match="needs episode_steps"):
        agent.update(batch)
    np.testing.assert_equal(agent._algorithm.get_state(), before)
    with pytest.raises(InputError, match="episode_steps has shape"):
        dataclasses.replace(batch, episode_steps=[0, 1, 2])


@pytest.mark.parametrize(("target", "returns"), [("discounted", [1 + 1 + 1, 2 + 2, 4]), ("lambda", [1, 2, 4])])
def test_the_critics_target(target, returns):
    plain = {"normalize_rewards": False, "value_gain": 1e-9, "hidden_sizes": [], "optimizer": "rmsprop"}
    agent = from_spaces(critic_target=target, gamma=0.5, gae_lambda=0, **plain)
    assert agent.update(one_episode([1, 2, 4])).value_loss == pytest.approx(np.mean(np.square(returns)))


def test_the_critics_penalty_shrinks_its_kernel_alone():
    cold = {"critic_cold_steps": 1, "critic_steps": 1, "critic_learning_rate": 0.1, "value_gain": 1, "hidden_sizes": []}
    free, penalised = (from_spaces(critic_l2=l2, **cold) for l2 in (0, 0.5))
    *_, kernel, _ = weights_of(free)
    for agent in (free, penalised):
        agent.update(one_episode([1, 2, 4]))
    *others, with_penalty, bias = weights_of(penalised)
    np.testing.assert_allclose(with_penalty, weights_of(free)[-2] - 0.1 * 0.5 * kernel, atol=1e-6)
    np.testing.assert_allclose(flat([*others, bias]), flat([*weights_of(free)[:-2], weights_of(free)[-1]]), atol=1e-6)


def test_kfac_for_the_actor_alone():
    assert [type(each) for each in from_spaces(critic_optimizer="rmsprop").optimizers.values()] == [
        KfacOptimizer,
        RmsProp,
    ]
    with pytest.raises(InputError, match="Turn shared_trunk off"):
        resolve_settings("paper-atari", {"critic_optimizer": "rmsprop"})
    with pytest.raises(InputError, match="no images or LSTM"):
        from_spaces(critic_extra_inputs=True, lstm_size=4)


@pytest.mark.parametrize("family", ["mujoco", "atari"])
def test_a_control_has_the_papers_network(family):
    space = gymnasium.spaces.Box(-1, 1, (3,))
    paper = ACKTR(observation_space=space, action_space=space, preset=f"paper-{family}", critic_extra_inputs=False)
    control = ACKTR(observation_space=space, action_space=space, preset=f"a2c-{family}")
    np.testing.assert_array_equal(flat(paper.get_weights()), flat(control.get_weights()))
    assert {type(each) for each in control.optimizers.values()} == {RmsProp}


@pytest.mark.learning
def test_the_controls_critic_settles_on_episodes_of_one_length():
    pytest.importorskip("envpool")
    with ACKTR("Reacher-v5", preset="a2c-mujoco", seed=100, total_steps="1M") as agent:
        agent.learn(100_000)
        assert np.mean([agent.update(agent.runner.collect()).value_loss for _ in range(51)]) < 0.5
