"""A run's history as CSV."""

from pathlib import Path

from bptt_fit.store import Run

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write(path: Path, run: Run) -> None:
    """`run.table()`, with the seed and each setting that is a single value as further columns."""
    import pandas

    table = run.table()
    constants = {"seed": run.seed} | {
        f"settings/{name}": _as_text(value) if isinstance(value, str) else value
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


def _as_text(value: str) -> str:
    """A spreadsheet would run such a cell as a formula, unless an apostrophe leads."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
