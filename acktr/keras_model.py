"""Training a Keras model with K-FAC through `fit`."""

import itertools
import numbers
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.compute.batching import count_examples
from acktr.compute.compiled import Compiled
from acktr.keras_losses import WatchedLosses

_STATE = "kfac"  # the optimiser's group in a weights file, which Keras passes over


class KfacModel(keras.Model):
    """Wraps a model so that `fit` trains it with K-FAC. The weights are the model's own.

    Keywords are those of `KfacOptimizer`. The curvature follows from the compiled losses; for one that is not known,
    `distribution(y_true, y_pred)` returns what the model predicts. Batch normalisation's moving averages use a momentum
    of at most `batch_norm_momentum`, since K-FAC moves the weights too fast for Keras's 0.99.
    """

    train_function: Any

    def __init__(
        self,
        model: keras.Model,
        distribution: Callable[[Any, Any], Any] | None = None,
        *,
        batch_norm_momentum: float = 0.9,
        **settings: Any,
    ) -> None:
        super().__init__(autocast=False)
        if not 0 <= batch_norm_momentum <= 1:
            raise ValueError(f"batch_norm_momentum must be from 0 to 1, but is {batch_norm_momentum}.")
        self.model, self._distribution, self._batch_norm_momentum = model, distribution, batch_norm_momentum
        self.__dict__.update(_settings=settings, kfac=None)  # kept out of Keras's tracking, which would wrap them
        self.built = model.built

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def build(self, input_shape: Any) -> None:
        if not self.model.built:
            self.model.build(input_shape)

    def compile(self, optimizer: None = None, loss: Any = None, *arguments: Any, **options: Any) -> None:
        """As in Keras, without an optimizer. `self.optimizer` only holds the learning rate and the count of steps."""
        if optimizer is not None:
            raise ValueError("KfacModel brings its own optimiser. Call compile(loss=..., metrics=...).")
        if names := getattr(self.model, "output_names", None):
            self.__dict__["output_names"] = list(names)
        self.__dict__.update(kfac=None, _losses_given=WatchedLosses(loss))
        options = {"jit_compile": False, **options}
        scales_loss = options.pop("auto_scale_loss", True)
        holder = keras.optimizers.SGD(_held_rate(self._settings.get("learning_rate")))
        super().compile(holder, self._losses_given.copies, *arguments, **options, auto_scale_loss=False)
        for ignored in self._ignored(scales_loss):
            warnings.warn(f"KfacModel {ignored}.", stacklevel=2)

    def make_train_function(self, force: bool = False) -> None:
        """Keras would trace the whole step, but K-FAC's has a part on the host."""
        if self.train_function is not None and not force:
            return
        count_and_log = Compiled(self._count_and_log)

        def train(iterator: Any) -> dict[str, Any]:
            logs = None
            for data in itertools.islice(iterator, self.steps_per_execution):
                self._train_on(data)
                logs = count_and_log()
            if logs is None:
                raise StopIteration
            return logs

        self.train_function = train

    def save(self, filepath: Any, *arguments: Any, **options: Any) -> None:
        """Save the wrapped model, which then loads without this package."""
        self.model.save(filepath, *arguments, **options)

    def save_weights(self, filepath: Any, overwrite: bool = True, max_shard_size: Any = None) -> None:
        """Save the wrapped model's weights, and with them the optimiser's state unless they are sharded."""
        self.model.save_weights(filepath, overwrite, max_shard_size)
        if self.kfac is not None and overwrite and max_shard_size is None:
            with h5py.File(filepath, "a") as file:
                file[_STATE] = np.frombuffer(self.kfac.serialize(), np.uint8)
                file[_STATE].attrs["held"] = [variable.numpy() for variable in self.optimizer.variables[:2]]

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **options: Any) -> None:
        """Load the wrapped model's weights, and the optimiser's state if the file has it."""
        try:
            self.model.load_weights(filepath, skip_mismatch, **options)
        except ValueError as error:
            try:  # version 0.1 saved the wrapper around the model
                super().load_weights(filepath, skip_mismatch, **options)
            except ValueError:
                raise error from None
        if self.compiled and str(filepath).endswith(".weights.h5"):
            with h5py.File(filepath) as file:
                if _STATE in file:
                    self._restore(bytes(file[_STATE][()]), file[_STATE].attrs["held"])

    def _restore(self, state: bytes, held: np.ndarray) -> None:
        try:
            self._optimizer().deserialize(state)
        except ValueError as error:
            warnings.warn(f"The optimiser's state was not loaded. {error}", stacklevel=3)
            return
        for variable, value in zip(self.optimizer.variables[:2], held, strict=False):
            variable.assign(value.astype(variable.dtype))

    def _ignored(self, scales_loss: bool) -> Iterator[str]:
        if self.run_eagerly:
            yield "finds the layers in a traced graph, so run_eagerly=True applies only to evaluation and prediction"
        if scales_loss and any(layer.compute_dtype == "float16" for layer in self._flatten_layers()):
            yield "does not scale the loss as auto_scale_loss asks, so small gradients may vanish. Use mixed_bfloat16"
        for owner, method in ((self, "train_step"), (self.model, "train_step"), (self.model, "compute_loss")):
            if getattr(type(owner), method, None) not in (None, getattr(keras.Model, method)):
                yield f"does not call {type(owner).__name__}.{method}. Use add_loss, or KfacOptimizer with an objective"

    def _train_on(self, data: Any) -> None:
        batch, size = self._whole_or_spread(keras.utils.unpack_x_y_sample_weight(data))
        if not self.model.built:
            self(batch[0])
        report = self._optimizer().step(*batch, size)
        if report.skipped:  # which took back the metrics too, and TerminateOnNaN reads them
            self._loss_tracker.update_state(report.loss, sample_weight=size)

    def _whole_or_spread(self, batch: Any) -> tuple[Any, float]:
        """Return the batch, with something for every replica, and its number of examples."""
        batch = tf.nest.map_structure(lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch)
        if self.distribute_strategy.num_replicas_in_sync == 1:
            return batch, float(count_examples(batch))
        parts = self.distribute_strategy.experimental_local_results(batch)
        sizes = [len(next(x for x in tf.nest.flatten(part) if x is not None)) for part in parts]
        if not all(sizes):  # the end of an epoch. A mean over copies of the examples is their mean.
            copies = 1 if sum(sizes) >= len(parts) else len(parts)
            batch = tf.nest.map_structure(lambda *xs: None if xs[0] is None else tf.concat(xs * copies, 0), *parts)
        return batch, float(sum(sizes))

    def _optimizer(self) -> kfac.KfacOptimizer:
        if self.kfac is None:
            masks = (getattr(x, "mask_zero", isinstance(x, keras.layers.Masking)) for x in self._flatten_layers())
            settings = {"skip_padding": any(masks), "jit_compile": self.jit_compile, **self._settings}
            if _is_number(settings.get("learning_rate")):
                settings["learning_rate"] = lambda _, rate=self.optimizer.learning_rate.value: rate.numpy()
            with self.distribute_strategy.scope():
                self.__dict__["kfac"] = kfac.KfacOptimizer(self._objective, self.model.trainable_variables, **settings)
        if self.kfac.settings.solves_step and self.optimizer.learning_rate.numpy() != 1:
            warnings.warn(
                "The qmodel momentum types choose the step themselves, so the learning rate has no effect.",
                stacklevel=2,
            )
        return self.kfac

    def _objective(self, x: Any, y: Any, weights: Any, whole: tf.Tensor) -> Any:
        """Run one piece of a batch of `whole` examples."""
        loss, predictions, implied = self._run(x, y, weights, whole)
        return loss, implied if self._distribution is None else self._distribution(y, predictions)

    @tf.autograph.experimental.do_not_convert  # as in Keras's own step, and it would take a second
    def _run(self, x: Any, y: Any, weights: Any, whole: tf.Tensor) -> Any:
        size, replicas = count_examples(x), self.distribute_strategy.num_replicas_in_sync
        with _momentum_at_most(self._batch_norm_momentum, self._flatten_layers()):
            predictions = self(x, training=True)
        with self._losses_given.noting(whole / (size * replicas)) as terms:
            # Keras divides by the replicas, whose gradients it adds. The optimiser takes their mean.
            loss = replicas * self._compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights, training=True)
        self._loss_tracker.update_state(loss, sample_weight=tf.where(whole < replicas, whole / replicas, float(size)))
        self.compute_metrics(x, y, predictions, sample_weight=weights)
        loss = tf.reduce_sum(loss)
        return loss, predictions, None if self._distribution else self._losses_given.distributions(terms, loss, size)

    def _count_and_log(self) -> dict[str, Any]:
        self.optimizer.iterations.assign_add(1)
        return self.get_metrics_result()


class _FunctionSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Shows callbacks a plain function of the steps as what it is: a rate that they can read but not set."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self._function = function

    def __call__(self, step: Any) -> Any:
        return tf.numpy_function(lambda steps: np.float32(self._function(int(steps))), [step], tf.float32)


def _is_number(rate: Any) -> bool:
    return isinstance(rate, numbers.Real)


def _held_rate(rate: Any) -> Any:
    if callable(rate):
        return _FunctionSchedule(rate)
    return float(rate) if _is_number(rate) else 1.0


@contextmanager
def _momentum_at_most(limit: float, layers: list[keras.Layer]) -> Iterator[None]:
    before = [(layer, layer.momentum) for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    try:
        for layer, momentum in before:
            layer.momentum = min(momentum, limit)
        yield
    finally:
        for layer, momentum in before:
            layer.momentum = momentum
