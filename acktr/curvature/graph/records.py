"""Candidate layers in one tower, and the rules that choose among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, key_of, keys_of, size_of
from acktr.curvature.graph.patterns import Matches
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.layers import ADDS, ARITHMETIC, RESHAPES, BroadcastUse, LinearUse

_SCALE_TO_SHIFT_OPS = 4  # the most elementwise ops that a normalisation layer puts between the two


@dataclass(frozen=True, eq=False)
class Record:
    """One reading of some ops as a layer: a kernel, a kernel and a bias, or broadcast variables."""

    kind: str
    variables: tuple[Variable, ...]
    uses: tuple[Any, ...]
    nodes: frozenset[tuple[int, tf.Operation]]  # each variable, with the ops at which this record uses it


def candidate_records(variables: Sequence[Variable], matches: Sequence[Matches], subgraph: SubGraph) -> list[Record]:
    """Return every reading of the matches: each variable alone, and each pair that forms one layer."""
    broadcasts: dict[tf.Operation, list[BroadcastUse]] = {}
    for broadcast in (use for match in matches for use in match.broadcast):
        broadcasts.setdefault(broadcast.outputs.op, []).append(broadcast)
    records, biases = [], set()
    for variable, match in zip(variables, matches, strict=True):
        # A table that is also an output layer's kernel leaves that layer's bias to itself.
        takes_bias = all(kind != "embedding" for kind, _ in match.linear)
        for kind, use in match.linear:
            node = (key_of(variable), use.outputs.op)
            records.append(Record(kind, (variable,), (use,), frozenset({node})))
            if takes_bias and (bias := _bias_after(use, broadcasts, subgraph)) and bias.variable is not variable:
                biases.add(key_of(bias.variable))
                records.append(Record(kind, (variable, bias.variable), (use,), frozenset({node, _node(bias)})))
    alone = {key_of(v): match.broadcast for v, match in zip(variables, matches, strict=True) if match.broadcast}
    records += [_broadcast_record([use]) for uses in alone.values() for use in uses]
    paired = set(biases)
    for key, uses in alone.items():
        if key not in paired and all(use.multiplier is None for use in uses):
            scale = _scale_before(uses[0], broadcasts)
            if scale is not None and scale not in paired:
                paired |= {key, scale}
                records.append(_broadcast_record(alone[scale] + uses))
    return records


def _node(use: BroadcastUse) -> tuple[int, tf.Operation]:
    return key_of(use.variable), use.outputs.op


def _broadcast_record(uses: list[BroadcastUse]) -> Record:
    variables = tuple({key_of(use.variable): use.variable for use in uses}.values())
    return Record("scale_shift", variables, tuple(uses), frozenset(map(_node, uses)))


def _bias_after(
    use: LinearUse, broadcasts: dict[tf.Operation, list[BroadcastUse]], subgraph: SubGraph
) -> BroadcastUse | None:
    """Return the bias that is added to the output, if nothing else reads the output first."""
    tensor, width = use.outputs, use.width
    while len(readers := subgraph.consumers(tensor)) == 1 and readers[0].type in RESHAPES:
        tensor = readers[0].outputs[0]
    if len(readers) != 1 or readers[0].type not in ADDS:
        return None
    for bias in broadcasts.get(readers[0], []):
        trailing = bias.operand_shape
        while trailing[:1] == (1,):
            trailing = trailing[1:]
        fits = tuple(tensor.shape)[tensor.shape.rank - len(trailing) :] == trailing
        if bias.source is None and size_of(bias.variable) == width and fits:
            return bias
    return None


def _scale_before(shift: BroadcastUse, broadcasts: dict[tf.Operation, list[BroadcastUse]]) -> int | None:
    """Return the key of the nearest equally large variable that multiplies what `shift` is added to."""
    frontier = [shift.outputs.op]
    for _ in range(_SCALE_TO_SHIFT_OPS):
        for use in (use for op in frontier for use in broadcasts.get(op, [])):
            other = use.variable is not shift.variable and use.outputs.op.type == "Mul"
            if other and size_of(use.variable) == size_of(shift.variable):
                return key_of(use.variable)
        frontier = [t.op for op in frontier for t in op.inputs if t.op.type in ARITHMETIC | RESHAPES]
    return None


def choose_records(records: Iterable[Record], taken: frozenset[int], linked: Sequence[frozenset[int]]) -> list[Record]:
    """Drop the records that touch a variable in `taken`, cut across a linked group, or lie within a larger one."""
    allowed = []
    for record in records:
        keys = keys_of(record.variables)
        if not keys & taken and all(group == keys for group in linked if group & keys):
            allowed.append(record)
    containing: dict[Any, list[Record]] = {}
    for record in allowed:
        for node in record.nodes:
            containing.setdefault(node, []).append(record)
    return [r for r in allowed if not any(r.nodes < other.nodes for other in containing[next(iter(r.nodes))])]
