"""What one gradient step takes. Padding has weight 0, and the weights keep their mean."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Minibatch(NamedTuple):
    """The arrays start [N], or [N, T] for a recurrent network. A tuple, so that TensorFlow can take it whole."""

    inputs: list[Any]  # the encoded observations
    weights: Any = None  # of mean 1, and 0 on invalid steps
    actions: dict[str, Any] | None = None  # as `ActionCodec.encode` gives them
    masks: Any = None
    advantages: Any = None
    returns: Any = None  # the critic's targets
    log_probs: Any = None  # with which the actions were taken, if that was by an older policy
    starts: Any = None  # where the recurrent state is cleared before the step
    state: Any = None  # [N, ...]: the recurrent state before each sequence
    cache: Any = None  # what the policy computed while acting, and need not compute again

    def map(self, function: Callable[[Any], Any]) -> "Minibatch":
        return tf.nest.map_structure(lambda array: None if array is None else function(array), self)

    def padded_to_common_size(self) -> "Minibatch":
        """Pad by at most a quarter, so that batches of changing length need few traces."""
        size = len(self.weights)
        unit = 1 << max(size.bit_length() - 3, 0)
        return self._padded(-(-size // unit) * unit)

    def as_sequences(self, ended: np.ndarray, states: np.ndarray, longest: int) -> "Minibatch":
        """Cut [T·N, ...] arrays into equally long [sequences, steps, ...]. `ended` and `states` start [T, N]."""
        length, size = ended.shape
        pieces = -(-length // longest)
        steps = -(-length // pieces)

        def cut(array: np.ndarray) -> np.ndarray:
            rest = array.shape[1:]
            return array.reshape(pieces, steps, size, *rest).swapaxes(1, 2).reshape(pieces * size, steps, *rest)

        flat = self._replace(starts=np.concatenate([np.zeros_like(ended[:1]), ended[:-1]]).ravel())
        sequences = flat._padded(pieces * steps * size).map(cut)
        return sequences._replace(state=states[::steps].reshape(-1, states.shape[-1]))

    def _padded(self, size: int) -> "Minibatch":
        old = len(self.weights)
        if size == old:
            return self
        padded = self.map(lambda a: np.concatenate([a, np.zeros((size - old, *a.shape[1:]), a.dtype)]))
        return padded._replace(weights=padded.weights * (size / old))
