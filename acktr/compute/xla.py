"""Which graphs XLA is given unasked: those that it runs faster, and with the same result up to rounding.

On a CPU that is dense layers alone, since its convolutions there are several times slower than TensorFlow's. Anywhere,
it would ignore assertions, clamp a wrong index and draw other random numbers, so ops for those are not listed.
"""

from collections.abc import Callable, Sequence, Set
from typing import Any

import tensorflow as tf

from acktr.compute.compiled import Compiled
from acktr.compute.variables import is_host

# Compiling takes seconds, and saves under a millisecond a gradient step. These are counts, so that a seed repeats.
_REPAID_AFTER = 5000  # gradient steps
_TRIAL = 1000  # the same, where the plan has that many. Many a run with a long plan is stopped at once

_DENSE_OPS = """
    Abs AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp Atanh BiasAdd BiasAddGrad
    BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const DivNoNan DynamicStitch Elu EluGrad EnsureShape
    Equal Erf Erfc Exp ExpandDims Expm1 Fill Floor FloorDiv FloorMod Greater GreaterEqual Identity IdentityN If IsFinite
    IsInf IsNan L2Loss LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr
    MatMul Max Maximum Mean Min Minimum Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad PartitionedCall
    Placeholder Pow Prod Range Rank ReadVariableOp RealDiv Reciprocal Relu ReluGrad Reshape Rsqrt RsqrtGrad Select
    SelectV2 Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits
    Softplus SoftplusGrad SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference
    Squeeze StatefulPartitionedCall StatelessIf StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile
    Transpose Unpack ZerosLike
"""
_ACCELERATOR_OPS = """
    AvgPool AvgPoolGrad BatchMatMulV2 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Einsum MaxPool MaxPoolGrad
"""


class Accelerated:
    """A `Compiled` function that changes to XLA once a run is long enough, if its graph suits that.

    `parts` takes the function's arguments, and returns the concrete functions to judge. By default that is all of it.
    `safe_ops` are further ops to allow, since the function gives them no wrong index.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parts: Callable[..., Sequence[Any]] | None = None,
        safe_ops: Set[str] = frozenset(),
    ) -> None:
        self._function, self._parts, self._safe_ops = function, parts, safe_ops
        self._plain, self._compiled = Compiled(function), Compiled(self._trace)
        self._suits = True  # until it is found not to

    def __call__(self, steps: int, planned: float, *arguments: Any) -> Any:
        """`steps` are the gradient steps taken so far, and `planned` those of the whole run, if known."""
        is_long = steps >= (_TRIAL if planned >= _REPAID_AFTER else _REPAID_AFTER)
        if is_long and self._suits and not tf.config.functions_run_eagerly():
            try:
                return self._compiled(*arguments)
            except (_UnsuitedError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                self._suits = False  # XLA refuses, say, a shape that depends on the data. Nothing has run yet
        return self._plain(*arguments)

    def _trace(self, *arguments: Any) -> Any:
        function: Any = self._function
        if self._parts is None:
            function = tf.function(function, autograph=False).get_concrete_function(*arguments)
        with tf.device(_device_for(self._parts(*arguments) if self._parts else [function], self._safe_ops)):
            return tf.function(lambda *given: function(*given), autograph=False, jit_compile=True)(*arguments)


class _UnsuitedError(Exception):
    pass


def _device_for(functions: Sequence[Any], safe_ops: Set[str]) -> str:
    """Return the one device of the functions' variables."""
    device, *others = {variable.device for function in functions for variable in function.variables}
    suited = set((_DENSE_OPS if is_host(device) else _DENSE_OPS + _ACCELERATOR_OPS).split())
    if others or not all(_op_types(function) <= suited | safe_ops for function in functions):
        raise _UnsuitedError
    return device


def _op_types(function: Any) -> set[str]:
    """Return those of a concrete function's graph, and of the functions that it calls."""
    graph = function.graph.as_graph_def()
    nested = {each.signature.name: each.node_def for each in graph.library.function}
    return {node.op for nodes in (graph.node, *nested.values()) for node in nodes} - nested.keys()
