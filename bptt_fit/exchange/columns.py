"""A curve from a file of columns, as people, spreadsheets and simulation programs save one."""

import csv
import os
import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal

import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.exchange import curve_layouts
from bptt_fit.exchange.numerals import NUMBER, Row, count_numbers, shown, values_of

MAX_BYTES = 2**25

_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLED = 200  # lines
# A spreadsheet's errors, such as #N/A and #DIV/0!, are damaged numbers.
_COMMENT = re.compile(r'[\s"]*#(?!N/?[AV]\b|[A-ZÀ-Þ/0]+[!?])')
_FRACTION = re.compile(r"\d[.,]\d")
# A minus sign fills the space between two of Fortran's fields, as in 0.10E+01-0.20E+01.
_JOINED = re.compile(r"(?<=\d[ED][+-]\d\d)(?=-\d?\.\d)")
_SPELLINGS = str.maketrans({"−": "-", "–": "-", "\xa0": " ", "\u202f": " "})


def read_curve(
    path: str | os.PathLike[str],
    columns: Sequence[int | str] | None = None,
    *,
    decimal: Literal[".", ","] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`(x, y)` from a text file in UTF-8, with x rising. No unit is converted.

    Commas, semicolons, tabs, bars or spaces may separate the columns. Titles, headers, blank rows
    and lines that begin with `#` or `@` are passed over. Whatever is ambiguous is refused. Of the
    blocks that LAMMPS's `fix ave/time` writes, the last is read.

    Args:
        path: a CSV, whitespace, GROMACS `.xvg` or LAMMPS `fix ave/...` file.
        columns: x and y, by their headers or legends, or counted from 0. Needed if more hold
            numbers, except for LAMMPS's g(r) of one pair of types.
        decimal: the decimal mark. Needed only if the numbers do not show it, as 1,250 does not.
    """
    path = Path(path).expanduser()
    if decimal not in (".", ",", None):
        raise InputError(f'decimal must be "." or ","; got {decimal!r}')
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES:,} bytes: thin it out first")
        text = path.read_text(encoding="utf-8-sig", errors="replace").translate(_SPELLINGS)
        headers, rows, in_blocks = _table(text)
        if columns is None and in_blocks:
            columns = curve_layouts.block_columns(rows, decimal)
        chosen = _chosen(columns, headers, rows)
        rows = [Row(line, [cells[k] for k in chosen]) for line, cells in rows]
        return _rising(rows, values_of(rows, decimal))
    except (InputError, csv.Error) as error:
        raise InputError(f"cannot read a curve from {path}: {error}") from None


def _table(text: str) -> tuple[list[list[str]], list[Row], bool]:
    """What may be headers, best first; the rows of data, of one width; whether they are a block."""
    numbered = enumerate(_JOINED.sub(" ", text).split("\n"), 1)
    lines = [(number, line) for number, line in numbered if line.strip()[:1] not in ("", "@")]
    is_comment = _COMMENT.match
    data = [(number, line) for number, line in lines if not is_comment(line)]
    sample = [line for _, line in data[:: len(data) // _SAMPLED + 1]]
    separator = max(_SEPARATORS, key=lambda mark: _fitness([_split(line, mark) for line in sample]))

    rows = [Row(number, _split(line, separator)) for number, line in data]
    rows = [row for row in rows if any(row.cells)]
    if not any(count_numbers(row.cells) >= 2 for row in rows):
        wide = ". It looks like UTF-16 or a workbook: save it as CSV in UTF-8"
        raise InputError(f"no row has two numbers{wide if chr(0) in text else ''}")
    block = curve_layouts.last_block(rows, text)
    body, filled = _body(block or curve_layouts.without_count(rows))

    end = next(row.line for row in rows if count_numbers(row.cells) >= 2) if block else body[0].line
    above = [line.lstrip("# ") if is_comment(line) else line for n, line in lines if n < end]
    titles = [_split(line, separator) + [""] * (filled[-1] + 1) for line in above]
    headers = [[cells[k] for k in filled] for cells in reversed(titles) if _names(cells, filled)]
    if len(legends := curve_layouts.grace_header(text)) == len(filled):
        headers.insert(0, legends)
    return headers, [Row(line, [cells[k] for k in filled]) for line, cells in body], bool(block)


def _body(rows: list[Row]) -> tuple[list[Row], list[int]]:
    """The rows between the titles and the footnotes, and which of their columns hold anything."""
    numeric = [k for k, row in enumerate(rows) if count_numbers(row.cells) >= 2]
    if not numeric:
        raise InputError(f"line {rows[0].line} has {shown(rows[0].cells)}, and not two numbers")
    width = max(len(rows[k].cells) for k in numeric[len(numeric) // 2 :])
    rows = [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    filled = [
        k for k in range(width) if any(rows[j].cells[k] for j in numeric[len(numeric) // 2 :])
    ]

    # A row with only some of its numbers is damaged, and must not pass for a title or a footnote.
    sure = [k for k in range(width) if NUMBER.fullmatch(rows[numeric[-1]].cells[k])]
    counts = [count_numbers([cells[k] for k in sure]) for _, cells in rows]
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
            f"line {body[0].line}, {shown(body[0].cells)}, may be a header or a point. Remove it "
            "if it is a header, and else write its 0 as 0.0"
        )
    for line, cells in body:
        if any(cell for k, cell in enumerate(cells) if k not in filled):
            raise InputError(f"line {line} has more columns than the rest: {shown(cells)}")
    return body, filled


def _names(cells: list[str], filled: list[int]) -> bool:
    """Whether `cells` could be the header of the columns that are `filled`."""
    return sum(bool(cells[k]) for k in filled) >= 2 and not any(cells[filled[-1] + 1 :])


def _split(line: str, separator: str) -> list[str]:
    line = re.sub(r"\s#.*", "", line)
    if separator == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _fitness(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows a separator splits into numbers alone, and into at least two."""
    several = [cells for cells in rows if count_numbers(cells) >= 2]
    return sum(count_numbers(cells) == sum(map(bool, cells)) for cells in several), len(several)


def _chosen(
    columns: Sequence[int | str] | None, headers: list[list[str]], rows: list[Row]
) -> list[int]:
    asked = {column.strip().casefold() for column in columns or () if isinstance(column, str)}
    header = max(headers, key=lambda names: len(asked & set(map(str.casefold, names))), default=[])
    width = len(rows[0].cells)
    known = f"{width} columns{f', {header}' if header else ''}"
    if columns is None:
        numeric = [k for k in range(width) if any(NUMBER.fullmatch(r.cells[k]) for r in rows)]
        if len(numeric) != 2:
            first = int(curve_layouts.is_numbered(rows))
            example = f"columns=({first}, {first + 1})"
            raise InputError(f"it has {known}. Say which are x and y, as in {example}")
        return numeric
    if isinstance(columns, str) or len(columns) != 2:
        raise InputError(f"columns must name x and y, as in (0, 1); got {columns!r}")
    chosen, names = [], [name.casefold() for name in header]
    for column in columns:
        if isinstance(column, str) and header.count(column) == 1:  # CA and Ca may both be there
            chosen.append(header.index(column))
        elif isinstance(column, str) and names.count(column.strip().casefold()) == 1:
            chosen.append(names.index(column.strip().casefold()))
        elif isinstance(column, Integral) and -width <= int(column) < width:
            chosen.append(int(column))
        else:
            raise InputError(f"it has {known}, and {column!r} is not exactly one of them")
    return chosen


def _rising(rows: list[Row], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not np.isfinite(values).all():
        line, cells = rows[np.isfinite(values).all(1).argmin()]
        raise InputError(f"line {line} has {shown(cells)}, which is too large")
    x, y = values.T
    signs = np.sign(np.diff(x))
    if (wrong := (signs == 0) | (signs != np.median(signs) if len(signs) else False)).any():
        line, cells = rows[wrong.argmax() + 1]
        raise InputError(
            f"x must only rise or only fall, but does not at line {line}, {shown(cells)}. Sort "
            "the rows and keep one curve, or say which column is x, as in columns=(1, 0)"
        )
    order = np.argsort(x)
    return x[order], y[order]
