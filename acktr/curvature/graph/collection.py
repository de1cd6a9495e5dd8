"""The registry of a model's layers and losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from acktr.compute.variables import Variable, as_tuple, key_of, keys_of, name_of, names_of
from acktr.curvature.blocks import APPROXIMATIONS, check_approximation
from acktr.curvature.blocks.patches import Geometry
from acktr.curvature.distributions import Distribution
from acktr.curvature.graph.subgraph import SubGraph
from acktr.curvature.layers import BroadcastUse, Layer, LinearUse


class LayerCollection:
    """Layers and losses, registered by hand or by `register_layers`.

    In every `register_` method, `params` is a kernel or a (kernel, bias) pair, `outputs` is the layer's
    output before its activation, `approx` overrides the default approximation, and `reuse=True` adds a tower
    to an earlier registration.
    """

    def __init__(self, approximations: Mapping[str, str] | None = None) -> None:
        self.layers: list[Layer] = []
        self.losses: dict[str, list[Distribution]] = {}
        self.linked_parameters: list[tuple[tuple[Variable, ...], str | None]] = []
        self._defaults = {kind: choices[0] for kind, choices in APPROXIMATIONS.items()}
        self._finalized = False
        for kind, approximation in (approximations or {}).items():
            self.set_default_approximation(kind, approximation)

    def set_default_approximation(self, kind: str, approx: str) -> None:
        check_approximation(kind, approx)
        self._defaults[kind] = approx

    def define_linked_parameters(self, params: Any, approximation: str | None = None) -> None:
        """Tell the search that exactly these variables form a block. A kernel alone is parted from its bias."""
        self._check_open()
        group = as_tuple(params)
        for other, _ in self.linked_parameters:
            if keys_of(other) & keys_of(group):
                raise ValueError(f"Cannot link ({names_of(group)}): ({names_of(other)}) is linked already. Link once.")
        for layer in self.layers:
            if keys_of(layer.variables) & keys_of(group) and keys_of(layer.variables) != keys_of(group):
                raise ValueError(f"Cannot link ({names_of(group)}): it overlaps {layer}. Link before registering.")
        self.linked_parameters.append((group, approximation))

    def register_loss(self, distribution: Distribution, name: str | None = None, *, reuse: bool = False) -> None:
        """Register what the model predicts. The same name with `reuse=True` is that loss on another tower."""
        self._check_open()
        if not isinstance(distribution, Distribution):
            raise ValueError(
                f"Expected kfac.Categorical, kfac.Bernoulli or kfac.Normal, but got {type(distribution).__name__}."
            )
        name = name or f"loss_{len(self.losses)}"
        if reuse and name not in self.losses:
            raise KeyError(f"No loss is named {name!r}. Register it once without reuse=True.")
        if not reuse and name in self.losses:
            raise KeyError(f"A loss is already named {name!r}. Pass reuse=True to add a tower, or another name.")
        towers = self.losses.setdefault(name, [])
        if towers and not tf.is_tensor(distribution.weight) and towers[0].weight != distribution.weight:
            raise ValueError(f"The loss {name!r} has the weight {towers[0].weight}. Give every tower that weight.")
        towers.append(distribution)

    def register_fully_connected(
        self, params: Any, inputs: tf.Tensor, outputs: tf.Tensor, approx: str | None = None, *, reuse: bool = False
    ) -> Layer:
        """Register a dense layer on [N, d] inputs, or an embedding on [N] integer ids."""
        kind = "embedding" if inputs.dtype.is_integer else "dense"
        return self.add(kind, params, [LinearUse(inputs, outputs)], approx=approx, reuse=reuse)

    def register_fully_connected_multi(
        self,
        params: Any,
        inputs: Any,
        outputs: Any,
        num_uses: int | None = None,
        approx: str | None = None,
        *,
        reuse: bool = False,
    ) -> Layer:
        """Register T uses: lists of T tensors, or [T, N, d] or [T·N, d] (time outermost) with `num_uses`."""
        uses, num_uses = _repeated_uses(params, inputs, outputs, num_uses, None)
        kind = "embedding" if uses[0].inputs.dtype.is_integer else "repeated_dense"
        return self.add(kind, params, uses, num_uses=num_uses, approx=approx, reuse=reuse)

    def register_conv2d(
        self,
        params: Any,
        strides: Any,
        padding: str,
        inputs: tf.Tensor,
        outputs: tf.Tensor,
        approx: str | None = None,
        *,
        dilations: Any = 1,
        data_format: str = "NHWC",
        reuse: bool = False,
    ) -> Layer:
        """Register a convolution. `strides` and `dilations` are one, two or four numbers, as in `tf.nn.conv2d`."""
        geometry = _geometry(params, strides, padding, dilations, data_format)
        return self.add("conv", params, [LinearUse(inputs, outputs, geometry=geometry)], approx=approx, reuse=reuse)

    def register_conv2d_multi(
        self,
        params: Any,
        strides: Any,
        padding: str,
        inputs: Any,
        outputs: Any,
        num_uses: int | None = None,
        approx: str | None = None,
        *,
        dilations: Any = 1,
        data_format: str = "NHWC",
        reuse: bool = False,
    ) -> Layer:
        """Register T uses of a convolution: lists of T tensors, or [T·N, ...] (time outermost) with `num_uses`."""
        geometry = _geometry(params, strides, padding, dilations, data_format)
        uses, num_uses = _repeated_uses(params, inputs, outputs, num_uses, geometry)
        if uses[0].inputs.shape.rank != 4:
            raise ValueError(f"The input of ({names_of(as_tuple(params))}) has a time axis. Fold it into the batch.")
        return self.add("repeated_conv", params, uses, num_uses=num_uses, approx=approx, reuse=reuse)

    def register_scale_and_shift(
        self, params: Any, inputs: tf.Tensor, outputs: tf.Tensor, approx: str | None = None, *, reuse: bool = False
    ) -> Layer:
        """Register `outputs = scale * inputs + shift`, where `params` is the scale or (scale, shift)."""
        uses = []
        for variable, multiplier in zip(as_tuple(params), (lambda: inputs, None), strict=False):
            shape, data = tuple(variable.shape), tuple(outputs.shape)
            per_example = (1, *data[1:])
            if len(shape) > len(data) or any(
                a not in (1, b) for a, b in zip(shape[::-1], per_example[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name_of(variable)} has shape {shape}, which does not broadcast over a batch of shape {data}. "
                    "Register it as generic."
                )
            uses.append(BroadcastUse(variable, shape, outputs, multiplier=multiplier))
        return self.add("scale_shift", params, uses, approx=approx, reuse=reuse)

    def register_generic(
        self, params: Any, batch_size: int, approx: str | None = None, *, reuse: bool = False
    ) -> Layer:
        """Register variables of no known structure. Their curvature comes from the whole batch's gradient."""
        return self.add("generic", params, [], batch_size=batch_size, approx=approx, reuse=reuse)

    def add(
        self,
        kind: str,
        params: Any,
        uses: list[Any],
        *,
        num_uses: int = 1,
        batch_size: int | None = None,
        approx: str | None = None,
        reuse: bool = False,
    ) -> Layer:
        """Add a layer, or with `reuse` a tower of it. Every registration goes through here."""
        self._check_open()
        group = as_tuple(params)
        approximation = self.approximation_for(kind, group, approx)
        if kind == "generic" and approximation == "diagonal" and len(group) > 1:
            raise ValueError(f"A generic diagonal block takes one variable. Register ({names_of(group)}) one by one.")
        layer = next((layer for layer in self.layers if keys_of(layer.variables) & keys_of(group)), None)
        if layer is None:
            if reuse:
                raise ValueError(f"({names_of(group)}) is not registered yet. Register it once without reuse=True.")
            layer = Layer(kind, group, approximation, num_uses=num_uses, batch_size=batch_size)
            self.layers.append(layer)
        elif keys_of(layer.variables) != keys_of(group):
            raise ValueError(f"({names_of(group)}) overlaps {layer}. Put each variable in one block.")
        elif not reuse:
            raise ValueError(
                f"({names_of(group)}) is registered already. Pass reuse=True for another tower, "
                "or use a `_multi` method for several uses."
            )
        elif (layer.kind, layer.approximation, layer.num_uses) != (kind, approximation, num_uses):
            raise ValueError(
                f"Cannot reuse {layer} as {kind}, {approximation}, {num_uses} uses. Make the towers alike."
            )
        layer.towers.append(uses)
        return layer

    def approximation_for(self, kind: str, group: Sequence[Variable], explicit: str | None = None) -> str:
        """Return the explicit approximation, else the linked group's, else the kind's default."""
        linked = next((a for other, a in self.linked_parameters if keys_of(other) == keys_of(group)), None)
        approximation = explicit or linked or self._defaults[kind]
        check_approximation(kind, approximation, f"the {kind} layer ({names_of(group)})")
        return approximation

    def tower_losses(self) -> list[list[Distribution]]:
        """Return the losses of each tower: tower i has the i-th registration of every name."""
        counts = {name: len(towers) for name, towers in self.losses.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"The losses have unequal numbers of towers: {counts}. Register each on every tower.")
        return [list(tower) for tower in zip(*self.losses.values(), strict=True)]

    def tower_subgraphs(self) -> list[SubGraph]:
        """Return, for each tower, the ops through which its losses pass a gradient."""
        outputs = [[z for loss in tower for z in loss.parameters] for tower in self.tower_losses()]
        return [SubGraph(tensors, differentiable=True) for tensors in outputs]

    def finalize(self, variables: Sequence[Variable]) -> None:
        """Check that the layers cover exactly `variables` and all their uses, and allow no more changes."""
        self._check_open()
        if not self.losses:
            raise ValueError("No loss is registered. Return a distribution, such as kfac.Categorical(logits).")
        subgraphs = self.tower_subgraphs()
        registered = [variable for layer in self.layers for variable in layer.variables]
        covered, listed = keys_of(registered), keys_of(variables)
        problems = [f"{name_of(v)} has no block: register it." for v in variables if key_of(v) not in covered]
        problems += [
            f"{name_of(v)} has a block but is not listed: list it." for v in registered if key_of(v) not in listed
        ]
        for layer in self.layers:
            if layer.kind != "generic":
                problems += _use_problems(layer, subgraphs)
        if problems:
            raise ValueError("The registered layers do not match the model:\n  " + "\n  ".join(problems))
        self._finalized = True

    def _check_open(self) -> None:
        if self._finalized:
            raise ValueError("This LayerCollection is finalised and belongs to an optimiser. Make a new one.")


