"""Writing a run's logs and checkpoints, so that nothing costs more than the time since the last checkpoint."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from acktr.errors import InputError
from acktr.runners.evaluation import Evaluation
from acktr.storage import agent_file
from acktr.storage.archive import atomic_file, free_name
from acktr.storage.best import BestFile
from acktr.storage.directory import Claim, RunConfig, RunDirectory
from acktr.storage.logs import RunLogs

if TYPE_CHECKING:
    from acktr.agent import ACKTR
    from acktr.algorithms.base import UpdateReport

_ROW_SECONDS = 2.0
_FEWEST_ROWS = 200  # so that a short run can be drawn


class Period:
    """Tells when the steps have passed a multiple of `every`. With 0, that is never."""

    def __init__(self, every: int, steps: int) -> None:
        self._every, self._steps = every, steps

    def passed(self, steps: int) -> bool:
        before, self._steps = self._steps, steps
        return bool(self._every) and steps // self._every > before // self._every


class Recorder:
    """Records in the claimed folder, which is new or holds the agent's own checkpoint.

    The run ends at `steps`. `origin` is the run or agent that a new run started from. The agent's metadata gains
    `training_seconds` and `logged_episodes` as they stood at its last checkpoint.
    """

    def __init__(self, claim: Claim, agent: ACKTR, steps: int, origin: str | None = None) -> None:
        self._claim, self._agent, maker = claim, agent, agent.env_maker
        origin = RunConfig.read(self._run.config).origin if self._run.config.exists() else origin
        env_id = maker.env_id if maker.given is None and not maker.raw else None  # only if that id alone makes it
        self._config = RunConfig(env_id, steps, asdict(agent.settings), origin)
        resumed = self._run.checkpoint.exists()
        before = agent.metadata if resumed else {"logged_episodes": 0}
        self._seconds = float(before.get("training_seconds", 0.0))
        self._episodes = int(before.get("logged_episodes", agent.episodes))
        self._write_config()
        self._logs = RunLogs(self._run.path, maker.name, agent, self._episodes, self._seconds)
        self._best, self._best_return = BestFile(self._run.best, of_run=True), -math.inf
        self._best.set_aside_other_task(agent)
        self._copies: set[str] = set()  # of the next checkpoint: "best", "kept"
        self._saved_steps: int | None = None
        self._keeping = Period(agent.settings.keep_every, agent.steps)
        self._rows = Period(math.ceil((steps - agent.steps) / _FEWEST_ROWS), agent.steps)
        self._last_row = self._last_save = self._last_update = time.monotonic()
        if resumed and agent_file.read(self._run.checkpoint).steps == agent.steps:
            self._saved_steps = agent.steps

    def __fspath__(self) -> str:
        """It stands for its folder as the `out` of `learn`."""
        return os.fspath(self._run.path)

    @property
    def _run(self) -> RunDirectory:
        return self._claim.directory

    def add_update(self, report: UpdateReport) -> None:
        start, now = self._seconds, time.monotonic()
        self._seconds, self._last_update = start + now - self._last_update, now
        self._episodes += len(report.episodes)
        self._logs.add(report, start, self._seconds)
        self._copies |= {"kept"} if self._keeping.passed(report.steps) else set()

    def add_evaluation(self, result: Evaluation, seconds: float) -> None:
        """The `seconds` that it took do not count as training."""
        agent, start = self._agent, time.monotonic()
        self._logs.add_evaluation(agent.steps, result)
        self._follow_the_folder()
        if result.mean_return > self._best.score_to_beat(agent, agent.settings.eval_episodes, {}):
            self._best_return = result.mean_return
            self._copies.add("best")
        self._last_update += seconds + time.monotonic() - start

    def add_numbers(self, numbers: Iterable[tuple[str, float]]) -> None:
        self._logs.add_numbers(numbers)

    def write_what_is_due(self) -> None:
        now, row_is_due = time.monotonic(), self._rows.passed(self._agent.steps)
        if self._agent.steps >= self._agent.target_steps:
            return  # the last row waits for what callbacks record at the end
        if self._copies or now - self._last_save >= self._agent.settings.checkpoint_seconds:
            self.save()
        elif row_is_due or now - self._last_row >= _ROW_SECONDS:
            self._write(checkpoint=False)

    def save(self) -> None:
        is_saved = self._saved_steps == self._agent.steps and self._run.checkpoint.exists()
        self._write(checkpoint=bool(self._copies) or not is_saved)

    def close(self) -> None:
        self._logs.close()

    def _write(self, checkpoint: bool) -> None:
        self._logs.end_row(self._seconds, self._agent.episodes, self._agent.recent_return)
        self._last_row = time.monotonic()
        while True:
            self._follow_the_folder()
            checkpoint = checkpoint or not self._run.checkpoint.exists()
            try:
                self._logs.flush(sync=checkpoint)
                if checkpoint:
                    self._write_checkpoint()
                return
            except OSError:
                if self._claim.holds():
                    raise

    def _follow_the_folder(self) -> None:
        """A folder that is no longer the claimed one may be another run's."""
        if not self._claim.holds():
            self._claim.move()
            self._logs.move_to(self._run.path)
            self._best.path = self._run.best

    def _write_checkpoint(self) -> None:
        run, agent = self._run, self._agent
        if not run.config.exists():
            self._write_config()
        facts = {"training_seconds": self._seconds, "logged_episodes": self._episodes}
        facts |= {"best_return": self._best_return} if "best" in self._copies else {}
        with _kept_unless_it_fails(agent.metadata, facts):
            agent.save(run.checkpoint, keep_old_as=run.previous_checkpoint, memory=True)
        if "best" in self._copies:
            self._best.save(agent, self._best_return)
        if "kept" in self._copies:
            if (kept := run.kept(agent.steps)).exists():  # from before a resume that went back
                kept.rename(free_name(kept, "dropped"))
            agent.save(kept)
        self._copies.clear()
        self._saved_steps, self._last_save = agent.steps, time.monotonic()

    def _write_config(self) -> None:
        """A file that says the same already is left alone, with any comments in it."""
        with contextlib.suppress(InputError):
            if RunConfig.read(self._run.config).text() == self._config.text():
                return
        with atomic_file(self._run.config) as file:
            file.write(self._config.text().encode())


