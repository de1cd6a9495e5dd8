"""The policy for replay: a normal whose σ depends on the observation, squashed into the actions' bounds by tanh.

A network's outputs for one observation are the means, then a number for each σ.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from acktr.policies.likelihood import LOG_ROOT_TWO_PI
from acktr.policies.noise import Noise
from acktr.policies.snapshot import Snapshot

_LOWEST, _RANGE = -5.0, 7.0  # of log σ
_OFFSET = 0.75  # so that an output of 0 is a σ of 0.8, whose squashed samples are nearly uniform


class SquashedSnapshot(Snapshot):
    def choose(self, outputs: np.ndarray, masks: np.ndarray | None, rng: Noise | None) -> Any:
        mean, log_std = mean_and_log_std(outputs)
        drawn = mean if rng is None else mean + np.exp(log_std) * rng.standard_normal(mean.shape)
        return self.actions.sample(np.tanh(drawn), log_std, None, None)


def mean_and_log_std(outputs: Any, sigmoid: Any = special.expit) -> tuple[Any, Any]:
    """Return those of the normal before the squash. For tensors, pass TensorFlow's sigmoid."""
    size = outputs.shape[-1] // 2
    return outputs[..., :size], _LOWEST + _RANGE * sigmoid(outputs[..., size:] + _OFFSET)


def draw(mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a = tanh(mean + σ × noise), and log π(a) = log N − Σ log(1 − a²), which is written not to overflow."""
    drawn = mean + tf.exp(log_std) * noise
    log_slope = 2 * (np.log(2) - drawn - tf.nn.softplus(-2 * drawn))
    return tf.tanh(drawn), -tf.reduce_sum(0.5 * noise * noise + log_std + LOG_ROOT_TWO_PI + log_slope, -1)
