"""Reading CSV logs: ours and other toolkits', whole or still being written, or saved again by a spreadsheet."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from acktr.errors import InputError

_DELIMITERS = ",;\t"
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")

_COMMA_LAST = re.compile(r"[-+−]?[\d.\s]*\d,\d+([eE][-+]?\d+)?")
_POINT_LAST = re.compile(r"[-+−]?[\d,\s]*\d\.\d+([eE][-+]?\d+)?")


class Table(NamedTuple):
    preamble: str  # whatever stands above the header
    rows: list[dict[str, float]]  # an empty cell is NaN


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Return the rows under the first line that names the `required` columns. A half-written last row is left out."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    lines = text.splitlines()
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if set(required) <= set(names):
                rows = _rows(path, lines, start, delimiter, names, required, unfinished=not text.endswith("\n"))
                return Table("\n".join(lines[:start]), rows)
    raise InputError(f"{path} has no header line with the columns {', '.join(required)}.")


def _rows(
    path: Path,
    lines: list[str],
    start: int,
    delimiter: str,
    names: list[str],
    required: Sequence[str],
    unfinished: bool,
) -> list[dict[str, float]]:
    body = list(csv.reader(lines[start + 1 :], delimiter=delimiter))
    # A mark is the decimal one if some cell has it where it cannot be marking thousands.
    telling = [cell.strip() for cells in body for cell in cells if not _GROUPED.fullmatch(cell.strip())]
    decimal_comma, decimal_point = (any(map(pattern.fullmatch, telling)) for pattern in (_COMMA_LAST, _POINT_LAST))
    rows = []
    for number, cells in enumerate(body, start + 2):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or [cell.lower() for cell in cells] == names:
            continue
        row = {
            name: _number(cell, decimal_comma, decimal_point) for name, cell in zip(names, cells, strict=False) if name
        }
        missing = [name for name in required if not math.isfinite(row.get(name, math.nan))]
        if unfinished and number == len(lines) and (missing or len(cells) < len(names)):
            break
        if missing or any(cells[len(names) :]):
            problem = f"has no number for {missing[0]!r}" if missing else "has more cells than the header"
            raise InputError(f"{path}, line {number}, {problem}: {lines[number - 1]!r}. Correct or delete that line.")
        rows.append(row)
    return rows


def _number(cell: str, decimal_comma: bool, decimal_point: bool) -> float:
    """Return NaN for what is no number, and for a comma whose meaning the file does not settle."""
    cell = re.sub(r"[\s'’]", "", cell).replace("−", "-")
    if decimal_comma and not decimal_point:
        cell = cell.replace(".", "").replace(",", ".")
    elif decimal_point and not decimal_comma:
        cell = cell.replace(",", "")
    try:
        return float(cell)
    except ValueError:
        return math.nan
