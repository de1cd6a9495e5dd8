"""A zip file of JSON and arrays, written atomically and read without trusting it."""

import contextlib
import io
import itertools
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from acktr.errors import CheckpointError

_HEADER = "agent.json"
_END_RECORD = 22  # bytes at the end of a zip file, which count its members
_LARGEST_EXPANSION = 50  # we do not compress, but someone may have


@contextlib.contextmanager
def atomic_file(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole and on the disk. Until then nothing changes."""
    partial = path.with_name(f".{path.name}.{secrets.randbits(48)}.partial")  # threads and containers share process ids
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or the file system has no permissions
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as is not None and path.exists():
            _link_or_copy(path, keep_old_as)
        partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def free_name(path: Path, word: str) -> Path:
    """Return a name under which to set a file aside: agent.WORD-1.acktr, or the first higher number that is free."""
    names = (path.with_name(f"{path.stem}.{word}-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def file_state(file: Path | int) -> tuple[int, ...] | None:
    """Return what changes whenever a file, named or open, is written or replaced, or None if there is no file."""
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def _link_or_copy(path: Path, other: Path) -> None:
    """Neither leaves a moment at which `path` is missing. Not every file system has links."""
    other.unlink(missing_ok=True)
    try:
        other.hardlink_to(path)
    except OSError:
        with path.open("rb") as original, atomic_file(other) as copy:
            shutil.copyfileobj(original, copy)


def _sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is on the disk."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_archive(
    path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], keep_old_as: Path | None = None
) -> None:
    text = json.dumps(header, indent=1)
    with atomic_file(path, keep_old_as) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(path: Path, prefix: str = "") -> tuple[Any, dict[str, np.ndarray]]:
    """Return the JSON document, or None if there is none, and the arrays whose names start with `prefix`."""
    try:
        with zipfile.ZipFile(path) as archive:
            claimed, size = sum(member.file_size for member in archive.infolist()), path.stat().st_size
            if claimed > _LARGEST_EXPANSION * size + 2**20:
                raise CheckpointError(f"{path} is damaged: it has {size:,} bytes but claims to unpack to {claimed:,}.")
            _check_directory(path, archive)
            if _HEADER not in archive.namelist():
                return None, {}
            header = json.loads(archive.read(_HEADER))
            members = [m for m in archive.infolist() if m.filename.startswith(prefix) and m.filename.endswith(".npy")]
            return header, {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    except (CheckpointError, MemoryError):
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError, NotADirectoryError) as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}.") from None
    except Exception as error:  # zipfile, zlib, bz2, lzma and NumPy's parser each have errors of their own
        with path.open("rb") as file:
            ours = b"PK".startswith(file.read(2)) or zipfile.is_zipfile(file)
        problem = f"is truncated or damaged ({error})" if ours else "is not a saved acktr agent"
        raise CheckpointError(f"{path} {problem}.") from None


def _check_directory(path: Path, archive: zipfile.ZipFile) -> None:
    """No checksum covers a zip file's list of members, in which a wrong bit can hide or rename one."""
    with path.open("rb") as file:
        file.seek(-_END_RECORD - len(archive.comment), os.SEEK_END)
        listed = int.from_bytes(file.read(_END_RECORD)[10:12], "little")
    if listed != min(len(archive.infolist()), 0xFFFF):
        raise zipfile.BadZipFile(f"{len(archive.infolist())} of its {listed} members can be found")
    for member in archive.infolist():
        archive.open(member).close()  # compares its name with the one that stands before its data


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    file = io.BytesIO(archive.read(member))  # all of it, so that its checksum is checked before anything is parsed
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError(f"{member.filename} is in an unknown array format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    # NumPy would allocate whatever the header asks for.
    if dtype.hasobject or math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(f"{member.filename} claims to be {dtype} of shape {shape}")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)
