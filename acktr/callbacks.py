"""Hooks into `agent.learn`, and the ready-made ones."""

import contextlib
import math
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from acktr.config.parsing import parse_count
from acktr.errors import InputError
from acktr.protocols import Agent, Report
from acktr.runners.evaluation import MAX_STEPS, Evaluation, evaluate
from acktr.storage.best import BestFile

__all__ = ["Callback", "Evaluate", "PrintProgress", "StopAtReturn"]


class Callback:
    """Override any of these. Call `agent.stop()` to end training after the current update.

    `agent` is the `ACKTR`, and `report` its `UpdateReport`. They are typed `Any` so that an override may say so.
    """

    def on_start(self, agent: Any) -> None:
        """Before the first update of a `learn` call."""

    def on_update(self, agent: Any, report: Any) -> None:
        """After each update."""

    def on_end(self, agent: Any) -> None:
        """After the last update, unless training raised an error."""

    def on_evaluation(self, agent: Any, evaluation: Evaluation) -> None:
        """After each evaluation that the setting `eval_every` asks for."""

    def record(self, name: str, value: float) -> None:
        """Log a number in the run's progress.csv and TensorBoard. A row has the mean since the row before."""
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"A recorded number needs a name of one line, but got {name!r}.")
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise InputError(f"{name} must be one number to be recorded, but is {value!r}.") from None
        # Set here, since a subclass need not call our __init__.
        vars(self).setdefault("_acktr_recorded", []).append((name.strip(), number))


def take_recorded(callback: Callback) -> list[tuple[str, float]]:
    """Return what the callback has recorded since this was last called."""
    return vars(callback).pop("_acktr_recorded", [])


class Evaluate(Callback):
    """Evaluates every `every` steps and at the end. It does not change what the agent learns.

    The best agent so far is saved to `best_path`. One that is there already is evaluated too, and stays until it is
    beaten. Training stops at a mean return of `stop_at`, or after `patience` evaluations in a row that are no better
    than `best_return`. `history` holds (steps, Evaluation) pairs.
    """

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
        self.history: list[tuple[int, Evaluation]] = []
        self.best_return = -math.inf

    def on_start(self, agent: Agent) -> None:
        self._period = agent.steps // self._every
        if self._options["env"] is None:
            agent.make_env().close()  # if that cannot be done, say so before training

    def on_update(self, agent: Agent, report: Report) -> None:
        if agent.steps // self._every > self._period:
            self._period = agent.steps // self._every
            self._evaluate(agent)

    def on_end(self, agent: Agent) -> None:
        if not self.history or self.history[-1][0] != agent.steps:
            self._evaluate(agent)

    def _evaluate(self, agent: Agent) -> None:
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


class StopAtReturn(Callback):
    """Stops when the last `episodes` training episodes average `target` or more."""

    def __init__(self, target: float, *, episodes: int = 100) -> None:
        self._target = target
        self._recent: deque[float] = deque(maxlen=parse_count("episodes", episodes, 1))

    def on_update(self, agent: Agent, report: Report) -> None:
        self._recent.extend(episode.total_reward for episode in report.episodes)
        if len(self._recent) == self._recent.maxlen and sum(self._recent) / len(self._recent) >= self._target:
            agent.stop()


class PrintProgress(Callback):
    """Prints the steps, the speed and the recent return to stderr, every `seconds` and at the end."""

    def __init__(self, seconds: float = 10.0) -> None:
        self._seconds = seconds

    def on_start(self, agent: Agent) -> None:
        self._last = (time.monotonic(), agent.steps)

    def on_update(self, agent: Agent, report: Report) -> None:
        if time.monotonic() - self._last[0] >= self._seconds:
            self._print(agent)

    def on_end(self, agent: Agent) -> None:
        if agent.steps > self._last[1]:
            self._print(agent)

    def on_evaluation(self, agent: Agent, evaluation: Evaluation) -> None:
        _say(f"{agent.steps:>11,}/{agent.target_steps:,} steps  evaluation {describe_briefly(evaluation)}")

    def _print(self, agent: Agent) -> None:
        (then, steps), self._last = self._last, (time.monotonic(), agent.steps)
        speed = (agent.steps - steps) / (self._last[0] - then)
        left = round(max(agent.target_steps - agent.steps, 0) / speed) if speed else 0
        recent = "-" if math.isnan(agent.recent_return) else f"{agent.recent_return:,.2f}"
        line = (
            f"{agent.steps:>11,}/{agent.target_steps:,} steps  {speed:>7,.0f} steps/s  {left // 60}:{left % 60:02} left"
        )
        _say(f"{line}  return {recent}")


def describe_briefly(evaluation: Evaluation) -> str:
    rates = {"success": evaluation.success_rate, "success once": evaluation.success_once_rate}
    success = "".join(f", {name} {rate:.0%}" for name, rate in rates.items() if rate is not None)
    return f"{evaluation.mean_return:,.2f} ± {evaluation.std_return:,.2f}{success}"


def _say(line: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # progress is never worth a run
        print(line, file=sys.stderr, flush=True)
