"""Games in two lanes, against the same games in one."""

import threading
from itertools import chain

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR
from acktr.envs.backends import atari
from acktr.errors import EnvError
from common.dense import flat
from common.toy_envs import Counter

SMALL = {"num_envs": 3, "conv_filters": "4,4,4", "hidden_sizes": "16", "micro_batches": 1}


@pytest.fixture
def agent_with(monkeypatch):
    """Each game is cut after 13 steps."""
    monkeypatch.setattr(atari, "_LEAST_FOR_LANES", 2)

    def make(cores, **settings):
        monkeypatch.setattr(atari, "usable_cores", lambda: list(range(cores)))
        agent = ACKTR("ALE/Breakout-v5", env_kwargs={"max_episode_steps": 13}, **SMALL | settings)
        assert len(agent.runner.envs.groups()) == (2 if cores == 2 else 1)
        return agent

    return make


@pytest.mark.parametrize("settings", [{}, {"lstm_size": 4}, {"shared_trunk": False}])
def test_a_batch_from_two_lanes_is_what_the_games_and_the_networks_give(agent_with, settings):
    with agent_with(2, **settings) as laned, agent_with(1, **settings) as whole:
        batch = laned.runner.collect(30, keep_forward_pass=True)
        envs = whole.runner.envs
        seen, following, state = envs.reset(whole.runner._seed)[0], [], None
        for t, actions in enumerate(batch.actions):
            np.testing.assert_array_equal(batch.observations[t], seen)
            starts = batch.ended[t - 1] if t else None
            inspected = laned.inspect(seen, actions, state=state, episode_start=starts)
            np.testing.assert_allclose(batch.estimates.values[t], inspected.values, atol=1e-4)
            np.testing.assert_allclose(batch.estimates.log_probs[t], inspected.log_probs, atol=1e-4)
            state, step = laned.predict(seen, state, starts)[1], envs.step(actions)
            np.testing.assert_equal([batch.rewards[t], batch.truncated[t]], [step.rewards, step.truncated])
            led_to = np.array([step.final_observations.get(row, each) for row, each in enumerate(step.observations)])
            following.append(laned.inspect(led_to, state=state).values)
            seen = step.observations
    going_on = ~batch.terminated
    np.testing.assert_allclose(batch.estimates.next_values[going_on], np.array(following)[going_on], atol=1e-4)
    assert batch.truncated.sum(0).tolist() == [2, 2, 2]
    ends = [(t + 1) / 30 for t in batch.truncated.nonzero()[0]]
    assert [episode.ended_at for episode in batch.episodes] == ends
    if "lstm_size" not in settings:
        kept = batch.estimates.forward_pass
        afresh, _ = laned.policy.snapshot().networks[0].run(kept.inputs, None)
        for known, expected in zip(chain(*kept.maps), chain(*afresh.maps), strict=True):
            np.testing.assert_allclose(known.table.numpy()[known.index], expected, atol=1e-4)


def test_the_lanes_step_as_one_for_whoever_takes_them_whole(agent_with):
    with agent_with(2) as laned, agent_with(1) as whole:
        both = laned.runner.envs, whole.runner.envs
        np.testing.assert_equal(*(envs.reset(5) for envs in both))
        for actions in np.random.default_rng(0).integers(4, size=(15, 3)):
            np.testing.assert_equal(*(tuple(envs.step(actions)) for envs in both))


def test_a_seed_repeats_and_the_lanes_draw_different_actions(agent_with):
    weights = []
    for _ in range(2):
        with agent_with(2, num_envs=2, cold_steps=0) as agent:
            actions = agent.runner.collect().actions
            weights.append(flat(agent.learn(120).get_weights()))
    np.testing.assert_array_equal(*weights)
    assert (actions[:, 0] != actions[:, 1]).mean() > 0.4


@pytest.mark.parametrize(
    ("lane", "fault", "raised"), [(1, ValueError, EnvError), (0, KeyboardInterrupt, KeyboardInterrupt)]
)
def test_when_a_lane_fails_no_thread_is_left_and_all_games_start_again(agent_with, monkeypatch, lane, fault, raised):
    with agent_with(2) as agent:
        agent.runner.collect(2)
        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(agent.runner.envs.groups()[lane][1], "step", lambda _: (_ for _ in ()).throw(fault))
            agent.runner.collect(5)
        assert "acktr-lane" not in {thread.name for thread in threading.enumerate()}
        assert not agent.runner.collect(1).episode_steps.any()


def test_whole_numbers_at_a_batchs_start_do_not_cut_the_fractions_after_them():
    space = gymnasium.spaces.Box(0, 9, (1,))
    env = gymnasium.wrappers.TransformObservation(Counter(), lambda x: x / 2 if x[0] else np.array([0]), space)
    runner = ACKTR(env).runner
    assert [runner.collect(3).observations.ravel().tolist() for _ in range(2)] == [[0, 0.5, 1]] * 2
