"""A Q critic, or two in one step, fitted to soft n-step returns.

It predicts a normal distribution of its target. A few targets, such as those just before a fall, are far less certain
than the rest. Under a plain squared error their noise drowns the small differences between actions, which are all
that the actor needs. Under the plain likelihood they are hardly learnt. So an error counts by 1/σ, between the two.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.compute.compiled import Compiled
from acktr.compute.state import prefixed
from acktr.config.specs import ReplayPlan
from acktr.learning.losses import Terms
from acktr.learning.optimizers import build_optimizer
from acktr.learning.progress import Progress
from acktr.policies import squashed
from acktr.policies.policy import Policy

# In the units of the scaled returns, whose deviation is 1. A tenth of this gains Walker2d 5%, and costs Ant far more.
_LEAST_SPREAD = 0.02


class Transitions(NamedTuple):
    """The examples of all the steps that follow one batch. Every array starts [steps × examples]."""

    inputs: list[Any]
    actions: Any
    rewards: Any  # the discounted sum of each run
    discounts: Any  # of what follows it; 0 after a termination
    last_inputs: list[Any]
    noise: Any  # [..., 2, actions]: for the action after the run, and for the actor's step


class Minibatch(NamedTuple):
    inputs: list[tf.Tensor]
    actions: tf.Tensor
    targets: tf.Tensor
    noise: tf.Tensor


class QCritic:
    """The targets come from a copy of the weights that trails them. Being tensors, it costs nothing to undo."""

    def __init__(self, policy: Policy, plan: ReplayPlan, progress: Progress) -> None:
        self._policy, self._plan, self.networks = policy, plan, policy.networks[1:]
        self._variables = [variable for network in self.networks for variable in network.trainable_variables]
        self.optimizer = build_optimizer(self._objective, self._variables, plan.critic.optimizer, progress)
        self._targets = Compiled(self._trace_targets)
        self.catch_up()

    def catch_up(self) -> None:
        self._trailing = [tf.convert_to_tensor(variable) for variable in self._variables]

    def mean(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(self._predictions(inputs, actions)[0], 1)

    def value(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor, caution: float) -> tf.Tensor:
        """Return the mean, less `caution` × σ's excess over its floor. `pessimism` moves twins' towards the lower."""
        values, spreads = self._predictions(inputs, actions)
        value = tf.reduce_mean(values - caution * (spreads - _LEAST_SPREAD), 1)
        return value - self._plan.pessimism * tf.abs(values[:, 0] - values[:, 1]) / 2 if self._plan.pessimism else value

    def minibatches(self, transitions: Transitions, temperature: tf.Tensor) -> list[Minibatch]:
        """Move the trailing weights on, and make every step's targets in one call, which costs far less than many."""
        self._trailing, batches = self._targets(self._trailing, transitions, temperature)
        return batches

    def step(self, batch: Minibatch) -> kfac.StepReport:
        report = self.optimizer.step(batch.inputs, batch.actions, batch.targets)
        for network in self.networks:
            network.constrain()
        return report

    def get_state(self) -> dict[str, np.ndarray]:
        return prefixed("target_weights", {str(index): tensor for index, tensor in enumerate(self._trailing)})

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._trailing = [tf.constant(state[f"target_weights/{index}"]) for index in range(len(self._variables))]

    def _predictions(self, inputs: Sequence[tf.Tensor], actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the means and the σ, as [examples, networks]."""
        has_vector = bool(self._policy.observations.features)
        joined = [tf.concat([*inputs[:has_vector], actions], 1), *inputs[has_vector:]]
        heads = [network.step(joined, None)[0] for network in self.networks]
        spreads = _LEAST_SPREAD + tf.exp(tf.stack([each.spreads for each in heads], 1) - 1)
        return tf.stack([each.values for each in heads], 1), spreads

    def _trace_targets(self, trailing: list[tf.Tensor], given: Transitions, temperature: tf.Tensor) -> Any:
        steps = given.rewards.shape[0] // self._plan.source.examples
        for network in self._policy.networks:  # here, since a call of its own would cost more than the arithmetic
            network.renormalize()
        share = 1 - (1 - self._plan.target_rate) ** steps
        trailing = [old + share * (new - old) for old, new in zip(trailing, self._variables, strict=True)]
        outputs = self._policy.networks[0].step(given.last_inputs, None)[0].outputs
        actions, log_probs = squashed.draw(*squashed.mean_and_log_std(outputs, tf.sigmoid), given.noise[:, 0])
        with keras.StatelessScope(list(zip(self._variables, trailing, strict=True))):
            soft_values = self.value(given.last_inputs, actions, self._plan.target_caution) - temperature * log_probs
        whole = Minibatch(given.inputs, given.actions, given.rewards + given.discounts * soft_values, given.noise[:, 1])
        parts = zip(*(tf.split(tensor, steps) for tensor in tf.nest.flatten(whole)), strict=True)
        return trailing, [tf.nest.pack_sequence_as(whole, list(part)) for part in parts]

    def _objective(self, inputs: list[tf.Tensor], actions: tf.Tensor, targets: tf.Tensor) -> Terms:
        """The negative log-likelihood, with each example weighted by its σ, and the Fisher with the same weights."""
        values, spreads = self._predictions(inputs, actions)
        errors = values - targets[:, None]
        weights = tf.stop_gradient(spreads / tf.reduce_mean(spreads))
        loss = len(self.networks) * tf.reduce_mean(weights * (tf.square(errors / spreads) / 2 + tf.math.log(spreads)))
        fisher = kfac.Normal(values, spreads / tf.sqrt(weights))
        penalties = [penalty for network in self.networks for penalty in network.penalties()]
        return Terms(loss, [fisher], {"squared_error": tf.reduce_mean(tf.square(errors))}).penalized(penalties)
