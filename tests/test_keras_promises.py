"""`KfacModel` against the same model under a Keras optimiser. Its cold steps are SGD's, so the two can agree."""

import copy
import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from acktr import KfacModel, kfac
from common.dense import flat

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = X[:, :1] * X[:, 1:2]
FIT = {"x": X, "y": Y, "batch_size": 8, "shuffle": False, "verbose": 0}
AS_SGD = {"cold_steps": 1000, "momentum": 0.0, "cold_max_norm": None}
CPUS = ["CPU:1", "CPU:2"]


def network(kind=keras.Sequential, **options):
    keras.utils.set_random_seed(0)
    first = layers.Dense(3, "tanh", bias_initializer="ones", **options)
    return kind([keras.Input((4,)), first, layers.Dense(1, **options)])


def pair(make=network, compiling=None, **options):
    """Return the model under K-FAC's cold steps, and under SGD."""
    options, compiling = {"learning_rate": 0.1, **options}, compiling or {"loss": "mse"}
    ours, theirs = KfacModel(make(), **AS_SGD, **options), make()
    ours.compile(**compiling)
    theirs.compile(keras.optimizers.SGD(**options), **compiling)
    return ours, theirs


def assert_fit_alike(ours, theirs, callbacks=list, **options):
    first, second = (model.fit(**FIT, epochs=3, callbacks=callbacks(), **options).history for model in (ours, theirs))
    assert first == {name: pytest.approx(values, rel=1e-4) for name, values in second.items()}
    np.testing.assert_allclose(flat(ours.get_weights()), flat(theirs.get_weights()), atol=1e-5)


def natural(inner=None, **settings):
    model = KfacModel(inner or network(), **{"learning_rate": 0.1, "cold_steps": 1, **settings})
    model.compile(loss="mse")
    return model


def assert_train_on_alike(first, second):
    for model in (first, second):
        model.fit(**FIT)
    np.testing.assert_array_equal(flat(first.get_weights()), flat(second.get_weights()))


class Penalised(keras.Sequential):
    """Adds to the compiled loss, and has a metric and a log entry of its own."""

    def __init__(self, parts):
        super().__init__(parts)
        self.size = keras.metrics.Mean(name="size")

    def compute_loss(self, x, y, y_pred, sample_weight):
        self.size.update_state(ops.abs(y_pred))
        return 3 * super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(ops.abs(y_pred - x[:, :1]))

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, 2 * y, y_pred, sample_weight), "mean": ops.mean(y_pred)}


class Mirrored(keras.Sequential):
    def test_step(self, data):
        return super().test_step((-data[0], data[1]))

    def predict_step(self, data):
        return super().predict_step(data) + super().predict_step(-data)


class ThroughLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.loss(y, 2 * y_pred if training else y_pred)


@pytest.mark.parametrize("kind", [Penalised, Mirrored, ThroughLoss])
def test_the_models_own_methods_are_used(kind):
    compiling = {"loss": keras.losses.MeanSquaredError(), "metrics": ["mae"]}
    ours, theirs = pair(lambda: network(kind), compiling, learning_rate=0.02)
    assert_fit_alike(ours, theirs, validation_data=(X, Y))
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(theirs.evaluate(X, Y, verbose=0), rel=1e-4)
    np.testing.assert_allclose(ours.predict(X, verbose=0), theirs.predict(X, verbose=0), atol=1e-5)
    assert not ours.model.compiled


def test_a_models_own_loss_scales_the_curvature():
    model = natural(network(Penalised), estimation_mode="exact")
    model.train_on_batch(X, Y)
    np.testing.assert_allclose(list(model.kfac.get_stats().values())[-1].bprop, [[3 * 2]], rtol=1e-5)


