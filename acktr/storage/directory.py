"""A run directory: the names of its files, its config.toml, and the lock that lets one process write it."""

import contextlib
import itertools
import os
import re
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tomli_w
from filelock import FileLock, Timeout

from acktr.config.files import config_text, read_config
from acktr.config.parsing import canonical_name, parse_count, parse_settings
from acktr.config.settings import Settings
from acktr.errors import CheckpointError, InputError
from acktr.storage.buffer_files import PIECE_NAME

_OWN_NAMES = (
    *("config.toml", "agent.acktr", "agent.previous.acktr", "best.acktr", "checkpoints", "memory"),
    *("progress.csv", "monitor.csv", "evaluations.csv", "tensorboard"),
)
# What a run writes atomically, by folder. Only of these can a killed run have left a part.
_ATOMIC_NAMES = {
    ".": r"config\.toml|(agent|agent\.previous|best)\.acktr|(progress|monitor|evaluations)(\.dropped-\d+)?\.csv",
    "checkpoints": r"\d+\.acktr",
    "memory": PIECE_NAME,
}
_OWN_KEYS = ("env", "steps", "from")
_FEWEST_IN_A_RECORD = 40  # every run has written over 50 settings


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def make_new(cls, path: Path) -> "RunDirectory":
        """Make the folder `path`, with a number added if that is taken."""
        for name in itertools.chain([path.name], (f"{path.name}-{number}" for number in itertools.count(2))):
            with _writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    path.with_name(name).mkdir()
                    break
        return cls(path.with_name(name))

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "agent.acktr"

    @property
    def previous_checkpoint(self) -> Path:
        return self.path / "agent.previous.acktr"

    @property
    def best(self) -> Path:
        return self.path / "best.acktr"

    def kept(self, steps: int) -> Path:
        return self.path / "checkpoints" / f"{steps}.acktr"

    @property
    def is_used(self) -> bool:
        return any((self.path / name).exists() for name in _OWN_NAMES)

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        if self.is_used:
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or use `acktr resume {as_word(self.path)}`."
            )


class Claim:
    """The sole right to write a run directory. The system releases it when the process ends, however it ends."""

    directory: RunDirectory

    def __init__(self, directory: RunDirectory, wait_seconds: float = 0.0) -> None:
        self._take(directory, wait_seconds)

    def holds(self) -> bool:
        """Whether the folder is still the one that was claimed, and not gone or another of the same name."""
        try:
            return os.path.samestat(os.fstat(self._held.fileno()), (self.directory.path / ".lock").stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def move(self) -> None:
        """Claim a new folder beside the one that was lost."""
        lost = self.directory.path
        self.close()
        self._take(RunDirectory.make_new(lost.with_name(f"{lost.name}-rescued")), 0.0)
        self.shown = self.directory.path
        warnings.warn(f"{lost} was removed or replaced during the run, which goes on in {self.shown}", stacklevel=1)

    def close(self) -> None:
        self._held.close()
        self._lock.release()

    def _take(self, directory: RunDirectory, wait_seconds: float) -> None:
        self.shown = directory.path  # as the user named it
        self.directory = RunDirectory(directory.path.resolve())  # an environment may change the current folder
        path = self.directory.path
        self._lock = FileLock(path / ".lock", timeout=wait_seconds, thread_local=False)
        with _writing(self.shown):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise InputError(f"Another process is writing {self.shown}. Stop it first.") from None
        self._held = (path / ".lock").open("rb")  # while it is open, no other file can have its number
        for folder, names in _ATOMIC_NAMES.items():
            for leftover in (path / folder).glob(".*.partial"):
                if re.fullmatch(rf"\.({names})\.\d+\.partial", leftover.name):
                    leftover.unlink()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another folder.") from None


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text)


def as_word(path: Path) -> str:
    """Return a path as a word of a command, which neither the shell nor the parser takes for something else."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def find_agent(path: Path, best: bool = False) -> Path:
    """Return the saved agent that a run directory or a file name stands for."""
    run = RunDirectory(path)
    if not path.exists():
        raise CheckpointError(f"Cannot open {path}: it does not exist. Give a run directory or a saved agent.")
    if best and not run.best.exists():
        problem = "has no best.acktr. Train with --eval-every" if path.is_dir() else "is a file. Give a run directory"
        raise InputError(f"--best is given, but {path} {problem}.")
    if not path.is_dir():
        return path
    if best or run.checkpoint.exists():
        return run.best if best else run.checkpoint
    if not run.previous_checkpoint.exists():
        raise CheckpointError(f"{path} holds no {run.checkpoint.name}. Give a run directory or a saved agent.")
    warnings.warn(f"{run.checkpoint} is missing, so this is the older {run.previous_checkpoint.name}.", stacklevel=1)
    return run.previous_checkpoint


@dataclass(frozen=True)
class RunConfig:
    """A run's config.toml, or a user's file of the same form."""

    env: str | None = None  # None if no id makes the run's environment
    steps: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None  # the run or agent whose weights it started from

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_config(path)
        own = {canonical_name(key): values.pop(key) for key in list(values) if canonical_name(key) in _OWN_KEYS}
        env, origin = (str(own.get(key, "")) or None for key in ("env", "from"))
        try:
            steps = parse_count("steps", own["steps"], 1) if "steps" in own else None
            return cls(env, steps, parse_settings(values, _OWN_KEYS), origin)
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None

    @property
    def is_record(self) -> bool:
        """Whether a run wrote this, as against a user who left the other settings to the preset."""
        return "preset" in self.settings and len(self.settings) >= _FEWEST_IN_A_RECORD

    def text(self) -> str:
        origin = tomli_w.dumps({"from": self.origin}) if self.origin else ""
        return origin + config_text(self.env or "", self.steps or 1, Settings(**self.settings))
