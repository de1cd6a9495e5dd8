"""One run of `fit`, with its held-out loss and its processor time along the way."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from acktr import KfacModel
from common.optimizer_tasks import Task

CHECKS = 40  # of the held-out loss, in a task's steps
_FIRST = 25  # steps, within which everything is traced


@dataclass
class Curve:
    """At each check: the steps, the held-out loss, and the seconds of training, start-up included."""

    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    start_up: float = 0.0  # what the first steps took beyond the median of them, which is tracing
    skipped: int = 0

    @property
    def lowest(self) -> float:
        return min((loss for loss in self.losses if math.isfinite(loss)), default=math.inf)

    def reaching(self, target: float) -> tuple[float, float]:
        """Return the steps and seconds at the first check at or below the target, or infinities."""
        reached = ((n, s) for n, loss, s in zip(self.steps, self.losses, self.seconds, strict=True) if loss <= target)
        return next(reached, (math.inf, math.inf))


class _Referee(keras.callbacks.Callback):
    def __init__(self, task: Task, inner: keras.Model, target: float, at_least: int) -> None:
        super().__init__()
        x, y = task.data()[1]
        self._held_out_loss = tf.function(lambda: task.loss(y, inner(x, training=False)))
        self._every, self._target, self._at_least = task.steps // CHECKS, target, at_least
        self._durations: list[float] = []
        self.curve = Curve()

    def on_train_begin(self, logs: Any = None) -> None:
        self._last = time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        curve, checks = self.curve, (batch + 1) % self._every == 0
        if checks and isinstance(self.model, KfacModel):
            self.model.kfac.close()  # waits for the eigensolver, whose time would otherwise pass for the check's
            curve.skipped = self.model.kfac.skipped_steps
        self._durations.append(time.process_time() - self._last)
        if checks:
            curve.steps.append(batch + 1)
            curve.losses.append(float(self._held_out_loss()))
            curve.seconds.append(sum(self._durations))
            first = np.array(self._durations[:_FIRST])
            curve.start_up = float(np.sum((first - np.median(first))[first > 4 * np.median(first)]))
            done = min(curve.losses) <= self._target and batch + 1 >= self._at_least
            self.model.stop_training = done or not math.isfinite(curve.losses[-1])
        self._last = time.process_time()


def race(
    task: Task, name: str, settings: dict[str, Any], seed: int, steps: int, target: float = 0.0, at_least: int = 0
) -> Curve:
    """Train for `steps`, or until the target is reached and `at_least` steps are taken.

    A seed gives every optimiser the same first weights and the same batches.
    """
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = inner = task.model()
    if name == "kfac":
        model = KfacModel(inner, seed=seed, **settings)
        model.compile(loss=task.loss)
    else:
        # Muon is for the hidden matrices. It leaves embeddings to AdamW itself, and is told of the last layer.
        options = {"exclude_layers": [f"{inner.layers[-1].name}/"]} if name == "muon" else {}
        optimizer = {"adamw": keras.optimizers.AdamW, "muon": keras.optimizers.Muon}[name](**settings, **options)
        model.compile(optimizer, task.loss)
    (x, y), rng = task.data()[0], np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(x)) for _ in range(steps * task.batch_size // len(x) + 1)])
    rows = tf.data.Dataset.from_tensor_slices(order[: steps * task.batch_size].reshape(steps, -1))
    referee = _Referee(task, inner, target, at_least)
    batches = rows.map(lambda chosen: (tf.gather(x, chosen), tf.gather(y, chosen)))
    model.fit(batches, shuffle=False, callbacks=[referee], verbose=0)
    return referee.curve
