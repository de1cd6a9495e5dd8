"""The only uses of TensorFlow's and NumPy's private names. pyproject.toml has upper bounds on their versions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.linalg import _umath_linalg


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Call a concrete function on its tensor arguments, flattened, without the public call's slow checks."""
    return function._call_flat(list(tensors), function.captured_inputs)


def signature(tensor: tf.Tensor) -> tuple[int, tuple[int, ...]]:
    """Return an eager tensor's dtype and shape as plain numbers, at a tenth of the public properties' cost."""
    return tensor._datatype_enum(), tensor._shape_tuple()


def variables_in(graph: tf.Graph) -> list[tf.Variable]:
    """Return the variables that the graph being traced has used so far."""
    return list(graph._watched_variables)  # the public `graph.variables` is filled only when tracing ends


def body_of(call: tf.Operation) -> tf.Graph:
    """Return the graph of the nested function that the op calls."""
    return call.graph._get_function(call.get_attr("f").name).graph


def replace_gradient(op: tf.Operation, gradients: Callable[..., Any]) -> None:
    """Have `tf.gradients` use a function for this one op. `tf.custom_gradient` would hide the op's output from it."""
    op._gradient_function = gradients


def is_compiled_by_xla() -> bool:
    """Whether the graph being traced is."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def single_precision_eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A failure gives NaN. NumPy's public solver computes in float64, and SciPy's holds Python's lock meanwhile."""
    with np.errstate(all="ignore"):
        return _umath_linalg.eigh_lo(matrix, signature="f->ff")
