"""The replay memory on disk: a folder of pieces, each holding the entries that were added between two saves.

A piece is named for where it ends and for the memory's digest there, and names the digest at its start. A saved agent
has only the last such pair, and so finds exactly its own pieces, whatever was written after it.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from acktr.errors import CheckpointError
from acktr.saving.archive import read_archive, write_archive


class Memory(Protocol):
    capacity: int
    first: int
    count: int
    digest: int

    def entries(self, start: int, end: int) -> Mapping[str, np.ndarray]: ...

    def prepend(self, entries: Mapping[str, np.ndarray]) -> None: ...


class MemoryFiles:
    """`beside` is the file that the agent was loaded from. Its pieces are read only once they are needed."""

    def __init__(self, memory: Memory | None, beside: Path | None = None) -> None:
        self._memory, self._unread = memory, beside and _folder(beside)
        self._written: tuple[Path, int, int] | None = None  # the folder, and the count and digest that it has reached

    def read(self) -> None:
        memory, folder = self._memory, self._unread
        if memory is None or folder is None or not folder.is_dir():
            self._unread = None
            return
        end, digest = memory.count, memory.digest
        try:
            while end > max(memory.count - memory.capacity, 0):
                header, entries = read_archive(_piece(folder, end, digest))
                memory.prepend(entries)
                end, digest = header["start"] * header["continues"], header["digest"]
            self._written = folder, memory.count, memory.digest
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            kept = memory.count - memory.first
            warnings.warn(f"The replay memory goes on with its last {kept:,} observations only: {error}", stacklevel=2)
        self._unread = None

    def write(self, beside: Path) -> None:
        """Add what is new to the folder beside an agent's file. Call it before writing that file."""
        memory, folder = self._memory, _folder(beside)
        if memory is None:
            return
        if self._unread != folder:
            self.read()
        known, start, digest = self._written or (None, 0, 0)
        if self._unread is not None or (known, start) == (folder, memory.count) or memory.first == memory.count:
            return
        continues = known == folder and start >= memory.first
        header = {"start": start if continues else memory.first, "digest": digest, "continues": continues}
        folder.mkdir(parents=True, exist_ok=True)
        write_archive(
            _piece(folder, memory.count, memory.digest), header, memory.entries(header["start"], memory.count)
        )
        for old in folder.glob("*-*.npz") if continues else ():
            # Neither this checkpoint nor the one before reaches back that far.
            if (end := old.name.partition("-")[0]).isdigit() and int(end) <= start - memory.capacity:
                old.unlink()
        self._written = folder, memory.count, memory.digest


def _folder(agent_file: Path) -> Path:
    return agent_file.resolve().parent / "memory"


def _piece(folder: Path, end: int, digest: int) -> Path:
    return folder / f"{end:012}-{digest:08x}.npz"
