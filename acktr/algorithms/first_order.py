"""RMSProp and Adam on the same objectives, pieces and replicas as K-FAC. They are the controls."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from acktr.compute.batching import cut, join, summed
from acktr.compute.compiled import Compiled
from acktr.compute.replicas import Replicas
from acktr.compute.state import Undo, prefixed, remember
from acktr.compute.step_loop import Rows
from acktr.compute.variables import Variable, backing, handle_in
from acktr.kfac import StepReport

Slots = dict[str, list[tf.Tensor]]


class FirstOrder(ABC):
    """A rule's `slots` are its running averages, one tensor for each variable, by their names and first values."""

    slots: ClassVar[dict[str, float]]

    def __init__(
        self,
        objective: Callable[..., Any],
        variables: Sequence[Variable],
        *,
        learning_rate: Callable[[int], float],
        max_norm: float | None,
        micro_batches: int = 1,
        jit_compile: bool = False,
    ) -> None:
        self._weights = [backing(variable) for variable in variables]
        self._constraints = [variable.constraint for variable in variables]
        self._learning_rate, self._max_norm = learning_rate, max_norm
        self._objective, self._micro_batches, self._replicas = objective, micro_batches, Replicas()
        self._measure = self._replicas.spread(Compiled(self._gradient, jit_compile=jit_compile))
        self._slots = {name: [tf.fill(w.shape, first) for w in self._weights] for name, first in self.slots.items()}
        self._apply = Compiled(self._move)
        self._one_call = not (self._replicas.strategy or micro_batches > 1 or jit_compile)
        self.steps = self.skipped_steps = 0

    def step(self, *batch: Any, mask: Any = None) -> StepReport:
        rounds = cut(batch, mask, self._replicas, self._micro_batches, None, [])
        pieces = [piece for each in rounds for piece in each]
        size = sum(len(piece.rows) for piece in pieces) * self._replicas.num_workers
        arguments = [[(piece.batch, np.array(len(piece.rows) / size, np.float32)) for piece in each] for each in rounds]
        (*gradient, scalars), outputs = summed(self._replicas, [self._measure] * len(rounds), arguments)
        loss, gradient_sum = np.asarray(scalars).tolist()
        finite, rate, clip = math.isfinite(loss + gradient_sum), self._learning_rate(0), 0.0
        if finite:
            self._slots, clip = self._apply(gradient, self._slots, np.array([rate, self.steps + 1], np.float32))
        return self._count(finite, loss, float(clip), rate, join(pieces, outputs))

    # For a `StepLoop`, whose `Stepping` describes them.

    def steps_ahead(self, most: int) -> int:
        return most * self._one_call

    def prepare(self, batch: tuple[Any, ...], most: int) -> int:
        return self.steps_ahead(most)

    def begin_steps(self, count: int) -> tuple[Any, Any, Rows]:
        return self._slots, (), [(self._learning_rate(0), self.steps + 1 + index) for index in range(count)]

    def trace_step(self, state: Any, fixed: Any, numbers: tf.Tensor, batch: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        (*gradient, scalars), aux = self._gradient(batch, tf.ones([]))
        finite = tf.math.is_finite(tf.reduce_sum(scalars))
        slots, clip = tf.cond(finite, lambda: self._move(gradient, state, numbers), lambda: (state, tf.zeros([])))
        return slots, tf.stack([tf.cast(finite, tf.float32), scalars[0], clip]), aux

    def end_steps(self, state: Any, rows: Rows, outcomes: np.ndarray, aux: Sequence[Any]) -> list[StepReport]:
        self._slots = state
        steps = zip(rows, outcomes.tolist(), aux, strict=True)
        return [self._count(bool(finite), loss, clip, row[0], own) for row, (finite, loss, clip), own in steps]

    def _count(self, finite: bool, loss: float, clip: float, rate: float, aux: Any) -> StepReport:
        self.steps += finite
        self.skipped_steps += not finite
        return StepReport(
            loss=loss,
            clip=clip,
            learning_rate=rate,
            skipped=not finite,
            wait_seconds=0.0,
            aux=aux,
            **dict.fromkeys(("kl", "momentum", "damping", "predicted_change", "rho"), math.nan),
        )

    def restore_point(self) -> Undo:
        return remember(self)

    def get_state(self) -> dict[str, np.ndarray]:
        slots = {f"{name}/{i}": each.numpy() for name, tensors in self._slots.items() for i, each in enumerate(tensors)}
        return slots | prefixed("counters", {"steps": self.steps, "skipped": self.skipped_steps})

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._slots = {
            name: [tf.constant(state[f"{name}/{i}"]) for i in range(len(self._weights))] for name in self.slots
        }
        self.steps, self.skipped_steps = int(state.get("counters/steps", 0)), int(state["counters/skipped"])

    def close(self) -> None:  # noqa: B027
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

    def _move(self, gradient: list[tf.Tensor], slots: Slots, numbers: tf.Tensor) -> Any:
        clip = tf.minimum(1.0, self._max_norm / tf.linalg.global_norm(gradient)) if self._max_norm else tf.ones([])
        slots, changes = self._rule(gradient, clip, slots, *tf.unstack(numbers))
        for weight, change, constraint in zip(self._weights, changes, self._constraints, strict=True):
            weight.assign_sub(change)
            if constraint is not None:
                weight.assign(constraint(weight))
        return slots, clip

    @abstractmethod
    def _rule(self, gradient: list[tf.Tensor], clip: tf.Tensor, slots: Slots, *numbers: tf.Tensor) -> Any:
        """Return the new slots, and what to subtract from the weights. `numbers` are η and the step's number."""


class RmsProp(FirstOrder):
    """s ← 0.99 s + 0.01 g² from s = 1; θ ← θ − η g / √(s + 1e-5), with g cut to `max_norm`.

    That is TensorFlow 1's form, which the baseline used. Keras's starts from s = 0, and takes far longer first steps.
    """

    slots: ClassVar = {"squares": 1.0}

    def _rule(self, gradient: list[tf.Tensor], clip: tf.Tensor, slots: Slots, *numbers: tf.Tensor) -> Any:
        squares = _averaged(0.99, slots["squares"], [tf.square(clip * g) for g in gradient])
        changes = [numbers[0] * clip * g * tf.math.rsqrt(s + 1e-5) for g, s in zip(gradient, squares, strict=True)]
        return {"squares": squares}, changes


class Adam(FirstOrder):
    """Kingma and Ba's, with Keras's defaults."""

    slots: ClassVar = {"means": 0.0, "squares": 0.0}

    def _rule(self, gradient: list[tf.Tensor], clip: tf.Tensor, slots: Slots, *numbers: tf.Tensor) -> Any:
        means = _averaged(0.9, slots["means"], gradient)
        squares = _averaged(0.999, slots["squares"], [tf.square(g) for g in gradient])
        rate = numbers[0] * tf.sqrt(1 - 0.999 ** numbers[1]) / (1 - 0.9 ** numbers[1])
        changes = [rate * m / (tf.sqrt(s) + 1e-7) for m, s in zip(means, squares, strict=True)]
        return {"means": means, "squares": squares}, changes


def _averaged(decay: float, old: list[tf.Tensor], new: list[tf.Tensor]) -> list[tf.Tensor]:
    return [decay * a + (1 - decay) * b for a, b in zip(old, new, strict=True)]
