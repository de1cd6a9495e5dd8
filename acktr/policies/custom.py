"""Making the user's own Keras models, one for each network, from the agent's seed."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from acktr.errors import InputError


def custom_models(network: Any, count: int) -> list[Any]:
    """Return `count` models with weights of their own, from a model, a function that makes one, or a list."""
    if isinstance(network, list):
        return network
    if not isinstance(network, keras.Layer):
        return [network() if callable(network) else network for _ in range(count)]
    try:
        clone: Callable[[Any], Any] = lambda layer: type(layer).from_config(layer.get_config())  # noqa: E731
        clone = keras.models.clone_model if isinstance(network, keras.Model) else clone
        return [network, *(clone(network) for _ in range(count - 1))]
    except (ValueError, TypeError, NotImplementedError):
        raise InputError(
            "The critic needs its own copy of the network, and Keras cannot copy this one. "
            "Pass a function that makes it, or shared_trunk=True."
        ) from None


def copy_frozen(model: Any, clone: Any) -> None:
    """Give a built clone what no step would teach it: frozen weights, and statistics such as batch normalisation's."""
    for original, copy in zip(model.weights, clone.weights, strict=True):
        if not original.trainable:
            copy.assign(original)
            copy.trainable = False


@contextmanager
def reading_variables(model: Any) -> Iterator[None]:
    """Have each Normalization layer read its variables. It uses a copy, which is stale once they have been assigned."""
    layers = [each for each in model._flatten_layers() if isinstance(each, keras.layers.Normalization) and each.built]
    copies = [(layer, layer.mean, layer.variance) for layer in layers]
    try:
        for layer in layers:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in copies:  # the new ones may belong to a graph
            layer.mean, layer.variance = mean, variance


@contextmanager
def seeded_initializers(rng: np.random.Generator) -> Iterator[None]:
    """Keras seeds its initialisers from Python's global generator. Borrow that, and put it back as it was."""
    state = random.getstate()
    random.seed(int(rng.integers(2**63)))
    try:
        yield
    finally:
        random.setstate(state)
