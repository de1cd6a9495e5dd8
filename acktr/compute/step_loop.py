"""Gradient steps in a row, of one optimiser or of several in turns, with one call for all that need no host.

A small network's step costs more in calls from Python than in arithmetic. So the steps between two updates of the
statistics run as a loop in one graph, which XLA compiles once a run has gone on long enough to repay that.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from acktr.compute.batching import without_numbers
from acktr.compute.state import Undo
from acktr.compute.variables import is_host
from acktr.compute.xla import Accelerated

_FEWEST_ROUNDS = 3  # for which a loop is worth its trace
_MOST_BATCHES, _MOST_BYTES = 16, 2**24  # in one stack. Larger batches gain nothing from sharing a call

Rows = list[tuple[float, ...]]


class Stepping(Protocol):
    """An optimiser whose step, where it needs nothing from the host, can be traced into another graph."""

    steps: int

    def step(self, *batch: Any, mask: Any = None) -> Any:
        """Take any step by itself, and return its report."""

    def steps_ahead(self, most: int) -> int:
        """Return how many of the next `most` steps need nothing from the host."""

    def prepare(self, batch: tuple[Any, ...], most: int) -> int:
        """Do the host's part of the next step now, and return `steps_ahead` with that step. 0 if it cannot be done."""

    def begin_steps(self, count: int) -> tuple[Any, Any, Rows]:
        """Return the state that steps change, the state that they only read, and a row of numbers for each step."""

    def trace_step(self, state: Any, fixed: Any, numbers: tf.Tensor, batch: tuple[Any, ...]) -> tuple[Any, Any, Any]:
        """Return the new state, a vector whose first element is 0 if the step was skipped, and the objective's aux."""

    def end_steps(self, state: Any, rows: Rows, outcomes: np.ndarray, aux: Sequence[Any]) -> list[Any]:
        """Take back the state after the steps with these rows, and return their reports."""

    def restore_point(self) -> Undo: ...


class Turn(NamedTuple):
    """An optimiser's part in a round. Both functions run eagerly or in a graph."""

    optimizer: Stepping
    batch: Callable[[Any, Any], tuple[Any, ...]]  # from the data and the round's number to the objective's tensors
    after: Callable[[], None] = lambda: None  # what follows each step


class StepLoop:
    """Gives the weights that `step` would, up to rounding. The first optimiser steps in every round.

    With several optimisers, each takes its statistics before the loop. So none's may depend on another's weights.
    """

    def __init__(self, *turns: Turn) -> None:
        self._turns = turns
        self._steps = [tf.function(functools.partial(_trace_turn, turn), autograph=False) for turn in turns]
        self._loop = Accelerated(self._trace_loop, self._traced_steps)

    def __call__(self, data: Any, takes: np.ndarray, *, mask: Any = None, planned: float = 0) -> list[list[Any]]:
        """Return each optimiser's reports. `takes`, [rounds, optimisers], says who steps; a row of none ends it.

        The loop is traced for each shape of `data` and `takes`. `planned` are the whole run's rounds, if known.
        """
        reports: list[list[Any]] = [[] for _ in self._turns]
        end = int(takes[:, 0].sum())
        while (start := len(reports[0])) < end:
            new = len(takes) >= _FEWEST_ROUNDS and self._together(data, takes, start, end, planned)
            for own, more in zip(reports, new or self._alone(data, takes[start], start, mask), strict=True):
                own += more
        return reports

    def _alone(self, data: Any, takes: np.ndarray, number: int, mask: Any) -> list[list[Any]]:
        def step(turn: Turn) -> Any:
            report = turn.optimizer.step(*turn.batch(data, number), mask=mask)
            turn.after()
            return report

        return [[step(turn)] if steps else [] for turn, steps in zip(self._turns, takes, strict=True)]

    def _together(self, data: Any, takes: np.ndarray, start: int, stop: int, planned: float) -> list[list[Any]] | None:
        """Run the rounds from `start` until one needs the host or skips a step. Return None if the first needs it."""
        optimizers, undos = [turn.optimizer for turn in self._turns], list[Undo]()
        for index, optimizer in enumerate(optimizers):
            rounds = (start + np.flatnonzero(takes[start:stop, index])).tolist() or [stop - 1]
            undos.append(optimizer.restore_point())
            ahead = optimizer.steps_ahead(len(rounds))
            if not ahead and len(optimizers) > 1:  # else `step` does as well, and spares a forward pass
                ahead = optimizer.prepare(self._turns[index].batch(data, rounds[0]), len(rounds))
            if not ahead:
                for undo in undos:
                    undo()
                return None
            stop = rounds[ahead] if ahead < len(rounds) else stop

        counts = takes[start:stop].sum(0).tolist()
        begun = [each.begin_steps(max(count, 1)) for each, count in zip(optimizers, counts, strict=True)]
        tables = [(state, fixed, _table(rows, len(takes), state)) for state, fixed, rows in begun]
        span = np.array([start, stop], np.int32)
        stopped, results = self._loop(optimizers[0].steps, planned, data, takes, span, tables)
        reports = []
        for index, (state, outcomes, aux) in enumerate(results):
            count = int(takes[start : int(stopped), index].sum())
            outcomes = outcomes.numpy()[:count]
            if not (count and outcomes[0, 0]):
                undos[index]()  # what was prepared for a step that was not taken
            reports.append(optimizers[index].end_steps(state, begun[index][2][:count], outcomes, aux[:count]))
        return reports

    def _traced_steps(self, data: Any, takes: tf.Tensor, span: tf.Tensor, tables: Any) -> list[Any]:
        return [
            step.get_concrete_function(state, fixed, table[0], turn.batch(data, span[0]))
            for step, turn, (state, fixed, table) in zip(self._steps, self._turns, tables, strict=True)
        ]

    def _trace_loop(self, data: Any, takes: tf.Tensor, span: tf.Tensor, tables: Any) -> Any:
        """Return the round that it stopped before, and each optimiser's state, outcomes and aux for each step."""
        size, steps = takes.shape[0], self._traced_steps(data, takes, span, tables)
        records = [step.structured_outputs[1:] for step in steps]  # the structure of an outcome and an aux

        def take(index: int, number: tf.Tensor, state: Any, count: tf.Tensor, arrays: Any) -> Any:
            _, fixed, table = tables[index]
            batch = self._turns[index].batch(data, number)
            state, *record = steps[index](state, fixed, tf.gather(table, count), batch)
            written = [array.write(count, x) for array, x in zip(arrays, _tensors(record), strict=True)]
            return record[0][0] > 0, (state, count + 1, written)

        def one_round(number: tf.Tensor, _: tf.Tensor, carried: Any) -> Any:
            results = [take(0, number, *carried[0])]
            for index, own in enumerate(carried[1:], 1):
                taken, passed = functools.partial(take, index, number, *own), functools.partial(_passed, own)
                results.append(tf.cond(tf.gather(takes[:, index], number), taken, passed))
            return number + 1, tf.reduce_all([finite for finite, _ in results]), [own for _, own in results]

        carried = [
            (state, tf.constant(0), [_array_like(tensor, size) for tensor in _tensors(record)])
            for (state, _, _), record in zip(tables, records, strict=True)
        ]
        first = span[0], tf.constant(True), carried
        stopped, _, carried = tf.while_loop(
            lambda n, finite, _: finite & (n < span[1]), one_round, first, parallel_iterations=1
        )
        results = []
        for (state, _, (outcomes, *arrays)), (_, aux) in zip(carried, records, strict=True):
            rows = [tf.unstack(array.stack(), size) for array in arrays]
            results.append((state, outcomes.stack(), [_filled(aux, [x[row] for x in rows]) for row in range(size)]))
        return stopped, results


