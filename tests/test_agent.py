import dataclasses
import logging
import random
import signal
import threading
import time

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import ACKTR, Batch, evaluate
from acktr.callbacks import Callback, Evaluate, StopAtReturn
from acktr.errors import InputError
from common.dense import flat
from common.toy_envs import Bandit, Counter, Masked


class Reports(Callback, list):
    def on_update(self, agent, report):
        self.append(report)


def recorded_batch(seed, steps=8, envs=4):
    rng = np.random.default_rng(seed)
    observations = 1000 + rng.normal(size=(steps + 1, envs, 3))
    return Batch(
        observations=observations[:-1],
        next_observations=observations[1:],
        actions=rng.uniform(-1, 1, (steps, envs, 2)),
        rewards=rng.normal(size=(steps, envs)),
        terminated=rng.random((steps, envs)) < 0.1,
        truncated=np.zeros((steps, envs)),
    )


def agent_for_spaces(bounds=(-1, 1), **settings):
    box = gymnasium.spaces.Box
    return ACKTR(observation_space=box(-np.inf, np.inf, (3,)), action_space=box(*bounds, (2,)), **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"shared_trunk": True, "momentum": 0.5}, {"optimizer": "rmsprop", "rollout_steps": 5}]
)
def test_cartpole_is_learnt(settings):
    with ACKTR("CartPole-v1", **settings) as agent:
        agent.learn(100_000, callbacks=StopAtReturn(120, episodes=20))
    assert agent.steps < 100_000


def test_the_same_seed_gives_the_same_weights_even_with_evaluation():
    class Meddle(Callback):
        def on_update(self, agent, report):
            agent.predict(np.zeros(4))

    def weights(seed, callbacks=()):
        with ACKTR("CartPole-v1", seed=seed, refresh_period=2, stats_examples=200) as agent:
            assert agent.settings.async_refresh
            return flat(agent.learn(12_000, callbacks=callbacks).get_weights())

    first = weights(1)
    np.testing.assert_array_equal(weights(1, [Evaluate(3000, episodes=1, deterministic=False), Meddle()]), first)
    assert not np.array_equal(weights(2), first)


def in_the_critics_thread(agent, action):
    """Do `action` before each step that the critic takes in the background. Return the list that counts them."""
    optimizer, calls = agent.optimizers["critic"], []
    step = optimizer.step

    def watched(*batch, **keywords):
        if threading.current_thread().name == "acktr-learner":
            calls.append(action())
        return step(*batch, **keywords)

    optimizer.step = watched
    return calls


@pytest.mark.parametrize("settings", [{}, {"optimizer": "rmsprop", "micro_batches": 2}])
def test_a_slow_critic_in_the_background_changes_no_weight_report_or_checkpoint(settings, tmp_path):
    class Look(Reports):
        """Each way of reading the critic gets its turn straight after an update, and so does the rollout."""

        def on_update(self, agent, report):
            self.append([report.explained_variance])
            losses.append(report.value_loss)
            turn = agent.steps // agent.settings.batch_size
            if turn == 2:
                self.append(flat(agent.get_weights()))
            if turn == 3:
                self.append(flat(list(agent.optimizers["critic"].get_state().values())))
            if turn == 4:
                agent.save(tmp_path / "agent")
                self.append(flat(ACKTR.load(tmp_path / "agent").get_weights()))

    def run(overlap):
        with ACKTR("Pendulum-v1", num_envs=2, critic_steps=3, async_critic=overlap, **settings) as agent:
            calls, seen = in_the_critics_thread(agent, lambda: time.sleep(0.05)), Look()
            agent.learn(6 * agent.settings.batch_size, callbacks=seen)
            # The first update, with its new normalisers, waits for the critic. Steps taken together make one call.
            assert len(calls) == 5 * (3 if settings else 1) * overlap
            return flat([*seen, *agent.get_weights()])

    losses = []
    np.testing.assert_array_equal(run(True), run(False))
    np.testing.assert_allclose(losses[:6], losses[6:], rtol=1e-4)
    assert "acktr-learner" not in [thread.name for thread in threading.enumerate()]


