"""Automatic registration: from a traced graph to the layers of a LayerCollection."""

import math
import warnings
from collections.abc import Sequence

import tensorflow as tf

from acktr.compute.private import variables_in
from acktr.compute.variables import Variable, as_tuple, key_of, keys_of, name_of, names_of
from acktr.curvature.blocks import BY_NAME
from acktr.curvature.examples import check_folding
from acktr.curvature.graph.collection import LayerCollection
from acktr.curvature.graph.patterns import Matches, match_variable
from acktr.curvature.graph.records import Record, candidate_records, choose_records
from acktr.curvature.graph.subgraph import GRADIENT_STOPS, SubGraph
from acktr.curvature.layers import AmbiguousRegistrationError, Layer


class _Fallbacks:
    """The variables that get a generic block, with the reasons. When strict, most reasons are errors instead."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.reasons: dict[int, str] = {}

    def note(self, variables: Sequence[Variable], reason: str) -> None:
        for variable in variables:
            self.reasons.setdefault(key_of(variable), reason)

    def refuse(self, variables: Sequence[Variable], error: Exception) -> None:
        if self.strict:
            raise error
        self.note(variables, str(error))


def register_layers(
    layer_collection: LayerCollection, varlist: Sequence[Variable], batch_size: int | None = None
) -> list[Layer]:
    """Find and register a layer for each variable that has none yet, and return the new layers.

    Call it inside the `tf.function` that runs the model, after registering the losses. `batch_size` is that
    of one replica and tower. A variable that is part of no known layer becomes generic, with a warning.
    """
    return search(layer_collection, varlist, batch_size, strict=True)


def search(
    layers: LayerCollection, varlist: Sequence[Variable], batch_size: int | None, *, strict: bool
) -> list[Layer]:
    """`register_layers`, but unless `strict`, whatever it would refuse becomes a generic block."""
    variables = as_tuple(list(varlist))
    if not variables:
        return []
    fallbacks = _Fallbacks(strict)
    subgraphs = layers.tower_subgraphs() or [_whole_graph()]
    taken = keys_of(v for layer in layers.layers for v in layer.variables)
    wanted = [variable for variable in variables if key_of(variable) not in taken]
    if strict:
        _check_no_lone_bias(variables, taken, subgraphs[0], batch_size)
    towers = []
    for subgraph in subgraphs:
        matches = [match_variable(variable, subgraph, batch_size) for variable in wanted]
        towers.append(_tower_records(layers, wanted, matches, subgraph, batch_size, fallbacks))
    for group in {keys_of(r.variables): r.variables for records in towers for r in records}.values():
        counts = {sum(keys_of(r.variables) == keys_of(group) for r in records) for records in towers}
        if len(counts) > 1:
            fallbacks.refuse(group, ValueError(f"The towers use ({names_of(group)}) differently. Make them alike."))

    before = len(layers.layers)
    for index, records in enumerate(towers):
        usable = [record for record in records if not keys_of(record.variables) & fallbacks.reasons.keys()]
        register_records(layers, usable, reuse=index > 0, batch_size=batch_size)
    _register_leftovers(layers, wanted, batch_size, len(subgraphs), fallbacks)
    order = {key_of(variable): index for index, variable in enumerate(variables)}
    layers.layers[before:] = sorted(layers.layers[before:], key=lambda layer: order[key_of(layer.variables[0])])
    return layers.layers[before:]


def find_records(
    layer_collection: LayerCollection, varlist: Sequence[Variable], batch_size: int | None = None, tower: int = 0
) -> list[Record]:
    """Return the records that `register_layers` would register for one tower."""
    subgraph = (layer_collection.tower_subgraphs() or [_whole_graph()])[tower]
    variables = as_tuple(list(varlist))
    matches = [match_variable(variable, subgraph, batch_size) for variable in variables]
    return _tower_records(layer_collection, variables, matches, subgraph, batch_size, _Fallbacks(strict=True))


def register_records(
    layer_collection: LayerCollection, records: Sequence[Record], reuse: bool = False, batch_size: int | None = None
) -> list[Layer]:
    """Register one tower's records, and return the new layers. Records of the same variables are uses of one layer.

    Whatever the order of `records`, layers and uses are in the order of the graph.
    """
    if not records:
        return []
    position = {op: index for index, op in enumerate(records[0].uses[0].outputs.graph.get_operations())}
    ordered = sorted(records, key=lambda r: (position[r.uses[0].outputs.op], names_of(r.variables)))
    added = []
    for group in _by_variables(ordered):
        kind, num_uses = _kind_and_uses(group, batch_size)
        uses = [use for record in group for use in record.uses]
        layer = layer_collection.add(kind, group[0].variables, uses, num_uses=num_uses, reuse=reuse)
        layer.by_hand = False
        added.append(layer)
    return [] if reuse else added


def _by_variables(records: Sequence[Record]) -> list[list[Record]]:
    groups: dict[frozenset[int], list[Record]] = {}
    for record in records:
        groups.setdefault(keys_of(record.variables), []).append(record)
    return list(groups.values())


def _kind_and_uses(group: list[Record], batch_size: int | None) -> tuple[str, int]:
    """Return the kind of layer that one group's records form, and its number of uses."""
    owner = f"({names_of(group[0].variables)})"
    kind, *others = sorted({record.kind for record in group})
    if (kind, others) == ("dense", ["embedding"]) and all(r.uses[0].swapped for r in group if r.kind == "dense"):
        parts = [[record for record in group if record.kind == part] for part in (kind, *others)]
        return "tied_embedding", sum(_kind_and_uses(part, batch_size)[1] for part in parts)
    if others:
        raise ValueError(f"{owner} is used as both {kind} and {others[0]}. Register it as generic.")
    if kind == "scale_shift":
        for use in (use for record in group for use in record.uses):
            check_folding(use.outputs, batch_size, owner)
        return kind, 1
    uses = [record.uses[0] for record in group]
    if len({(use.width, use.groups, use.swapped, use.geometry and use.geometry.kernel) for use in uses}) > 1:
        raise ValueError(f"{owner} is reshaped differently for different uses. Register it as generic.")
    num_uses = 0
    for use in uses:
        repeats = check_folding(use.inputs, batch_size, owner)
        if use.geometry is None and use.outputs.shape[1:].is_fully_defined():
            repeats *= math.prod(use.outputs.shape[1:]) // use.width
            if use.steps_outside == use.outputs.shape[0] and batch_size:  # [T, N, d]
                repeats = use.outputs.shape.num_elements() // use.width // batch_size
        num_uses += repeats
    return (f"repeated_{kind}" if num_uses > 1 and f"repeated_{kind}" in BY_NAME else kind), num_uses


