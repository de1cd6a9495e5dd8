"""What a model predicts. These distributions define the curvature; the objective's loss is separate.

Each has parameters z, a weight w and a root B with BBᵀ = the Fisher in z of one example's negative
log-likelihood. The model's curvature is F = (1/N) Σ w Jᵀ B Bᵀ J with J = ∂z/∂θ.
"""

from abc import ABC, abstractmethod
from typing import Any

import tensorflow as tf


def _floats(value: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    return tensor if tensor.dtype in (tf.float32, tf.float64) else tf.cast(tensor, tf.float32)


class Distribution(ABC):
    """Every method takes and returns one tensor for each of `parameters`, in that shape."""

    def __init__(self, parameters: list[tf.Tensor], weight: float, targets: Any) -> None:
        if not tf.is_tensor(weight) and not weight >= 0:
            raise ValueError(f"A distribution's weight must be zero or more, but is {weight}.")
        self.parameters = parameters
        self.weight = weight
        self.targets = targets
        self.dtype = parameters[0].dtype

    @abstractmethod
    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        """Return targets drawn from the distribution, given a stateless seed."""

    @abstractmethod
    def score(self, targets: Any) -> list[tf.Tensor]:
        """Return ∂(−log p(targets))/∂z for each example, without the weight."""

    @abstractmethod
    def root(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return B u."""

    def root_transpose(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return Bᵀu. This default is for a symmetric B."""
        return self.root(vectors)


class Categorical(Distribution):
    """A softmax over the last axis of `logits`. Targets are class numbers or one-hot rows."""

    def __init__(self, logits: Any, *, weight: float = 1.0, targets: Any = None) -> None:
        super().__init__([_floats(logits)], weight, targets)
        (self.logits,) = self.parameters

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform(tf.shape(self.logits), seed, 1e-20, 1.0, self.dtype)
        return tf.argmax(self.logits - tf.math.log(-tf.math.log(uniform)), axis=-1, output_type=tf.int32)

    def score(self, targets: Any) -> list[tf.Tensor]:
        targets = tf.convert_to_tensor(targets)
        if targets.shape.rank < self.logits.shape.rank or targets.shape[-1] != self.logits.shape[-1]:
            classes = tf.reshape(tf.cast(targets, tf.int32), tf.shape(self.logits)[:-1])
            targets = tf.one_hot(classes, tf.shape(self.logits)[-1])
        return [tf.nn.softmax(self.logits) - tf.cast(targets, self.dtype)]

    def root(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """B = diag √p − p √pᵀ."""
        probabilities = tf.nn.softmax(self.logits)
        scaled = tf.sqrt(probabilities) * vectors[0]
        return [scaled - probabilities * tf.reduce_sum(scaled, -1, keepdims=True)]

    def root_transpose(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        probabilities = tf.nn.softmax(self.logits)
        return [tf.sqrt(probabilities) * (vectors[0] - tf.reduce_sum(probabilities * vectors[0], -1, keepdims=True))]


class Bernoulli(Distribution):
    """An independent coin for each element of `logits`."""

    def __init__(self, logits: Any, *, weight: float = 1.0, targets: Any = None) -> None:
        super().__init__([_floats(logits)], weight, targets)
        (self.logits,) = self.parameters

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform(tf.shape(self.logits), seed, dtype=self.dtype) < tf.sigmoid(self.logits)

    def score(self, targets: Any) -> list[tf.Tensor]:
        return [tf.sigmoid(self.logits) - tf.reshape(tf.cast(targets, self.dtype), tf.shape(self.logits))]

    def root(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.sqrt(tf.sigmoid(self.logits) * tf.sigmoid(-self.logits)) * vectors[0]]


class Normal(Distribution):
    """An independent normal for each element of `mean`. `stddev` broadcasts, and may depend on variables.

    With the default `stddev` this is the curvature of half the squared error, summed over outputs.
    """

    def __init__(self, mean: Any, stddev: Any = 1.0, *, weight: float = 1.0, targets: Any = None) -> None:
        self.mean = _floats(mean)
        if tf.is_tensor(stddev) or hasattr(stddev, "__tf_tensor__"):
            # Broadcasting here gives the graph a tensor whose gradient is still per example,
            # and whose rows can be traced to the same examples as the mean's.
            spread = 0 * tf.stop_gradient(self.mean) + tf.cast(stddev, self.mean.dtype)
            self.stddev = tf.ensure_shape(spread, self.mean.shape)
            super().__init__([self.mean, self.stddev], weight, targets)
        else:
            self.stddev = tf.cast(tf.constant(stddev, tf.float64), self.mean.dtype)
            super().__init__([self.mean], weight, targets)

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return self.mean + self.stddev * tf.random.stateless_normal(tf.shape(self.mean), seed, dtype=self.dtype)

    def score(self, targets: Any) -> list[tf.Tensor]:
        z = (tf.reshape(tf.cast(targets, self.dtype), tf.shape(self.mean)) - self.mean) / self.stddev
        return [-z / self.stddev, (1 - z * z) / self.stddev][: len(self.parameters)]

    def root(self, vectors: list[tf.Tensor]) -> list[tf.Tensor]:
        """The Fisher in (mean, σ) is diag(1, 2) / σ²."""
        return [factor * vector / self.stddev for factor, vector in zip((1.0, 2**0.5), vectors, strict=False)]