def stacked(batches: Iterable[Any]) -> Iterator[tuple[Any, np.ndarray | None]]:
    """Yield runs of batches of one shape, stacked and padded to one length, with their `takes`.

    A batch that cannot share a call, as it is large or holds more than arrays, comes as it is and with None.
    """
    for (size_in_bytes, *_), alike in itertools.groupby(map(_as_tensors, batches), _layout):
        size = min(_MOST_BATCHES, _MOST_BYTES // max(size_in_bytes, 1))
        while run := list(itertools.islice(alike, size if size >= _FEWEST_ROUNDS else 1)):
            if len(run) < _FEWEST_ROUNDS:
                yield from ((batch, None) for batch in run)
            else:
                padded = run + run[-1:] * (size - len(run))
                yield tf.nest.map_structure(_stack, *padded), np.arange(size)[:, None] < len(run)


def row_of(stack: Any, number: Any) -> Any:
    def row(leaf: Any) -> Any:
        if isinstance(number, int) and is_host(leaf.device):  # a view costs a tenth of an eager op
            return np.asarray(leaf)[number, ...]
        return tf.gather(leaf, number)

    return tf.nest.map_structure(lambda leaf: None if leaf is None else row(leaf), stack)


def _layout(batch: Any) -> tuple[Any, ...]:
    """Return a batch's bytes, and what tells its shapes from another's."""
    leaves = _tensors(batch)
    if not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
        return (_MOST_BYTES,)
    kinds = [(tuple(leaf.shape), leaf.dtype) for leaf in leaves]
    structure = tf.nest.map_structure(lambda leaf: leaf is None, batch)
    return sum(math.prod(shape) * dtype.size for shape, dtype in kinds), kinds, structure


def _as_tensors(batch: Any) -> Any:
    """This copies, since a generator may fill the same array again before the batch has had its step."""
    return tf.nest.map_structure(
        lambda x: tf.constant(x.copy()) if isinstance(x, np.ndarray) else x, without_numbers(batch)
    )


def _stack(*leaves: Any) -> tf.Tensor | None:
    return None if leaves[0] is None else tf.stack(leaves)


def _table(rows: Rows, size: int, state: Any) -> np.ndarray:
    return np.array([*rows, *rows[-1:] * (size - len(rows))], tf.nest.flatten(state)[0].dtype.as_numpy_dtype)


def _trace_turn(turn: Turn, state: Any, fixed: Any, numbers: tf.Tensor, batch: tuple[Any, ...]) -> Any:
    result = turn.optimizer.trace_step(state, fixed, numbers, batch)
    turn.after()
    return result


def _passed(carried: Any) -> Any:
    return tf.constant(True), carried


def _array_like(tensor: tf.Tensor, size: int) -> tf.TensorArray:
    if not (isinstance(tensor, tf.Tensor) and tensor.shape.is_fully_defined()):
        raise ValueError(f"Steps taken together need an aux of fixed shapes, not {tensor.shape}. Take them one by one.")
    return tf.TensorArray(tensor.dtype, size, element_shape=tensor.shape)


def _tensors(structure: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def _filled(structure: Any, tensors: Sequence[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), structure)
