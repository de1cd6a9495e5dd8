"""Callbacks of `ACKTR.learn`: the base class, the ready-made ones, and the list that calls them."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acktr.config.parsing import parse_count
from acktr.errors import InputError
from acktr.runners.evaluation import MAX_STEPS, Evaluation, evaluate
from acktr.storage.best import BestFile
from acktr.storage.recorder import Period, Recorder, recording

if TYPE_CHECKING:
    from acktr.agent import ACKTR
    from acktr.algorithms.base import UpdateReport

__all__ = ["Callback", "Evaluate", "PrintProgress", "StopAtReturn"]


class Callback:
    """The base class of callbacks. Override any of the `on_` methods, and pass an instance to `learn(callbacks=)`.

    Call `agent.stop()` in one to end training after the current update.
    """

    def on_start(self, agent: ACKTR) -> None:
        """Called before the first update of a `learn` call."""

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        """Called after each update. `report` has its losses, and the episodes that ended in its batch."""

    def on_end(self, agent: ACKTR) -> None:
        """Called after the last update, unless training raised an error."""

    def on_evaluation(self, agent: ACKTR, evaluation: Evaluation) -> None:
        """Called after each evaluation that the setting `eval_every` asks for."""

    def record(self, name: str, value: float) -> None:
        """Log `value` under `name` in the run's progress.csv and TensorBoard. It needs `learn(out=)`.

        A row has the mean of the values since the row before.
        """
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"A recorded number needs a name of one line, but got {name!r}.")
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise InputError(f"{name} must be one number to be recorded, but is {value!r}.") from None
        # Set here, since a subclass need not call our __init__.
        vars(self).setdefault("_acktr_recorded", []).append((name.strip(), number))


class Evaluate(Callback):
    """Evaluates the agent during training, keeps the best one, and stops early. It does not change what is learnt.

    - `every`: the steps between evaluations. There is also one at the end.
    - `best_path`: the file for the agent with the highest mean return. An agent that is there already is evaluated
      too, and stays until it is beaten.
    - `stop_at`: the mean return at which training stops.
    - `patience`: training stops after this many evaluations in a row with no new best.
    - `episodes`, `deterministic`, `max_steps`, `env`: as for `acktr.evaluate`.
    """

    history: list[tuple[int, Evaluation]]  # each evaluation, with the agent's steps at the time
    best_return: float  # the highest mean return in `history`

    def __init__(
        self,
        every: int,
        *,
        episodes: int = 10,
        best_path: str | Path | None = None,
        stop_at: float | None = None,
        patience: int | None = None,
        deterministic: bool = True,
        max_steps: int = MAX_STEPS,
        env: Any = None,
    ) -> None:
        self._every, self._episodes = parse_count("every", every, 1), parse_count("episodes", episodes, 1)
        self._best = None if best_path is None else BestFile(Path(best_path))
        self._stop_at, self._patience = stop_at, patience
        self._options = {"deterministic": deterministic, "max_steps": max_steps, "env": env}
        self._stale = 0
        self.history, self.best_return = [], -math.inf

    def on_start(self, agent: ACKTR) -> None:
        self._period = Period(self._every, agent.steps)
        if self._options["env"] is None:
            agent.make_env().close()  # if that cannot be done, say so before training

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        if self._period.passed(agent.steps):
            self._evaluate(agent)

    def on_end(self, agent: ACKTR) -> None:
        if not self.history or self.history[-1][0] != agent.steps:
            self._evaluate(agent)

    def _evaluate(self, agent: ACKTR) -> Evaluation:
        result = evaluate(agent, self._episodes, **self._options)
        self.history.append((agent.steps, result))
        self._stale += 1
        if result.mean_return > self.best_return:
            self.best_return, self._stale = result.mean_return, 0
        if self._best is not None and result.mean_return > self._best.score_to_beat(
            agent, self._episodes, self._options
        ):
            self._best.save(agent, result.mean_return)
        reached = self._stop_at is not None and result.mean_return >= self._stop_at
        if reached or (self._patience is not None and self._stale >= max(self._patience, 1)):
            agent.stop()
        return result


class StopAtReturn(Callback):
    """Stops training once the mean return of the last `episodes` training episodes is `target` or more."""

    def __init__(self, target: float, *, episodes: int = 100) -> None:
        self._target = target
        self._recent: deque[float] = deque(maxlen=parse_count("episodes", episodes, 1))

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        self._recent.extend(episode.total_reward for episode in report.episodes)
        if len(self._recent) == self._recent.maxlen and sum(self._recent) / len(self._recent) >= self._target:
            agent.stop()


class PrintProgress(Callback):
    """Prints the steps, the speed and the recent return to stderr, every `seconds` and at the end."""

    def __init__(self, seconds: float = 10.0) -> None:
        self._seconds = seconds

    def on_start(self, agent: ACKTR) -> None:
        self._last = (time.monotonic(), agent.steps)

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        if time.monotonic() - self._last[0] >= self._seconds:
            self._print(agent)

    def on_end(self, agent: ACKTR) -> None:
        if agent.steps > self._last[1]:
            self._print(agent)

    def on_evaluation(self, agent: ACKTR, evaluation: Evaluation) -> None:
        _say(f"{agent.steps:>11,}/{agent.target_steps:,} steps  evaluation {describe_briefly(evaluation)}")

    def _print(self, agent: ACKTR) -> None:
        (then, steps), self._last = self._last, (time.monotonic(), agent.steps)
        speed = (agent.steps - steps) / (self._last[0] - then)
        left = round(max(agent.target_steps - agent.steps, 0) / speed) if speed else 0
        recent = "-" if math.isnan(agent.recent_return) else f"{agent.recent_return:,.2f}"
        line = (
            f"{agent.steps:>11,}/{agent.target_steps:,} steps  {speed:>7,.0f} steps/s  {left // 60}:{left % 60:02} left"
        )
        _say(f"{line}  return {recent}")


class CallbackList(Callback):
    """All that happens between the updates of one `learn` call: the callbacks, `eval_every`, and writing the run.

    Their order leaves the logs whole, even if a callback raises.
    """

    def __init__(self, callbacks: Sequence[Callback], evaluator: Evaluate | None, recorder: Recorder | None) -> None:
        self._callbacks, self._evaluator, self._recorder = callbacks, evaluator, recorder

    def on_start(self, agent: ACKTR) -> None:
        for callback in self._callbacks:
            callback.on_start(agent)
        if self._recorder is not None:
            self._recorder.save()

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        if self._recorder is not None:
            self._recorder.add_update(report)
        for callback in self._callbacks:
            callback.on_update(agent, report)
        is_last = agent.steps >= min(agent.target_steps, agent.settings.total_steps or agent.target_steps)
        if self._evaluator is not None and (self._evaluator._period.passed(agent.steps) or is_last):
            self.evaluate(agent)
        self._gather_numbers()
        if self._recorder is not None:
            self._recorder.write_what_is_due()

    def on_end(self, agent: ACKTR) -> None:
        for callback in self._callbacks:
            callback.on_end(agent)
        self._gather_numbers()
        if self._recorder is not None:
            self._recorder.save()

    def evaluate(self, agent: ACKTR) -> None:
        """Evaluate now, and give the result to the logs and the callbacks."""
        assert self._evaluator is not None
        start, result = time.monotonic(), self._evaluator._evaluate(agent)
        if self._recorder is not None:
            self._recorder.add_evaluation(result, time.monotonic() - start)
        for callback in self._callbacks:
            callback.on_evaluation(agent, result)

    def _gather_numbers(self) -> None:
        for callback in self._callbacks:
            numbers = vars(callback).pop("_acktr_recorded", [])
            if self._recorder is not None:
                self._recorder.add_numbers(numbers)
            elif numbers:
                warnings.warn("A callback records numbers, but there are no logs. Pass out= to learn.", stacklevel=1)


@contextlib.contextmanager
def running(
    agent: ACKTR, callbacks: Sequence[Callback], out: str | os.PathLike[str] | None, is_chief: bool = True
) -> Iterator[CallbackList]:
    """Yield the callback list of a `learn` call, with the run directory `out` open. Only the chief worker writes."""
    settings, evaluator = agent.settings, None
    if settings.eval_every:
        evaluator = Evaluate(settings.eval_every, episodes=settings.eval_episodes)
        evaluator.on_start(agent)  # it may refuse, so it comes before any file is written
    if out is None and is_chief:
        if evaluator and all(type(callback).on_evaluation is Callback.on_evaluation for callback in callbacks):
            warnings.warn("eval_every is set, but nothing gets the results. Pass out= or verbose=True.", stacklevel=4)
        if settings.keep_every:
            warnings.warn("keep_every has no effect without a run directory. Pass out= to learn.", stacklevel=4)
    with recording(agent, out) if out is not None and is_chief else contextlib.nullcontext() as recorder:
        yield CallbackList(callbacks, evaluator, recorder)


def describe_briefly(evaluation: Evaluation) -> str:
    rates = {"success": evaluation.success_rate, "success once": evaluation.success_once_rate}
    success = "".join(f", {name} {rate:.0%}" for name, rate in rates.items() if rate is not None)
    return f"{evaluation.mean_return:,.2f} ± {evaluation.std_return:,.2f}{success}"


def _say(line: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # progress is never worth a run
        print(line, file=sys.stderr, flush=True)
