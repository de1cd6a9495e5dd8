import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

from acktr import ACKTR, evaluate
from acktr.callbacks import Callback
from common.dense import flat
from common.toy_envs import Bandit

SMALL = {"async_actor": True, "num_envs": 4, "rollout_steps": 8, "hidden_sizes": [8]}


def picture_task():
    picture = spaces.Box(0, 255, (8, 8), np.uint8)
    return Bandit(picture, observe=lambda cue, rng: rng.integers(50, size=(8, 8), dtype=np.uint8) + np.uint8(150 * cue))


@pytest.mark.learning
@pytest.mark.parametrize(
    ("task", "settings"), [(Bandit, {}), (picture_task, {"shared_trunk": True, "center_pixels": True})]
)
def test_it_learns_in_the_thread_and_a_seed_gives_the_same_weights_however_slow_that_is(task, settings):
    def weights(delay):
        with ACKTR(task, **SMALL | settings, max_kl=0.02) as agent:
            optimizer, threads = next(iter(agent.optimizers.values())), []
            step = optimizer.step

            def slow(*batch, **keywords):
                threads.append(threading.current_thread().name)
                time.sleep(delay)
                return step(*batch, **keywords)

            optimizer.step = slow
            assert evaluate(agent.learn(30 * 32), 20).mean_return == 1
        assert threads[-29:] == ["acktr-learner"] * 29  # a batch can be worth several steps
        return flat(agent.get_weights())

    np.testing.assert_array_equal(weights(0), weights(0.03))


def test_the_actions_come_from_the_policy_before_the_last_step_and_are_weighted_by_the_ratio():
    seen, reports, chances = np.arange(2), [], []

    class Watch(Callback):
        def on_update(self, agent, report):
            reports.append(report)
            chances.append(agent.inspect(seen).probabilities)

    with ACKTR(Bandit, **SMALL, max_kl=0.1, normalize_advantages=False, normalize_rewards=False) as agent:
        agent.learn(2 * 32, callbacks=Watch())
        batch = agent.runner.collect()
        older, newer = (each[batch.observations, batch.actions] for each in chances)
        advantages = batch.rewards - agent.inspect(seen).values[batch.observations]
        loss = agent.update(batch).policy_loss
    assert reports[1].policy_loss == reports[0].policy_loss
    assert np.abs(newer / older - 1).max() > 0.1
    assert loss == pytest.approx(-np.mean(np.minimum(newer / older, 2) * advantages * np.log(newer)), rel=1e-4)
