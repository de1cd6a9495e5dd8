"""The numbers in an episode's last `info` reach its `Episode` and the `Evaluation`."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from acktr import ACKTR, evaluate
from acktr.runners.batch import Episode
from acktr.runners.evaluation import Evaluation
from common.toy_envs import Echo

KEYS = ["count", "cost.fuel"]
SOURCES = {
    "serial": (lambda: Echo, {"num_envs": 2}),
    "workers": (lambda: Echo, {"num_envs": 2, "workers": 1}),
    "list": (lambda: DictInfoToList(SyncVectorEnv([Echo] * 2)), {}),
    **{m.value: (lambda m=m: SyncVectorEnv([Echo] * 2, autoreset_mode=m, copy=False), {}) for m in AutoresetMode},
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_episode_has_its_own_last_info(source):
    make, settings = SOURCES[source]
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