def test_a_failure_in_the_critics_thread_stops_learn_and_leaves_the_agent_saveable(tmp_path):
    with ACKTR("Pendulum-v1", num_envs=2, async_critic=True) as agent:
        in_the_critics_thread(agent, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            agent.learn(2 * agent.settings.batch_size)
        agent.save(tmp_path / "agent")
    assert ACKTR.load(tmp_path / "agent").steps == 2 * agent.settings.batch_size


@pytest.mark.parametrize("settings", [{"lstm_size": 4}, {"shared_trunk": True}])
def test_a_critic_that_acting_needs_stays_in_the_foreground(settings):
    with ACKTR("Pendulum-v1", num_envs=2, async_critic=True, **settings) as agent:
        agent.learn(2 * agent.settings.batch_size)
        assert "acktr-learner" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "settings",
    [{"refresh_period": 3, "momentum": 0.5}, {"optimizer": "rmsprop"}, {"lstm_size": 4, "sequence_length": 3}],
)
def test_forty_updates_equal_twenty_a_restart_and_twenty(settings, tmp_path):
    agent = agent_for_spaces(total_steps=2000, **settings)
    for seed in range(40):
        if seed == 20:
            agent.save(tmp_path / "half")
        agent.update(recorded_batch(seed))
    resumed = ACKTR.load(tmp_path / "half")
    for seed in range(20, 40):
        resumed.update(recorded_batch(seed))
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(agent.get_weights()))


@pytest.mark.parametrize("settings", [{}, {"lstm_size": 4}])
def test_a_batch_of_ones_own_gives_the_runners_update(settings):
    first, second = (ACKTR(Counter, num_envs=2, normalize_observations=False, **settings) for _ in range(2))
    for _ in range(2):
        batch = first.runner.collect(8)
        own = dataclasses.replace(batch, rollout=None, next_observations=batch.observations + 1)
        assert second.update(own).value_loss == pytest.approx(first.update(batch).value_loss, rel=1e-3)
    np.testing.assert_allclose(flat(second.get_weights()), flat(first.get_weights()), atol=1e-4)


def test_batches_of_changing_length_share_traces_and_padding_counts_for_nothing(monkeypatch):
    padded, exact = agent_for_spaces(), agent_for_spaces(num_envs=4, rollout_steps=33)
    reports = [agent.update(recorded_batch(0, 33)) for agent in (padded, exact)]
    assert reports[0].value_loss == pytest.approx(reports[1].value_loss, rel=1e-5)
    inputs = [next(iter(agent.optimizers["actor"].get_stats().values())).fprop[0] for agent in (padded, exact)]
    np.testing.assert_allclose(*inputs, atol=1e-5)
    monkeypatch.setattr("acktr.curvature.probe.Trace", lambda *_: pytest.fail("traced again"))
    for steps in range(34, 41):
        padded.update(recorded_batch(0, steps))


def test_the_measured_kl_stays_within_its_limit():
    reports = Reports()
    ACKTR("CartPole-v1", damping=1e-4, max_kl=0.01, max_kl_decay=0, kl_limit=2).learn(8000, callbacks=reports)
    assert 0.015 < max(report.measured_kl for report in reports) <= 0.02


def test_the_step_halfway_is_half_the_first():
    def step(steps_done):
        agent = agent_for_spaces(total_steps=1000, max_kl=1e9, learning_rate=0.1, entropy_coef=0)
        agent.steps, before = steps_done, agent.policy.snapshot().log_std
        assert agent.update(recorded_batch(0)).clip_factor == 1
        return agent.policy.snapshot().log_std - before

    np.testing.assert_allclose(step(500), step(0) / 2, rtol=1e-4)


@pytest.mark.parametrize(("decay", "share"), [(0, 1), (1, 1 / 4), (2, 1 / 16)])
def test_the_trust_region_falls_with_the_plan(decay, share):
    agent = agent_for_spaces(total_steps=1000, max_kl=1e-4, max_kl_decay=decay, learning_rate=50)
    agent.steps = 750
    assert agent.update(recorded_batch(0)).predicted_kl == pytest.approx(1e-4 * share, rel=1e-3)


def test_the_entropy_bonus_falls_with_the_plan():
    def growth(steps_done, coefficient):
        options = {"max_kl": 1e9, "learning_rate": 0.1, "learning_rate_decay": 0, "entropy_decay": 2}
        agent = agent_for_spaces(total_steps=1000, entropy_coef=coefficient, **options)
        agent.steps = steps_done
        agent.update(recorded_batch(0))
        return agent.policy.snapshot().log_std

    np.testing.assert_allclose(growth(500, 0.4), growth(0, 0.1), rtol=1e-4)
    assert (growth(0, 0.4) > growth(0, 0.1) + 0.01).all()


