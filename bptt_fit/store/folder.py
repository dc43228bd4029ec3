"""A folder of runs, as its user reads it."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from bptt_fit.errors import MissingRunError
from bptt_fit.store import run as runs
from bptt_fit.store.notes import Member, read_plan, work_folder
from bptt_fit.store.rows import Row, read_row, sort_key
from bptt_fit.store.run import Run
from bptt_fit.store.summary import printable

if TYPE_CHECKING:
    import pandas

_OWN = ("status", "cause", "iterations", "seconds", "loss", "verdict")
_RESERVED = (*_OWN, "experiment", "seed", "warnings", "file")
_MOST_LISTED = 10
_MOST_SHOWN = 200
_WIDEST = 160


class Sweep(Sequence[Run]):
    """The runs of a folder. Each is read from its file when it is asked for.

    A member that has no run, since it has not started or failed at once, is in `table()` alone.

    Attributes:
        path: the folder.
    """

    def __init__(self, path: Path, rows: Iterable[Row]) -> None:
        self.path = path
        self._rows = list(rows)
        self._files = [row.member.path.absolute() for row in self._rows if row.stored]

    def table(self) -> "pandas.DataFrame":
        """A row for each member, as it stood when the folder was loaded.

        The columns are the settings, `seed`, `status`, `cause`, `iterations`, `seconds`, the last
        `loss` and `verdict`, each single number of the check, the final parameters of up to 8
        entries as `params/r0` or `params/path[0]`, `warnings` and `file`. A setting whose name is
        taken gets the prefix `settings/`, and such a result of the check gets `evaluation/`.
        """
        import pandas

        rows, members = self._rows, [row.member for row in self._rows]
        columns: dict[str, list[Any]] = {}

        def add(prefix: str, records: list[dict[str, Any]], always: bool = False) -> None:
            for name in dict.fromkeys(name for record in records for name in record):
                taken = always or name in columns or name in _RESERVED
                label = f"{prefix}/{name}".rstrip("/") if taken else name
                columns[label] = [record.get(name) for record in records]

        if len({member.experiment for member in members}) > 1:
            columns["experiment"] = [member.experiment for member in members]
        add("settings", [{k: _cell(v) for k, v in m.settings.items()} for m in members])
        columns["seed"] = [member.seed for member in members]
        columns |= {name: [getattr(row, name) for row in rows] for name in _OWN}
        add("evaluation", [row.evaluation for row in rows])
        add("params", [row.params for row in rows], always=True)
        columns["warnings"] = [" ".join(row.warnings) for row in rows]
        columns["file"] = [member.path.name for member in members]
        for name, values in columns.items():
            if {type(value) for value in values} == {bool, type(None)}:
                columns[name] = pandas.array(values, "boolean")  # which can still select rows
        return pandas.DataFrame(columns)

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> "Sweep": ...
    def __getitem__(self, index: int | slice) -> "Run | Sweep":
        if isinstance(index, slice):
            return Sweep(self.path, [row for row in self._rows if row.stored][index])
        return runs.load(self._files[index])

    def __repr__(self) -> str:
        return f"<Sweep {str(self.path)!r}: {tally(self._rows)}>"

    def __str__(self) -> str:
        failed = [row for row in self._rows if row.status == "failed"]
        causes = listing(self._rows, [(row, row.cause) for row in failed])
        return "\n  ".join([f"{self.path}: {tally(self._rows)}", *causes])


def load(path: str | os.PathLike[str]) -> Any:
    """Open a run, or a folder of runs, as it was last committed. Nothing in it is executed.

    Returns:
        For a file, its `Run`. For a folder, a `Sweep`: the sequence of its runs, ordered by their
        settings and seeds, with `.table()`.

    Raises:
        FileNotFoundError: there is no such file, or the folder holds no runs.
        OSError: the file is not a run, is damaged, or is of a newer format.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return runs.load(path)
    planned = {member.path: member for member in read_plan(path)}
    noted = (path / f"{note.stem}.h5" for note in work_folder(path).glob("*.json"))
    paths = {*planned, *noted, *run_files(path)}
    rows = (read_row(planned.get(file) or Member(file, "", {}, 0)) for file in paths)
    # A note that outlived its run, which the user has deleted, is no member.
    kept = [row for row in rows if row.status != "pending" or row.member.path in planned]
    if not kept:
        raise MissingRunError(f"{path} is a folder with no runs (*.h5) in it")
    return Sweep(path, sorted(kept, key=sort_key))


def overview(sweep: Sweep) -> str:
    """The table for a terminal, without its long texts and the settings that do not vary."""
    table = sweep.table().drop(columns=["cause", "warnings", "file"])
    settings = table.columns[: table.columns.get_loc("seed")]
    table = table.drop(columns=[name for name in settings if table[name].nunique(dropna=False) < 2])
    shown = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
    text: str = shown.rename(columns=printable).to_string(
        index=False, max_rows=_MOST_SHOWN, max_colwidth=30, float_format="{:.4g}".format
    )
    return text


def run_files(folder: Path) -> list[Path]:
    """The files in `folder` that are named like runs."""
    return sorted(path for path in folder.glob("*.h5") if not path.name.startswith("."))


def tally(rows: Sequence[Row]) -> str:
    """Such as `8 members, 7 finished, 1 failed`."""
    counts = Counter(row.status for row in rows).most_common()
    total = f"{len(rows):,} member{'' if len(rows) == 1 else 's'}"
    return ", ".join([total, *(f"{count:,} {status}" for status, count in counts)])


def varied(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The names of the settings that take more than one value."""
    values: dict[str, set[str]] = {}
    for given in settings:
        for name, value in given.items():
            values.setdefault(name, set()).add(json.dumps(value, sort_keys=True))
    return [name for name, seen in values.items() if len(seen) > 1]


def caption(settings: Mapping[str, Any], names: Iterable[str], **more: Any) -> str:
    """Such as `lr=0.1, seed=3`."""
    pairs = [*((name, settings[name]) for name in names if name in settings), *more.items()]
    shown = (f"{name}={json.dumps(value, ensure_ascii=False)[:60]}" for name, value in pairs)
    return printable(", ".join(shown))


def listing(
    rows: Sequence[Row], remarks: Sequence[tuple[Row, str]], most: int = _MOST_LISTED
) -> list[str]:
    """A line for each remark, with what sets its member apart from the other `rows`."""
    names = varied(row.member.settings for row in rows)
    lines = [
        f"{caption(row.member.settings, names, seed=row.member.seed)}: "
        + printable(_clipped(" ".join(remark.split())))
        for row, remark in remarks[:most]
    ]
    if len(remarks) > most:
        lines.append(f"and {len(remarks) - most:,} more")
    return lines


def _clipped(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[:_WIDEST]}…"


def _cell(value: Any) -> Any:
    """A value that pandas can group by."""
    if isinstance(value, list | tuple):
        return tuple(map(_cell, value))
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else value