def _tower_records(
    layers: LayerCollection,
    variables: Sequence[Variable],
    matches: Sequence[Matches],
    subgraph: SubGraph,
    batch_size: int | None,
    fallbacks: _Fallbacks,
) -> list[Record]:
    """Return the records that stand, and tell `fallbacks` of the variables that have none."""
    unusable = set(keys_of(v for layer in layers.layers for v in layer.variables))
    for variable, match in zip(variables, matches, strict=True):
        if match.unsupported:
            fallbacks.refuse([variable], ValueError(f"{match.unsupported[0]}, or register it as generic."))
        elif match.unknown or not (match.linear or match.broadcast):
            fallbacks.note([variable], [*match.unknown, "no registered distribution depends on it"][0])
    candidates = candidate_records(variables, matches, subgraph)
    linked = [keys_of(group) for group, _ in layers.linked_parameters]
    # Each fallback frees its partner to stand alone, so choose again until nothing more falls.
    while True:
        fallen = len(fallbacks.reasons)
        records = choose_records(candidates, frozenset(unusable | fallbacks.reasons.keys()), linked)
        _check_groups(records, variables, matches, batch_size, fallbacks)
        if len(fallbacks.reasons) == fallen:
            return records


def _check_groups(
    records: list[Record],
    variables: Sequence[Variable],
    matches: Sequence[Matches],
    batch_size: int | None,
    fallbacks: _Fallbacks,
) -> None:
    groups = _by_variables(records)
    homes: dict[int, list[list[Record]]] = {}
    for group in groups:
        for key in keys_of(group[0].variables):
            homes.setdefault(key, []).append(group)
    ambiguous = [variable for variable in variables if len(homes.get(key_of(variable), [])) > 1]
    if ambiguous:
        readings = {
            name_of(v): " and ".join(f"({names_of(group[0].variables)})" for group in homes[key_of(v)])
            for v in ambiguous
        }
        listing = "; ".join(f"{name} fits {fits}" for name, fits in readings.items())
        message = f"The registration is ambiguous: {listing}. Choose with define_linked_parameters."
        fallbacks.refuse(ambiguous, AmbiguousRegistrationError(message))
        return
    for group in groups:
        try:
            _kind_and_uses(group, batch_size)
        except ValueError as error:
            fallbacks.refuse(group[0].variables, error)
    if not fallbacks.strict:  # the strict calls leave this check to LayerCollection.finalize
        for variable, match in zip(variables, matches, strict=True):
            for group in homes.get(key_of(variable), []):
                covered = {node for record in group for node in record.nodes if node[0] == key_of(variable)}
                if len(covered) < len(match.linear) + len(match.broadcast):
                    fallbacks.note([variable], "its linked group leaves out some of its uses")