@pytest.mark.parametrize(
    ("bounds", "std", "widens"),
    [((-5, 5), 1.9, True), ((-5, 5), 2.1, False), ((-np.inf, np.inf), 2.1, True), ((-1, np.inf), 2.1, True)],
)
def test_the_entropy_bonus_does_not_widen_a_sigma_that_the_bounds_clip(bounds, std, widens):
    def after_a_step(coefficient):
        agent = agent_for_spaces(bounds, entropy_coef=coefficient, initial_log_std=np.log(std), max_kl=1e9)
        entropy = agent.update(recorded_batch(0)).entropy
        assert entropy == pytest.approx(np.log(2 * np.pi * np.e * std**2))
        return agent.policy.snapshot().log_std

    growth = after_a_step(0.4) - after_a_step(0)
    assert (growth > 0.1).all() if widens else growth == pytest.approx(0, abs=1e-6)


def test_max_kl_describes_the_steady_step():
    agent = agent_for_spaces(momentum=0.9, max_kl=1e-4, learning_rate=50)
    report = agent.update(recorded_batch(0, 64, 16))
    assert (report.predicted_kl, report.learning_rate) == pytest.approx((1e-4, 50), rel=1e-3)
    assert report.measured_kl == pytest.approx(1e-4 * 0.1**2, rel=0.5)


def test_learn_carries_on_and_never_at_a_rate_of_zero():
    agent, reports = ACKTR(Counter, num_envs=2, rollout_steps=5), Reports()
    agent.learn(20, callbacks=reports).learn("20", callbacks=reports)
    assert [report.steps for report in reports] == [10, 20, 30, 40]
    assert [r.learning_rate / agent.settings.learning_rate for r in reports] == pytest.approx([1, 0.5, 0.5, 0.25])
    planned = ACKTR(Counter, num_envs=2, rollout_steps=5, total_steps=30)
    with pytest.raises(InputError, match="past total_steps"):
        planned.learn(50)
    assert planned.learn(15).learn(15).steps == 30
    with pytest.raises(InputError, match="past total_steps"):
        planned.update(planned.runner.collect())


def test_evaluate_keeps_the_best_agent_and_stops_when_it_stalls(tmp_path):
    callback = Evaluate(512, episodes=20, best_path=tmp_path / "best.acktr", patience=2)
    agent = ACKTR(Bandit).learn(100_000, callbacks=callback)
    best_steps = next(steps for steps, result in callback.history if result.mean_return == 1)
    assert ACKTR.load(tmp_path / "best.acktr").steps == best_steps
    assert agent.steps == best_steps + 2 * 512


def test_evaluation_always_ends():
    result = evaluate(ACKTR(lambda: Counter(length=-1)), 2, max_steps=10)
    assert (result.lengths, result.cut, result.mean_return) == ((10, 10), (True, True), 55)


def test_the_library_is_quiet_and_leaves_the_host_alone(capfd):
    def host_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        root = logging.getLogger()
        return random.getstate(), np.random.get_state()[1].tolist(), handlers, root.level, list(root.handlers)

    before = host_state()
    with ACKTR("CartPole-v1", network=lambda: keras.Sequential([keras.layers.Dense(4)])) as agent:
        evaluate(agent.learn(600), 1)
        assert host_state() == before
        assert capfd.readouterr() == ("", "")
        agent.learn(1, verbose=True)
    assert "steps/s" in capfd.readouterr().err


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_the_numpy_network_is_the_keras_one(activation):
    agent = agent_for_spaces(shared_trunk=True, activation=activation)
    agent.update(recorded_batch(0))
    inputs = [np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)]
    policy = agent.policy
    expected, _ = policy.networks[0].step([tf.constant(inputs[0])], None)
    np.testing.assert_allclose(flat(policy.snapshot().act(inputs, None)[0][:2]), flat(expected[:2]), atol=1e-6)


