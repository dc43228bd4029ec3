"""Where a member of a sweep stands, from one look at its run and at its note."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np

from bptt_fit.errors import StorageError
from bptt_fit.store import tree
from bptt_fit.store.header import read_header
from bptt_fit.store.notes import Member, Note
from bptt_fit.store.reader import LATEST, explained
from bptt_fit.store.tables import entry_name

MAX_SCALARS = 256  # of one group
_MOST_ENTRIES = 8  # of a parameter that has columns


@dataclass(frozen=True)
class Row:
    """A line of a sweep's table.

    Attributes:
        stored: the status in its run's file, or None if it has no run that can be read.
        status: that, or "pending" or "pruned", as its note amends it.
        evaluation: the single numbers among the check's arrays.
        params: the entries of the small ones among the final parameters.
    """

    member: Member
    stored: str | None = None
    status: str = "pending"
    cause: str = ""
    iterations: int = 0
    seconds: float = math.nan
    loss: float = math.nan
    verdict: str = ""
    warnings: tuple[str, ...] = ()
    evaluation: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def left(self) -> list[Any] | None:
        """The state of its run, as a note gives it."""
        return [self.stored, self.iterations] if self.stored else None


def read_row(member: Member) -> Row:
    """The row of `member`. Its run, where there is one, knows its settings best."""
    note = Note.read(member.note_path)
    if note:
        member = Member(member.path, note.experiment, note.settings, note.seed)
    try:
        row = _of_run(member.path)
    except FileNotFoundError:
        row = Row(member)
    except StorageError as error:
        return Row(member, status="failed", cause=str(error))
    if note is None:
        return row
    row = replace(row, seconds=note.seconds, warnings=tuple(note.warnings))
    if not note.ended:
        return row if row.stored == "finished" else replace(row, status="running", cause="")
    if note.left == row.left and note.cause:
        return replace(row, status="failed", cause=note.cause)
    return replace(row, status="pruned") if note.left == row.left and note.pruned else row


def _of_run(path: Path) -> Row:
    # `Run` opens the file for each array, which is too slow for a thousand of them.
    with explained(path), path.open("rb") as stream, h5py.File(stream, "r") as file:
        header = read_header(file, path)
        history = file.get(LATEST, file)
        last = lambda name: tree.read(history[name], -1).item()
        has = lambda name: name in history and len(history[name])
        return Row(
            Member(path, header["experiment"], header["settings"], header["seed"]),
            stored=header["status"],
            status=header["status"],
            cause=header["message"],
            iterations=header["iterations"],
            loss=float(last("mean_loss")) if has("mean_loss") else math.nan,
            verdict=last("verdict") if has("verdict") else "",
            evaluation=_scalars(file, "evaluation", 0),
            params=_scalars(file, "final_params", _MOST_ENTRIES),
        )


def _scalars(file: h5py.File, group: str, most_entries: int) -> dict[str, Any]:
    """The single numbers, and those in arrays of up to `most_entries`."""
    found = _walk(file[group], "", 0, most_entries) if group in file else ()
    return dict(pair for pair, _ in zip(found, range(MAX_SCALARS), strict=False))


def _walk(node: Any, path: str, depth: int, most_entries: int) -> Iterator[tuple[str, Any]]:
    tree.check_depth(depth)
    if isinstance(node, h5py.Group):
        for name, child in node.items():
            yield from _walk(child, f"{path}/{unquote(name)}", depth + 1, most_entries)
    elif node.shape is not None and (not node.shape or node.size <= most_entries):
        for index, value in np.ndenumerate(tree.read(node)):
            yield entry_name(path[1:], index), np.asarray(value).item()


def sort_key(row: Row) -> tuple[Any, ...]:
    """By the settings, in the order in which the experiment declares them, and then the seed."""
    numeric = lambda value: isinstance(value, int | float)
    values = row.member.settings.values()
    settings = [(0, value, "") if numeric(value) else (1, 0, json.dumps(value)) for value in values]
    return row.member.experiment, settings, row.member.seed, row.member.path.name
