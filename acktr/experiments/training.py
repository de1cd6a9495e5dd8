"""Training for the command line: with progress, signals, a watch for hangs, and advice on how to go on."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import psutil

from acktr.agent import ACKTR
from acktr.callbacks import Callback, PrintProgress
from acktr.compute.chatter import without_chatter
from acktr.errors import EnvError, RunError
from acktr.experiments.guards import watching_for_hangs
from acktr.experiments.progress_bar import ProgressBar
from acktr.experiments.signals import stopping_on_signals
from acktr.hooks import Schedule
from acktr.storage.directory import Claim, as_word
from acktr.storage.recorder import Recorder
from acktr.storage.run_config import RunConfig


def train_run(claim: Claim, agent: ACKTR, config: RunConfig, resume_flags: str = "") -> int:
    """Train until the agent has the config's steps, and return the exit status."""

    def advice() -> str:
        return f"To go on: acktr resume {as_word(claim.shown)}{resume_flags}"

    try:
        with contextlib.closing(Recorder(claim, agent, config, agent.env_maker.name)) as recorder:
            received = _learn(agent, config, recorder, advice)
    except OSError as error:
        whole = claim.directory.checkpoint.exists()
        kept = f"The last checkpoint is whole. {advice()}" if whole else "There is no checkpoint yet."
        raise RunError(f"Cannot write to {claim.shown}: {error.strerror or error}. {kept}") from None
    if status := _status(agent, received):
        print(f"Stopped and saved at step {agent.steps:,}. {advice()}", file=sys.stderr)
        return status
    recent = f"recent return {agent.recent_return:,.2f}" if agent.episodes else "no episode has ended yet"
    print(f"Trained for {agent.steps:,} steps; {recent}. The run is in {claim.shown}")
    return 0


def train_as_helper(agent: ACKTR, config: RunConfig) -> int:
    """The same on a worker other than the chief, which writes nothing."""
    return _status(agent, _learn(agent, config, None, lambda: "The chief has the run."))


def _status(agent: ACKTR, received: list[int]) -> int:
    if agent.steps >= agent.target_steps:
        return 0
    return 128 + received[0] if received else 1  # with no signal, it was another worker that stopped


def _learn(agent: ACKTR, config: RunConfig, recorder: Recorder | None, advice: Callable[[], str]) -> list[int]:
    """Return the signals received."""

    def saved(problem: str) -> str:
        # An environment fails between updates, when the agent is whole.
        if recorder is None:
            return f"{problem}\n{advice()}"
        try:
            recorder.save()
        except OSError as error:
            return f"{problem}\nThe run could not be saved: {error.strerror}. {advice()}"
        return f"{problem}\nThe run is saved at step {agent.steps:,}. {advice()}"

    with contextlib.ExitStack() as stack:
        callbacks: list[Callback] = []
        if recorder is not None:
            bar = ProgressBar() if sys.stderr.isatty() else None
            callbacks = [bar or PrintProgress()]
            if bar is not None:
                stack.enter_context(bar.display)

        def give_up(problem: str) -> None:
            if recorder is not None and bar is not None:
                bar.display.stop()
            exit_now(saved(f"{agent.env_maker.name} failed: {problem}"))

        received = stack.enter_context(stopping_on_signals(agent.stop))
        if not agent.settings.workers:  # workers are watched by whoever waits for them
            stack.enter_context(watching_for_hangs(agent.runner, agent.settings.env_timeout, give_up))
        try:
            agent.learn((config.steps or 0) - agent.steps, callbacks=Schedule(callbacks, recorder, without_chatter))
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
