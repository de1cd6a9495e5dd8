"""Evaluation and a saved agent get the statistics of Gymnasium's normalising wrappers, frozen."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from acktr import ACKTR, evaluate
from acktr.errors import InputError
from common.toy_envs import Counter

ID = "Pendulum-v1"
SOURCES = {
    "wrappers": (lambda: ID, {"wrappers": ["NormalizeObservation"], "num_envs": 2}),
    "given": (lambda: normalized(), {}),
    "given, wrappers": (lambda: gymnasium.make(ID), {"wrappers": ["NormalizeObservation"]}),
    "factory": (lambda: lambda: wrappers.NormalizeObservation(gymnasium.make(ID)), {"num_envs": 3}),
    "workers": (lambda: ID, {"wrappers": ["NormalizeObservation"], "num_envs": 3, "workers": 2}),
    "vector": (lambda: wrappers.vector.NormalizeObservation(gymnasium.make_vec(ID, 2)), {}),
}


def normalized():
    return wrappers.NormalizeObservation(gymnasium.make(ID))


@pytest.mark.parametrize("maker", SOURCES)
def test_new_environments_have_the_statistics_of_training(maker, tmp_path):
    make, settings = SOURCES[maker]
    with ACKTR(make(), **settings) as agent:
        count = 41 * agent.runner.collect(40).rewards.shape[1]  # with the first observations
        agent.save(tmp_path / "agent")
    with ACKTR.load(tmp_path / "agent", allow_pickle=True) as loaded:
        for each in (agent, loaded):
            env = each.make_env()
            moments, seen = env.get_wrapper_attr("obs_rms"), env.reset(seed=1)[0]
            assert moments.count == pytest.approx(count, abs=0.01)
            raw = gymnasium.make(ID).reset(seed=1)[0]
            np.testing.assert_allclose(seen, (raw - moments.mean) / np.sqrt(moments.var + 1e-8), rtol=1e-5)
        assert evaluate(loaded, 2, max_steps=20) == evaluate(agent, 2, max_steps=20)
        more = 6 * loaded.runner.collect(5).rewards.shape[1]
        assert loaded.make_env().get_wrapper_attr("obs_rms").count == pytest.approx(count + more, abs=0.01)


def test_the_statistics_are_those_of_all_environments_together():
    seen = []

    def make():
        recorded = wrappers.TransformObservation(gymnasium.make(ID), lambda x: seen.append(x) or x, None)
        return wrappers.NormalizeObservation(recorded)

    agent = ACKTR(make, num_envs=3)
    agent.runner.collect(10)
    moments = agent.make_env().obs_rms
    np.testing.assert_allclose([moments.mean, moments.var], [np.mean(seen, 0), np.var(seen, 0)], atol=1e-3)


def test_an_environment_that_is_passed_borrows_them_or_is_refused(tmp_path):
    vector = gymnasium.vector.SyncVectorEnv([normalized] * 2)
    agent, fresh = ACKTR(vector, rollout_steps=20, policy_gain=1).learn(1), normalized()
    before = vector.envs[0].obs_rms.mean.copy()
    results = [evaluate(agent, 2, max_steps=20, env=env).returns for env in (vector, fresh, normalized)]
    np.testing.assert_allclose(results[1:], results[:-1], rtol=1e-5)
    np.testing.assert_array_equal(vector.envs[0].obs_rms.mean, before)
    assert fresh.update_running_mean and fresh.obs_rms.count < 1
    for env in (ID, gymnasium.make(ID)):
        with pytest.raises(InputError, match="trained inside NormalizeObservation"):
            evaluate(agent, 1, env=env)
    agent.save(tmp_path / "agent")
    assert evaluate(ACKTR.load(tmp_path / "agent", env=normalized), 2, max_steps=20).returns == pytest.approx(
        results[0]
    )


def test_rewards_are_scaled_as_in_training():
    agent = ACKTR(ID, wrappers=["NormalizeReward"], num_envs=2)
    agent.runner.collect(30)
    scaled, raw = (evaluate(agent, 1, max_steps=9, env=env).mean_return for env in (None, gymnasium.make(ID)))
    assert raw / scaled == pytest.approx(np.sqrt(agent.make_env().return_rms.var))
    assert raw / scaled > 5


def test_statistics_that_are_out_of_reach_are_refused():
    class RunningNorm(gymnasium.Wrapper):
        pass

    with pytest.raises(InputError, match="statistics of RunningNorm cannot reach evaluation"):
        ACKTR(lambda: RunningNorm(Counter()))
    remote = gymnasium.vector.AsyncVectorEnv(
        [lambda: wrappers.NormalizeObservation(gymnasium.make(ID))], context="spawn"
    )
    with pytest.raises(InputError, match="around the whole vector environment"):
        ACKTR(remote)
    remote.close()