def _use_problems(layer: Layer, subgraphs: list[SubGraph]) -> list[str]:
    names = names_of(layer.variables)
    if layer.num_towers != len(subgraphs):
        return [f"({names}) has {layer.num_towers} towers but the losses have {len(subgraphs)}: register each tower."]
    problems = []
    for uses, subgraph in zip(layer.towers, subgraphs, strict=True):
        if not any(subgraph.is_member(use.outputs) for use in uses):
            problems.append(f"No loss depends on the registered output of ({names}): register the tensor in use.")
            continue
        for variable in layer.variables:
            own = [use for use in uses if isinstance(use, LinearUse) or use.variable is variable]
            actual = subgraph.variable_uses(variable)
            # One read of a variable may be reshaped or split for several uses, so only a surplus is an error there.
            if actual > len(own) or (layer.by_hand and actual == 0):
                problems.append(
                    f"{name_of(variable)} has {len(own)} registered uses but the graph has {actual}: "
                    "register every use, or register it as generic."
                )
    return problems


def _geometry(params: Any, strides: Any, padding: str, dilations: Any, data_format: str) -> Geometry:
    kernel = as_tuple(params)[0]
    if data_format != "NHWC" or len(kernel.shape) != 4 or padding.upper() not in ("SAME", "VALID"):
        raise ValueError(
            f"{name_of(kernel)} must be the rank-4 kernel of a channels-last convolution with SAME or VALID "
            "padding. Register it as generic otherwise."
        )

    def pair(value: Any) -> tuple[int, ...]:
        numbers = (value,) if isinstance(value, int) else tuple(value)
        return {1: numbers * 2, 2: numbers}.get(len(numbers), numbers[1:3])

    return Geometry(tuple(kernel.shape[:2]), pair(strides), padding.upper(), pair(dilations))


