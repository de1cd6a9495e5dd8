import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, evaluate
from acktr.errors import InputError
from common.dense import flat
from common.toy_envs import Bandit

SMALL = {"num_envs": 4, "rollout_steps": 16, "hidden_sizes": [8]}
CUES = np.float32([[100], [101]])


def task(swapped=False):
    """The choice, and the number, must repeat a cue that is far from 0."""
    actions = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))])
    reward = lambda cue, action: (action[0] == (cue != swapped)) - abs(action[1][0] - cue)
    return Bandit(spaces.Box(0, 200, (1,)), actions, lambda cue, rng: CUES[cue], reward)


@pytest.fixture(scope="module")
def trained():
    with ACKTR(task, total_steps=6400, **SMALL) as agent:
        return agent.learn(6400)


@pytest.mark.learning
def test_a_restart_keeps_the_skill_explores_again_and_learns_the_opposite(trained, tmp_path):
    trained.save(tmp_path / "agent")
    agent = ACKTR.load(tmp_path / "agent", env=lambda: task(swapped=True), restart=True)
    old, new = trained.inspect(CUES), agent.inspect(CUES)
    assert (agent.steps, agent.episodes, agent.settings.total_steps, np.isnan(agent.recent_return)) == (0, 0, 0, True)
    assert old.probabilities.diagonal().min() > 0.95
    assert 0.5 < new.probabilities.diagonal().min() <= new.probabilities.max() < 0.85
    np.testing.assert_allclose([new.mean, new.std], [old.mean, np.full((2, 1), 0.5 * np.exp(-0.8))], rtol=1e-5)
    assert evaluate(agent.learn(6400), 10).mean_return > 0.8


def test_set_weights_makes_an_agent_act_as_the_other(trained):
    agent = ACKTR(task, seed=5, **SMALL)
    with pytest.raises(InputError, match="without their agent's observation statistics"):
        agent.set_weights(trained.get_weights()[:-4])
    agent.set_weights([(np.array(array.tolist()) + array.copy()) / 2 for array in trained.get_weights()])
    agent.set_weights(trained.get_weights()[:-4])
    np.testing.assert_equal(agent.predict(CUES, deterministic=True), trained.predict(CUES, deterministic=True))
    for wrong, message in [(trained.get_weights()[1:], "shapes"), ([w * np.nan for w in agent.get_weights()], "NaN")]:
        with pytest.raises(InputError, match=message):
            agent.set_weights(wrong)
    np.testing.assert_array_equal(flat(agent.get_weights()), flat(trained.get_weights()))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"activation": "relu"}, "relu, normalize_layers=False in the actor"),
        ({"normalize_layers": True}, "tanh, normalize_layers=True in the actor"),
        ({"critic_normalize_layers": False}, "normalize_layers=False in the critic"),
    ],
)
def test_weights_of_the_same_shapes_from_other_layers_are_refused(trained, other, named):
    agent = ACKTR(task, **SMALL, **other)
    before = agent.get_weights()
    with pytest.raises(InputError, match=f"but this agent has .*{named}"):
        agent.set_weights([array.copy() for array in trained.get_weights()])
    np.testing.assert_array_equal(flat(agent.get_weights()), flat(before))


def test_a_clone_repeats_the_demonstrations_and_training_eases_in(tmp_path):
    agent = ACKTR(task, **SMALL).imitate(CUES, (np.array([0, 1]), np.array([[0.2], [0.9]])), steps=100)
    agent.save(tmp_path / "agent")
    for each in (agent, ACKTR.load(tmp_path / "agent", allow_pickle=True).learn(640)):
        choices, numbers = each.predict(CUES, deterministic=True)[0]
        assert (choices.tolist(), numbers.ravel()) == ([0, 1], pytest.approx([0.2, 0.9], abs=0.02))


def test_a_squashed_policy_is_cloned_too():
    agent = ACKTR(observation_space=spaces.Box(0, 200, (1,)), action_space=spaces.Box(0, 4, (1,)), preset="replay")
    agent.imitate(CUES, [[1.0], [3.5]], steps=300)
    np.testing.assert_allclose(agent.predict(CUES, deterministic=True)[0], [[1], [3.5]], atol=0.01)


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "message"),
    [
        (CUES, [0], None, "actions have shape"),
        (CUES * np.nan, [0, 1], None, "Demonstration 0 holds NaN"),
        (CUES, [0, 1], [[1, 1], [1, 0]], r"actions\[1\] is one that its mask forbids"),
        (CUES, [0, 0.5], None, r"actions\[1\] is 0.5"),
        (CUES, [2, 0], None, r"actions\[0\] is 2"),
    ],
)
def test_wrong_demonstrations_change_nothing(observations, actions, masks, message):
    agent = ACKTR(observation_space=spaces.Box(0, 200, (1,)), action_space=spaces.Discrete(2))
    before = agent._algorithm.get_state()
    with pytest.raises(InputError, match=message):
        agent.imitate(observations, actions, action_mask=masks)
    np.testing.assert_equal(agent._algorithm.get_state(), before)


@pytest.mark.parametrize("method", ["imitate", "inspect"])
@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros((3, 2)), r"shape \(3, 2\).*shape \(2, 3\)"),
        (np.zeros(6), r"shape \(6,\)"),
        ([[0, 0, 0], [0, 1.01, 0]], r"actions\[1\] is \[0.0, 1.01, 0.0\]"),
        ([[0, -np.inf, 0], [0, 0, 0]], r"actions\[0\]"),
        ([[0, 0, 0], [0, 0]], "structure"),
    ],
)
def test_actions_that_are_not_of_the_space_are_refused(method, actions, message):
    agent = ACKTR(observation_space=spaces.Box(0, 200, (1,)), action_space=spaces.Box(-1, 1, (3,)))
    with pytest.raises(InputError, match=message):
        getattr(agent, method)(CUES, actions)
    assert np.isfinite(agent.inspect(CUES, np.full((2, 3), 1 + 1e-9)).log_probs).all()
