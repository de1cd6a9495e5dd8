import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

from acktr import KfacModel, kfac
from common.dense import flat

X = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
LABELS = X[:, :3].argmax(1)
CPUS = ["CPU:1", "CPU:2"]


def first_stats(model):
    return next(iter(model.kfac.get_stats().values()))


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
        X, LABELS, batch_size=25, epochs=40, validation_data=(X, LABELS), callbacks=callbacks, verbose=0
    ).history
    assert history["val_accuracy"][-1] > 0.95
    assert history["accuracy"][-1] > 0.9
    assert history["val_loss"][-1] == history["val_loss"][10]
    assert len(history["loss"]) < 40
    assert np.mean(inner.predict(X, verbose=0).argmax(1) == LABELS) == pytest.approx(history["val_accuracy"][-1])
    assert "dense" in model.kfac.summary()


def hessian(model, *batch):
    """Of the compiled loss of a linear model, in its kernel. That is its Gauss-Newton matrix too."""
    x, y, weights = (None if part is None else keras.tree.map_structure(tf.constant, part) for part in batch)
    kernel = model.trainable_variables[0].value
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            loss = model.compute_loss(x, y, model(x), weights)
        rows = tf.unstack(tf.reshape(inner.gradient(loss, kernel), [-1]))
    return np.array([outer.gradient(row, kernel).numpy().ravel() for row in rows])


SEQUENCES, WEIGHTS = X[:24].reshape(8, 3, 4), np.float32(np.arange(8) % 3)
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS[:24]].reshape(8, 3, 3)


@pytest.mark.parametrize(
    ("loss", "activation", "y", "weights"),
    [
        ("mse", None, ONE_HOT, WEIGHTS[:, None] * np.float32([1, 2, 0])),
        (losses.MeanSquaredError(reduction="sum"), None, ONE_HOT, None),
        (losses.Huber(10.0, reduction="mean_with_sample_weight"), None, ONE_HOT, WEIGHTS[:, None] * np.ones(3, "f")),
        ("binary_crossentropy", "sigmoid", ONE_HOT, None),
        (losses.BinaryCrossentropy(from_logits=True, axis=1, reduction="sum"), None, ONE_HOT, None),
        (losses.CategoricalCrossentropy(from_logits=True, axis=1, label_smoothing=0.1), None, ONE_HOT, None),
        (losses.SparseCategoricalCrossentropy(ignore_class=0), "softmax", ONE_HOT.argmax(-1), None),
        ("kl_divergence", "softmax", 0.1 + 0.7 * ONE_HOT, None),
        ("poisson", "exponential", ONE_HOT, None),
    ],
)
def test_the_curvature_is_the_gauss_newton_matrix_of_the_compiled_loss(loss, activation, y, weights):
    keras.utils.set_random_seed(0)
    inner = keras.Sequential([keras.Input((3, 4)), layers.Dense(3, activation, use_bias=False)])
    inner.compile(loss=loss, loss_weights=[2.0])
    expected = np.diag(hessian(inner, SEQUENCES, y, weights))
    model = KfacModel(inner, learning_rate=0.1, estimation_mode="exact", approximations={"repeated_dense": "diagonal"})
    model.compile(loss=loss, loss_weights=[2.0])
    model.train_on_batch(SEQUENCES, y, weights)
    np.testing.assert_allclose(first_stats(model).bprop, expected, rtol=1e-3)


def test_class_weights_scale_the_curvature():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", kernel_initializer="zeros")])
    model = KfacModel(inner, learning_rate=0.1, estimation_mode="exact")
    model.compile(loss="binary_crossentropy")
    model.fit(X, np.arange(100) % 2, class_weight={0: 1, 1: 5}, batch_size=100, verbose=0)
    np.testing.assert_allclose(first_stats(model).bprop, [[3 / 4]], rtol=1e-5)


@pytest.mark.parametrize("loss", ["mae", "log_cosh", "msle", "hinge", "cosine_similarity", "binary_focal_crossentropy"])
def test_other_common_losses_train(loss):
    model = KfacModel(network(2, "sigmoid"), learning_rate=0.1, cold_steps=0, stats_period=1)
    model.compile(loss=loss)
    history = [model.train_on_batch(X, np.float32(X[:, :2] > 0)) for _ in range(20)]
    assert history[-1] < history[0] - 0.1 * abs(history[0])


