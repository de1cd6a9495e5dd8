import keras
import numpy as np
import pytest
import tensorflow as tf

from acktr import KfacModel, kfac

X = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
LABELS = X[:, :3].argmax(1)


def network(units, activation=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.01), keras.layers.Dense(units, activation)]
    )


def test_fit_with_metrics_validation_and_callbacks():
    inner = network(3, "softmax")
    model = KfacModel(inner, learning_rate=0.1, norm_constraint=0.01)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    stop_moving = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 10 else 0.0)
    callbacks = [stop_moving, keras.callbacks.EarlyStopping(patience=8)]
    history = model.fit(
        X, LABELS, batch_size=32, epochs=40, validation_data=(X, LABELS), callbacks=callbacks, verbose=0
    ).history
    assert history["val_accuracy"][-1] > 0.95
    assert history["accuracy"][-1] > 0.9
    assert history["val_loss"][-1] == history["val_loss"][10]
    assert len(history["loss"]) < 40
    assert np.mean(inner.predict(X, verbose=0).argmax(1) == LABELS) == pytest.approx(history["val_accuracy"][-1])
    assert "dense" in model.kfac.summary()


@pytest.mark.parametrize(
    ("loss", "activation", "y", "curvature"),
    [
        ("mse", None, X[:, :2], np.eye(2)),
        ("binary_crossentropy", "sigmoid", X[:, :2] > 0, np.eye(2) / 8),
        (keras.losses.CategoricalCrossentropy(from_logits=True), None, np.eye(2)[LABELS % 2], np.eye(2) / 2 - 1 / 4),
    ],
)
def test_the_curvature_is_the_hessian_of_the_loss(loss, activation, y, curvature):
    inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activation, kernel_initializer="zeros")])
    model = KfacModel(inner, learning_rate=0.1, estimation_mode="exact")
    model.compile(loss=loss)
    model.fit(tf.data.Dataset.from_tensor_slices((X, y.astype(np.float32))).batch(100), verbose=0, shuffle=False)
    np.testing.assert_allclose(next(iter(model.kfac.get_stats().values())).bprop, curvature, atol=1e-6)


def test_another_loss_needs_a_distribution():
    model = KfacModel(network(1), learning_rate=0.1)
    model.compile(loss="mae")
    with pytest.raises(ValueError, match="Pass distribution="):
        model.fit(X, X[:, :1], verbose=0)
    model = KfacModel(network(1), lambda y, predicted: kfac.Normal(predicted), learning_rate=0.05)
    model.compile(loss="mae")
    losses = model.fit(X, X[:, :1], sample_weight=np.ones(100), batch_size=50, epochs=40, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


def test_callbacks_can_save_it(tmp_path):
    model = KfacModel(network(1), learning_rate=0.1)
    model.compile(loss="mse")
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model.fit(X, X[:, :1], batch_size=50, callbacks=[saving], verbose=0)
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))