def test_a_custom_network_is_the_trunk_and_the_critic_gets_a_copy():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((2,)), keras.layers.Dense(8), keras.layers.LayerNormalization(), keras.layers.ReLU()]
    )
    before = flat(model.get_weights())
    agent = ACKTR(Bandit, network=model).learn(5000)
    assert evaluate(agent, 20).mean_return == 1
    assert not np.array_equal(flat(model.get_weights()), before)
    assert "scale_shift" in agent.optimizers["critic"].summary()
    with pytest.raises(InputError, match=r"does not take observations of shape \(4,\)"):
        ACKTR("CartPole-v1", network=model)
    with pytest.raises(InputError, match="share weights"):
        ACKTR(Bandit, network=lambda: model)


def test_predict_takes_one_observation_or_a_batch():
    agent = agent_for_spaces()
    assert agent.predict([1, 2, 3])[0].shape == (2,)
    assert agent.predict(tf.ones((7, 3)), deterministic=True)[0].shape == (7, 2)
    for wrong, message in [(np.ones(4), "does not fit"), ([1, np.nan, 3], "NaN"), (np.ones((2, 2, 3)), "leading axes")]:
        with pytest.raises(InputError, match=message):
            agent.predict(wrong)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.ones(8)}, r"Give \[steps, environments\]"),
        ({"terminated": np.ones((4, 8))}, "terminated has shape"),
        ({"next_observations": None}, "needs next_observations"),
        ({"observations": np.ones((4, 8, 3))}, "observations starts with the axes"),
        ({"actions": np.ones((8, 4))}, "actions have shape"),
        ({"rewards": np.where(np.arange(32).reshape(8, 4) == 14, np.nan, 0)}, "at step 3 of environment 2"),
    ],
)
def test_a_wrong_batch_changes_nothing(change, message):
    agent = agent_for_spaces()
    before = agent._algorithm.get_state()
    with pytest.raises(InputError, match=message):
        agent.update(dataclasses.replace(recorded_batch(0), **change))
    np.testing.assert_equal(agent._algorithm.get_state(), before)


def test_keeping_the_forward_pass_changes_the_update_only_by_rounding():
    def make():
        images = np.random.default_rng(0).integers(256, size=(6, 12, 12, 1), dtype=np.uint8)
        space, env = gymnasium.spaces.Box(0, 255, (12, 12, 1), np.uint8), gymnasium.make("CliffWalking-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda state: images[state % 6], space)

    moves = []
    for keep in (False, True):
        with ACKTR(make, num_envs=4, rollout_steps=8, shared_trunk=True, kl_limit=0) as agent:
            before, batch = flat(agent.get_weights()), agent.runner.collect(keep_forward_pass=keep)
            moves.append((agent.update(batch).measured_kl, flat(agent.get_weights()) - before))
    assert [each.index.shape for each in batch.rollout.cache.towers[0]] == [(32, 10, 10), (32, 4, 4)]
    assert moves[1][0] == pytest.approx(moves[0][0], rel=0.01)
    np.testing.assert_allclose(moves[1][1], moves[0][1], atol=1e-3 * np.abs(moves[0][1]).max())


@pytest.mark.parametrize(("name", "actor_too"), [("critic_normalize_layers", False), ("normalize_layers", True)])
def test_a_normalised_network_ignores_the_scale_of_its_first_layer(name, actor_too):
    agent = ACKTR("Pendulum-v1", **{"critic_normalize_layers": False, "normalize_observations": False, name: True})
    seen = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    before = agent.inspect(seen)
    agent.set_weights([3 * array if array.shape == (3, 64) else array for array in agent.get_weights()])
    after = agent.inspect(seen)
    np.testing.assert_allclose(after.values, before.values, atol=1e-5)
    assert np.allclose(after.mean, before.mean, atol=1e-5) == actor_too


def test_a_batch_with_wrong_actions_or_no_masks_is_refused():
    agent = ACKTR(Masked, num_envs=2, rollout_steps=4).learn(1)
    batch = agent.runner.collect()
    for change, message in [
        ({"actions": batch.actions.T}, r"shape \(2, 4\)"),
        ({"actions": batch.actions + 0.5}, r"actions\[0, 0\]"),
        ({"actions": batch.action_masks.argmin(-1)}, "its mask forbids"),
        ({"action_masks": None}, "action_masks=True"),
    ]:
        with pytest.raises(InputError, match=message):
            agent.update(dataclasses.replace(batch, **change))
