"""A run's history as a pandas table."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.store.reader import Reader

if TYPE_CHECKING:
    import pandas

    from bptt_fit.store.run import Run

MAX_COLUMNS = 16_000  # a spreadsheet has 16,384
_SMALL = 64

# Groups like the parameters, which are single datasets where those are one number.
_TREES = ("params", "grad", "grad_error", "free_grad")


def history(run: "Run", reader: Reader, asked: Sequence[str]) -> "pandas.DataFrame":
    """The table of `Run.table`."""
    import pandas

    sizes = {p: math.prod(s[1:]) for p, s in run.shapes.items() if p.split("/")[0] in run.history}
    small = lambda group: [p for p, n in sizes.items() if p.split("/")[0] == group and n <= _SMALL]
    paths = [path for group in asked for path in _below(group, sizes)] or [
        *small("params"),
        *(p for p in run.history if len(run.shapes.get(p, ())) == 1 and p not in _TREES),
        *small("metrics"),
    ]
    if (count := sum(sizes[path] for path in paths)) > MAX_COLUMNS:
        raise InputError(
            f"that table would have {count:,} columns, and the limit is {MAX_COLUMNS:,}: "
            "name fewer arrays, or read them with run[path]"
        )
    columns: dict[str, Any] = {}
    for path, stored in reader.read_history(slice(None), paths).items():
        array = stored.astype(np.float32) if stored.dtype.kind == "V" else stored  # bfloat16
        for index in np.ndindex(array.shape[1:]):
            columns[entry_name(path, index)] = array[:, *index]
    return pandas.DataFrame(columns, pandas.RangeIndex(run.iterations, name="iteration"))


def entry_name(path: str, index: tuple[int, ...]) -> str:
    """Such as `depth` or `table[0, 1]`."""
    return f"{path}{list(index)}" if index else path


def _below(group: str, paths: dict[str, int]) -> list[str]:
    found = [path for path in paths if f"{path}/".startswith(f"{group.strip('/')}/")]
    if not found:
        raise KeyError(f"{group!r} has no row for each iteration. Choose from {list(paths)}")
    return found
