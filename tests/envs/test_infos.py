"""The numbers in an episode's last `info` reach its `Episode` and the `Evaluation`."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from acktr import ACKTR, evaluate
from acktr.data.batch import Episode, pack_episodes, unpack_episodes
from acktr.runners.evaluation import Evaluation
from common.toy_envs import Echo

KEYS = ["count", "cost.fuel"]
SOURCES = {
    "serial": (lambda: Echo, {"num_envs": 2}),
    "workers": (lambda: Echo, {"num_envs": 2, "workers": 1}),
    "list": (lambda: DictInfoToList(SyncVectorEnv([Echo] * 2)), {}),
    **{m.value: (lambda m=m: SyncVectorEnv([Echo] * 2, autoreset_mode=m, copy=False), {}) for m in AutoresetMode},
}


@pytest.mark.parametrize("maker", SOURCES)
def test_each_episode_has_its_own_last_info(maker):
    make, settings = SOURCES[maker]
    with ACKTR(make(), info_keys=KEYS, **settings) as agent:
        batch = agent.runner.collect(20)
    steps, envs = batch.truncated.nonzero()
    assert len(steps) >= 10
    expected = [{"count": 3, "cost.fuel": 6, "is_success": action} for action in batch.actions[steps, envs]]
    assert [episode.info for episode in batch.episodes] == expected
    assert [episode.ended_at for episode in batch.episodes] == ((steps + 1) / 20).tolist()


def test_envpool_gives_its_last_info():
    pytest.importorskip("envpool")
    with ACKTR("Hopper-v5", backend="envpool", num_envs=1, info_keys=["x_velocity"]) as agent:
        batch = agent.runner.collect(100)
    last = batch.terminated[:, 0].argmax()
    cost = 1e-3 * np.square(batch.actions[last, 0]).sum()
    assert batch.episodes[0].info["x_velocity"] == pytest.approx(batch.rewards[last, 0] + cost, abs=1e-4)


def test_evaluation_has_infos_their_means_and_a_success_rate():
    agent = ACKTR(Echo, info_keys=KEYS)
    result = evaluate(agent, 40, deterministic=False)
    successes = [info["is_success"] for info in result.infos]
    assert 0.2 < result.success_rate == np.mean(successes) < 0.8
    assert result.mean_info == {"count": 3, "cost.fuel": 6, "is_success": result.success_rate}
    assert evaluate(agent, 1, max_steps=2).infos[0]["count"] == 2


def test_an_episode_without_the_flag_has_failed_and_a_task_without_one_has_no_rate():
    assert Evaluation((0, 0), (1, 1), (False, False), ({"success": 1.0}, {})).success_rate == 0.5
    assert Evaluation((0,), (1,), (False,), ({},)).success_rate is None


def test_a_key_that_is_not_there_gets_one_warning():
    with pytest.warns(UserWarning, match="no number 'cuont'. Did you mean 'count'") as caught:
        ACKTR(Echo, info_keys="cuont").runner.collect(9)
    assert len(caught) == 1


def test_an_episode_is_still_a_pair():
    episode = Episode(2.0, 3, {"success": 1.0}, 0.5)
    total, length = episode
    assert (total, length) == episode == Episode(total_reward=2.0, length=3)
    for same in (pickle.loads(pickle.dumps(episode)), copy.deepcopy(episode), episode._replace(length=4)):
        assert (same.info, same.ended_at) == ({"success": 1.0}, 0.5)


class Fleeting(gymnasium.Env):
    """Three steps. The flag is up after the second if that took action 1, and after a reset, which is no step."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {"success": True}

    def step(self, action):
        self.count += 1
        hit = bool(self.count == 2 and action == 1)
        return self.count, float(hit), False, self.count == 3, {"success": hit}


FLEETING = {
    "serial": (lambda: Fleeting, {"num_envs": 2}),
    "workers": (lambda: Fleeting, {"num_envs": 2, "workers": 1}),
    "list": (lambda: DictInfoToList(SyncVectorEnv([Fleeting] * 2)), {}),
    **{m.value: (lambda m=m: SyncVectorEnv([Fleeting] * 2, autoreset_mode=m), {}) for m in AutoresetMode},
}


@pytest.mark.parametrize("maker", FLEETING)
def test_a_success_in_mid_episode_counts_once(maker):
    make, settings = FLEETING[maker]
    with ACKTR(make(), **settings) as agent:
        episodes = [episode for _ in range(20) for episode in agent.runner.collect(2).episodes]
        result = evaluate(agent, 20, deterministic=False, env=make())
    assert [episode.success_once for episode in episodes] == [episode.total_reward for episode in episodes]
    assert {episode.success_once for episode in episodes} == {0, 1}
    assert result.successes_once == result.returns
    assert result.success_rate == 0 < result.success_once_rate == result.mean_return < 1


def test_success_once_reaches_other_workers_and_is_none_with_no_flag():
    episodes = [Episode(1.0, 3, {"success": 0.0}, 0.5, 1.0), Episode(1.0, 3)]
    assert [each.success_once for each in unpack_episodes(pack_episodes(episodes, []), [])] == [1.0, None]
    assert evaluate(ACKTR("CartPole-v1"), 1).success_once_rate is None
