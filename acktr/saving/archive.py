"""A zip file of JSON and arrays, written atomically and read without trusting it."""

import contextlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from acktr.errors import CheckpointError

FORMAT = "acktr-agent"
VERSION = 1
_HEADER = "agent.json"
_LARGEST_EXPANSION = 50  # we do not compress, but someone may have


@contextlib.contextmanager
def atomic_file(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is whole and on the disk. Until then nothing changes."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as is not None and path.exists():
            _link_or_move(path, keep_old_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _link_or_move(path: Path, other: Path) -> None:
    """A link leaves no moment at which `path` is missing, but not every file system has them."""
    other.unlink(missing_ok=True)
    try:
        other.hardlink_to(path)
    except OSError:
        path.replace(other)


def write_archive(
    path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], keep_old_as: Path | None = None
) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **header}, indent=1)
    with atomic_file(path, keep_old_as) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            claimed, size = sum(member.file_size for member in archive.infolist()), path.stat().st_size
            if claimed > _LARGEST_EXPANSION * size + 2**20:
                raise CheckpointError(
                    f"{path} has {size:,} bytes but claims to unpack to {claimed:,}. It was not opened."
                )
            header = json.loads(archive.read(_HEADER)) if _HEADER in archive.namelist() else None
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise CheckpointError(f"{path} is a zip file, but not a saved acktr agent.")
            if header["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has format version {header['version']}, and this release reads up to {VERSION}. "
                    "Upgrade acktr."
                )
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            return header, {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}
    except CheckpointError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError, NotADirectoryError) as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError) as error:
        with path.open("rb") as file:
            ours = b"PK".startswith(file.read(2))
        problem = f"is truncated or damaged ({error})" if ours else "is not a saved acktr agent"
        raise CheckpointError(f"{path} {problem}.") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError(f"{member.filename} is in an unknown array format")
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        # NumPy would allocate whatever the header asks for.
        if dtype.hasobject or math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims to be {dtype} of shape {shape}")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
