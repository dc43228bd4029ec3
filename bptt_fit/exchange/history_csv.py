"""A run's history, or a sweep's table, as CSV."""

from pathlib import Path
from typing import Any

from bptt_fit.store import Run
from bptt_fit.store.folder import Sweep

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write(path: Path, run: Run | Sweep) -> None:
    """`run.table()`. A single run's seed and plain settings are added as further columns."""
    import pandas

    table = run.table()
    if isinstance(run, Sweep):
        table = table.map(_as_text).rename(columns=_as_text).set_index("file")
    else:
        constants = {"seed": run.seed} | {
            f"settings/{name}": _as_text(value)
            for name, value in run.settings.items()
            if not isinstance(value, list | dict)
        }
        table = pandas.concat([table, pandas.DataFrame(constants, table.index)], axis=1)
    # Without the byte-order mark, a spreadsheet misreads other scripts' letters.
    table.to_csv(
        path,
        encoding="utf-8-sig",
        errors="backslashreplace",
        lineterminator="\r\n",
        compression=None,
    )


def _as_text(value: Any) -> Any:
    """A spreadsheet would run such a cell as a formula, unless an apostrophe leads."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
