"""A curve from a file of columns, as people, spreadsheets and GROMACS save one."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from bptt_fit.errors import InputError

MAX_BYTES = 2**25

_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLED = 200  # lines
_NUMBER = re.compile(r"[+-]?(\d+([.,'’ ]\d{3})*([.,]\d*)?|[.,]\d+)([ed][+-]?\d+)?", re.I | re.A)
# A spreadsheet's errors, such as #N/A and #DIV/0!, are damaged numbers.
_COMMENT = re.compile(r'[\s"]*#(?!N/?[AV]\b|[A-ZÀ-Þ/0]+[!?])')
_FRACTION = re.compile(r"\d[.,]\d")
_SPELLINGS = str.maketrans({"−": "-", "–": "-", "\xa0": " ", "\u202f": " "})


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_curve(
    path: str | os.PathLike[str],
    columns: Sequence[int | str] | None = None,
    *,
    decimal: Literal[".", ","] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`(x, y)` from a text file in UTF-8, with x rising. No unit is converted.

    Commas, semicolons, tabs, bars or spaces may separate the columns. Titles, headers, blank rows
    and lines that begin with `#` or `@` are passed over. Whatever is ambiguous is refused.

    Args:
        path: a CSV, whitespace or GROMACS `.xvg` file.
        columns: x and y, by their headers or counted from 0. Needed if more hold numbers.
        decimal: the decimal mark. Needed only if the numbers do not show it, as 1,250 does not.
    """
    path = Path(path).expanduser()
    if decimal not in (".", ",", None):
        raise InputError(f'decimal must be "." or ","; got {decimal!r}')
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES:,} bytes: thin it out first")
        headers, rows = _table(path.read_text(encoding="utf-8-sig", errors="replace"))
        chosen = _chosen(columns, headers, rows)
        rows = [_Row(line, [cells[k] for k in chosen]) for line, cells in rows]
        return _rising(rows, _numbers(rows, decimal))
    except (InputError, csv.Error) as error:
        raise InputError(f"cannot read a curve from {path}: {error}") from None


