"""Reading CSV logs: ours and other toolkits', whole or still being written, or saved again by a spreadsheet."""

import csv
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from acktr.errors import InputError

_DELIMITERS = ",;\t"
_HEAD_BYTES = 2**16  # in which the header must stand
_SAMPLE_ROWS = 200  # which show how numbers are written
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,]\d{3})+")
_COMMA_LAST = re.compile(r"[-+−]?[\d.\s'’]*\d,\d+([eE][-+]?\d+)?")
_POINT_LAST = re.compile(r"[-+−]?[\d,\s'’]*\d\.\d+([eE][-+]?\d+)?")
_WORDS = {"true": 1.0, "false": 0.0, "nan": math.nan, "": math.nan}


class Table(NamedTuple):
    preamble: list[str]  # the lines above the header
    rows: pd.DataFrame  # an empty cell is NaN


class _Head(NamedTuple):
    preamble: list[str]
    names: list[str]
    delimiter: str
    size: int  # in bytes, with the header
    sample: list[list[str]]  # the cells of the first rows


def read_table(path: Path, required: Sequence[str], optional: Iterable[str] = ()) -> Table:
    """Return the `required` columns, and those of `optional` that there are, as numbers."""
    return parse_table(_content(path), path, required, optional)


def column_names(path: Path, required: Sequence[str]) -> list[str]:
    return [name for name in _head(_content(path, _HEAD_BYTES), path, required).names if name]


def read_preamble(path: Path, required: Sequence[str]) -> list[str]:
    return _head(_content(path, _HEAD_BYTES), path, required).preamble


def header_value(preamble: Sequence[str], key: str) -> str | None:
    """Return a value from the line of JSON above a monitor file's header.

    It is not parsed as JSON, because a spreadsheet splits the line at its commas and doubles its quotes.
    """
    found = re.search(rf'{key}"*:\s*"*([^",;\t}}]+)', "\n".join(preamble))
    return found[1].strip() if found and found[1].strip() not in ("null", "None") else None