def test_an_unknown_loss_needs_a_distribution():
    def quartic(y, predicted):
        return (y - predicted) ** 4

    model = KfacModel(network(1), learning_rate=0.1)
    model.compile(loss=quartic)
    with pytest.raises(ValueError, match=r"quartic.*Pass distribution="):
        model.fit(X, X[:, :1], verbose=0)
    model = KfacModel(network(1), lambda y, predicted: kfac.Normal(predicted), learning_rate=0.05)
    model.compile(loss=quartic)
    history = [model.train_on_batch(X, X[:, :1]) for _ in range(20)]
    assert history[-1] < history[0] / 2


def two_heads():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(3, "softmax", name="kind")(hidden), layers.Dense(1, name="size")(hidden)])


def test_two_outputs_log_what_keras_logs_and_train_on_every_batch():
    options = {
        "loss": {"kind": "sparse_categorical_crossentropy", "size": losses.Huber(reduction="sum")},
        "loss_weights": {"kind": 1.0, "size": 0.1},
        "metrics": {"kind": ["accuracy"]},
        "steps_per_execution": 4,
    }
    model, plain = KfacModel(two_heads(), learning_rate=0.0), two_heads()
    model.compile(**options)
    plain.compile(keras.optimizers.SGD(0.0), **options)
    data = {"x": X, "y": {"kind": LABELS, "size": X[:, 3]}, "batch_size": 10, "shuffle": False, "verbose": 0}
    ours, theirs = (each.fit(**data).history for each in (model, plain))
    assert ours == {name: pytest.approx(values, rel=1e-5) for name, values in theirs.items()}
    assert model.kfac.steps == int(model.optimizer.iterations) == 10
    model.optimizer.learning_rate = 0.1
    trained = model.fit(**data, epochs=8).history
    assert all(trained[name][-1] < ours[name][0] for name in ("kind_loss", "size_loss"))
    assert trained["loss"][-1] < ours["loss"][0] / 2


def test_a_constraint_holds_after_each_step():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(1, kernel_constraint=keras.constraints.NonNeg())])
    model = KfacModel(inner, learning_rate=0.1, cold_steps=1, stats_period=2)
    model.compile(loss="mse")
    for _ in range(30):
        model.train_on_batch(X, X[:, 0] - X[:, 1])
        assert inner.get_weights()[0].min() >= 0
    assert inner.get_weights()[0][0, 0] > 0.5


@pytest.mark.parametrize("reader", [lambda: layers.Bidirectional(layers.SimpleRNN(2)), lambda: layers.Dense(2, "tanh")])
def test_more_padding_changes_neither_the_step_nor_the_metrics(reader):
    results = []
    for padding in (0, 2):
        keras.utils.set_random_seed(0)
        inner = keras.Sequential([layers.Embedding(4, 3, mask_zero=True), reader(), layers.Dense(2, "softmax")])
        ids = np.pad([[1, 2, 3], [3, 1, 0], [2, 0, 0]], [(0, 0), (0, padding)])
        y = ids % 2 if len(inner(ids).shape) == 3 else ids[:, 0] % 2
        model = KfacModel(inner, learning_rate=0.1, cold_steps=0, estimation_mode="exact")
        model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        results.append(flat([model.train_on_batch(ids, y), *inner.get_weights()]))
    np.testing.assert_allclose(*results, atol=1e-5)


def plateau():
    return keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)


def test_reducing_the_rate_works_on_a_numpy_number():
    model = KfacModel(network(1), learning_rate=np.float32(0.1))
    model.compile(loss="mse")
    model.fit(X, X[:, 0], batch_size=100, epochs=3, callbacks=[plateau()], verbose=0)
    assert model.kfac.settings.value("learning_rate", 3) == pytest.approx(0.025)


@pytest.mark.parametrize("rate", [keras.optimizers.schedules.CosineDecay(0.1, 10), lambda step: 0.1 / (1 + step)])
def test_reducing_a_scheduled_rate_is_refused_as_in_keras(rate):
    model = KfacModel(network(1), learning_rate=rate)
    model.compile(loss="mse")
    with pytest.raises(TypeError, match="LearningRateSchedule"):
        model.fit(X, X[:, 0], batch_size=100, epochs=3, callbacks=[plateau()], verbose=0)
    assert float(model.optimizer.learning_rate) == pytest.approx(float(rate(2)))


