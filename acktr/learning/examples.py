"""What an objective takes, in the shapes that the optimiser runs. Padding has weight 0, and weights keep their mean."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Examples(NamedTuple):
    """The arrays start [N], or [N, T] for a recurrent network. A tuple, so that TensorFlow can take it whole."""

    inputs: list[Any]
    weights: Any  # of mean 1, and 0 on invalid steps
    actions: dict[str, Any] | None = None
    masks: Any = None
    advantages: Any = None
    returns: Any = None
    log_probs: Any = None  # with which the actions were taken, if that was by an older policy
    starts: Any = None  # where the recurrent state is cleared before the step
    state: Any = None  # [N, ...]: the recurrent state before each sequence
    maps: Any = None  # the convolutions' outputs, if they are known

    def map(self, function: Callable[[Any], Any]) -> "Examples":
        return tf.nest.map_structure(lambda array: None if array is None else function(array), self)


def padded_to_common_size(examples: Examples) -> Examples:
    """Pad by at most a quarter, so that batches of changing length need few traces."""
    size = len(examples.weights)
    unit = 1 << max(size.bit_length() - 3, 0)
    return _padded(examples, -(-size // unit) * unit)


def as_sequences(examples: Examples, ended: np.ndarray, states: np.ndarray, longest: int) -> Examples:
    """Cut [T·N, ...] arrays into equally long [sequences, steps, ...]. `ended` and `states` start [T, N]."""
    length, size = ended.shape
    pieces = -(-length // longest)
    steps = -(-length // pieces)

    def cut(array: np.ndarray) -> np.ndarray:
        rest = array.shape[1:]
        return array.reshape(pieces, steps, size, *rest).swapaxes(1, 2).reshape(pieces * size, steps, *rest)

    examples = examples._replace(starts=np.concatenate([np.zeros_like(ended[:1]), ended[:-1]]).ravel())
    sequences = _padded(examples, pieces * steps * size).map(cut)
    return sequences._replace(state=states[::steps].reshape(-1, states.shape[-1]))


def _padded(examples: Examples, size: int) -> Examples:
    old = len(examples.weights)
    if size == old:
        return examples
    padded = examples.map(lambda a: np.concatenate([a, np.zeros((size - old, *a.shape[1:]), a.dtype)]))
    return padded._replace(weights=padded.weights * (size / old))
