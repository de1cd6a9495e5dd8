"""`KfacModel.optimizer`: K-FAC behind the attributes of a Keras optimiser."""

import dataclasses
import io
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.compute.compiled import Compiled
from acktr.compute.state import prefixed, section
from acktr.errors import InputError

_EMA = ("use_ema", "ema_momentum", "ema_overwrite_frequency")
_KERAS = (*_EMA, "loss_scale_factor")  # read once, at the first step
_SETTINGS = {field.name for field in dataclasses.fields(kfac.KfacSettings)}
_FIRST_SCALE, _GROWTH_STEPS = 2.0**15, 2000  # those of Keras's LossScaleOptimizer


@keras.saving.register_keras_serializable("acktr")
class KerasKfac(keras.optimizers.Optimizer):
    """Holds the learning rate, weight decay, moving averages and loss scale, and steps a `KfacOptimizer` with them."""

    _problem: Any = None  # returns the objective and the model, once there is one
    _counted: int | None = None  # inside `step_many`, the steps of K-FAC that `iterations` has counted
    piece_bytes = math.inf  # the largest array in which the state may be saved

    def __init__(self, name: str = "kfac", **keywords: Any) -> None:
        own = {key: keywords.pop(key) for key in _EMA if key in keywords}
        keywords = {
            key: x for key, x in keywords.items() if x is not None or key not in ("weight_decay", *kfac.INSTEAD)
        }
        settings = kfac.KfacSettings.from_keywords(keywords)
        kfac.LayerCollection(settings.approximations)  # refuses a wrong name
        own |= {"weight_decay": settings.weight_decay, "loss_scale_factor": settings.loss_scale_factor}
        super().__init__(_as_keras_rate(settings.learning_rate), name=name, **own)
        # Kept out of Keras's tracking, which would wrap them.
        self.__dict__.update(
            _keywords=keywords, settings=settings, kfac=None, _scaling={}, _count=Compiled(self._advance)
        )

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS and "settings" in vars(self):
            return getattr(self.settings, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse what would have no effect."""
        if "settings" in vars(self):
            if name in kfac.INSTEAD and value is not None:
                raise InputError(f"K-FAC has no {name}. {kfac.INSTEAD[name]}")
            if name == "learning_rate" and self.settings.solves_step:
                raise InputError("The qmodel momentum types take no learning rate. Give KfacModel a qmodel_rescale.")
            if name in _KERAS:
                fixed = self.built or self.kfac is not None
            else:
                fixed = name in _SETTINGS - {"learning_rate", "weight_decay"}
            if fixed:
                raise InputError(f"The optimiser's {name} cannot be set now. Give KfacModel {name}= instead.")
        super().__setattr__(name, value)

    def can_serve(self, model: keras.Model) -> bool:
        return self._problem is None or self._problem()[1] is model

    def __reduce__(self) -> Any:
        raise TypeError("K-FAC's state belongs to its model. Copy or pickle the whole KfacModel.")

    def bind(self, objective: Callable[..., Any], model: keras.Model, *, scales_loss: bool) -> None:
        """Serve a newly compiled model. What was learnt of the same variables is kept."""
        if scales_loss and not self._scaling:
            self._scaling["scale"] = self.add_variable((), keras.initializers.Constant(_FIRST_SCALE), "float32")
            self._scaling["steps"] = self.add_variable((), dtype="int32")
        self.__dict__["_problem"] = lambda: (objective, model)  # Keras would save a model that it found here
        self.follow_freezing()
        if self.kfac is not None:
            state = self._stop().get_state()
            self._start().set_state(state)

    def follow_freezing(self) -> None:
        """Start afresh if other variables are trainable than at the last step or load."""
        if self.kfac and list(map(id, self.kfac.variables)) != list(map(id, self._problem()[1].trainable_variables)):
            self._stop()

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        with self._distribution_strategy.scope():
            super().build(variables)
            for average, variable in zip(self._averages(), variables, strict=False):
                average.assign(variable)

    def step(self, *batch: Any) -> kfac.StepReport:
        report = self._started().step(*batch, weight_decay=self._decays())
        if not report.skipped:
            self._count()
        if self._scaling:
            self._adapt_scale(report.skipped)
        return report

    def step_many(self, batches: Sequence[tuple[Any, ...]]) -> list[kfac.StepReport]:
        if len(batches) == 1 or self.use_ema or self._scaling:  # which follow each step, on the host
            return [self.step(*batch) for batch in batches]
        optimizer = self._started()
        self._counted = optimizer.steps
        try:
            return optimizer.step_many(batches, weight_decay=self._decays())
        finally:
            self._iterations.assign_add(optimizer.steps - self._counted)
            self._counted = None

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise InputError(
            "K-FAC cannot step from gradients alone. Call KfacModel's own train_step or train_on_batch, "
            "or give KfacOptimizer an objective."
        )

    def finalize_variable_values(self, var_list: Any) -> None:
        if self.built:
            with self._distribution_strategy.scope():
                super().finalize_variable_values(self._trainable_variables)

    def get_config(self) -> dict[str, Any]:
        rate = self._learning_rate
        rate = float(rate) if isinstance(rate, keras.Variable) else rate
        now = {"learning_rate": None if self.settings.solves_step else rate, "weight_decay": self.weight_decay}
        return serialized({**self._keywords, **now, **{key: getattr(self, key) for key in (*_KERAS, "name")}})

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))

    def save_own_variables(self, store: Any) -> None:
        if self.kfac is not None:
            buffer = io.BytesIO()
            held = prefixed("keras", {name: variable.numpy() for name, variable in self._held().items()})
            np.savez(buffer, allow_pickle=False, **self.kfac.get_state(), **held)
            data = np.frombuffer(buffer.getbuffer(), np.uint8)
            for index, piece in enumerate(np.array_split(data, int(len(data) // self.piece_bytes) + 1)):
                store[str(index)] = piece

    def load_own_variables(self, store: Any) -> None:
        if pieces := [store[key].tobytes() for key in sorted(set(store.keys()), key=int)]:
            self.restore(b"".join(pieces))

    def restore(self, archive: bytes, **held: Any) -> None:
        """Take the state from an .npz archive. As in Keras, one for other variables is passed over with a warning."""
        with np.load(io.BytesIO(archive), allow_pickle=False) as arrays:
            state = dict(arrays)
        held |= section("keras", state)
        self.follow_freezing()
        optimizer = self.kfac or self._start()
        try:
            if self.use_ema:
                self.build(list(optimizer.variables))
                if sum(name.startswith("average") for name in held) != len(self._averages()):
                    raise ValueError("It lacks the moving averages that use_ema needs.")
            optimizer.set_state(state)
        except ValueError as error:
            warnings.warn(f"The weights were loaded without the optimiser's state. {error}", stacklevel=2)
            return
        for name, variable in self._held().items():
            if name in held:
                variable.assign(np.asarray(held[name], variable.dtype))

    def _held(self) -> dict[str, keras.Variable]:
        held = {"iterations": self._iterations, "learning_rate": self._learning_rate, **self._scaling}
        held |= {f"average{index}": average for index, average in enumerate(self._averages())}
        return {name: variable for name, variable in held.items() if isinstance(variable, keras.Variable)}

    def _averages(self) -> list[keras.Variable]:
        return getattr(self, "_model_variables_moving_average", [])

    def _started(self) -> kfac.KfacOptimizer:
        optimizer = self.kfac or self._start()
        self.build(list(optimizer.variables))
        return optimizer

    def _decays(self) -> list[float] | float:
        decay = float(self.weight_decay or 0)
        return [0.0 if self._is_excluded_from_weight_decay(v) else decay for v in self.kfac.variables] if decay else 0

    def _rate_after(self, steps: int) -> Any:
        if self._counted is None or isinstance(self._learning_rate, keras.Variable):
            return keras.ops.convert_to_numpy(self.learning_rate)
        return keras.ops.convert_to_numpy(self._learning_rate(self._iterations + (steps - self._counted)))

    def _start(self) -> kfac.KfacOptimizer:
        objective, model = self._problem()
        variables = model.trainable_variables
        if any(variable.overwrite_with_gradient for variable in variables):
            raise InputError("K-FAC cannot train a model that is quantised to float8. Use mixed_bfloat16.")
        if self._averages():
            self._check_variables_are_known(variables)
        masks = (getattr(x, "mask_zero", isinstance(x, keras.layers.Masking)) for x in model._flatten_layers())
        settings = {"skip_padding": any(masks), "jit_compile": model.jit_compile, **self._keywords}
        settings["loss_scale_factor"] = self.loss_scale_factor or (
            self._scaling["scale"].value if self._scaling else None
        )
        if not self.settings.solves_step:
            settings["learning_rate"] = self._rate_after
        with model.distribute_strategy.scope():
            self.kfac = kfac.KfacOptimizer(objective, variables, **settings)
        return self.kfac

    def _stop(self) -> kfac.KfacOptimizer:
        stopped, self.__dict__["kfac"] = self.kfac, None
        stopped.close()
        return stopped

    def _advance(self) -> None:
        """What Keras's `apply` does once the weights have moved."""
        if self.use_ema:
            with self._distribution_strategy.scope():
                self._update_model_variables_moving_average(self._trainable_variables)
                if self.ema_overwrite_frequency:
                    self._backend_maybe_overwrite_model_variables(self._trainable_variables)
        self._iterations.assign_add(1)

    def _adapt_scale(self, overflowed: bool) -> None:
        scale, steps = self._scaling["scale"], self._scaling["steps"]
        since = 0 if overflowed else (int(steps) + 1) % _GROWTH_STEPS
        steps.assign(since)
        if not since:
            scale.assign(max(float(scale) / 2, 1.0) if overflowed else float(scale) * 2)


@keras.saving.register_keras_serializable("acktr")
class FunctionSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Shows callbacks a plain function of the steps as what it is: a rate that they can read but not set."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self._function = function

    def __call__(self, step: Any) -> Any:
        return tf.numpy_function(lambda steps: np.float64(self._function(int(steps))), [step], tf.float64)

    def get_config(self) -> dict[str, Any]:
        return serialized({"function": self._function})

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**deserialized(config))


def serialized(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords as a Keras config."""
    plain = {key: dataclasses.asdict(x) if isinstance(x, kfac.DampingAdaptation) else x for key, x in keywords.items()}
    return keras.saving.serialize_keras_object(plain)


def deserialized(config: Mapping[str, Any], custom_objects: Any = None) -> dict[str, Any]:
    keywords = {key: keras.saving.deserialize_keras_object(x, custom_objects) for key, x in config.items()}
    if keywords.get("adapt_damping"):
        keywords["adapt_damping"] = kfac.DampingAdaptation(**keywords["adapt_damping"])
    return keywords


def _as_keras_rate(rate: Any) -> Any:
    if isinstance(rate, numbers.Real):
        return float(rate)
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return rate
    return FunctionSchedule(rate or (lambda _: 1.0))  # the qmodel types have no rate
