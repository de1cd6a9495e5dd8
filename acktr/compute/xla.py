"""Which graphs XLA is given unasked: those that it runs faster, and with the same result up to rounding.

On a CPU that is dense layers alone, since its convolutions there are several times slower than TensorFlow's. Anywhere,
it would ignore assertions, clamp a wrong index and draw other random numbers, so ops for those are not listed.
"""

from collections.abc import Sequence
from typing import Any

_DENSE_OPS = """
    Abs AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp BiasAdd BiasAddGrad
    BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const DivNoNan DynamicStitch Elu EluGrad Equal Erf Erfc
    Exp ExpandDims Expm1 Fill FloorDiv FloorMod Greater GreaterEqual Identity IdentityN If IsFinite IsInf IsNan L2Loss
    LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean
    Min Minimum Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad PartitionedCall Placeholder Pow Prod Range Rank
    ReadVariableOp RealDiv Reciprocal Relu ReluGrad Reshape Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Shape ShapeN
    Sigmoid SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad
    SparseSoftmaxCrossEntropyWithLogits Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
    StatefulPartitionedCall StatelessIf StopGradient StridedSlice StridedSliceGrad Sub Sum Tanh TanhGrad Tile Transpose
    Unpack ZerosLike EnsureShape Atanh
"""
_ACCELERATOR_OPS = """
    AvgPool AvgPoolGrad BatchMatMulV2 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Einsum MaxPool MaxPoolGrad
"""


def device_for(functions: Sequence[Any]) -> str | None:
    """Return the one device of the concrete functions' variables if they suit XLA there, and otherwise None."""
    devices = {variable.device for function in functions for variable in function.variables}
    if len(devices) != 1:
        return None
    (device,) = devices
    suited = set((_DENSE_OPS if "CPU" in device else _DENSE_OPS + _ACCELERATOR_OPS).split())
    return device if all(op_types(function) <= suited for function in functions) else None


def op_types(function: Any) -> set[str]:
    """Return those of a concrete function's graph, and of the functions that it calls."""
    graph = function.graph.as_graph_def()
    nested = {each.signature.name: each.node_def for each in graph.library.function}
    return {node.op for nodes in (graph.node, *nested.values()) for node in nodes} - nested.keys()
