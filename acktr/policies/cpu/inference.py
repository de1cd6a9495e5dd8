"""Running a network on the host's arrays, as fast as its kind allows, with the weights that it had at one moment."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr.compute.cores import FEW_CORES, usable_cores
from acktr.compute.private import call_flat
from acktr.compute.variables import Weights, backing, is_host
from acktr.policies.cpu.incremental import IncrementalPass
from acktr.policies.networks import BuiltInTrunk, Heads, Network
from acktr.policies.observations import ObservationCodec
from acktr.policies.pixel_scaling import PixelScaling

Result = tuple[Heads, np.ndarray | None]  # and the new recurrent state
_NO_LOG_STD = np.zeros(0, np.float32)


class Frozen(NamedTuple):
    """A network that later steps do not change."""

    run: Callable[[Sequence[np.ndarray], np.ndarray | None], Result]  # on encoded observations and a state
    log_std: np.ndarray
    incremental: Callable[[], IncrementalPass] | None = None  # for a network whose results have maps


def input_specs(codec: ObservationCodec, extra_features: int = 0) -> list[tf.TensorSpec]:
    width = codec.features + extra_features
    vector = [tf.TensorSpec([None, width])] if width else []
    return vector + [tf.TensorSpec([None, *p.shape], tf.uint8 if p.is_pixels else tf.float32) for p in codec.images]


def is_on_host(network: Network) -> bool:
    return is_host(backing(network.variables[0]).device)


class GraphInference:
    """Any network, through one concrete function that takes the weights as arguments."""

    def __init__(self, network: Network, scaling: PixelScaling, inputs: list[tf.TensorSpec]) -> None:
        variables = [*scaling.weights, *network.variables]

        def step(weights: list[tf.Tensor], *tensors: tf.Tensor) -> tuple[Heads, tf.Tensor | None]:
            with keras.StatelessScope(list(zip(variables, weights, strict=True))):
                return network.step(tensors[:-1], tensors[-1]) if network.state_size else network.step(tensors, None)

        state = [tf.TensorSpec([None, network.state_size])] * bool(network.state_size)
        weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        self._step = tf.function(step).get_concrete_function(weights, *inputs, *state)
        self._weights, self._has_log_std = Weights(variables), network.log_std is not None
        self._network, self._scaling = network, scaling
        self._is_incremental = len(usable_cores()) <= FEW_CORES and network.seen is None  # that pass hides nothing
        self._keeps_maps = is_on_host(network)  # an accelerator has time to convolve again, and little memory to spare

    def freeze(self) -> Frozen:
        weights = self._weights.read()
        log_std = weights[-1].numpy() if self._has_log_std else _NO_LOG_STD
        incremental = functools.cache(lambda: IncrementalPass(self._network, self._scaling, map(np.asarray, weights)))
        return Frozen(functools.partial(self._run, weights), log_std, incremental if self._is_incremental else None)

    def _run(self, weights: list[tf.Tensor], inputs: Sequence[np.ndarray], state: np.ndarray | None) -> Result:
        arrays, size = [array for array in (*inputs, state) if array is not None], len(inputs[0])
        if size == 1:  # on one image, oneDNN falls back to a convolution that is a hundred times slower
            arrays = [np.repeat(array, 2, axis=0) for array in arrays]
        heads, after = call_flat(self._step, [*weights, *map(tf.constant, arrays)])
        outputs, values, state = (None if t is None else t.numpy()[:size] for t in (heads.outputs, heads.values, after))
        maps = heads.maps if self._keeps_maps else None
        return Heads(outputs, values, maps and [[np.asarray(t)[:size] for t in tower] for tower in maps]), state


class NumpyInference:
    """The built-in dense network. A call into TensorFlow costs ten times its arithmetic."""

    def __init__(self, network: Network) -> None:
        self._network, self._weights = network, Weights(network.variables)

    def freeze(self) -> Frozen:
        arrays = (tensor.numpy() for tensor in self._weights.read())
        run = self._network.on_host(arrays)
        return Frozen(lambda inputs, _: (run(*inputs), None), next(arrays, _NO_LOG_STD))


Inference = GraphInference | NumpyInference


def inference_for(network: Network, scaling: PixelScaling, inputs: list[tf.TensorSpec]) -> Inference:
    dense = isinstance(network.trunk, BuiltInTrunk) and not network.state_size
    return NumpyInference(network) if dense and inputs[-1].shape.rank == 2 else GraphInference(network, scaling, inputs)
