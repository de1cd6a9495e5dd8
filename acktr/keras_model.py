"""Training a Keras model with K-FAC through `fit`."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import h5py
import keras
import tensorflow as tf

from acktr import kfac
from acktr.compute.batching import count_examples
from acktr.compute.compiled import Compiled
from acktr.compute.variables import check_backend
from acktr.errors import InputError
from acktr.keras_losses import WatchedLosses
from acktr.keras_optimizer import KerasKfac, deserialized, serialized

_COMPILED = ("compiled", "loss", "optimizer", "_compile_loss", "_compile_metrics", "_loss_tracker")
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_STEPS_TOGETHER = 16
_STATE = "kfac_state"  # the optimiser's group in a weights file, which a plain model passes over


@keras.saving.register_keras_serializable("acktr")
class KfacModel(keras.Model):
    """Wraps a model so that `fit` trains it with K-FAC. The weights, layers and other attributes are the model's own.

    Keywords are those of `KfacOptimizer`, and Keras's `use_ema`, `ema_momentum` and `ema_overwrite_frequency`. The
    curvature follows from the compiled losses; for one that is not known, `distribution(y_true, y_pred)` returns what
    the model predicts. Batch normalisation's moving averages use a momentum of at most `batch_norm_momentum`, since
    K-FAC moves the weights too fast for Keras's 0.99.
    """

    train_function: Any
    _distribute_strategy: Any
    _executions = 1  # of Keras's, that one call of `train_function` serves
    _taken_ahead: tuple[Any, list[dict[str, Any]]] = (None, [])  # an iterator, and the logs for its next executions

    def __init__(
        self,
        model: keras.Model,
        distribution: Callable[[Any, Any], Any] | None = None,
        *,
        batch_norm_momentum: float = 0.9,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        check_backend()
        if not 0 <= batch_norm_momentum <= 1:
            raise InputError(f"batch_norm_momentum must be from 0 to 1, but is {batch_norm_momentum}.")
        for method in ("train_step", "make_train_function", "fit"):
            if _overrides(model, method):
                raise InputError(
                    f"KfacModel cannot train through {type(model).__name__}.{method}. Put the loss in compute_loss "
                    "or add_loss instead, or give KfacOptimizer an objective."
                )
        KerasKfac(**settings)  # a wrong setting is refused now
        super().__init__(autocast=False, name=name)
        self.model, self._distribution, self._batch_norm_momentum = model, distribution, batch_norm_momentum
        self._distribute_strategy = getattr(model, "_distribute_strategy", None) or self._distribute_strategy
        self.__dict__.update(_settings=settings, _loans=[])  # kept out of Keras's tracking, which would wrap them

    @property
    def kfac(self) -> kfac.KfacOptimizer | None:
        """The optimiser, from the first step on."""
        return self.optimizer.kfac if self.compiled else None

    # The wrapped model shows through.

    def __getattr__(self, name: str) -> Any:
        shown = self._is_the_models(name) or name in ("input", "output")  # properties that only a called layer has
        return getattr(self.model, name) if shown else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_models(name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_models(self, name: str) -> bool:
        if name.startswith(("_", "stop_")) or name in ("optimizer", "history") or name in vars(self):
            return False  # Keras's own notes on training
        return "model" in vars(self) and not hasattr(type(self), name) and hasattr(self.model, name)

    @property
    def built(self) -> bool:
        return "model" in vars(self) and self.model.built

    @built.setter
    def built(self, _: bool) -> None:
        """Keras sets this, but there is nothing to build besides the wrapped model."""

    @property
    def layers(self) -> list[keras.Layer]:
        return getattr(self.model, "layers", [self.model])

    @property
    def metrics(self) -> list[keras.Metric]:
        if not isinstance(self.model, keras.Model):
            return super().metrics
        with self._compiled_model():
            return [*self.model.metrics, *self._metrics]

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def build(self, input_shape: Any) -> None:
        if not self.model.built:
            self.model.build(input_shape)

    def _maybe_build(self, call_spec: Any) -> None:
        """The wrapped model builds itself when it is called, also if it has no `build`."""

    def summary(self, *arguments: Any, **options: Any) -> None:
        self.model.summary(*arguments, **options)

    def export(self, *arguments: Any, **options: Any) -> None:
        self.model.export(*arguments, **options)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        if not _overrides(self.model, "compute_loss"):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        with self._compiled_model():
            return self.model._compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self._models_or_default("compute_metrics", x, y, y_pred, sample_weight=sample_weight)

    def get_metrics_result(self) -> Any:
        return self._models_or_default("get_metrics_result")

    def reset_metrics(self) -> None:
        self._models_or_default("reset_metrics")

    def test_step(self, data: Any) -> Any:
        return self._models_or_default("test_step", data)

    def predict_step(self, data: Any) -> Any:
        return self._models_or_default("predict_step", data)

    def _models_or_default(self, method: str, *arguments: Any, **options: Any) -> Any:
        if not _overrides(self.model, method):
            return getattr(keras.Model, method)(self, *arguments, **options)
        with self._compiled_model():
            return getattr(self.model, method)(*arguments, **options)

    def _compiled_model(self) -> Any:
        """Inside, the wrapped model's own methods find the losses and metrics that the wrapper was compiled with."""
        return self._lending({name: vars(self)[name] for name in _COMPILED if name in vars(self)})

    @contextmanager
    def _lending(self, attributes: Mapping[str, Any]) -> Iterator[None]:
        """Give the wrapped model attributes for a while. Replicas take turns, so the loans are returned by count."""
        owned = vars(self.model)
        self._loans.append((attributes.keys() - owned.keys(), {key: owned[key] for key in attributes if key in owned}))
        owned.update(attributes)
        try:
            yield
        finally:
            added, replaced = self._loans.pop()
            owned.update(replaced)
            for key in added:
                del owned[key]

    # Training.

    def compile(
        self,
        optimizer: KerasKfac | None = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = False,
        auto_scale_loss: bool = True,
    ) -> None:
        """As in Keras. The optimiser starts afresh, unless `optimizer` is this model's present one."""
        if optimizer is not None and not (isinstance(optimizer, KerasKfac) and optimizer.can_serve(self)):
            raise InputError("KfacModel brings its own optimiser. Call compile(loss=..., metrics=...).")
        watched = WatchedLosses(loss)
        options = (loss_weights, metrics, weighted_metrics, run_eagerly, steps_per_execution, jit_compile)
        with self.distribute_strategy.scope():
            optimizer = optimizer or KerasKfac(**self._settings)
            super().compile(optimizer, watched.copies, *options, auto_scale_loss=False)
            self._compile_config.config.update(loss=loss, auto_scale_loss=auto_scale_loss)
            self.__dict__.update({_STATE: optimizer}, loss=watched.as_given, _losses_given=watched)
            self.__dict__["_results"] = Compiled(self.get_metrics_result)
            half = any(layer.compute_dtype == "float16" for layer in self._flatten_layers())
            optimizer.bind(self._objective, self, scales_loss=auto_scale_loss and half)

    def make_train_function(self, force: bool = False) -> None:
        """Keras would trace the whole step, but K-FAC's has a part on the host."""
        if self.run_eagerly:
            raise InputError(
                "K-FAC finds the layers in a traced graph, so it cannot train with run_eagerly=True. Leave that out, "
                "keep what changes in variables, and wrap other Python code in tf.py_function."
            )
        if self.train_function is not None and not force:
            return
        self.optimizer.follow_freezing()

        def train(iterator: Any) -> dict[str, Any]:
            if self._taken_ahead[0] is not iterator or not self._taken_ahead[1]:
                data = list(itertools.islice(iterator, self.steps_per_execution * self._executions))
                if not data:
                    raise StopIteration
                has_own_step = _overrides(self, "train_step", KfacModel)
                logs = [self.train_step(each) for each in data][-1] if has_own_step else self._train_steps(data)
                self.__dict__["_taken_ahead"] = iterator, [logs] * math.ceil(len(data) / self.steps_per_execution)
            return self._taken_ahead[1].pop()

        self.train_function = train

    def fit(self, *arguments: Any, **options: Any) -> Any:
        """As in Keras. Where no callback looks at single batches, several gradient steps share a call."""
        given = inspect.signature(super().fit).bind(*arguments, **options).arguments
        callbacks = keras.tree.flatten(given.get("callbacks") or [])
        is_watched = any(
            _overrides(each, hook, keras.callbacks.Callback) for each in callbacks for hook in _BATCH_HOOKS
        )
        has_own_step = _overrides(self, "train_step", KfacModel)
        # With `steps_per_epoch`, the data do not end where the epoch does.
        if not (is_watched or has_own_step or given.get("steps_per_epoch") or self.steps_per_execution > 1):
            self._executions = _STEPS_TOGETHER
        try:
            return super().fit(*arguments, **options)
        finally:
            self.__dict__.update(_executions=1, _taken_ahead=(None, []))

    def train_step(self, data: Any) -> dict[str, Any]:
        """Take one step. Unlike Keras's, it is called from Python, with all replicas' data."""
        return self._train_steps([data])

    def _train_steps(self, data: list[Any]) -> dict[str, Any]:
        """Return the logs after the last."""
        batches = [self._whole_or_spread(keras.utils.unpack_x_y_sample_weight(each)) for each in data]
        if not self.model.built:
            self(batches[0][0][0])
        reports = self.optimizer.step_many([(*batch, size) for batch, size in batches])
        for report, (_, size) in zip(reports, batches, strict=True):
            if report.skipped:  # which took back the metrics too, and TerminateOnNaN reads them
                self._loss_tracker.update_state(report.loss, sample_weight=size)
        results = self._results()  # of all pieces and replicas
        return {name: results.get(name, value) for name, value in reports[-1].aux.items()}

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

    def _objective(self, x: Any, y: Any, weights: Any, whole: tf.Tensor) -> Any:
        """Run one piece of a batch of `whole` examples."""
        with tf.variable_creator_scope(_at_once):
            loss, predictions, implied, logs = self._run(x, y, weights, whole)
        return loss, implied if self._distribution is None else self._distribution(y, predictions), logs

    @tf.autograph.experimental.do_not_convert  # as in Keras's own step, and it would take a second
    def _run(self, x: Any, y: Any, weights: Any, whole: tf.Tensor) -> Any:
        size, replicas = count_examples(x), self.distribute_strategy.num_replicas_in_sync
        with _momentum_at_most(self._batch_norm_momentum, self._flatten_layers()):
            predictions = self(x, training=True)
        with self._losses_given.noting(whole / (size * replicas)) as terms:
            # Keras divides by the replicas, whose gradients it adds. The optimiser takes their mean.
            loss = replicas * self._compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights, training=True)
        self._loss_tracker.update_state(loss, sample_weight=tf.where(whole < replicas, whole / replicas, float(size)))
        logs = self.compute_metrics(x, y, predictions, sample_weight=weights)
        loss = tf.reduce_sum(loss)
        implied = None if self._distribution else self._losses_given.distributions(terms, loss, size)
        return loss, predictions, implied, logs

    # Saving.

    def get_config(self) -> dict[str, Any]:
        own = {
            "model": self.model,
            "distribution": self._distribution,
            "batch_norm_momentum": self._batch_norm_momentum,
        }
        return serialized({**own, "name": self.name, **self._settings})

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        self.compile(**deserialized(config))

    def save(self, filepath: Any, *arguments: Any, **options: Any) -> None:
        """Save the wrapped model, which then loads without this package. `load_weights` finds the optimiser's state."""
        with self._with_state():
            self.model.save(filepath, *arguments, **options)

    def save_weights(self, filepath: Any, overwrite: bool = True, max_shard_size: Any = None) -> None:
        """Save the wrapped model's weights, and with them the optimiser's state."""
        with self._with_state(math.inf if max_shard_size is None else int(max_shard_size * 2**30)):
            self.model.save_weights(filepath, overwrite, max_shard_size)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **options: Any) -> None:
        """Load the wrapped model's weights, and the optimiser's state if the file has it."""
        shell = keras.Model()  # earlier files may have the model as the one layer of another
        shell.model, shell.built = self.model, self.built
        errors = []
        for load in (self._load_into_model, super().load_weights, shell.load_weights):
            try:
                load(filepath, skip_mismatch, **options)
                return
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _load_into_model(self, filepath: Any, skip_mismatch: bool, **options: Any) -> None:
        with self._with_state():
            self.model.load_weights(filepath, skip_mismatch, **options)
        if self.compiled and h5py.is_hdf5(filepath):
            with h5py.File(filepath) as file:
                if isinstance(state := file.get("kfac"), h5py.Dataset):  # where earlier files have it
                    held = zip(("iterations", "learning_rate"), state.attrs["held"], strict=False)
                    self.optimizer.restore(bytes(state[()]), **dict(held))

    @contextmanager
    def _with_state(self, piece_bytes: float = math.inf) -> Iterator[None]:
        """Inside, Keras saves and loads the optimiser as a part of the wrapped model."""
        if self.compiled:
            self.optimizer.piece_bytes = piece_bytes
        with self._lending({_STATE: self.optimizer} if self.compiled else {}):
            yield


def _at_once(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Keras makes its metrics in the first trace. They need values by then, for a step that is taken back."""
    with tf.init_scope():
        return create(**options)


def _overrides(owner: Any, method: str, base: type = keras.Model) -> bool:
    return hasattr(owner, method) and getattr(getattr(owner, method), "__func__", None) is not getattr(base, method)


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
