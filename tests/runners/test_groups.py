"""Games in two groups, against the same games in one."""

import threading
from itertools import chain

import gymnasium
import numpy as np
import pytest
from scipy.special import log_softmax

from acktr import ACKTR
from acktr.envs.backends import atari
from acktr.errors import EnvError
from common.dense import flat
from common.toy_envs import Counter

SMALL = {"num_envs": 3, "conv_filters": "4,4,4", "hidden_sizes": "16", "micro_batches": 1}


@pytest.fixture
def agent_with(monkeypatch):
    """Each game is cut after 13 steps."""
    monkeypatch.setattr(atari, "_LEAST_FOR_GROUPS", 2)

    def make(cores, **settings):
        monkeypatch.setattr(atari, "usable_cores", lambda: list(range(cores)))
        agent = ACKTR("ALE/Breakout-v5", env_kwargs={"max_episode_steps": 13}, **SMALL | settings)
        assert len(agent.runner.envs.groups()) == (2 if cores == 2 else 1)
        return agent

    return make


@pytest.mark.parametrize("settings", [{}, {"lstm_size": 4}, {"shared_trunk": False}])
def test_a_batch_from_two_groups_is_what_the_games_and_the_networks_give(agent_with, settings, monkeypatch):
    seeds, reset = [], atari.AtariEnvs.reset
    monkeypatch.setattr(atari.AtariEnvs, "reset", lambda envs, seed: seeds.append(seed) or reset(envs, seed))
    with agent_with(2, **settings) as grouped, agent_with(1, **settings) as whole:
        batch = grouped.runner.collect(30, keep_forward_pass=True)
        envs, following, state = whole.runner.envs, [], None
        seen = envs.reset(seeds[0])[0]
        for t, actions in enumerate(batch.actions):
            np.testing.assert_array_equal(batch.observations[t], seen)
            starts = batch.ended[t - 1] if t else None
            inspected = grouped.inspect(seen, actions, state=state, episode_start=starts)
            if batch.rollout.values is not None:
                np.testing.assert_allclose(batch.rollout.values[t], inspected.values, atol=1e-4)
            log_probs = log_softmax(batch.rollout.outputs.reshape(30, 3, -1)[t], -1)[range(3), actions]
            np.testing.assert_allclose(log_probs, inspected.log_probs, atol=1e-4)
            state, step = grouped.predict(seen, state, starts)[1], envs.step(actions)
            np.testing.assert_equal([batch.rewards[t], batch.truncated[t]], [step.rewards, step.truncated])
            led_to = np.array([step.final_observations.get(row, each) for row, each in enumerate(step.observations)])
            following.append((led_to, grouped.inspect(led_to, state=state).values))
            seen = step.observations
    finals = {(final.step, row) for final in batch.rollout.finals for row in final.rows}
    assert finals == {*zip(*batch.truncated.nonzero(), strict=True), (29, 0), (29, 1), (29, 2)}
    for final in batch.rollout.finals:
        led_to, values = (array[final.rows] for array in following[final.step])
        np.testing.assert_array_equal(final.observations[0], led_to)
        if final.values is not None:
            going_on = ~batch.terminated[final.step, final.rows]
            np.testing.assert_allclose(final.values[going_on], values[going_on], atol=1e-4)
    assert batch.truncated.sum(0).tolist() == [2, 2, 2]
    ends = [(t + 1) / 30 for t in batch.truncated.nonzero()[0]]
    assert [episode.ended_at for episode in batch.episodes] == ends
    if "lstm_size" not in settings:
        afresh, _ = grouped.policy.snapshot().networks[0].run(batch.rollout.inputs, None)
        for known, expected in zip(chain(*batch.rollout.cache.towers), chain(*afresh.maps), strict=True):
            np.testing.assert_allclose(known.table.numpy()[known.index], expected, atol=1e-4)


def test_the_groups_step_as_one_for_whoever_takes_them_whole(agent_with):
    with agent_with(2) as grouped, agent_with(1) as whole:
        both = grouped.runner.envs, whole.runner.envs
        np.testing.assert_equal(*(envs.reset(5) for envs in both))
        for actions in np.random.default_rng(0).integers(4, size=(15, 3)):
            np.testing.assert_equal(*(tuple(envs.step(actions)) for envs in both))


def test_a_seed_repeats_and_the_groups_draw_different_actions(agent_with):
    weights = []
    for _ in range(2):
        with agent_with(2, num_envs=2, cold_steps=0) as agent:
            actions = agent.runner.collect().actions
            weights.append(flat(agent.learn(120).get_weights()))
    np.testing.assert_array_equal(*weights)
    assert (actions[:, 0] != actions[:, 1]).mean() > 0.4


@pytest.mark.parametrize(
    ("group", "fault", "raised"), [(1, ValueError, EnvError), (0, KeyboardInterrupt, KeyboardInterrupt)]
)
def test_when_a_group_fails_no_thread_is_left_and_all_games_start_again(agent_with, monkeypatch, group, fault, raised):
    with agent_with(2) as agent:
        agent.runner.collect(2)
        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(agent.runner.envs.groups()[group][1], "step", lambda _: (_ for _ in ()).throw(fault))
            agent.runner.collect(5)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("acktr-env-group")]
        assert not agent.runner.collect(1).episode_steps.any()


def test_whole_numbers_at_a_batchs_start_do_not_cut_the_fractions_after_them():
    space = gymnasium.spaces.Box(0, 9, (1,))
    env = gymnasium.wrappers.TransformObservation(Counter(), lambda x: x / 2 if x[0] else np.array([0]), space)
    runner = ACKTR(env).runner
    assert [runner.collect(3).observations.ravel().tolist() for _ in range(2)] == [[0, 0.5, 1]] * 2
