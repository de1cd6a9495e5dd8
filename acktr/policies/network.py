"""A trunk, an optional LSTM, and a policy head, a value head or both."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr.config.specs import NetworkSpec
from acktr.policies.layers import Dense, RmsNorm
from acktr.policies.trunks import BuiltInTrunk, CustomTrunk, KnownMaps


class Heads(NamedTuple):
    outputs: Any  # [..., logits and means], or None without a policy head
    values: Any  # [...], or None without a value head
    maps: Any = None  # the `FeatureMaps`, where they are worth keeping for the update
    spreads: Any = None  # [...], the value head's second output, if it has one


class Network:
    """`outputs` is the width of the policy head, and `reals` that of log σ."""

    def __init__(
        self, spec: NetworkSpec, trunk: BuiltInTrunk | CustomTrunk, rng: np.random.Generator, outputs: int, reals: int
    ) -> None:
        self.name, self.trunk = spec.name, trunk
        self.state_size = 2 * spec.lstm_size
        # One kernel on the input and the state together, so that all the gates have one Kronecker block.
        layer = functools.partial(Dense, initializer=spec.initializer, rng=rng)
        self.gates = layer(4 * spec.lstm_size, 1.0, name=f"{spec.name}_lstm") if spec.lstm_size else None
        self.policy_head = None if spec.policy_gain is None else layer(outputs, spec.policy_gain, name="policy")
        width = 1 + spec.value_spread
        self.value_head = None if spec.value_gain is None else layer(width, spec.value_gain, name="value")
        self.log_std = None
        if spec.initial_log_std is not None:
            self.log_std = keras.Variable(np.full(reals, spec.initial_log_std), dtype="float32", name="log_std")

    @property
    def variables(self) -> list[Any]:
        layers = [*self.trunk.layers, self.gates, self.policy_head, self.value_head]
        weights = [weight for layer in layers if layer is not None for weight in layer.weights]
        return weights if self.log_std is None else [*weights, self.log_std]

    @property
    def trainable_variables(self) -> list[Any]:
        return [variable for variable in self.variables if variable.trainable]

    def penalties(self) -> list[tf.Tensor]:
        """Return the regularisers and added losses of the user's own model, as of the last call."""
        own = self.trunk.layers[0].losses if isinstance(self.trunk, CustomTrunk) else []
        return [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in own]

    def constrain(self) -> None:
        """Apply the constraints of the user's own model, as a Keras optimiser does after each step."""
        for variable in self.trainable_variables if isinstance(self.trunk, CustomTrunk) else ():
            if variable.constraint is not None:
                variable.assign(variable.constraint(variable))

    def renormalize(self) -> None:
        """Hold the weights of normalised layers at one length. Nothing else keeps them from growing without end."""
        for layer, following in itertools.pairwise(self.trunk.layers):
            if isinstance(layer, Dense) and isinstance(following, RmsNorm):
                layer.renormalize()

    def step(
        self, inputs: Sequence[tf.Tensor], state: tf.Tensor | None, known: KnownMaps | None = None
    ) -> tuple[Heads, tf.Tensor | None]:
        """Run a batch of single observations, and return the new state too. `known` are an earlier call's maps."""
        if self.gates is not None:
            hidden, state = self._lstm(self.trunk(inputs), state)
            return self._heads(hidden), state
        if isinstance(self.trunk, CustomTrunk):
            return self._heads(self.trunk(inputs)), state
        features, maps = self.trunk.with_maps(inputs, known)
        return self._heads(features)._replace(maps=maps), state

    def unroll(self, inputs: Sequence[tf.Tensor], state: tf.Tensor, starts: tf.Tensor) -> Heads:
        """Run [N, T, ...] sequences. The state is cleared before each step at which `starts` is true."""
        size, length = starts.shape
        features = self.trunk([tf.reshape(tensor, [size * length, *tensor.shape[2:]]) for tensor in inputs])
        hidden = []
        for t, step in enumerate(tf.unstack(tf.reshape(features, [size, length, -1]), axis=1)):
            output, state = self._lstm(step, tf.where(starts[:, t, None], 0.0, state))
            hidden.append(output)
        return self._heads(tf.stack(hidden, 1))

    def on_host(self, weights: Iterator[np.ndarray], start: int = 0) -> Callable[[np.ndarray], Heads]:
        """Return the built-in dense layers from `start` on, and the heads, in NumPy. It takes theirs off `weights`."""
        assert isinstance(self.trunk, BuiltInTrunk)
        layers = [layer.on_host(weights) for layer in self.trunk.dense_layers[start:]]
        policy, value = (head and head.on_host(weights) for head in (self.policy_head, self.value_head))

        def run(hidden: np.ndarray) -> Heads:
            for layer in layers:
                hidden = layer(hidden)
            return Heads(policy and policy(hidden), value and value(hidden)[:, 0])

        return run

    def _lstm(self, features: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        assert self.gates is not None
        hidden, cell = tf.split(state, 2, axis=1)
        write, forget, read, candidate = tf.split(self.gates(tf.concat([features, hidden], 1)), 4, axis=1)
        cell = tf.sigmoid(forget + 1) * cell + tf.sigmoid(write) * tf.tanh(candidate)  # + 1: remember at first
        hidden = tf.sigmoid(read) * tf.tanh(cell)
        return hidden, tf.concat([hidden, cell], 1)

    def _heads(self, hidden: tf.Tensor) -> Heads:
        outputs = None if self.policy_head is None else self.policy_head(hidden)
        if self.value_head is not None and self.value_head.units == 2:
            values, spreads = tf.unstack(self.value_head(hidden), axis=-1)
            return Heads(outputs, values, spreads=spreads)
        return Heads(outputs, None if self.value_head is None else tf.squeeze(self.value_head(hidden), -1))
