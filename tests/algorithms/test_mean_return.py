"""The agent maximises the mean return, however skewed the rewards are, and one glitch does not wreck a run."""

import warnings

import gymnasium
import numpy as np
import pytest

from acktr import ACKTR, evaluate
from acktr.algorithms.step_scale import RecentBatches, StepScale
from common.rare_events import RareEvent, share_of_action_1

CASES = {
    "crash": {"usual": 1, "rare": -1000, "chance": 0.003},
    "rarer crash": {"usual": 1, "rare": -3000, "chance": 0.001},
    "jackpot": {"usual": -1, "rare": 1000, "chance": 0.003},
    "crash in long episodes": {"usual": 1, "rare": -1000, "chance": 0.003, "length": 200},
}


def plain_steps(gradients, deviations, most_steps):
    """Return how many plain steps each of these one-dimensional gradients gets, with its sign."""
    scale, recent, taken = StepScale(most_steps), RecentBatches(), []
    for gradient, deviation in zip(gradients, deviations, strict=True):
        recent = recent.with_deviation(deviation)
        further, last_share = scale.plan(abs(gradient), recent.are_steady)
        taken.append(np.sign(gradient) * (further + last_share))
    return np.array(taken)


@pytest.mark.parametrize("most_steps", [2, 4])
@pytest.mark.parametrize("chance", [0.2, 0.05, 0.01])
@pytest.mark.parametrize("loss_over_gain", [0.6, 1.6])
def test_the_mean_step_has_the_sign_of_the_mean_gradient(loss_over_gain, chance, most_steps):
    is_rare = np.random.default_rng(0).random(20_000) < chance
    gradients = np.where(is_rare, -loss_over_gain * (1 - chance) / chance, 1.0)
    taken = plain_steps(gradients, np.where(is_rare, -20 * gradients, 1), most_steps)  # one step of 400 makes the event
    assert -taken[is_rare].sum() / taken[~is_rare].sum() == pytest.approx(loss_over_gain, rel=0.3)
    assert np.abs(taken).max() <= most_steps


def test_gradients_that_drift_in_size_keep_their_plain_steps():
    sizes = np.geomspace(100, 0.01, 500) * np.random.default_rng(0).uniform(0.7, 1.4, 500)
    assert (plain_steps(sizes, sizes, 4) == 1).all()


@pytest.mark.parametrize(("dimension", "spread", "steady"), [(2, 9, False), (400, 9, True), (400, 90, False)])
def test_a_batch_stands_out_less_where_the_noise_fills_more_directions(dimension, spread, steady):
    assert RecentBatches((1, 1, spread), (dimension, 500)).are_steady == steady


@pytest.mark.learning
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_the_action_with_the_higher_mean_is_learnt(name, seed):
    case = CASES[name]
    steps = 500_000 if "length" in case else 150_000  # there, a crash is noise in the returns of the steps before it
    with warnings.catch_warnings(action="error"), ACKTR(lambda: RareEvent(**case), seed=seed) as agent:
        share = share_of_action_1(agent.learn(steps), case.get("length", 1))
    assert share > 0.8 if case["usual"] + case["rare"] * case["chance"] > 0 else share < 0.2


class Glitch(gymnasium.Wrapper):
    """One of all the copies gives 1e9, once."""

    def __init__(self, where, countdown):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.where, self.countdown = where, countdown

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if next(self.countdown, None) == 1:
            return (observation, 1e9, *rest) if self.where == "reward" else (observation * 0 + 1e9, reward, *rest)
        return observation, reward, *rest


@pytest.mark.learning
@pytest.mark.parametrize(("where", "step"), [("reward", 100), ("reward", 10_000), ("observation", 10_000)])
def test_one_glitch_costs_nothing(where, step):
    countdown = iter(range(step, 0, -1))
    with pytest.warns(UserWarning, match="1e\\+09"), ACKTR(lambda: Glitch(where, countdown)) as agent:
        agent.learn(50_000)
    assert evaluate(agent, 10, env="CartPole-v1").mean_return >= 0.95 * 500