def _repeated_uses(
    params: Any, inputs: Any, outputs: Any, num_uses: int | None, geometry: Geometry | None
) -> tuple[list[LinearUse], int]:
    names = names_of(as_tuple(params))
    listed = [isinstance(data, list | tuple) for data in (inputs, outputs)]
    if not any(listed):
        if num_uses is None:
            raise ValueError(f"The number of uses of ({names}) is unknown. Pass num_uses, or lists of tensors.")
        if inputs.shape[0] is None or inputs.shape[0] % num_uses:
            raise ValueError(f"The input of ({names}) has shape {inputs.shape}. Give {num_uses} uses, time outermost.")
        return [LinearUse(inputs, outputs, num_uses, geometry)], num_uses
    if not all(listed) or len(inputs) != len(outputs) or num_uses not in (None, len(inputs)):
        raise ValueError(f"The inputs, outputs and num_uses of ({names}) disagree. Give one input and output a use.")
    for tensors in (inputs, outputs):
        if len({(tensor.dtype, tensor.shape[-1] if tensor.dtype.is_floating else 0) for tensor in tensors}) > 1:
            raise ValueError(f"The uses of ({names}) differ in dtype or width. Make them alike.")
    return [LinearUse(a, s, 1, geometry) for a, s in zip(inputs, outputs, strict=True)], len(inputs)
