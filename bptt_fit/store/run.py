"""A stored run, as its user reads it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bptt_fit.errors import MissingRunError, StorageError
from bptt_fit.store import summary, tables, tree
from bptt_fit.store.header import Header
from bptt_fit.store.reader import Reader

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Run(Header):
    """A fit's record. `run[path]` is an array, or a tree of them; `list(run)` gives the paths.

    Arrays are read when they are asked for, and are those of the moment when the run was loaded.
    Row `i` of `run["params/<path>"]` holds the parameters that gave `run["loss"][i]`. The
    attributes, such as `settings`, `seed`, `iterations` and `status`, are those of `Header`.
    """

    _reader: Reader

    @property
    def params(self) -> tree.Tree:
        """The parameters after the last update. A dataclass or a NamedTuple reads as a dict."""
        return self["final_params"]

    @property
    def history(self) -> list[str]:
        """The top-level names whose arrays have a row for each iteration."""
        return self._reader.history

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each array's shape by its path, without reading any."""
        return self._reader.shapes()

    def read(self, path: str, index: int | slice | None = None) -> tree.Tree:
        """`run[path][index]`, reading no more than that. For a group, of each of its arrays."""
        if reason := self._reader.missing(path.strip("/")):
            raise KeyError(f"{self.path} has no {path!r}: {reason}")
        return self._reader.read(path.strip("/"), index)

    def table(self, *paths: str) -> "pandas.DataFrame":
        """The history, with a row for each iteration and a column for each number.

        By default it has every array with one number an iteration, and the parameters and metrics
        of up to 64. Name `paths`, of arrays or groups, for others.
        """
        return tables.history(self, self._reader, paths)

    def keys(self) -> list[str]:
        """The path of every array."""
        return list(self.shapes)

    def __getitem__(self, path: str) -> tree.Tree:
        return self.read(path)

    def __contains__(self, path: str) -> bool:
        return self._reader.missing(path.strip("/")) is None

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}: {self.status}, {self.iterations} iterations>"

    def __str__(self) -> str:
        return summary.text(self)

    def _repr_html_(self) -> str:
        return summary.html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self._reader.path,)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run, finished or not, as it was last committed. Nothing in the file is executed.

    Raises:
        FileNotFoundError: there is no such file.
        OSError: the file is not a run, is damaged, or is of a newer format.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise MissingRunError(f"there is no run at {path}")
    if path.is_dir():
        raise StorageError(f"{path} is a folder: name a run's file, such as {path / 'run.h5'}")
    reader = Reader(path)
    return Run(_reader=reader, **reader.fields)
