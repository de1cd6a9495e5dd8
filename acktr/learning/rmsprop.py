"""RMSProp on the same objectives, pieces and replicas as K-FAC. It makes the agent the paper's A2C baseline."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.curvature.compiled import Compiled
from acktr.curvature.probe import Probe
from acktr.curvature.replicas import Replicas
from acktr.curvature.settings import KfacSettings
from acktr.curvature.variables import Variable, backing
from acktr.kfac import StepReport

_DECAY = 0.99
_EPSILON = 1e-5


class RmsProp:
    """s ← 0.99 s + 0.01 g² from s = 1; θ ← θ − η g / √(s + ε), with g cut to `max_norm`.

    That is TensorFlow 1's form, which the baseline used. Keras's starts from s = 0, and takes far longer first steps.
    """

    def __init__(
        self,
        objective: Callable[..., Any],
        variables: Sequence[Variable],
        *,
        learning_rate: Callable[[int], float],
        max_norm: float,
        **batching: Any,
    ) -> None:
        self._weights = [backing(variable) for variable in variables]
        self._learning_rate, self._max_norm = learning_rate, max_norm
        self._probe = Probe(objective, variables, KfacSettings(learning_rate=learning_rate, **batching), Replicas())
        self._squares = [tf.ones(weight.shape) for weight in self._weights]
        self._apply = Compiled(self._move)
        self.skipped_steps = 0

    def step(self, *batch: Any, mask: Any = None) -> StepReport:
        measured = self._probe.measure(batch, mask, 0, with_statistics=False)
        rate, clip = self._learning_rate(0), 0.0
        if measured.finite:
            self._squares, clip = self._apply(measured.gradient, self._squares, np.array(rate, np.float32))
        self.skipped_steps += not measured.finite
        return StepReport(
            loss=measured.loss,
            clip=float(clip),
            learning_rate=rate,
            skipped=not measured.finite,
            wait_seconds=0.0,
            aux=measured.aux,
            **dict.fromkeys(("kl", "momentum", "damping", "predicted_change", "rho"), math.nan),
        )

    def get_state(self) -> dict[str, np.ndarray]:
        squares = {f"squares/{index}": tensor.numpy() for index, tensor in enumerate(self._squares)}
        return {**squares, "counters/skipped": np.array(self.skipped_steps)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._squares = [tf.constant(state[f"squares/{index}"]) for index in range(len(self._weights))]
        self.skipped_steps = int(state["counters/skipped"])

    def close(self) -> None:
        """It has no thread to stop."""

    def _move(self, gradient: list[tf.Tensor], squares: list[tf.Tensor], rate: tf.Tensor) -> Any:
        clip = tf.minimum(1.0, self._max_norm / tf.linalg.global_norm(gradient))
        squares = [_DECAY * s + (1 - _DECAY) * tf.square(clip * g) for s, g in zip(squares, gradient, strict=True)]
        for weight, g, s in zip(self._weights, gradient, squares, strict=True):
            weight.assign_sub(rate * clip * g * tf.math.rsqrt(s + _EPSILON))
        return squares, clip