@contextlib.contextmanager
def recording(agent: ACKTR, out: str | os.PathLike[str]) -> Iterator[Recorder]:
    """Open the run directory `out` for a `learn` call. If the block raises, the run is saved as it stands."""
    if isinstance(out, Recorder):  # whoever opened it decides what to save after an error
        yield out
        return
    with contextlib.closing(Claim(RunDirectory(Path(out)))) as claim:
        if claim.directory.is_used and not _continues(agent, claim.directory):
            raise InputError(
                f"{out} already holds a run, whose last checkpoint is not this agent's. "
                f"Choose another folder, or go on from ACKTR.load({os.fspath(out)!r})."
            )
        with contextlib.closing(Recorder(claim, agent, agent.target_steps)) as recorder:
            try:
                yield recorder
            except BaseException:
                with contextlib.suppress(OSError):  # the last checkpoint stands, and the first error matters more
                    recorder.save()
                raise


def _continues(agent: ACKTR, run: RunDirectory) -> bool:
    """Whether the run's checkpoint is the one that this agent last wrote or was loaded from."""
    if not run.checkpoint.exists():
        return False
    saved = agent_file.read(run.checkpoint)
    seconds = saved.metadata.get("training_seconds")  # they tell runs apart, once there are any
    is_own = (bool(seconds) and run.config.exists()) or saved.fingerprint in agent.fingerprints
    return is_own and seconds == agent.metadata.get("training_seconds") and saved.steps <= agent.steps


@contextlib.contextmanager
def _kept_unless_it_fails(metadata: dict[str, object], facts: Mapping[str, object]) -> Iterator[None]:
    before = dict(metadata)
    metadata.update(facts)
    try:
        yield
    except BaseException:
        metadata.clear()
        metadata.update(before)
        raise
