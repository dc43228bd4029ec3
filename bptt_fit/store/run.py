"""A run in memory, and its HDF5 file. docs/format.md describes the layout."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import h5py

from bptt_fit.errors import StorageError
from bptt_fit.store import tree
from bptt_fit.store.files import publish

FORMAT = "bptt_fit run"
FORMAT_VERSION = 1

Status = Literal["running", "interrupted", "failed", "finished"]

_INTEGERS = ("seed", "iterations")
_TEXTS = ("id", "experiment", "status", "message")
_JSON = ("settings", "provenance", "cautions", "advice")


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A fit's record. `run[path]` is an array, or a tree of them; `list(run)` gives the paths.

    Row `i` of `run["params/<path>"]` holds the parameters that gave `run["loss"][i]`.

    Attributes:
        path: the file.
        id: a random name, which the run keeps when it is resumed or extended.
        experiment: the script and the function that made it.
        settings: every setting, defaults included.
        seed: the source of all its random keys.
        iterations: how many are stored.
        status: "finished", "interrupted", "failed", or "running", which a killed run keeps.
        message: why a failed run stopped.
        provenance: versions, device and date, for each process that wrote to the run.
        cautions: those that the starting parameters raised.
        advice: for each verdict in `run["verdict"]`, what was last seen and what to change.
    """

    path: Path
    id: str = field(repr=False)
    experiment: str
    settings: dict[str, Any]
    seed: int
    iterations: int = 0
    status: Status = "running"
    message: str = field(default="", repr=False)
    provenance: list[dict[str, Any]] = field(default_factory=list, repr=False)
    cautions: list[str] = field(default_factory=list, repr=False)
    advice: dict[str, str] = field(default_factory=dict, repr=False)
    _data: dict[str, tree.Tree] = field(default_factory=dict, repr=False)

    @property
    def params(self) -> tree.Tree:
        """The parameters after the last update. A dataclass or a NamedTuple reads as a dict."""
        return self["final_params"]

    def __getitem__(self, path: str) -> tree.Tree:
        node = self._data
        for name in path.strip("/").split("/"):
            known = tree.children(node)
            if name not in known:
                raise KeyError(f"{self.path} has no {path!r}: {name!r} is not in {list(known)}")
            node = known[name]
        return node

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return (path for path, _ in tree.leaves(self._data))

    def keys(self) -> list[str]:
        """The path of every array."""
        return list(self)


def save(run: Run) -> None:
    """Replace the file at `run.path` in one step. Call it under `sole_writer`."""
    # Built in memory, because HDF5 can crash the process when it meets a full disk.
    image = io.BytesIO()
    with h5py.File(image, "w", track_order=True) as file:
        file.attrs.update(format=FORMAT, format_version=FORMAT_VERSION)
        file.attrs.update({name: getattr(run, name) for name in _INTEGERS})
        file.attrs.update({name: _storable(getattr(run, name)) for name in _TEXTS})
        file.attrs.update({name: json.dumps(getattr(run, name)) for name in _JSON})
        for name, child in run._data.items():
            tree.write(file, name, child)
    publish(run.path, image.getvalue())


def load(path: str | os.PathLike[str]) -> Run:
    """Read a run, finished or not, as it was last saved. Nothing in the file is executed.

    Raises:
        FileNotFoundError: there is no such file.
        OSError: the file is not a run, is damaged, or is of a newer format.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no run at {path}")
    if path.is_dir():
        raise StorageError(f"{path} is a folder: name a run's file, such as {path / 'run.h5'}")
    try:
        # One descriptor throughout, so that a writer's rename cannot mix two versions.
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            return _read(path, file)
    except StorageError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise StorageError(
            f"{path} is not a readable bptt_fit run ({error}): choose another path"
        ) from error


def _read(path: Path, file: h5py.File) -> Run:
    if str(file.attrs.get("format")) != FORMAT:
        raise StorageError(f"{path} is an HDF5 file but not a bptt_fit run: choose another path")
    if (version := file.attrs["format_version"]) > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade bptt_fit"
        )
    header: dict[str, Any] = {name: int(file.attrs[name]) for name in _INTEGERS}
    header |= {name: file.attrs[name] for name in _TEXTS}
    header |= {name: json.loads(file.attrs[name]) for name in _JSON}
    return Run(path=path, _data={name: tree.read(node) for name, node in file.items()}, **header)


def _storable(text: str) -> str:
    """HDF5 text is valid UTF-8 with no NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
