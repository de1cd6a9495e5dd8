"""Finding the agent that a run goes on from, without losing anything that the run wrote."""

import contextlib
import sys
from typing import Any

from acktr.agent import ACKTR
from acktr.errors import CheckpointError, InputError
from acktr.storage import agent_file
from acktr.storage.archive import free_name
from acktr.storage.directory import RunDirectory
from acktr.storage.tables import read_table


def load_latest(run: RunDirectory, *, set_aside: bool, **options: Any) -> ACKTR | None:
    """Return the newest checkpoint that opens, or None if the run stopped before it had begun.

    With `set_aside`, any checkpoint that later ones would overwrite, and that is not an older one, is renamed.
    """
    if not run.checkpoint.exists():
        _check_never_begun(run)
        return None
    try:
        agent = ACKTR.load(run.checkpoint, **options)
    except CheckpointError as error:
        if not run.previous_checkpoint.exists():
            raise
        try:
            agent = ACKTR.load(run.previous_checkpoint, **options)
        except CheckpointError as second:
            raise CheckpointError(" ".join(dict.fromkeys([str(error), str(second)]))) from None
        print(f"{error}\nUsing {run.previous_checkpoint} instead, from step {agent.steps:,}.", file=sys.stderr)
        if set_aside:
            run.checkpoint.rename(free_name(run.checkpoint, "unreadable"))
            run.previous_checkpoint.rename(run.checkpoint)
    with contextlib.suppress(CheckpointError):
        if set_aside and agent_file.read(run.previous_checkpoint).steps > agent.steps:
            run.previous_checkpoint.rename(free_name(run.checkpoint, "dropped"))
    return agent


def _check_never_begun(run: RunDirectory) -> None:
    """The first checkpoint is written before the first step, so a run with anything else to show has lost its own."""
    logs = {run.path / "progress.csv": ["steps"], run.path / "monitor.csv": ["r"]}
    has_rows = any(path.exists() and len(read_table(path, columns).rows) for path, columns in logs.items())
    if has_rows or run.previous_checkpoint.exists() or run.best.exists():
        raise InputError(
            f"{run.checkpoint} is missing, though the run has trained. Put it back, or copy another of the run's "
            "checkpoints to that name to go on from there."
        )