class Quartic(keras.Model):
    """Has no `build`, and no compiled loss."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(1, kernel_initializer="zeros")
        self.tracker = keras.metrics.Mean(name="loss")

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x, y, y_pred, sample_weight, training=True):
        self.tracker.update_state(loss := ops.mean((y - y_pred) ** 4) / 10)
        return loss

    @property
    def metrics(self):
        return [self.tracker]


def test_a_loss_that_is_all_the_models_own_needs_a_distribution():
    ours, theirs = KfacModel(Quartic(), learning_rate=0.1), Quartic()
    ours.compile(loss="mse")
    with pytest.raises(ValueError, match="Pass distribution="):
        ours.fit(**FIT)
    ours = KfacModel(Quartic(), lambda _, predicted: kfac.Normal(predicted), learning_rate=0.1, **AS_SGD)
    ours.compile()
    theirs.compile(keras.optimizers.SGD(0.1))
    assert_fit_alike(ours, theirs)


def test_a_subclass_of_a_known_loss_needs_no_registration():
    class Doubled(keras.losses.MeanSquaredError):
        def call(self, y, predicted):
            return 2 * super().call(y, predicted)

    assert_fit_alike(*pair(compiling={"loss": Doubled()}))


@pytest.mark.parametrize("method", ["train_step", "make_train_function", "fit"])
def test_a_models_own_training_is_refused(method):
    with pytest.raises(ValueError, match=rf"Custom.{method}.*compute_loss"):
        KfacModel(network(type("Custom", (keras.Sequential,), {method: lambda self, data: {}})), learning_rate=0.1)


def test_a_subclass_of_the_wrapper_can_wrap_the_step_but_not_apply_gradients():
    class Flipping:
        def train_step(self, data):
            return super().train_step((-data[0], data[1]))

    ours = type("Ours", (Flipping, KfacModel), {})(network(), learning_rate=0.1, **AS_SGD)
    theirs = network(type("Theirs", (Flipping, keras.Sequential), {}))
    ours.compile(loss="mse")
    theirs.compile(keras.optimizers.SGD(0.1), "mse")
    assert_fit_alike(ours, theirs)
    with pytest.raises(ValueError, match="cannot step from gradients"):
        ours.optimizer.apply_gradients([(tf.ones(v.shape), v) for v in ours.trainable_variables])


@pytest.mark.parametrize("settings", [{"eigenvalue_correction": True}, {"micro_batches": 2}])
def test_metrics_count_each_example_once(settings):
    ours, theirs = KfacModel(network(), learning_rate=0.0, cold_steps=0, **settings), network()
    ours.compile(loss="mse", metrics=["mae", keras.metrics.R2Score()])
    theirs.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae", keras.metrics.R2Score()])
    assert_fit_alike(ours, theirs)


def test_eager_training_is_refused():
    model = natural()
    model.run_eagerly = True
    with pytest.raises(ValueError, match="run_eagerly"):
        model.fit(**FIT)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.optimizer, "weight_decay", 0.9),
        lambda model: setattr(model.optimizer, "weight_decay", None),
        lambda model: model.optimizer.exclude_from_weight_decay(var_names=["bias"]),
        lambda model: model.optimizer.exclude_from_weight_decay(var_list=model.layers[0].weights),
        lambda model: setattr(model.optimizer, "learning_rate", keras.optimizers.schedules.CosineDecay(0.2, 5)),
        lambda model: setattr(model.optimizer, "use_ema", True),
        lambda model: setattr(model.layers[0], "trainable", False),
    ],
)
def test_a_change_before_fit_has_keras_effect(change):
    models = pair(weight_decay=0.3)
    for model in models:
        change(model)
    assert_fit_alike(*models)


def test_weight_decay_can_change_between_natural_steps():
    plain, decayed = natural(), natural()
    assert_train_on_alike(plain, decayed)
    before = plain.get_weights()
    decayed.optimizer.weight_decay = 0.5
    for model in (plain, decayed):
        model.train_on_batch(X, Y)
    np.testing.assert_allclose(flat(plain.get_weights()) - flat(decayed.get_weights()), 0.05 * flat(before), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "callbacks"),
    [
        ({"ema_overwrite_frequency": 4}, list),
        ({}, lambda: [keras.callbacks.SwapEMAWeights()]),
        ({}, lambda: [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]),
    ],
)
def test_moving_averages(options, callbacks):
    assert_fit_alike(*pair(use_ema=True, ema_momentum=0.7, **options), callbacks, validation_data=(X, Y))


def test_replicas_average_and_decay_as_one_device_does():
    options = {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 4, "weight_decay": 0.3}
    with tf.distribute.MirroredStrategy(CPUS).scope():
        inner = network(Mirrored)
    ours, theirs = KfacModel(inner, learning_rate=0.1, **AS_SGD, **options), network(Mirrored)
    ours.set_weights(theirs.get_weights())
    ours.compile(loss="mse")
    theirs.compile(keras.optimizers.SGD(0.1, **options), "mse")
    assert_fit_alike(ours, theirs, validation_data=(X, Y))
    np.testing.assert_array_equal(*inner.weights[0].value.values)


@pytest.mark.parametrize("options", [{}, {"loss_scale_factor": 1e4}])
def test_loss_scaling_keeps_gradients_that_float16_would_lose(options):
    def moved(dtype, **options):
        model = KfacModel(network(dtype=dtype), learning_rate=1e6, **AS_SGD, **options)
        model.compile(loss="mse", loss_weights=[1e-8])
        before = flat(model.get_weights())
        model.train_on_batch(X, Y)
        return flat(model.get_weights()) - before

    np.testing.assert_allclose(moved("mixed_float16", **options), moved("float32"), rtol=0.05, atol=1e-4)


def test_a_loss_scale_that_overflows_falls_as_in_keras():
    ours, theirs = KfacModel(network(dtype="mixed_float16"), learning_rate=1e-3), network(dtype="mixed_float16")
    ours.compile(loss="mse")
    theirs.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e-3)), "mse")
    for model in (ours, theirs):
        model.fit(X, Y + 20, epochs=10, verbose=0)
    assert 0 < int(ours.optimizer.iterations) == int(theirs.optimizer.iterations) < 10


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("clipnorm", "norm_constraint"),
        ("clipvalue", "norm_constraint"),
        ("global_clipnorm", "norm_constraint"),
        ("gradient_accumulation_steps", "micro_batches"),
    ],
)
def test_an_option_that_kfac_lacks_names_its_counterpart(name, way):
    with pytest.raises(ValueError, match=way):
        natural(**{name: 2})
    with pytest.raises(ValueError, match=way):
        setattr(natural(**{name: None}).optimizer, name, 2)


def test_an_attribute_that_would_have_no_effect_is_refused():
    model = natural(momentum=0.5)
    with pytest.raises(ValueError, match="Give KfacModel momentum="):
        model.optimizer.momentum = 0.8
    assert model.optimizer.momentum == 0.5
    model.train_on_batch(X, Y)
    with pytest.raises(ValueError, match="Give KfacModel use_ema="):
        model.optimizer.use_ema = True
    with pytest.raises(ValueError, match="qmodel_rescale"):
        natural(learning_rate=None, momentum_type="qmodel").optimizer.learning_rate = 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a learning_rate"),
        ({"learning_rate": 0.1, "dampin": 1}, "Did you mean 'damping'"),
        ({"learning_rate": 0.1, "approximations": {"dense": "kronn"}}, "kronn"),
        ({"learning_rate": 0.1, "use_ema": True, "ema_momentum": 2}, "ema_momentum"),
        ({"learning_rate": 0.1, "loss_scale_factor": 0}, "loss_scale_factor"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        KfacModel(network(), **settings)


def test_another_back_end_is_named(monkeypatch):
    inner = network()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(ValueError, match=r"jax.*KERAS_BACKEND=tensorflow"):
        KfacModel(inner, learning_rate=0.1)


def test_it_shows_the_models_layers_shapes_and_summary():
    model = natural()
    inner, texts = model.model, []
    assert model.get_layer(inner.layers[1].name) is model.layers[1] is inner.layers[1]
    assert (model.input_shape, model.output_shape) == ((None, 4), (None, 1))
    inner.beta = 1
    model.beta += 1
    assert inner.beta == 2
    for each in (model, inner):
        each.summary(print_fn=texts.append)
    assert texts[0] == texts[1]


def test_a_functional_model_shows_its_input_and_output():
    inputs = keras.Input((4,))
    outputs = layers.Dense(1)(inputs)
    model = natural(keras.Model(inputs, outputs))
    assert model.input is inputs
    assert model.output is outputs


def test_an_optimiser_stays_with_its_model():
    model = natural()
    with pytest.raises(ValueError, match="brings its own optimiser"):
        natural().compile(model.optimizer, "mse")
    with pytest.raises(TypeError, match="the whole KfacModel"):
        copy.deepcopy(model.optimizer)


def test_float8_and_negative_decay_are_refused():
    quantised, model = natural(network(dtype="float8_from_float32")), natural()
    with pytest.raises(ValueError, match="float8"):
        quantised.fit(**FIT)
    model.optimizer.weight_decay = -1
    with pytest.raises(ValueError, match="weight_decay must be"):
        model.fit(**FIT)


def test_compiling_again_follows_freezing_and_can_keep_the_optimiser():
    model, other = natural(), natural()
    assert_train_on_alike(model, other)
    model.compile(model.optimizer, "mse", metrics=["mae"])
    assert_train_on_alike(model, other)
    model.layers[0].trainable = False
    model.compile(loss="mse")
    model.fit(**FIT)
    same = [np.array_equal(a, b) for a, b in zip(model.get_weights(), other.get_weights(), strict=True)]
    assert same == [True, True, False, False]


def test_a_layer_that_is_frozen_after_loading_stays_as_it_is(tmp_path):
    model, tuned = natural(), natural()
    model.fit(**FIT)
    model.save_weights(tmp_path / "a.weights.h5")
    tuned.load_weights(tmp_path / "a.weights.h5")
    tuned.layers[0].trainable = False
    tuned.fit(**FIT)
    same = [np.array_equal(a, b) for a, b in zip(model.get_weights(), tuned.get_weights(), strict=True)]
    assert same == [True, True, False, False]


def test_export(tmp_path):
    model = natural()
    model.fit(**FIT)
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(X), model(X), atol=1e-6)


def saved_whole(model, folder):
    keras.saving.save_model(model, folder / "whole.keras")
    return keras.saving.load_model(folder / "whole.keras")


@pytest.mark.parametrize(
    ("duplicate", "settings"),
    [
        (lambda model, _: pickle.loads(pickle.dumps(model)), {"use_ema": True, "ema_momentum": 0.5}),
        (lambda model, _: copy.deepcopy(model), {"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 9)}),
        (saved_whole, {"learning_rate": None, "momentum_type": "qmodel", "adapt_damping": kfac.DampingAdaptation()}),
    ],
)
def test_a_copy_trains_on_as_the_original_does(duplicate, settings, tmp_path):
    model = natural(**settings)
    model.optimizer.weight_decay = 0.1
    model.fit(**FIT)
    assert_train_on_alike(duplicate(model, tmp_path), model)


@pytest.mark.parametrize(
    "rebuild",
    [
        keras.models.clone_model,
        lambda model: KfacModel.from_config(model.get_config()),
        lambda model: keras.models.model_from_json(model.to_json()),
    ],
)
def test_a_clone_has_the_same_settings_and_weights_of_its_own(rebuild):
    model = natural(damping=0.3, approximations={"dense": "diagonal"})
    clone = rebuild(model)
    assert not np.array_equal(flat(clone.get_weights()), flat(model.get_weights()))
    clone.set_weights(model.get_weights())
    clone.compile(loss="mse")
    assert_train_on_alike(clone, model)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.weights.h5", lambda model, path: model.save_weights(path, overwrite=False)),
        ("a.weights.json", lambda model, path: model.save_weights(path, max_shard_size=1e-6)),
        ("a.weights.h5", keras.saving.save_weights),
        ("a.keras", KfacModel.save),
    ],
)
def test_every_kind_of_file_resumes_training(name, save, tmp_path):
    model, resumed, inner = natural(use_ema=True), natural(use_ema=True), network()
    model.optimizer.learning_rate = 0.05
    model.fit(**FIT)
    save(model, tmp_path / name)
    for each in (resumed, inner):
        each.load_weights(tmp_path / name)
    np.testing.assert_array_equal(flat(inner.get_weights()), flat(model.get_weights()))
    assert_train_on_alike(resumed, model)


def test_a_file_that_is_not_to_be_overwritten_is_left_alone(tmp_path, monkeypatch):
    model, path = natural(), tmp_path / "a.weights.h5"
    model.fit(**FIT)
    path.write_bytes(b"mine")
    monkeypatch.setattr("builtins.input", lambda _: "n")
    model.save_weights(path, overwrite=False)
    assert path.read_bytes() == b"mine"


def test_earlier_layouts_of_the_weights_file_load(tmp_path):
    model, resumed, path = natural(), natural(), tmp_path / "a.weights.h5"
    model.fit(**FIT)
    model.model.save_weights(path)
    with h5py.File(path, "a") as file:
        file["kfac"] = np.frombuffer(model.kfac.serialize(), np.uint8)
        file["kfac"].attrs["held"] = [2, 0.1]
    resumed.load_weights(path)
    assert_train_on_alike(resumed, model)
    keras.Sequential([keras.Input((4,)), model.model]).save_weights(path)
    (fresh := natural()).load_weights(path)
    np.testing.assert_array_equal(flat(fresh.get_weights()), flat(model.get_weights()))


def test_a_state_without_moving_averages_is_passed_over_as_in_keras(tmp_path):
    model, averaged, fresh = natural(), natural(use_ema=True), natural(use_ema=True)
    model.fit(**FIT)
    model.save_weights(tmp_path / "a.weights.h5")
    with pytest.warns(UserWarning, match="without the optimiser's state"):
        averaged.load_weights(tmp_path / "a.weights.h5")
    fresh.set_weights(model.get_weights())
    assert_train_on_alike(averaged, fresh)


def test_a_tensorflow_checkpoint_resumes_training(tmp_path):
    model, resumed = natural(), natural()
    model.fit(**FIT)
    tf.train.Checkpoint(model=resumed).restore(tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint"))
    assert_train_on_alike(resumed, model)


def test_backup_and_restore_ends_where_an_unbroken_fit_does(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    whole, broken, resumed = (natural(use_ema=True, ema_momentum=0.5) for _ in range(3))
    whole.fit(**FIT, epochs=3)
    backup, stop = keras.callbacks.BackupAndRestore(tmp_path), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(**FIT, epochs=3, callbacks=[backup, stop])
    assert resumed.fit(**FIT, epochs=3, callbacks=[backup]).epoch == [1, 2]
    np.testing.assert_array_equal(flat(resumed.get_weights()), flat(whole.get_weights()))
