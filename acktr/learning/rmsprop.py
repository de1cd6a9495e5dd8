"""RMSProp on the same objectives, pieces and replicas as K-FAC. It makes the agent the paper's A2C baseline."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.compute.batching import cut, join, summed
from acktr.compute.compiled import Compiled
from acktr.compute.replicas import Replicas
from acktr.compute.undo import Undo, remember
from acktr.compute.variables import Variable, backing, handle_in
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
        micro_batches: int = 1,
        jit_compile: bool = False,
    ) -> None:
        self._weights = [backing(variable) for variable in variables]
        self._learning_rate, self._max_norm = learning_rate, max_norm
        self._objective, self._micro_batches, self._replicas = objective, micro_batches, Replicas()
        self._measure = self._replicas.spread(Compiled(self._gradient, jit_compile=jit_compile))
        self._squares = [tf.ones(weight.shape) for weight in self._weights]
        self._apply = Compiled(self._move)
        self.skipped_steps = 0

    def step(self, *batch: Any, mask: Any = None) -> StepReport:
        rounds = cut(batch, mask, self._replicas, self._micro_batches, None, [])
        pieces = [piece for each in rounds for piece in each]
        size = sum(len(piece.rows) for piece in pieces) * self._replicas.num_workers
        arguments = [[(piece.batch, np.array(len(piece.rows) / size, np.float32)) for piece in each] for each in rounds]
        (*gradient, scalars), outputs = summed(self._replicas, [self._measure] * len(rounds), arguments)
        loss, gradient_sum = np.asarray(scalars).tolist()
        finite, rate, clip = math.isfinite(loss + gradient_sum), self._learning_rate(0), 0.0
        if finite:
            self._squares, clip = self._apply(gradient, self._squares, np.array(rate, np.float32))
        self.skipped_steps += not finite
        return StepReport(
            loss=loss,
            clip=float(clip),
            learning_rate=rate,
            skipped=not finite,
            wait_seconds=0.0,
            aux=join(pieces, outputs),
            **dict.fromkeys(("kl", "momentum", "damping", "predicted_change", "rho"), math.nan),
        )

    def restore_point(self) -> Undo:
        return remember(self)

    def get_state(self) -> dict[str, np.ndarray]:
        squares = {f"squares/{index}": tensor.numpy() for index, tensor in enumerate(self._squares)}
        return {**squares, "counters/skipped": np.array(self.skipped_steps)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._squares = [tf.constant(state[f"squares/{index}"]) for index in range(len(self._weights))]
        self.skipped_steps = int(state["counters/skipped"])

    def close(self) -> None:
        """It has no thread to stop."""

    def _gradient(self, batch: tuple[Any, ...], share: tf.Tensor) -> Any:
        loss, _, aux = self._objective(*batch)
        found = tf.gradients(loss, [handle_in(loss.graph, weight) for weight in self._weights])
        dense = [
            tf.zeros(w.shape) if g is None else tf.cast(tf.convert_to_tensor(g), tf.float32)
            for w, g in zip(self._weights, found, strict=True)
        ]
        gradient = [share * tensor for tensor in dense]
        return [*gradient, tf.stack([share * loss, tf.add_n([tf.reduce_sum(tensor) for tensor in gradient])])], aux

    def _move(self, gradient: list[tf.Tensor], squares: list[tf.Tensor], rate: tf.Tensor) -> Any:
        clip = tf.minimum(1.0, self._max_norm / tf.linalg.global_norm(gradient))
        squares = [_DECAY * s + (1 - _DECAY) * tf.square(clip * g) for s, g in zip(squares, gradient, strict=True)]
        for weight, g, s in zip(self._weights, gradient, squares, strict=True):
            weight.assign_sub(rate * clip * g * tf.math.rsqrt(s + _EPSILON))
        return squares, clip