def plain_name(name: str) -> str:
    """Return a column's name without what people change in it: "Episode Return" is episode_return."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def parse_table(
    data: bytes, path: Path, required: Sequence[str], optional: Iterable[str] = (), *, keep_text: bool = False
) -> Table:
    """The table begins at the first line that names the `required` columns. A half-written last row is left out.

    With `keep_text`, the other columns are returned too, as text, and so is text in an optional column.
    """
    data = data.rstrip(b"\0")  # a power cut can leave these
    head = _head(data, path, required)
    places = _places(head.names, [*required, *optional], path)
    marks = _decimal_marks(cell for cells in head.sample for cell in cells)
    as_text = len(marks) > 1  # no one way of reading numbers fits then
    numeric = () if as_text else places.values()
    cells = _cells(data, head, path, numeric, "," if marks == {","} else ".", keep_text or as_text)
    marks |= _decimal_marks(text for place in places.values() for text in _texts(cells[place]))
    rows = pd.DataFrame({name: _numbers(cells[place], marks) for name, place in places.items()}, copy=False)
    problems = {f"has no number for {name!r}": ~np.isfinite(rows[name].to_numpy()) for name in required}
    problems["has more cells than the header"] = cells.iloc[:, len(head.names) :].notna().any(axis=1).to_numpy()
    for name in [name for name in places if name not in required]:
        unread = rows[name].isna() & cells[places[name]].notna() & ~cells[places[name]].isin(["nan", "NaN"])
        if not keep_text:
            problems[f"has no number for {name!r}"] = unread.to_numpy()
        elif unread.any():
            rows[name] = rows[name].astype(object).mask(unread, cells[places[name]])
    unused = _unused_rows(data, head, cells, problems, path)
    if keep_text:
        names = {place: name for name, place in places.items()}
        for place, name in enumerate(head.names):
            if place not in names and (name or cells[place].notna().any()):
                names[place] = name if name and name not in rows else f"{name}column {place + 1}"
                rows[names[place]] = cells[place]
        rows = rows[[names[place] for place in sorted(names)]]
    return Table(head.preamble, rows.drop(index=unused).reset_index(drop=True) if unused else rows)


def _content(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _not_text(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.")


def _head(data: bytes, path: Path, required: Sequence[str]) -> _Head:
    raw = data[:_HEAD_BYTES].splitlines(keepends=True)[: None if len(data) < _HEAD_BYTES else -1]
    lines, preamble = (line.decode("utf-8-sig").rstrip("\r\n") for line in raw), list[str]()
    try:
        for line in lines:
            for delimiter in _DELIMITERS:
                names = [name.strip() for name in next(_split([line], delimiter), [])]
                if set(required) <= set(map(plain_name, names)):
                    sample = _split(itertools.islice(lines, _SAMPLE_ROWS), delimiter)
                    return _Head(preamble, names, delimiter, sum(map(len, raw[: len(preamble) + 1])), list(sample))
            preamble.append(line)
    except UnicodeDecodeError:
        raise _not_text(path) from None
    raise InputError(f"{path} has no header line with the columns {', '.join(required)}.")


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _places(names: list[str], wanted: Sequence[str], path: Path) -> dict[str, int]:
    """Return where each wanted column stands. One with the very name goes before one that is spelt otherwise."""
    places: dict[str, int] = {}
    for name in wanted:
        alike = [i for i, other in enumerate(names) if plain_name(other) == plain_name(name) and other not in wanted]
        found = [i for i, other in enumerate(names) if other == name] or alike
        if len(found) > 1:
            raise InputError(f"{path} has {len(found)} columns named {name!r}. Rename all but one.")
        places |= dict.fromkeys([name] if found else [], *found)
    return places


def _cells(data: bytes, head: _Head, path: Path, numeric: Iterable[int], decimal: str, keep_text: bool) -> pd.DataFrame:
    """Return a row for each line under the header, with columns by place. Plainly written numbers are numbers."""
    if (place := data.find(b"\0", head.size)) >= 0:
        line = len(data[: place + 1].splitlines())
        raise InputError(f"{path}, line {line}, holds NUL bytes. Correct or delete that line.")
    width = max(map(len, [head.names, *head.sample])) + 1
    file = io.BytesIO(data)
    file.seek(head.size)
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                file,
                sep=head.delimiter,
                decimal=decimal,
                names=range(width),
                index_col=False,
                dtype=dict.fromkeys(set(range(width)) - set(numeric), object) if keep_text else None,
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except UnicodeDecodeError:
        raise _not_text(path) from None
    except pd.errors.ParserError as error:
        problem = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{path} is not a table: {problem}, counted from below its header.") from None


def _unused_rows(
    data: bytes, head: _Head, cells: pd.DataFrame, problems: dict[str, np.ndarray], path: Path
) -> list[int]:
    """Return the empty rows, repeated headers and a half-written last row. Any other row with a problem is an error."""
    faulty = np.logical_or.reduce(list(problems.values()))
    unused = []
    if len(cells) and not data.endswith((b"\n", b"\r")):
        last = data[-_HEAD_BYTES:].splitlines()[-1].decode(errors="replace")
        if faulty[-1] or len(next(_split([last], head.delimiter))) < len(head.names):
            unused, faulty[-1] = [len(cells) - 1], False
    header = [plain_name(name) for name in head.names if name]
    for index, *row in cells[faulty].itertuples():
        words = [word for cell in row if pd.notna(cell) and (word := plain_name(str(cell)))]
        if words not in ([], header) and not re.match(
            r"#\W*_?\W*t_start", words[0]
        ):  # an appended monitor file's first line
            number = len(head.preamble) + index + 2
            problem = next(problem for problem, where in problems.items() if where[index])
            line = data.splitlines()[number - 1].decode(errors="replace")
            raise InputError(f"{path}, line {number}, {problem}: {line!r}. Correct or delete that line.")
        unused.append(index)
    return unused


def _texts(column: pd.Series) -> set[str]:
    return set() if pd.api.types.is_numeric_dtype(column) else {c for c in column.to_numpy() if isinstance(c, str)}


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """A mark is a decimal one if some cell has it where it cannot be marking thousands."""
    telling = {cell for cell in map(str.strip, cells) if not _GROUPED.fullmatch(cell)}
    return {mark for mark, pattern in ((",", _COMMA_LAST), (".", _POINT_LAST)) if any(map(pattern.fullmatch, telling))}


def _numbers(column: pd.Series, marks: set[str]) -> pd.Series:
    """A column's own decimal mark goes before the file's, since a spreadsheet may have converted only some."""
    if texts := _texts(column):
        marks = _decimal_marks(texts) or marks
        values: dict[Any, float] = {text: _number(text, marks) for text in texts}
        return pd.Series([values.get(cell, cell) for cell in column.to_numpy()], dtype=float)
    return column.astype(float)


def _number(cell: str, marks: set[str]) -> float:
    """Return NaN for what is no number, and for a mark whose meaning the file does not settle."""
    cell = re.sub(r"[\s'’]", "", cell).replace("−", "-").lower()
    if marks == {","}:
        cell = cell.replace(".", "").replace(",", ".")
    elif marks == {"."}:
        cell = cell.replace(",", "")
    elif marks and _GROUPED.fullmatch(cell):
        return math.nan
    try:
        return _WORDS[cell] if cell in _WORDS else float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return math.nan
