"""PettingZoo's parallel environments, and the vector environments that are not Gymnasium's own."""

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.errors import EnvError, InputError
from common.toy_envs import Counter, Relay


@pytest.mark.parametrize("workers", [0, 2])
def test_agents_that_come_and_go_count_only_while_they_play(workers):
    with ACKTR(Relay, num_envs=2, workers=workers) as agent:
        batch = agent.runner.collect(8)
    playing = np.tile([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 1]], (2, 2)).astype(bool)
    np.testing.assert_array_equal(batch.valid, playing)
    np.testing.assert_array_equal(batch.rewards, playing & (batch.actions == [0, 1, 2] * 2))
    assert (batch.observations == [0, 1, 2] * 2)[playing].all()
    assert (batch.terminated.sum(0).tolist(), batch.truncated.sum(0).tolist()) == ([2, 2, 0] * 2, [0, 0, 2] * 2)
    assert [length for _, length in batch.episodes] == [2] * 12


@pytest.mark.learning
def test_one_policy_learns_every_agents_part(tmp_path):
    agent = ACKTR(Relay(), rollout_steps=128)
    assert evaluate(agent, 1).mean_return < 2
    agent.learn(4000).save(tmp_path / "agent")
    result = evaluate(ACKTR.load(tmp_path / "agent", allow_pickle=True), 2)
    assert (result.returns, result.success_rate, result.cut) == ((2, 2), 1, (False, False))


def test_supersuit_and_the_direct_way_give_the_same_batch():
    supersuit, spread = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_spread_v4")
    vector = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(spread.parallel_env(max_cycles=4)), 2)
    agents = [ACKTR(vector), ACKTR("mpe2:simple_spread_v4", env_kwargs="max_cycles=4", num_envs=2)]
    theirs, ours = (agent.runner.collect(9) for agent in agents)
    assert ours.truncated.sum() == 12
    for name in ("observations", "actions", "rewards", "terminated", "truncated"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-6)
    for own, other in zip(ours.rollout.finals, theirs.rollout.finals, strict=True):
        assert (own.step, own.rows) == (other.step, other.rows)
        np.testing.assert_allclose(own.observations, other.observations, rtol=1e-6)
    by_agent = evaluate(agents[0], 3, env=vector)
    assert evaluate(agents[1], 1).returns == pytest.approx([by_agent.mean_return])


def test_what_cannot_share_one_policy_is_refused():
    mpe2 = pytest.importorskip("mpe2.simple_spread_v4")
    with pytest.raises(InputError, match=r"take turns. Give its parallel_env\(\)"):
        ACKTR(mpe2.env())
    with pytest.raises(InputError, match="pad_observations_v0 makes them equal"):
        ACKTR("mpe2:mpe/simple_adversary-v3")


def test_asynchronous_pools_are_refused():
    with pytest.raises(InputError, match="asynchronous"):
        ACKTR(gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, batch_size=1))
    with pytest.raises(InputError, match="answers for 2 of its 4"):
        ACKTR(pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_other_vectors_and_vectors_of_rewards_are_refused():
    with pytest.raises(InputError, match="factory returned a vector environment"):
        ACKTR(lambda: gymnasium.make_vec("CartPole-v1", 2))
    with pytest.raises(InputError, match="not Gymnasium's"):
        ACKTR(type("DummyVecEnv", (), {"step": None, "step_async": None})())
    rewarding = lambda size: ACKTR(gymnasium.wrappers.TransformReward(Counter(), lambda r: np.full(size, r)))
    assert rewarding(1).runner.collect(3).episodes == ((6, 3),)
    with pytest.raises(EnvError, match="must be one number"):
        rewarding(2).runner.collect(3)


def test_an_environment_with_no_possible_agents_is_refused_by_name():
    env = Relay()
    del env.possible_agents
    for given in (env, lambda: env):
        with pytest.raises(InputError, match="Relay has no possible_agents"):
            ACKTR(given)


def test_a_player_with_no_legal_action_waits_and_keeps_its_rewards():
    class Waiting(Relay):
        def step(self, actions):
            *rest, infos = super().step(actions)
            return *rest, {agent: info | {"action_mask": np.int8([agent > 0] * 3)} for agent, info in infos.items()}

    agent = ACKTR(Waiting, num_envs=1, rollout_steps=8).learn(24)
    batch = agent.runner.collect(8)
    assert batch.action_masks[1::4, 0].tolist() == [[True, False, False]] * 2
    assert batch.valid[1::4, 0].all()
    assert batch.rewards[1::4, 0].tolist() == [1, 1]
    assert evaluate(agent, 1).lengths == (2,)
