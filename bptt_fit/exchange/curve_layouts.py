"""What LAMMPS, GROMACS and Fortran programs put around a curve's columns."""

import re

import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.exchange.numerals import Row, count_numbers, shown, values_of

_LAMMPS_TITLE = re.compile(r"^\W*Time[Ss]tep\W+Number-of-", re.M)
_X_LABEL = re.compile(r'^\s*@\s*xaxis\s+label\s+"(.*)"', re.M | re.I)
_LEGEND = re.compile(r'^\s*@\s*(?:s(\d+)\s+legend|legend\s+string\s+(\d+))\s+"(.*)"', re.M | re.I)


def last_block(rows: list[Row], text: str) -> list[Row] | None:
    """The last block's rows, if the file is of blocks as LAMMPS's `fix ave/...` writes them.

    A block is a line that starts with the step and the count of rows, and then rows numbered from
    1. The last is taken, since with `ave running` it is the mean of all, and a file does not say.
    """
    start = next((k for k, row in enumerate(rows) if count_numbers(row.cells) >= 2), len(rows))
    if not _starts_block(rows, start):
        return None
    # Without LAMMPS's own title, a plain curve could begin "0 2" and "1 0.5".
    alike = count_numbers(rows[start].cells) == count_numbers(rows[start + 1].cells)
    if not _LAMMPS_TITLE.search(text) and (alike or not is_numbered(_block(rows, start))):
        return None
    while True:
        block, (line, cells) = _block(rows, start), rows[start]
        if len(block) < int(cells[1]) or not is_numbered(block):
            raise InputError(
                f"the block at line {line} should have rows numbered 1 to {cells[1]}. If it was "
                "cut short, remove it"
            )
        start += 1 + len(block)
        if not any(count_numbers(rows[k].cells) for k in range(start, len(rows))):
            return block
        if not _starts_block(rows, start):
            raise InputError(
                f"line {rows[start].line} has {shown(rows[start].cells)} where a whole block "
                "should begin. If the file was cut short, remove the rest"
            )


def block_columns(block: list[Row], decimal: str | None) -> tuple[int, int] | None:
    """x and y, if a block has no other columns than its row numbers or `compute rdf`'s."""
    width = len(block[0].cells)
    if width == 4:
        _, r, _, coordination = values_of(block, decimal).T
        steps = np.diff(r)
        even = np.allclose(steps, steps[:1], rtol=0.01, atol=0) and (steps > 0).all()
        return (1, 2) if even and (np.diff(coordination) >= 0).all() else None
    return (1, 2) if width == 3 else None


def _starts_block(rows: list[Row], start: int) -> bool:
    if start + 1 >= len(rows):
        return False
    head = rows[start].cells[:2]
    return len(head) == 2 and all(map(str.isdecimal, head)) and rows[start + 1].cells[0] == "1"


def _block(rows: list[Row], start: int) -> list[Row]:
    return rows[start + 1 : start + 1 + int(rows[start].cells[1])]


def is_numbered(block: list[Row]) -> bool:
    return bool(block) and all(row.cells[0] == str(k) for k, row in enumerate(block, 1))


def without_count(rows: list[Row]) -> list[Row]:
    """The rows, less a lone integer just above the numbers that says how many rows they fill."""
    only_numbers = (k for k, row in enumerate(rows) if count_numbers(row.cells) == len(row.cells))
    first = next(only_numbers, len(rows))
    if first + 1 >= len(rows) or count_numbers(rows[first + 1].cells) < 2:
        return rows
    line, cells = rows[first]
    if len(cells) > 1 or not cells[0].isdecimal():
        return rows
    following = sum(count_numbers(row.cells) >= 2 for row in rows[first:])
    if int(cells[0]) != following:
        raise InputError(
            f"line {line} has {cells[0]} alone, as if to count the rows, but {following} follow. "
            "Mend it or remove it"
        )
    return rows[:first] + rows[first + 1 :]


def grace_header(text: str) -> list[str]:
    """The x axis's label and each set's legend, from the `@` lines of a GROMACS `.xvg` file."""
    legends = {int(new or old): name for new, old, name in _LEGEND.findall(text)}
    label = _X_LABEL.search(text)
    return [label[1] if label else "", *(legends.get(k, "") for k in range(len(legends)))]
