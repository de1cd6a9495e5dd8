"""What a loss returns, the policy-gradient loss, and the critics' heads."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.data.minibatch import Minibatch
from acktr.policies.actions import ActionCodec
from acktr.policies.distributions import ActionDistribution
from acktr.policies.networks import Network

_LARGEST_RATIO = 2.0  # of the importance weights


class LossOutput(NamedTuple):
    """What an optimiser's objective returns."""

    loss: tf.Tensor
    predicted: list[kfac.Distribution]  # whose Fisher is the curvature
    metrics: dict[str, tf.Tensor]

    def plus(self, other: "LossOutput") -> "LossOutput":
        return LossOutput(self.loss + other.loss, self.predicted + other.predicted, self.metrics | other.metrics)

    def penalized(self, penalties: list[tf.Tensor]) -> "LossOutput":
        return self._replace(loss=tf.add_n([self.loss, *penalties])) if penalties else self


def policy_gradient_loss(
    network: Network, codec: ActionCodec, outputs: tf.Tensor, minibatch: Minibatch, entropy_coef: tf.Tensor
) -> LossOutput:
    """−mean(ρ × advantage × log π) − entropy_coef × (entropy − its excess), with the policy's Fisher.

    ρ is 1, or for actions that an older policy μ took, min(π / μ, 2) held constant.
    """
    assert minibatch.actions is not None
    log_std = None if network.log_std is None else tf.convert_to_tensor(network.log_std)
    distribution = ActionDistribution(codec, outputs, log_std, minibatch.masks)
    log_probs = distribution.log_probability(minibatch.actions)
    gains = minibatch.weights * minibatch.advantages * log_probs
    if minibatch.log_probs is not None:
        gains *= tf.stop_gradient(tf.exp(tf.minimum(log_probs - minibatch.log_probs, math.log(_LARGEST_RATIO))))
    loss, entropy = -tf.reduce_mean(gains), tf.reduce_mean(minibatch.weights * distribution.entropy())
    bonus = entropy - tf.reduce_mean(minibatch.weights) * distribution.excess_entropy()
    metrics = {"policy_loss": loss, "entropy": entropy}
    return LossOutput(loss - entropy_coef * bonus, distribution.curvature(_per_step(minibatch)), metrics)


class CriticHead(Protocol):
    """How a critic's last layer is read: from its outputs to a value, a loss and a Fisher."""

    width: int  # of that layer. A width of 1 has no axis of its own

    def value(self, outputs: tf.Tensor) -> tf.Tensor: ...

    def loss(self, outputs: tf.Tensor, minibatch: Minibatch) -> LossOutput:
        """The targets are `minibatch.returns`. The metrics have the mean squared error as `value_loss`."""


