import os
import stat

import numpy as np

from acktr.errors import CheckpointError
from acktr.storage.archive import atomic_file, read_archive, write_archive


def test_any_flipped_bit_is_called_damage_or_changes_nothing(tmp_path):
    path, content = tmp_path / "file", ({"a": 1}, {"x": np.arange(2.0), "y/z": np.ones(1, np.int8)})
    write_archive(path, *content)
    whole, refused = path.read_bytes(), 0
    for bit in range(0, 8 * len(whole), 3):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            np.testing.assert_equal(read_archive(path), content)
        except CheckpointError as error:
            assert "damaged" in str(error)
            refused += 1
    assert refused > len(whole)


def test_a_large_arrays_header_is_checked_before_it_is_parsed(tmp_path):
    write_archive(tmp_path / "file", {}, {"x": np.zeros(5000)})
    for wrong in (b"(4000,)", b"(5000,("):
        (tmp_path / "bad").write_bytes((tmp_path / "file").read_bytes().replace(b"(5000,)", wrong))
        with np.testing.assert_raises_regex(CheckpointError, "damaged"):
            read_archive(tmp_path / "bad")


def test_two_writers_of_one_file_in_one_process_do_not_mix(tmp_path):
    with atomic_file(tmp_path / "file") as first:
        first.write(b"first")
        with atomic_file(tmp_path / "file") as second:
            second.write(b"the second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_the_folder_is_synced_once_the_file_has_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), os.listdir(tmp_path)))
    )
    with atomic_file(tmp_path / "file") as file:
        file.write(b"x")
    assert [is_folder for is_folder, _ in synced] == [False, True]
    assert synced[1][1] == ["file"]