def _register_leftovers(
    layers: LayerCollection, wanted: Sequence[Variable], batch_size: int | None, towers: int, fallbacks: _Fallbacks
) -> None:
    covered = keys_of(v for layer in layers.layers for v in layer.variables)
    left = [variable for variable in wanted if key_of(variable) not in covered]
    for group, _ in layers.linked_parameters:
        if len(group) > 1 and keys_of(group) & keys_of(left):
            message = f"The linked group ({names_of(group)}) matches no layer. Link a kernel with its own bias."
            fallbacks.refuse(group, ValueError(message))
    for variable in left:
        reason = fallbacks.reasons.get(key_of(variable), "the other variable of its layer has a generic block")
        if batch_size is None:
            raise AmbiguousRegistrationError(
                f"{name_of(variable)} needs a generic block, because {reason}. Pass batch_size, or register it by hand."
            )
        if fallbacks.strict:
            warnings.warn(f"{name_of(variable)} gets a generic block, because {reason}.", stacklevel=4)
        linked = next((a for group, a in layers.linked_parameters if keys_of(group) == {key_of(variable)}), None)
        # A linked approximation that was meant for a Kronecker block does not carry over.
        approx = "diagonal" if linked not in (None, "diagonal", "full") else None
        for tower in range(towers):
            layer = layers.register_generic(variable, batch_size, approx, reuse=tower > 0)
        layer.reason, layer.by_hand = reason, False


def _check_no_lone_bias(
    variables: Sequence[Variable], taken: frozenset[int], subgraph: SubGraph, batch_size: int | None
) -> None:
    """Refuse a listed bias or shift whose trainable kernel or scale is not listed."""
    listed = keys_of(variables)
    unlisted = [v for v in variables_in(subgraph.graph) if v.trainable and key_of(v) not in listed | taken]
    if not unlisted or tf.distribute.has_strategy():  # a strategy's graph names the variables' copies
        return
    everything = [*variables, *unlisted]
    for record in candidate_records(
        everything, [match_variable(v, subgraph, batch_size) for v in everything], subgraph
    ):
        first, *rest = record.variables
        if rest and key_of(first) not in listed | taken and key_of(rest[0]) in listed - taken:
            raise ValueError(
                f"{name_of(rest[0])} is listed but {name_of(first)}, of the same layer, is not. List both or neither."
            )


def _whole_graph() -> SubGraph:
    if tf.executing_eagerly():
        raise ValueError("Layers are found in a traced graph. Call this inside the tf.function that runs the model.")
    ops = tf.constant(0).graph.get_operations()
    ends = [op for op in ops if op.type not in GRADIENT_STOPS | {"ReadVariableOp"}]
    return SubGraph([tensor for op in ends for tensor in op.outputs], differentiable=True)
