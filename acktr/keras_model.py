"""Training a Keras model with K-FAC through `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from acktr import kfac

_LOSSES = keras.losses
_CATEGORICAL = (_LOSSES.CategoricalCrossentropy, _LOSSES.SparseCategoricalCrossentropy)
_BY_NAME = {
    "categorical_crossentropy": _LOSSES.CategoricalCrossentropy,
    "sparse_categorical_crossentropy": _LOSSES.SparseCategoricalCrossentropy,
    "binary_crossentropy": _LOSSES.BinaryCrossentropy,
    "mean_squared_error": _LOSSES.MeanSquaredError,
}
_TINY = 1e-7  # Keras keeps probabilities this far from 0 and 1


class KfacModel(keras.Model):
    """Wraps a model so that `fit` trains it with K-FAC. The weights are the model's own.

    Keywords are those of `KfacOptimizer`. The curvature follows from a cross-entropy or mean squared error
    loss; for any other, `distribution(y_true, y_pred)` returns what the model predicts.
    """

    def __init__(
        self, model: keras.Model, distribution: Callable[[Any, Any], Any] | None = None, **settings: Any
    ) -> None:
        super().__init__()
        self.model, self._distribution = model, distribution
        # Kept out of Keras's tracking, which would wrap them.
        self.__dict__["_settings"] = settings
        self.__dict__["kfac"] = None
        self.built = model.built

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def save(self, filepath: Any, *arguments: Any, **options: Any) -> None:
        """Save the wrapped model, which then loads without this package."""
        self.model.save(filepath, *arguments, **options)

    def compile(self, optimizer: None = None, **options: Any) -> None:
        """As in Keras, without an optimizer. `self.optimizer` only holds the learning rate, for callbacks to change."""
        if optimizer is not None:
            raise ValueError("KfacModel brings its own optimiser. Call compile(loss=..., metrics=...).")
        rate = self._settings.get("learning_rate")
        holder = keras.optimizers.SGD(rate if isinstance(rate, int | float) and rate else 0.0)
        super().compile(holder, **{"jit_compile": False, **options, "auto_scale_loss": False})
        self.__dict__["kfac"] = None

    def make_train_function(self, force: bool = False) -> None:
        """Keras would trace the whole step, but K-FAC's has a part on the host."""
        update_metrics = tf.function(self._update_metrics, reduce_retracing=True)

        def train(iterator: Any) -> dict[str, Any]:
            x, y, weights = keras.utils.unpack_x_y_sample_weight(next(iterator))
            report = self._optimizer_for(x).step(x, y, weights)
            return update_metrics(x, y, report.aux, weights, tf.constant(report.loss))

        self.train_function = train

    def _optimizer_for(self, x: Any) -> kfac.KfacOptimizer:
        if self.kfac is None:
            settings = dict(self._settings)
            if isinstance(settings.get("learning_rate"), int | float):
                settings["learning_rate"] = lambda _: self.optimizer.learning_rate.numpy()
            if not self.model.built:
                self(x)
            self.__dict__["kfac"] = kfac.KfacOptimizer(self._objective, self.model.trainable_variables, **settings)
        return self.kfac

    def _objective(self, x: Any, y: Any, weights: Any) -> Any:
        predictions = self(x, training=True)
        loss = self.compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights, training=True)
        return loss, (self._distribution or self._implied_distribution)(y, predictions), predictions

    def _update_metrics(self, x: Any, y: Any, predictions: Any, weights: Any, loss: tf.Tensor) -> dict[str, Any]:
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(tf.nest.flatten(x)[0])[0])
        return self.compute_metrics(x, y, predictions, sample_weight=weights)

    def _implied_distribution(self, y: Any, predictions: Any) -> kfac.Distribution:
        loss = self.loss
        if isinstance(loss, str) or hasattr(loss, "__name__"):
            name = getattr(keras.losses.get(loss), "__name__", "")
            loss = _BY_NAME[name]() if name in _BY_NAME else keras.losses.get(loss)
        if not (tf.is_tensor(predictions) and isinstance(loss, tuple(_BY_NAME.values()))):
            raise ValueError(f"The curvature of the loss {self.loss!r} is not known. Pass distribution= to KfacModel.")
        # Keras averages over every axis but the classes', and the curvature is summed over all but the batch's.
        elements = predictions.shape[1:].num_elements()
        if isinstance(loss, _LOSSES.MeanSquaredError):
            return kfac.Normal(predictions, weight=2 / elements, targets=y)
        from_logits, categorical = keras.losses.get(loss).get_config()["from_logits"], isinstance(loss, _CATEGORICAL)
        logits = predictions if from_logits else getattr(predictions, "_keras_logits", None)
        if logits is None:
            clipped = tf.clip_by_value(predictions, _TINY, 1 - _TINY)
            logits = tf.math.log(clipped) if categorical else tf.math.log(clipped / (1 - clipped))
        if categorical:
            return kfac.Categorical(logits, weight=predictions.shape[-1] / elements, targets=y)
        return kfac.Bernoulli(logits, weight=1 / elements, targets=y)
