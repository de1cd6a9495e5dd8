"""A CSV log that a run appends to, and that its user may edit, replace or delete meanwhile."""

import contextlib
import csv
import io
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from acktr.errors import InputError
from acktr.storage.archive import atomic_file, free_name
from acktr.storage.tables import Table, parse_table


class LogFile:
    """The rows rise in the column `order`. A column is added when a row first has it; `numeric` names some that may be.

    A nameless copy of the file is kept, from which the rows that an editor drops are put back.
    """

    def __init__(
        self, path: Path, columns: Sequence[str], required: Sequence[str], order: str, numeric: Sequence[str] = ()
    ) -> None:
        self.path, self._required, self._order, self._numeric = path, required, order, numeric
        self._own, self._columns = list(columns), list(columns)
        self._pending: list[Mapping[str, float]] = []
        self._copy = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115  (closed by `close`)
        self._written: tuple[int, ...] | None = None  # the file's state after our last write

    def read(self) -> Table:
        """Return the file as it stands, with the user's own columns as text."""
        if not self.path.exists() or not self.path.stat().st_size:
            return Table([], pd.DataFrame(columns=self._own, dtype=float))
        return self._parse(self.path.read_bytes())

    def begin(self, table: Table, kept: Callable[[pd.DataFrame], Any]) -> None:
        """Go on from the rows that `kept` marks. The others move to NAME.dropped-N.csv."""
        marks = kept(table.rows)
        if not marks.all():
            with atomic_file(free_name(self.path, "dropped")) as file:
                file.write(_text(table.preamble, table.rows[~marks]))
        self._rewrite(table.preamble, table.rows[marks])

    def append(self, row: Mapping[str, float]) -> None:
        self._pending.append(row)

    def flush(self, sync: bool = False) -> None:
        self._own = list(dict.fromkeys([*self._own, *(name for row in self._pending for name in row)]))
        if self._state() != self._written or not set(self._own) <= set(self._columns):
            self._rewrite(*self._merged())
        lines = _lines([row.get(name, math.nan) for name in self._columns] for row in self._pending)
        try:
            with self.path.open("ab") as file:
                file.write(lines)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                self._written = _state(os.fstat(file.fileno()))
        finally:  # if the file did not take them, the next flush finds them here
            self._pending = []
            self._copy.write(lines)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._copy.close()

    def _state(self) -> tuple[int, ...] | None:
        return _state(self.path.stat()) if self.path.exists() else None

    def _parse(self, data: bytes) -> Table:
        optional = [name for name in dict.fromkeys([*self._own, *self._numeric]) if name not in self._required]
        return parse_table(data, self.path, self._required, optional, keep_text=True)

    def _merged(self) -> Table:
        """Return the file as the user left it, followed by those of our rows that come after its last."""
        self._copy.seek(0)
        ours = self._parse(self._copy.read())
        try:
            theirs = self.read()
        except InputError as error:
            aside = self.path.rename(free_name(self.path, "edited"))
            warnings.warn(f"{error} That file is now {aside.name}, and the log has been written again.", stacklevel=1)
            return ours
        if theirs.rows.empty:
            return ours
        last, order = theirs.rows[self._order].max(), ours.rows[self._order]
        ties = (order == last).cumsum() > (theirs.rows[self._order] == last).sum()
        missing = ours.rows[(order > last) | ((order == last) & ties)]
        first_line = [line for line in ours.preamble[:1] if line.startswith("#")]  # a spreadsheet mangles it
        preamble = first_line + [line for line in theirs.preamble if "t_start" not in line]
        return Table(preamble, pd.concat([theirs.rows, missing], ignore_index=True))

    def _rewrite(self, preamble: list[str], rows: pd.DataFrame) -> None:
        columns = list(dict.fromkeys([*self._own, *rows.columns]))
        text = _text(preamble, rows.reindex(columns=columns))
        with atomic_file(self.path) as file:
            file.write(text)
        self._copy.seek(0)
        self._copy.truncate()
        self._copy.write(text)
        self._columns, self._written = columns, self._state()


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _text(preamble: list[str], rows: pd.DataFrame) -> bytes:
    above = "".join(f"{line}\n" for line in preamble if not line.strip('"').startswith("sep="))
    return above.encode() + _lines([rows.columns]) + _lines(rows.itertuples(index=False, name=None))


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return ""
    return str(int(value)) if abs(value) < 1e15 and value == int(value) else f"{value:.9g}"
