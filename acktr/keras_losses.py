"""The curvature of Keras's losses.

Keras weighs each value of a loss by its reduction, mask, sample weight and loss weight. All of that is the
derivative of the total by the value, which is taken from the graph and so cannot disagree with the gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import losses

from acktr import kfac

_TINY = 1e-7  # Keras keeps probabilities this far from 0 and 1


@dataclass(frozen=True)
class Term:
    """One call of a loss, with its values before they are weighed."""

    loss: losses.Loss
    targets: tf.Tensor
    predictions: tf.Tensor
    values: tf.Tensor

    def option(self, name: str, default: Any = None) -> Any:
        return self.loss.get_config().get(name, default)

    def per_output(self, weights: tf.Tensor, axis: int = -1) -> tf.Tensor:
        """Share each value's weight among the outputs whose mean it is."""
        shape = self.predictions.shape
        if weights.shape.rank == shape.rank and weights.shape.is_compatible_with(shape):
            return weights
        if weights.shape.rank == shape.rank:  # Keras gave the predictions a last axis of 1
            return tf.reshape(weights, tf.shape(self.predictions))
        return tf.expand_dims(weights, axis) / tf.cast(tf.shape(self.predictions)[axis], weights.dtype)


class WatchedLosses:
    """Copies of the losses given to `compile`, which note their calls while a training step is traced."""

    def __init__(self, given: Any) -> None:
        self._unknown: list[Any] = []
        self._terms: list[Term] | None = None
        self._pieces: Any = 1.0
        self.copies = keras.tree.map_structure(self._watched, given)
        # For a model that calls `self.loss`: a function must stay one, since it does not reduce its values.
        self.as_given = keras.tree.map_structure(
            lambda loss, copy: copy if isinstance(loss, losses.Loss) else loss, given, self.copies
        )

    @contextmanager
    def noting(self, pieces: tf.Tensor) -> Iterator[list[Term]]:
        """Collect the terms. A summed loss is multiplied by `pieces`, as the optimiser takes the pieces' mean."""
        self._terms, self._pieces = [], pieces
        try:
            yield self._terms
        finally:
            self._terms = None

    def distributions(self, terms: list[Term], total: tf.Tensor, examples: int) -> list[kfac.Distribution]:
        if self._unknown or not terms:
            what = f"the loss {self._unknown[0]!r}" if self._unknown else "a model that computes no compiled loss"
            raise ValueError(f"The curvature of {what} is not known. Pass distribution= to KfacModel.")
        slopes = tf.gradients(total, [term.values for term in terms], unconnected_gradients="zero")
        weights = [examples * tf.abs(tf.ensure_shape(s, t.values.shape)) for s, t in zip(slopes, terms, strict=True)]
        return [_rule_for(term.loss)(term, tf.stop_gradient(w)) for term, w in zip(terms, weights, strict=True)]

    def _watched(self, given: Any) -> Any:
        if given is None:
            return None
        loss: Any = losses.get(given)
        if (name := getattr(loss, "__name__", "")) in _FUNCTIONS and loss is getattr(losses, name):
            loss = _FUNCTIONS[name]()
        if not any(isinstance(loss, kind) for kind in _RULES):
            self._unknown.append(given)
            return given
        watched: Any = object.__new__(type(loss))  # copy.copy would save and load it, which needs a registered class
        vars(watched).update(vars(loss))

        def call(targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
            values = loss.call(targets, predictions)
            if self._terms is None:
                return values
            self._terms.append(Term(loss, targets, predictions, values))
            if loss.reduction not in ("sum", "none", None):
                return values
            return values * tf.cast(self._pieces, values.dtype)

        watched.call = call
        return watched


def _logits(term: Term, from_probabilities: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    if term.option("from_logits"):
        return term.predictions
    logits = getattr(term.predictions, "_keras_logits", None)
    return from_probabilities(tf.clip_by_value(term.predictions, _TINY, 1 - _TINY)) if logits is None else logits


def _categorical(term: Term, weights: tf.Tensor) -> kfac.Distribution:
    axis, logits, targets = term.option("axis", -1), _logits(term, tf.math.log), term.targets
    logits = keras.ops.moveaxis(logits, axis, -1)
    if not isinstance(term.loss, losses.SparseCategoricalCrossentropy):
        targets = keras.ops.moveaxis(targets, axis, -1)
    weights *= tf.cast(tf.reduce_mean(term.option("alpha", 1.0)), weights.dtype)
    return kfac.Categorical(logits, weight=tf.reshape(weights, tf.shape(logits[..., :1])), targets=targets)


def _bernoulli(term: Term, weights: tf.Tensor) -> kfac.Distribution:
    logits = _logits(term, lambda p: tf.math.log(p / (1 - p)))
    return kfac.Bernoulli(logits, weight=term.per_output(weights, term.option("axis", -1)), targets=term.targets)


def _normal(curvature: Callable[[Term, tf.Tensor], Any]) -> Callable[[Term, tf.Tensor], kfac.Distribution]:
    """For the mean of a function of each output, given its curvature at each absolute error."""

    def rule(term: Term, weights: tf.Tensor) -> kfac.Distribution:
        targets = term.targets
        if targets.shape.rank != term.predictions.shape.rank:
            targets = tf.reshape(targets, tf.shape(term.predictions))
        errors = tf.maximum(tf.abs(term.predictions - targets), _TINY)
        weight = tf.stop_gradient(term.per_output(weights) * curvature(term, errors))
        return kfac.Normal(term.predictions, weight=weight, targets=targets)

    return rule


def _cosine(term: Term, weights: tf.Tensor) -> kfac.Distribution:
    """−cos is half the squared distance of two unit vectors, less 1."""
    axis = term.option("axis", -1)
    unit, targets = (tf.math.l2_normalize(tensor, axis) for tensor in (term.predictions, term.targets))
    return kfac.Normal(unit, weight=tf.expand_dims(weights, axis), targets=targets)


# A loss that turns linear has no curvature there. It gets that of the parabola that touches it: slope ÷ error.
_RULES: dict[type, Callable[[Term, tf.Tensor], kfac.Distribution]] = {
    losses.CategoricalCrossentropy: _categorical,
    losses.SparseCategoricalCrossentropy: _categorical,
    losses.CategoricalFocalCrossentropy: _categorical,
    losses.KLDivergence: _categorical,
    losses.BinaryCrossentropy: _bernoulli,
    losses.BinaryFocalCrossentropy: _bernoulli,
    losses.CosineSimilarity: _cosine,
    losses.MeanSquaredError: _normal(lambda term, errors: 2.0),
    losses.Huber: _normal(lambda term, errors: tf.minimum(term.option("delta") / errors, 1)),
    losses.LogCosh: _normal(lambda term, errors: tf.tanh(errors) / errors),
    losses.MeanAbsoluteError: _normal(lambda term, errors: 1 / tf.maximum(errors, tf.reduce_mean(errors))),
    losses.MeanSquaredLogarithmicError: _normal(lambda term, _: 2 / (1 + tf.maximum(term.predictions, 0)) ** 2),
    losses.Poisson: _normal(lambda term, _: 1 / tf.maximum(term.predictions, _TINY)),
    losses.SquaredHinge: _normal(lambda term, errors: 2.0),
    losses.Hinge: _normal(lambda term, errors: 1.0),
}
_FUNCTIONS = {kind().name: kind for kind in _RULES} | {"huber": losses.Huber}


def _rule_for(loss: losses.Loss) -> Callable[[Term, tf.Tensor], kfac.Distribution]:
    return next(rule for kind, rule in _RULES.items() if isinstance(loss, kind))
