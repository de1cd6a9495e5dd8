"""What happens between the updates of `learn`: the user's callbacks, evaluation, and the writing of the run."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from acktr.callbacks import Callback, take_recorded
from acktr.errors import InputError
from acktr.protocols import Agent, Report
from acktr.runners.evaluation import evaluate
from acktr.storage.directory import Claim, RunDirectory
from acktr.storage.recorder import Period, Recorder, continues
from acktr.storage.run_config import RunConfig


class Schedule(Callback):
    """Calls the others in an order that leaves the logs whole, even if a callback raises.

    Environments for evaluation are made inside `quietly()`.
    """

    def __init__(
        self,
        callbacks: Sequence[Callback],
        recorder: Recorder | None,
        quietly: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self._callbacks, self._recorder, self._quietly = callbacks, recorder, quietly

    def on_start(self, agent: Agent) -> None:
        self._evaluating = Period(agent.settings.eval_every, agent.steps)
        for callback in self._callbacks:
            callback.on_start(agent)
        if self._recorder is not None:
            self._recorder.save()

    def on_update(self, agent: Agent, report: Report) -> None:
        if self._recorder is not None:
            self._recorder.add_update(report)
        for callback in self._callbacks:
            callback.on_update(agent, report)
        is_last = agent.steps >= min(agent.target_steps, agent.settings.total_steps or agent.target_steps)
        if self._evaluating.passed(agent.steps) or (is_last and agent.settings.eval_every):
            self._evaluate(agent)
        self._gather_numbers()
        if self._recorder is not None:
            self._recorder.write_what_is_due()

    def on_end(self, agent: Agent) -> None:
        for callback in self._callbacks:
            callback.on_end(agent)
        self._gather_numbers()
        if self._recorder is not None:
            self._recorder.save()

    def _evaluate(self, agent: Agent) -> None:
        start = time.monotonic()
        with self._quietly():
            env = agent.make_env()
        with contextlib.closing(env):
            result = evaluate(agent, agent.settings.eval_episodes, env=env)
        if self._recorder is not None:
            self._recorder.add_evaluation(result, time.monotonic() - start)
        for callback in self._callbacks:
            callback.on_evaluation(agent, result)

    def _gather_numbers(self) -> None:
        for callback in self._callbacks:
            numbers = take_recorded(callback)
            if self._recorder is not None:
                self._recorder.add_numbers(numbers)
            elif numbers:
                warnings.warn("A callback records numbers, but there are no logs. Pass out= to learn.", stacklevel=1)


@contextlib.contextmanager
def scheduled(
    agent: Agent,
    callbacks: Sequence[Callback],
    out: str | os.PathLike[str] | None,
    *,
    env_id: str | None,
    env_name: str,
    is_chief: bool,
) -> Iterator[Callback]:
    """Yield the one callback that a `learn` call needs. `env_id` is None unless that id makes the environment.

    If the block raises, the run is saved as it stands.
    """
    if len(callbacks) == 1 and isinstance(callbacks[0], Schedule):  # the command line's, which has its own recorder
        yield callbacks[0]
        return
    if agent.settings.eval_every:
        agent.make_env().close()  # if that cannot be done, say so before training
    if out is None or not is_chief:
        if out is None:
            _warn_of_what_needs_a_folder(agent, callbacks)
        yield Schedule(callbacks, None)
        return
    with contextlib.closing(Claim(RunDirectory(Path(out)))) as claim:
        run = claim.directory
        if run.is_used and not continues(agent, run):
            raise InputError(
                f"{out} already holds a run, whose last checkpoint is not this agent's. "
                f"Choose another folder, or go on from ACKTR.load({os.fspath(out)!r})."
            )
        origin = RunConfig.read(run.config).origin if run.config.exists() else None
        config = RunConfig(env_id, agent.target_steps, origin=origin)
        with contextlib.closing(Recorder(claim, agent, config, env_name)) as recorder:
            try:
                yield Schedule(callbacks, recorder)
            except BaseException:
                with contextlib.suppress(OSError):  # the last checkpoint stands, and the first error matters more
                    recorder.save()
                raise


def _warn_of_what_needs_a_folder(agent: Agent, callbacks: Sequence[Callback]) -> None:
    heard = any(type(callback).on_evaluation is not Callback.on_evaluation for callback in callbacks)
    if agent.settings.eval_every and not heard:
        warnings.warn("eval_every is set, but nothing gets the results. Pass out= or verbose=True.", stacklevel=5)
    if agent.settings.keep_every:
        warnings.warn("keep_every has no effect without a run directory. Pass out= to learn.", stacklevel=5)
