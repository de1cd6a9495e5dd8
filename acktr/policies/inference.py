"""Running a network on the host's arrays, as fast as its kind allows."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from acktr.compute.private import call_flat
from acktr.compute.variables import backing
from acktr.compute.weights import Weights
from acktr.policies.network import Heads, Network
from acktr.policies.observations import ObservationCodec
from acktr.policies.trunks import BuiltInTrunk

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),  # np.where takes several times as long
}
_NO_LOG_STD = np.zeros(0, np.float32)


def input_specs(codec: ObservationCodec) -> list[tf.TensorSpec]:
    vector = [tf.TensorSpec([None, codec.features])] if codec.features else []
    return vector + [tf.TensorSpec([None, *p.shape], tf.uint8 if p.is_pixels else tf.float32) for p in codec.images]


class GraphInference:
    """Any network, through one concrete function."""

    def __init__(self, network: Network, codec: ObservationCodec) -> None:
        def step(*tensors: tf.Tensor) -> tuple[Heads, tf.Tensor | None]:
            return network.step(tensors[:-1], tensors[-1]) if network.state_size else network.step(tensors, None)

        specs = input_specs(codec) + [tf.TensorSpec([None, network.state_size])] * bool(network.state_size)
        self._step = tf.function(step).get_concrete_function(*specs)
        self._log_std = network.log_std
        # An accelerator has time to convolve again, and little memory to spare.
        self._keeps_maps = "CPU" in backing(network.variables[0]).device

    def __call__(self, inputs: Sequence[np.ndarray], state: np.ndarray | None) -> tuple[Heads, np.ndarray | None]:
        arrays, size = [array for array in (*inputs, state) if array is not None], len(inputs[0])
        if size == 1:  # on one image, oneDNN falls back to a convolution that is a hundred times slower
            arrays = [np.repeat(array, 2, axis=0) for array in arrays]
        heads, after = call_flat(self._step, [tf.constant(array) for array in arrays])
        outputs, values, state = (None if t is None else t.numpy()[:size] for t in (heads.outputs, heads.values, after))
        return Heads(outputs, values, heads.maps if self._keeps_maps and size > 1 else None), state

    def sync(self) -> None:
        """The function reads the variables themselves. Only sampling, on the host, needs a copy."""
        self.log_std = _NO_LOG_STD if self._log_std is None else self._log_std.numpy()


class NumpyInference:
    """The built-in dense network, on a copy of its weights. A call into TensorFlow costs ten times its arithmetic."""

    def __init__(self, network: Network, activation: str) -> None:
        self._network, self._activation = network, _ACTIVATIONS[activation]
        self._weights = Weights(network.variables)

    def __call__(self, inputs: Sequence[np.ndarray], state: None) -> tuple[Heads, None]:
        (hidden,) = inputs
        for kernel, bias in self._layers:
            hidden = self._activation(hidden @ kernel + bias)
        outputs, values = (head and hidden @ head[0] + head[1] for head in self._heads)
        return Heads(outputs, None if values is None else values[:, 0]), None

    def sync(self) -> None:
        network, arrays = self._network, (tensor.numpy() for tensor in self._weights.read())
        self._layers = [(next(arrays), next(arrays)) for _ in network.trunk.layers]
        self._heads = [head and (next(arrays), next(arrays)) for head in (network.policy_head, network.value_head)]
        self.log_std = next(arrays, _NO_LOG_STD)


def inference_for(network: Network, codec: ObservationCodec, activation: str) -> GraphInference | NumpyInference:
    if isinstance(network.trunk, BuiltInTrunk) and not codec.images and not network.state_size:
        return NumpyInference(network, activation)
    return GraphInference(network, codec)