class SquaredErrorHead:
    """coefficient × mean((V − return)²), with `fisher` times the Fisher of a unit normal around V."""

    width = 1

    def __init__(self, coefficient: float, fisher: float) -> None:
        self._coefficient, self._fisher = coefficient, fisher

    def value(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def loss(self, outputs: tf.Tensor, minibatch: Minibatch) -> LossOutput:
        loss = tf.reduce_mean(minibatch.weights * tf.square(outputs - minibatch.returns))
        predicted = kfac.Normal(outputs, weight=self._fisher * _per_step(minibatch))
        return LossOutput(self._coefficient * loss, [predicted], {"value_loss": loss})


class CategoricalHead:
    """Predicts the return's distribution over evenly spaced atoms. `outputs` are logits, [examples, critics, atoms].

    Its gradient is bounded however large an error is, and it fits rare and common returns alike.
    """

    LIMIT = 5.0  # of the atoms, in the units of the scaled returns

    def __init__(self, atoms: int) -> None:
        self.width, self._spacing = atoms, 2 * self.LIMIT / (atoms - 1)
        self._atoms = np.linspace(-self.LIMIT, self.LIMIT, atoms, dtype=np.float32)

    def value(self, outputs: tf.Tensor, caution: float = 0.0) -> tf.Tensor:
        """Return each critic's mean, less `caution` × its σ."""
        probabilities = tf.nn.softmax(outputs)
        means = tf.reduce_sum(probabilities * self._atoms, -1)
        if not caution:
            return means
        variances = tf.reduce_sum(probabilities * tf.square(self._atoms - means[..., None]), -1)
        return means - caution * tf.sqrt(variances + 1e-8)

    def targets(self, outputs: tf.Tensor, weights: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor) -> tf.Tensor:
        """Return the distribution of reward + discount × Z, with each value shared between its two nearest atoms.

        Z is the critics' mixture with the `weights`.
        """
        mixture = tf.reduce_sum(weights[..., None] * tf.nn.softmax(outputs), 1)
        moved = tf.clip_by_value(rewards[:, None] + discounts[:, None] * self._atoms, -self.LIMIT, self.LIMIT)
        places = (moved + self.LIMIT) / self._spacing
        below = tf.minimum(tf.floor(places), self.width - 2)
        upward, size = mixture * (places - below), mixture.shape[0] * self.width
        slots = tf.cast(below, tf.int32) + tf.range(0, size, self.width)[:, None]
        flat = tf.math.unsorted_segment_sum(tf.stack([mixture - upward, upward]), tf.stack([slots, slots + 1]), size)
        return tf.reshape(flat, mixture.shape)

    def loss(self, outputs: tf.Tensor, minibatch: Minibatch) -> LossOutput:
        """The cross-entropy, with the softmax's Fisher."""
        targets = minibatch.returns[:, None]
        loss = -tf.reduce_sum(targets * tf.nn.log_softmax(outputs)) / outputs.shape[0]
        errors = self.value(outputs) - tf.reduce_sum(targets * self._atoms, -1)
        return LossOutput(loss, [kfac.Categorical(outputs)], {"value_loss": tf.reduce_mean(tf.square(errors))})


class NormalHead:
    """Predicts a normal distribution of the target. `outputs` are [examples, critics, 2].

    A few targets, such as those just before a fall, are far less certain than the rest. Under a plain squared error
    their noise drowns the small differences between actions, which are all that the actor needs. Under the plain
    likelihood they are hardly learnt. So an error counts by 1/σ, between the two.
    """

    width = 2
    # In the units of the scaled returns. A tenth of this gains Walker2d 5%, and costs Ant far more.
    _LEAST_STD = 0.02

    def value(self, outputs: tf.Tensor, caution: float = 0.0) -> tf.Tensor:
        """Return each critic's mean, less `caution` × its σ's excess over the floor."""
        means, stds = self._mean_and_std(outputs)
        return means - caution * (stds - self._LEAST_STD)

    def targets(self, outputs: tf.Tensor, weights: tf.Tensor, rewards: tf.Tensor, discounts: tf.Tensor) -> tf.Tensor:
        return rewards + discounts * tf.reduce_sum(weights * self.value(outputs), 1)

    def loss(self, outputs: tf.Tensor, minibatch: Minibatch) -> LossOutput:
        """The negative log-likelihood, with each example weighted by its σ, and the Fisher with the same weights."""
        means, stds = self._mean_and_std(outputs)
        errors = means - minibatch.returns[:, None]
        weights = tf.stop_gradient(stds / tf.reduce_mean(stds))
        loss = outputs.shape[1] * tf.reduce_mean(weights * (tf.square(errors / stds) / 2 + tf.math.log(stds)))
        fisher = kfac.Normal(means, stds / tf.sqrt(weights))
        return LossOutput(loss, [fisher], {"value_loss": tf.reduce_mean(tf.square(errors))})

    def _mean_and_std(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        means, logs = tf.unstack(outputs, axis=-1)
        return means, self._LEAST_STD + tf.exp(logs - 1)


def _per_step(minibatch: Minibatch) -> float:
    """The optimiser's example is a whole sequence, but the trust region is that of one step."""
    return 1 / minibatch.weights.shape[1:].num_elements()
