"""The policies' distributions over encoded actions.

On-policy they are softmaxes and normals, in TensorFlow and again in NumPy. From replay the policy is a normal whose σ
depends on the observation, squashed by tanh; a network's outputs are then the means, and a number for each σ.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from acktr import kfac
from acktr.policies.actions import ILLEGAL, ActionCodec

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_LOWEST, _RANGE = -5.0, 7.0  # of a squashed normal's log σ
_OFFSET = 0.75  # so that an output of 0 is a σ of 0.8, whose squashed samples are nearly uniform
_WIDEST_USEFUL_STD = 2.0  # in half-ranges. At this σ, over 60% of the samples are clipped


class ActionDistribution:
    """Independent softmax choices and normal numbers. Leading axes are the batch's."""

    def __init__(
        self, codec: ActionCodec, outputs: tf.Tensor, log_std: tf.Tensor | None, masks: tf.Tensor | None
    ) -> None:
        if masks is not None:  # before the split, which a GPU cannot do to booleans
            legal = tf.pad(
                tf.cast(masks, tf.float32),
                [*[(0, 0)] * (masks.shape.rank - 1), (0, codec.num_continuous)],
                constant_values=1,
            )
            outputs = tf.where(legal > 0, outputs, ILLEGAL)
        *logits, self.mean = tf.split(outputs, [*codec.options, codec.num_continuous], axis=-1)
        self.logits, self.log_std, self._bounded = logits, log_std, codec.bounded
        self._log_probabilities = [tf.nn.log_softmax(part) for part in logits]

    def log_probability(self, actions: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """An action at a bound stands for every sample beyond it, so it has the probability of that whole tail.

        This makes the gradient right for clipped actions, which are all that an environment or a user keeps.
        """
        terms = [
            tf.reduce_sum(part * tf.one_hot(actions["discrete"][..., index], part.shape[-1]), -1)
            for index, part in enumerate(self._log_probabilities)
        ]
        if self.log_std is not None:
            z = (actions["continuous"] - self.mean) * tf.exp(-self.log_std)
            density = -0.5 * z * z - self.log_std - LOG_ROOT_TWO_PI
            tail = tf.math.log(0.5 * tf.math.erfc(tf.minimum(actions["sides"] * z, 8.0) / math.sqrt(2)))
            terms.append(tf.reduce_sum(tf.where(actions["sides"] == 0, density, tail), -1))
        return tf.add_n(terms)

    def entropy(self) -> tf.Tensor:
        """That of the distribution before clipping."""
        terms = [-tf.reduce_sum(tf.exp(part) * part, -1) for part in self._log_probabilities]
        if self.log_std is not None:
            terms.append(tf.reduce_sum(self.log_std + LOG_ROOT_TWO_PI + 0.5))
        return sum(terms)

    def excess_entropy(self) -> tf.Tensor:
        """The part of `entropy` that comes from a σ too wide for the bounds. A bonus on it would grow σ without end."""
        if self.log_std is None:
            return tf.zeros([])
        return tf.reduce_sum(tf.nn.relu(self.log_std - math.log(_WIDEST_USEFUL_STD)) * self._bounded)

    def curvature(self, weight: float) -> list[kfac.Distribution]:
        normal = [] if self.log_std is None else [kfac.Normal(self.mean, tf.exp(self.log_std), weight=weight)]
        return [*(kfac.Categorical(part, weight=weight) for part in self.logits), *normal]


def log_choices(codec: ActionCodec, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return the log-probability of each option of each choice, as [N, logits]. A masked one has −∞."""
    logits = outputs[:, : codec.num_logits].astype(np.float64)
    logits = logits if masks is None else np.where(masks, logits, -np.inf)
    return np.concatenate([logits[:, :0], *(special.log_softmax(logits[:, c], 1) for c in codec.logit_columns)], 1)


def log_probabilities(
    codec: ActionCodec,
    outputs: np.ndarray,
    log_std: np.ndarray,
    masks: np.ndarray | None,
    actions: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return log π of N encoded actions. One that lies at a bound has the probability of the tail beyond it."""
    starts = np.array([columns.start for columns in codec.logit_columns], int)
    chosen = np.take_along_axis(log_choices(codec, outputs, masks), actions["discrete"] + starts, 1)
    z = (actions["continuous"] - outputs[:, codec.num_logits :]) * np.exp(-log_std)
    continuous, clipped = -0.5 * z * z - log_std - LOG_ROOT_TWO_PI, actions["sides"] != 0
    continuous[clipped] = special.log_ndtr(-(actions["sides"] * z)[clipped])
    return chosen.sum(1) + continuous.sum(1)


def squashed_parameters(outputs: Any, sigmoid: Any = special.expit) -> tuple[Any, Any]:
    """Return those of the normal before the squash. For tensors, pass TensorFlow's sigmoid."""
    size = outputs.shape[-1] // 2
    return outputs[..., :size], _LOWEST + _RANGE * sigmoid(outputs[..., size:] + _OFFSET)


def squashed_sample(mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a = tanh(mean + σ × noise), and log π(a) = log N − Σ log(1 − a²), which is written not to overflow."""
    drawn = mean + tf.exp(log_std) * noise
    log_slope = 2 * (np.log(2) - drawn - tf.nn.softplus(-2 * drawn))
    return tf.tanh(drawn), -tf.reduce_sum(0.5 * noise * noise + log_std + LOG_ROOT_TWO_PI + log_slope, -1)
