"""The models of the recorded steps in tests/reference-steps, as float64 Keras models."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr import kfac

FOLDER = Path(__file__).parent.parent / "tests" / "reference-steps"
# Every step refreshes the eigenbases from that step's statistics.
IMMEDIATE: dict[str, Any] = {"cold_steps": 0, "refresh_period": 1, "async_refresh": False}


class ScaleShift(keras.layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")
        self.shift = self.add_weight(shape=shape[-1:], initializer="zeros", name="shift")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.scale * inputs + self.shift


class UnrolledDense(keras.layers.Layer):
    """h = activation([xₜ, h] W + b) from h = 0. The output is the last h."""

    def __init__(self, units: int, activation: str) -> None:
        super().__init__(dtype="float64")
        self.dense = keras.layers.Dense(units, activation, dtype="float64")

    def build(self, shape: tuple[int, ...]) -> None:
        self.dense.build((None, shape[-1] + self.dense.units))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        state = tf.zeros([tf.shape(inputs)[0], self.dense.units], inputs.dtype)
        for step in tf.unstack(inputs, axis=1):
            state = self.dense(tf.concat([step, state], 1))
        return state


def load_case(name: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{name}.json").read_text())


def build_model(case: dict[str, Any]) -> keras.Model:
    layers = [keras.Input(case["input_shape"], dtype="float64")]
    for description in case["model"]:
        options = {key: value for key, value in description.items() if key not in ("type", "steps")}
        if description["type"] == "unrolled_dense":
            layers.append(UnrolledDense(**options))
        elif description["type"] == "scale_shift":
            layers += [ScaleShift(dtype="float64"), keras.layers.Activation(**options, dtype="float64")]
        else:
            kinds = {"dense": keras.layers.Dense, "conv2d": keras.layers.Conv2D, "flatten": keras.layers.Flatten}
            layers.append(kinds[description["type"]](**options, dtype="float64"))
    model = keras.Sequential(layers)
    model.set_weights([np.array(array) for array in case["weights"]])
    return model


def build_objective(case: dict[str, Any], model: keras.Model) -> Callable[..., Any]:
    def objective(x: tf.Tensor, y: tf.Tensor) -> Any:
        outputs = model(x)
        if case["loss"] == "mean_half_squared_error":
            return tf.reduce_mean(tf.reduce_sum((outputs - y) ** 2, 1)) / 2, kfac.Normal(outputs, targets=y)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs))
        return loss, kfac.Categorical(outputs, targets=y)

    return objective


def build_optimizer(case: dict[str, Any], **overrides: Any) -> tuple[keras.Model, kfac.KfacOptimizer]:
    settings = dict(case["settings"])
    approximations = settings.pop("approximation") or {}
    settings["approximations"] = {kind.replace("unrolled", "repeated"): a for kind, a in approximations.items()}
    settings["adapt_damping"] = settings["adapt_damping"] and kfac.DampingAdaptation(**settings["adapt_damping"])
    model = build_model(case)
    keywords = {**settings, **IMMEDIATE, "strict": True, **overrides}
    return model, kfac.KfacOptimizer(build_objective(case, model), model.trainable_variables, **keywords)


def batches(case: dict[str, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(np.array(batch["x"]), np.array(batch["y"])) for batch in case["batches"]]
