"""The critics' second task: to predict what an action leads to.

A value depends little on one action, and the next observation a lot. Features that are learnt for both give the actor a
truer slope. Where two critics' predictions differ, the agent has seen little.
"""

import numpy as np
import tensorflow as tf

from acktr import kfac
from acktr.algorithms.losses import LossOutput

_MOST_FEATURES = 31  # more are projected onto this many random directions, so that the head stays cheap
_LARGEST_TARGET = 5.0  # in deviations
_AGREEMENT = 1e-4  # a squared difference below which two predictions count as the same


class DynamicsHead:
    """Predicts the change of the observation's vector and the reward, over the steps of a return.

    `outputs` are [examples, critics, width]. With a `coefficient` of 0 there are none.
    """

    def __init__(self, features: int, coefficient: float) -> None:
        self.width = min(features, _MOST_FEATURES) + 1 if coefficient else 0
        self._features, self._weight = features, coefficient / max(self.width, 1)

    def targets(self, before: list[tf.Tensor], after: list[tf.Tensor], rewards: tf.Tensor) -> tf.Tensor:
        """Return [examples, width], each column standardised over the examples. The lists are a network's inputs."""
        changes = [_standardized(after[0] - before[0])] if self._features else []
        if self._features > _MOST_FEATURES:
            directions = np.random.default_rng(0).standard_normal((self._features, _MOST_FEATURES))
            changes = [_standardized(changes[0] @ directions.astype(np.float32))]
        return tf.concat([*changes, _standardized(rewards[:, None])], 1)

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> LossOutput:
        """coefficient × half the mean squared error of each critic, with the Fisher of that."""
        loss = self._weight * tf.nn.l2_loss(outputs - targets[:, None]) / outputs.shape[0]
        return LossOutput(loss, [kfac.Normal(outputs, weight=self._weight)], {})


def novelty(outputs: tf.Tensor) -> tf.Tensor:
    """Return the logarithm of two critics' mean squared difference, less its mean over the examples."""
    logs = tf.math.log(tf.reduce_mean(tf.square(outputs[:, 0] - outputs[:, 1]), 1) + _AGREEMENT)
    return logs - tf.reduce_mean(logs)


def _standardized(columns: tf.Tensor) -> tf.Tensor:
    centered = columns - tf.reduce_mean(columns, 0)
    scaled = centered * tf.math.rsqrt(tf.reduce_mean(tf.square(centered), 0) + 1e-6)
    return tf.clip_by_value(scaled, -_LARGEST_TARGET, _LARGEST_TARGET)