def _table(text: str) -> tuple[list[list[str]], list[_Row]]:
    """What may be headers, nearest first, and the rows of data, all of one width."""
    numbered = enumerate(text.translate(_SPELLINGS).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip()[:1] not in ("", "@")]
    is_comment = _COMMENT.match
    data = [(number, line) for number, line in lines if not is_comment(line)]
    sample = [line for _, line in data[:: len(data) // _SAMPLED + 1]]
    separator = max(_SEPARATORS, key=lambda mark: _fitness([_split(line, mark) for line in sample]))

    rows = [_Row(number, _split(line, separator)) for number, line in data]
    rows = [row for row in rows if any(row.cells)]
    numeric = [k for k, row in enumerate(rows) if _count(row.cells) >= 2]
    if not numeric:
        wide = ". It looks like UTF-16 or a workbook: save it as CSV in UTF-8" * ("\0" in text)
        raise InputError(f"no row has two numbers{wide}")
    width = max(len(rows[k].cells) for k in numeric[len(numeric) // 2 :])
    rows = [_Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    filled = [
        k for k in range(width) if any(rows[j].cells[k] for j in numeric[len(numeric) // 2 :])
    ]

    # A row with only some of its numbers is damaged, and must not pass for a title or a footnote.
    sure = [k for k in range(width) if _NUMBER.fullmatch(rows[numeric[-1]].cells[k])]
    counts = [_count([cells[k] for k in sure]) for _, cells in rows]
    whole = counts.index(len(sure))
    start = max(
        (k for k in range(whole) if not counts[k] and _names(rows[k].cells, filled)), default=-1
    )
    like_data = [
        k
        for k in range(start + 1, len(rows))
        if counts[k] == len(sure) or (counts[k] and not any(rows[k].cells[width:]))
    ]
    body = rows[like_data[0] : like_data[-1] + 1]
    numbered_header = body[0].cells[:width] == [str(k) for k in range(width)]
    if start < 0 and numbered_header and all(map(_FRACTION.search, body[-1].cells[:width])):
        raise InputError(
            f"line {body[0].line}, {_shown(body[0].cells)}, may be a header or a point. Remove it "
            "if it is a header, and else write its 0 as 0.0"
        )
    for line, cells in body:
        if any(cell for k, cell in enumerate(cells) if k not in filled):
            raise InputError(f"line {line} has more columns than the rest: {_shown(cells)}")

    above = [
        line.lstrip("# ") if is_comment(line) else line for n, line in lines if n < body[0].line
    ]
    titles = [_split(line, separator) + [""] * width for line in above]
    headers = [[cells[k] for k in filled] for cells in reversed(titles) if _names(cells, filled)]
    return headers, [_Row(line, [cells[k] for k in filled]) for line, cells in body]


def _names(cells: list[str], filled: list[int]) -> bool:
    """Whether `cells` could be the header of the columns that are `filled`."""
    return sum(bool(cells[k]) for k in filled) >= 2 and not any(cells[filled[-1] + 1 :])


def _split(line: str, separator: str) -> list[str]:
    line = re.sub(r"\s#.*", "", line)
    if separator == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _count(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _fitness(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows a separator splits into numbers alone, and into at least two."""
    several = [cells for cells in rows if _count(cells) >= 2]
    return sum(_count(cells) == sum(map(bool, cells)) for cells in several), len(several)


def _chosen(
    columns: Sequence[int | str] | None, headers: list[list[str]], rows: list[_Row]
) -> list[int]:
    asked = {column.strip().casefold() for column in columns or () if isinstance(column, str)}
    header = max(headers, key=lambda names: len(asked & set(map(str.casefold, names))), default=[])
    width = len(rows[0].cells)
    known = f"{width} columns{f', {header}' if header else ''}"
    if columns is None:
        numeric = [k for k in range(width) if any(_NUMBER.fullmatch(r.cells[k]) for r in rows)]
        if len(numeric) != 2:
            raise InputError(f"it has {known}. Say which are x and y, as in columns=(0, 1)")
        return numeric
    if isinstance(columns, str) or len(columns) != 2:
        raise InputError(f"columns must name x and y, as in (0, 1); got {columns!r}")
    chosen, names = [], [name.casefold() for name in header]
    for column in columns:
        if isinstance(column, str) and names.count(column.strip().casefold()) == 1:
            chosen.append(names.index(column.strip().casefold()))
        elif isinstance(column, int) and -width <= column < width:
            chosen.append(column)
        else:
            raise InputError(f"it has {known}, and {column!r} is not exactly one of them")
    return chosen


def _numbers(rows: list[_Row], decimal: str | None) -> np.ndarray:
    for line, cells in rows:
        if _count(cells) < 2:
            raise InputError(
                f"line {line} has {_shown(cells)} where two numbers should be. Mend it, remove it "
                "or begin it with #. A file holds one curve"
            )
    readings = {mark: _with_mark(rows, mark) for mark in ([decimal] if decimal else ".,")}
    valid = [values for values in readings.values() if isinstance(values, np.ndarray)]
    if not valid:
        line, cells = max(row for row in readings.values() if isinstance(row, _Row))
        raise InputError(f"line {line} has {_shown(cells)}, whose decimal mark is not the others'")
    # 1.250 is read as programs write it, unless commas are about.
    doubtful = next((row for row in rows if "," in "".join(row.cells)), None)
    if len(valid) == 2 and doubtful:
        raise InputError(
            f"line {doubtful.line} has {_shown(doubtful.cells)}, where a comma may mark decimals "
            'or thousands. Pass decimal="," or decimal="."'
        )
    return valid[0]


def _with_mark(rows: list[_Row], mark: str) -> np.ndarray | _Row:
    """The numbers if `mark` is the decimal one, or else the first row that rules it out."""
    group = f"[{',' if mark == '.' else '.'}'’ ]"
    spelling = re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)([{mark}]\d*)?([ed].*)?", re.I
    )
    values = []
    for row in rows:
        if not all(map(spelling.fullmatch, row.cells)):
            return row
        plain = (re.sub(group, "", cell).replace(",", ".").lower() for cell in row.cells)
        values.append([float(cell.replace("d", "e")) for cell in plain])
    return np.array(values)


def _rising(rows: list[_Row], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not np.isfinite(values).all():
        line, cells = rows[np.isfinite(values).all(1).argmin()]
        raise InputError(f"line {line} has {_shown(cells)}, which is too large")
    x, y = values.T
    signs = np.sign(np.diff(x))
    if (wrong := (signs == 0) | (signs != np.median(signs) if len(signs) else False)).any():
        line, cells = rows[wrong.argmax() + 1]
        raise InputError(
            f"x must only rise or only fall, but does not at line {line}, {_shown(cells)}. Sort "
            "the rows and keep one curve, or say which column is x, as in columns=(1, 0)"
        )
    order = np.argsort(x)
    return x[order], y[order]


def _shown(cells: list[str]) -> str:
    return repr([cell[:30] for cell in cells[:6]])
