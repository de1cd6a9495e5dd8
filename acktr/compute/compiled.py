"""`tf.function` with a cheaper call.

Matching arguments to a trace costs TensorFlow far more than a small network's arithmetic does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.compute.private import call_flat, signature

_PLAIN = (tf.Tensor, np.ndarray, type(None))


class Compiled:
    """Traces once for each structure, shape and dtype of its arguments, as `tf.function` does."""

    def __init__(self, function: Callable[..., Any], *, jit_compile: bool = False) -> None:
        def call(*arguments: Any) -> Any:
            return function(*arguments)

        self._function = tf.function(call, autograph=False, jit_compile=jit_compile)
        self._python_function = self._function if jit_compile else function
        self._traces: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves = tf.nest.flatten(arguments)
        plain = all(isinstance(leaf, _PLAIN) for leaf in leaves)
        if not (plain and tf.executing_eagerly()) or tf.config.functions_run_eagerly():
            return self._function(*arguments)
        leaves = [tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        key = tuple(None if leaf is None else signature(leaf) for leaf in leaves)
        if key not in self._traces or not _same_structure(self._traces[key][0], arguments):
            self._traces[key] = self._trace(tf.nest.map_structure(lambda _: None, arguments), leaves)
        return call_flat(self._traces[key][1], [leaf for leaf in leaves if leaf is not None])

    def _trace(self, skeleton: Any, leaves: list[Any]) -> tuple[Any, Any]:
        def call(*flat: Any) -> Any:
            return self._python_function(*tf.nest.pack_sequence_as(skeleton, flat))

        specs = [None if leaf is None else tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves]
        return skeleton, tf.function(call, autograph=False).get_concrete_function(*specs)


def _same_structure(first: Any, second: Any) -> bool:
    try:
        tf.nest.assert_same_structure(first, second)
    except (TypeError, ValueError):
        return False
    return True
