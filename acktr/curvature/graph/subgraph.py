"""The part of a traced graph that some outputs depend on."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, backing, handle_in

RELAY_OPS = frozenset({"Identity", "ReadVariableOp", "Enter"})
GRADIENT_STOPS = frozenset(
    {"StopGradient", "Shape", "ShapeN", "VariableShape", "Size", "Rank", "ZerosLike", "OnesLike", "ArgMax", "ArgMin"}
)


class SubGraph:
    """The given tensors, and every op and tensor reached backwards from them along data edges.

    Control edges and the bodies of functions and loops are not entered. With `differentiable=True` the
    walk also ends at ops that pass no gradient, such as `tf.stop_gradient`.
    """

    def __init__(self, outputs: Iterable[tf.Tensor], *, differentiable: bool = False) -> None:
        pending = list(outputs)
        if not pending or not all(tf.is_symbolic_tensor(tensor) for tensor in pending):
            raise ValueError("A SubGraph needs tensors of a traced graph. Build it inside a tf.function.")
        self.graph: tf.Graph = pending[0].graph
        self._tensors: set[Any] = set()
        self._ops: set[tf.Operation] = set()
        while pending:
            tensor = pending.pop()
            self._tensors.add(tensor.ref())
            op = tensor.op
            if op not in self._ops and not (differentiable and op.type in GRADIENT_STOPS):
                self._ops.add(op)
                pending.extend(op.inputs)
        self._order = {op: index for index, op in enumerate(self.graph.get_operations())}

    def is_member(self, node: tf.Tensor | tf.Operation) -> bool:
        return node in self._ops if isinstance(node, tf.Operation) else node.ref() in self._tensors

    def filter_list(self, nodes: Iterable[Any]) -> list[Any]:
        """Return the members among `nodes`, in order."""
        return [node for node in nodes if self.is_member(node)]

    def position(self, op: tf.Operation) -> int:
        """Return the op's place in the order of creation, which is taken as the order of time."""
        return self._order[op]

    def consumers(self, tensor: tf.Tensor) -> list[tf.Operation]:
        """Return the distinct member ops that read the tensor, in order of creation."""
        return sorted(set(self.filter_list(tensor.consumers())), key=self.position)

    def variable_consumers(self, variable: Variable) -> list[tf.Operation]:
        """Return the member ops that consume the variable, looking through identities and reads."""
        found = set()
        pending = [handle_in(self.graph, backing(variable))]
        while pending:
            for op in self.consumers(pending.pop()):
                if op.type in RELAY_OPS:
                    pending.extend(op.outputs)
                else:
                    found.add(op)
        return sorted(found, key=self.position)

    def variable_uses(self, variable: Variable) -> int:
        """Return the number of distinct member ops that consume the variable."""
        return len(self.variable_consumers(variable))
