"""The files of a run, and the lock that lets only one process write them."""

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from acktr.config.files import config_text
from acktr.config.settings import Settings
from acktr.errors import CheckpointError, InputError
from acktr.saving.archive import atomic_file

if TYPE_CHECKING:
    from acktr.agent import ACKTR

_OWN_NAMES = ("config.toml", "agent.acktr", "agent.previous.acktr", "progress.csv", "monitor.csv", "tensorboard")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def claim_new(cls, env: str, seed: int) -> "RunDirectory":
        """Make and return runs/ENV-seedN, with a number added if that is taken."""
        stem = f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', env)}-seed{seed}"
        for name in itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError), _writing(Path("runs")):
                Path("runs", name).mkdir(parents=True)
                break
        return cls(Path("runs", name))

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "agent.acktr"

    @property
    def previous_checkpoint(self) -> Path:
        return self.path / "agent.previous.acktr"

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        if any((self.path / name).exists() for name in _OWN_NAMES):
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or use `acktr resume {self.path}`."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when the process ends, however it ends."""
        lock = FileLock(self.path / ".lock", blocking=False)
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(f"Another process is writing {self.path}. Stop it first.") from None
        try:
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def write_config(self, env: str, steps: int, settings: Settings) -> None:
        with atomic_file(self.config) as file:
            file.write(config_text(env, steps, settings).encode())

    def load_latest(self, *, set_aside: bool, **options: Any) -> "ACKTR | None":
        """Return the newest checkpoint that opens, or None if none was ever written.

        With `set_aside`, a newer one that does not open is renamed, so that it cannot displace the good one.
        """
        from acktr.agent import ACKTR

        present = [path for path in (self.checkpoint, self.previous_checkpoint) if path.exists()]
        errors = []
        for path in present:
            try:
                agent = ACKTR.load(path, **options)
            except CheckpointError as error:
                errors.append(str(error))
                continue
            if errors:
                print(f"{errors[0]}\nUsing {path} instead, from step {agent.steps:,}.", file=sys.stderr)
                if set_aside:
                    names = (self.path / f"agent.unreadable-{number}.acktr" for number in itertools.count(1))
                    self.checkpoint.rename(next(name for name in names if not name.exists()))
            return agent
        if errors:
            raise CheckpointError(" ".join(dict.fromkeys(errors)))
        return None


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another folder.") from None


def find_agent(path: Path) -> Path:
    """Return the saved agent that a run directory or a file name stands for."""
    run = RunDirectory(path)
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a run directory or a saved agent.")
        return path
    for candidate in (run.checkpoint, run.previous_checkpoint):
        if candidate.exists():
            return candidate
    raise InputError(f"{path} holds no {run.checkpoint.name}. Give a run directory or a saved agent.")
