"""What a user's model has learnt, and no step can change, reaches every network and every copy of the agent."""

import keras
import numpy as np
import pytest
from keras import layers

from acktr import ACKTR

SEEN = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
SMALL = {"num_envs": 2, "rollout_steps": 8}


def pretrained():
    rng, normalization = np.random.default_rng(1), layers.Normalization()
    normalization.adapt(rng.normal(2, 3, (50, 3)))
    inner = keras.Sequential([keras.Input((3,)), normalization, layers.Dense(6), layers.BatchNormalization()])
    inner.layers[-1].set_weights(rng.uniform(0.5, 2, (4, 6)))
    inner.trainable = False
    model = keras.Sequential([keras.Input((3,)), inner, layers.Dense(4, "tanh", use_bias=False), layers.Dense(4)])
    model.layers[1].kernel.trainable = False
    return model


def frozen_features(model):
    return np.asarray(model.layers[1](model.layers[0](SEEN)))


@pytest.mark.parametrize("settings", [{}, {"preset": "replay", "twin_critic": True}])
def test_each_critic_has_the_frozen_weights_and_fresh_others(settings):
    model = pretrained()
    _, *critics = ACKTR("Pendulum-v1", network=model, **SMALL, **settings).policy.custom_models
    for critic in critics:
        critic.layers[0].layers[0].finalize_state()
        np.testing.assert_array_equal(frozen_features(critic), frozen_features(model))
        assert len(critic.trainable_weights) == 2
        assert not np.allclose(critic.layers[2].kernel, model.layers[2].kernel)


def test_a_loaded_restarted_or_copied_agent_acts_the_same_and_keeps_them_frozen(tmp_path):
    model = pretrained()
    before = frozen_features(model)
    agent = ACKTR("Pendulum-v1", network=model, policy_gain=1, **SMALL).learn(32)
    agent.save(tmp_path / "agent")
    copy = ACKTR("Pendulum-v1", network=lambda: keras.models.clone_model(model), **SMALL)
    copy.set_weights(agent.get_weights())
    loaded = ACKTR.load(tmp_path / "agent")
    for other in (loaded, ACKTR.load(tmp_path / "agent", restart=True), copy):
        np.testing.assert_allclose(other.inspect(SEEN).mean, agent.inspect(SEEN).mean, atol=1e-6)
    np.testing.assert_allclose(loaded.inspect(SEEN).values, agent.inspect(SEEN).values, atol=1e-6)
    np.testing.assert_array_equal(frozen_features(model), before)
    for trunk in loaded.learn(16).policy.custom_models:
        np.testing.assert_array_equal(trunk.layers[1].kernel, model.layers[1].kernel)


def test_a_function_may_put_one_frozen_backbone_into_each_network():
    backbone = pretrained().layers[0]
    before = np.asarray(backbone(SEEN))
    agent = ACKTR("Pendulum-v1", network=lambda: keras.Sequential([backbone, layers.Dense(4)]), **SMALL).learn(32)
    assert agent.steps == 32
    np.testing.assert_array_equal(backbone(SEEN), before)