def test_train_on_batch_traces_once():
    calls, inner = [], network(1)
    model = KfacModel(inner, learning_rate=0.1, stats_period=1)
    model.compile(loss="mse", metrics=[lambda y, predicted: calls.append(1) or y - predicted])
    model.train_on_batch(X, X[:, :1])
    calls.clear()
    assert [model.train_on_batch(X, X[:, :1])[0] for _ in range(8)][-1] > 0
    assert not calls


def test_a_loss_that_is_no_number_stops_the_fit_and_spoils_no_weight():
    model = KfacModel(network(1), learning_rate=0.1)
    model.compile(loss="mse")
    history = model.fit(X, X[:, 0] * np.nan, epochs=3, callbacks=[keras.callbacks.TerminateOnNaN()], verbose=0).history
    assert len(history["loss"]) == 1
    assert np.isfinite(flat(model.get_weights())).all()


def test_validation_follows_training_with_batch_normalisation():
    keras.utils.set_random_seed(0)
    norm = layers.BatchNormalization()
    model = KfacModel(keras.Sequential([layers.Dense(8), norm, layers.ReLU(), layers.Dense(3)]), learning_rate=0.1)
    model.compile(loss=losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(np.tile(X / 20 + 1, (10, 1)), np.tile(LABELS, 10), batch_size=50, epochs=5, verbose=0).history
    assert model.evaluate(X / 20 + 1, LABELS, verbose=0) < history["loss"][-1] + 0.1
    assert norm.momentum == 0.99


def test_two_replicas_fit_as_one_device_does():
    def fitted(strategy):
        with strategy.scope():
            model = KfacModel(two_heads(), learning_rate=0.1, cold_steps=1, estimation_mode="empirical", stats_period=1)
            model.set_weights(start)
            model.compile(loss=["sparse_categorical_crossentropy", losses.MeanSquaredError(reduction="sum")])
        data = X[:9], [LABELS[:9], X[:9, 3]]  # the last batch has nothing for one replica
        return model.fit(*data, batch_size=4, shuffle=False, verbose=0).history["loss"], flat(model.get_weights())

    start = two_heads().get_weights()
    (loss, alone), (logged, spread) = map(fitted, [tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(CPUS)])
    np.testing.assert_allclose(spread, alone, atol=1e-5)
    assert logged == pytest.approx(loss, rel=1e-5)


def test_replicas_keep_the_moving_averages_that_they_keep_under_keras():
    def means(wrap):
        with tf.distribute.MirroredStrategy(CPUS).scope():
            norm = layers.BatchNormalization(momentum=0.5)
            model = wrap(keras.Sequential([keras.Input((4,)), norm, layers.Dense(1)]))
            model.compile(loss="mse")
        model.fit(X, X[:, 0], batch_size=100, shuffle=False, verbose=0)
        return [copy.numpy() for copy in norm.moving_mean.value.values]

    np.testing.assert_allclose(means(lambda inner: KfacModel(inner, learning_rate=0.1)), means(lambda inner: inner))


def test_a_weights_file_loads_into_the_inner_model_and_resumes_the_wrapper(tmp_path):
    def compiled():
        model = KfacModel(two_heads(), learning_rate=0.1, cold_steps=1)
        model.compile(loss=[None, "mse"])
        return model

    path, data = tmp_path / "model.weights.h5", (X, [LABELS, X[:, 3]])
    model, resumed, inner = compiled(), compiled(), two_heads()
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    board = keras.callbacks.TensorBoard(tmp_path / "logs", histogram_freq=1, update_freq=1)
    model.fit(*data, batch_size=100, epochs=3, callbacks=[plateau(), saving, board], verbose=0)
    inner.load_weights(path)
    np.testing.assert_array_equal(flat(inner.get_weights()), flat(model.get_weights()))
    resumed.load_weights(path)
    for each in (model, resumed):
        each.train_on_batch(*data)
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(model.get_weights()))
    keras.Model.save_weights(model, path)  # the wrapper's own layout
    resumed.set_weights(inner.get_weights())
    resumed.load_weights(path)
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(model.get_weights()))


def test_callbacks_can_save_it(tmp_path):
    model = KfacModel(network(1), learning_rate=0.1)
    model.compile(loss="mse")
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    model.fit(X, X[:, :1], batch_size=50, callbacks=[saving], verbose=0)
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "model.keras")(X), model(X))
