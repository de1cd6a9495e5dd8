"""Training into a run directory, so that nothing costs more than the time since the last checkpoint."""

import contextlib
import os
import shlex
import sys
import time
from typing import NoReturn

import psutil

from acktr.agent import ACKTR
from acktr.callbacks import Callback, PrintProgress
from acktr.errors import EnvError, RunError
from acktr.learning.learner import UpdateReport
from acktr.runs.directory import RunDirectory
from acktr.runs.guards import watching_for_hangs
from acktr.runs.logs import RunLogs
from acktr.runs.progress_bar import ProgressBar
from acktr.runs.signals import stopping_on_signals

_ROW_SECONDS = 2.0


class Recorder(Callback):
    """Writes the logs and the checkpoints."""

    def __init__(self, run: RunDirectory, agent: ACKTR, env: str) -> None:
        self._run, self._agent = run, agent
        self._logs = RunLogs(run.path, env, agent.steps, agent.episodes)
        self._origin = time.monotonic() - agent.metadata.get("training_seconds", 0.0)
        self._last_row = self._last_save = time.monotonic()
        self.saved_steps = agent.steps if run.checkpoint.exists() else None

    def on_start(self, agent: ACKTR) -> None:
        self.save()

    def on_update(self, agent: ACKTR, report: UpdateReport) -> None:
        now = time.monotonic()
        agent.metadata["training_seconds"] = now - self._origin
        self._logs.add(report, now - self._origin)
        if now - self._last_save >= agent.settings.checkpoint_seconds:
            self.save()
        elif now - self._last_row >= _ROW_SECONDS:
            self._write_row()

    def on_end(self, agent: ACKTR) -> None:
        self.save()

    def save(self) -> None:
        if self.saved_steps != self._agent.steps:
            self._write_row()
            self._logs.sync()
            self._agent.save(self._run.checkpoint, keep_old_as=self._run.previous_checkpoint)
            self.saved_steps, self._last_save = self._agent.steps, time.monotonic()

    def close(self) -> None:
        self._logs.close()

    def _write_row(self) -> None:
        agent, self._last_row = self._agent, time.monotonic()
        self._logs.write_row(agent.metadata.get("training_seconds", 0.0), agent.episodes, agent.recent_return)


def train_run(run: RunDirectory, agent: ACKTR, env: str, steps: int, resume_flags: str = "") -> int:
    """Train until the agent has `steps` steps, and return the exit status. The caller holds the run's lock."""
    advice = f"To go on: acktr resume {shlex.quote(str(run.path))}{resume_flags}"
    try:
        run.write_config(env, steps, agent.settings)
        with contextlib.closing(Recorder(run, agent, env)) as recorder:
            received = _learn(agent, env, steps, recorder, advice)
    except OSError as error:
        kept = f"The last checkpoint is whole. {advice}" if run.checkpoint.exists() else "There is no checkpoint yet."
        raise RunError(f"Cannot write to {run.path}: {error.strerror or error}. {kept}") from None
    if agent.steps < steps:
        print(f"Stopped and saved at step {agent.steps:,}. {advice}", file=sys.stderr)
        return 128 + received[0] if received else 1  # with no signal, it was another worker that stopped
    recent = f"recent return {agent.recent_return:,.2f}" if agent.episodes else "no episode has ended yet"
    print(f"Trained for {agent.steps:,} steps; {recent}. The run is in {run.path}")
    return 0


def train_as_helper(agent: ACKTR, env: str, steps: int) -> int:
    """The same on a worker other than the chief, which writes nothing."""
    received = _learn(agent, env, steps, None, "The chief has the run.")
    return 0 if agent.steps >= steps else 128 + received[0] if received else 1


def _learn(agent: ACKTR, env: str, steps: int, recorder: Recorder | None, advice: str) -> list[int]:
    """Return the signals received."""

    def saved(problem: str) -> str:
        # An environment fails between updates, when the agent is whole.
        if recorder is None:
            return f"{problem}\n{advice}"
        try:
            recorder.save()
        except OSError as error:
            return f"{problem}\nThe run could not be saved: {error.strerror}. {advice}"
        return f"{problem}\nThe run is saved at step {agent.steps:,}. {advice}"

    with contextlib.ExitStack() as stack:
        callbacks: list[Callback] = []
        if recorder is not None:
            bar = ProgressBar() if sys.stderr.isatty() else None
            callbacks = [recorder, bar or PrintProgress()]
            if bar is not None:
                stack.enter_context(bar.display)

        def give_up(problem: str) -> None:
            if recorder is not None and bar is not None:
                bar.display.stop()
            exit_now(saved(f"{env} failed: {problem}"))

        received = stack.enter_context(stopping_on_signals(agent.stop))
        if not agent.settings.workers:  # workers are watched by whoever waits for them
            stack.enter_context(watching_for_hangs(agent.runner, agent.settings.env_timeout, give_up))
        try:
            agent.learn(steps - agent.steps, callbacks=callbacks)
        except EnvError as error:
            raise EnvError(saved(str(error))) from None
    return received


def exit_now(message: str) -> NoReturn:
    """End the process and its children with status 1, for when some thread is stuck and cannot be unwound."""
    print(f"acktr: error: {message}", file=sys.stderr, flush=True)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
