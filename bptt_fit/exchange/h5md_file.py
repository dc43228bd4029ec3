"""H5MD 1.1 files, written as MDAnalysis reads them: in 3D, with a box a frame, and no units."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import bptt_fit
from bptt_fit.errors import InputError
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.frames import Frames, cell_at, in_3d, quaternions, type_names, vectors_in_3d
from bptt_fit.store.files import Draft


def write(path: Path, frames: Frames) -> None:
    """A 2D system gets z = 0, in a box of height 1 that is not periodic."""
    elements = {
        "box/edges": np.stack([vectors_in_3d(cell_at(frames, k)) for k in range(len(frames))]),
        "position": in_3d(frames.position),
        "orientation": quaternions(frames),
    }
    with Draft(path, "w+") as draft:
        with h5py.File(draft, "w") as file:
            file.create_group("h5md").attrs["version"] = [1, 1]
            file.create_group("h5md/author").attrs["name"] = np.bytes_("unknown")
            creator = file.create_group("h5md/creator").attrs
            creator.update(name=np.bytes_("bptt_fit"), version=np.bytes_(bptt_fit.__version__))
            group = file.create_group("particles/all")
            boundary = ["periodic" if flag else "none" for flag in in_3d(frames.periodic)]
            group.create_group("box").attrs.update(dimension=3, boundary=np.array(boundary, "S"))
            names = {name: kind for kind, name in enumerate(type_names(frames))}
            group.create_dataset("species", data=frames.kind, dtype=h5py.enum_dtype(names, "i8"))
            clocks = {"step": frames.step, "time": frames.time.astype(float)}
            for name, value in elements.items():
                if value is not None:
                    group[f"{name}/value"] = value
                    for clock, ticks in clocks.items():  # shared by hard links, as the format asks
                        group[f"{name}/{clock}"] = ticks
                        clocks[clock] = group[f"{name}/{clock}"]
        draft.check()


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    with h5py.File(path, "r") as file:
        group = _particles(file)
        paths = "position", "box/edges", "id", "species", "image", "force", "orientation"
        found = {name: _Element(group[name]) for name in paths if name in group}
        position = found["position"]
        n, dimension = position.values.shape[-2:]
        numbers = choice.numbers(len(position))
        choice.check_size(len(numbers), n)
        periodic = _periodic(group, dimension)
        for number in numbers:
            yield _frame(found, number, periodic, dimension)


class _Element:
    """An array that is constant, or that is stored at some steps, which need not be the frames'."""

    def __init__(self, node: h5py.Group | h5py.Dataset) -> None:
        self.varies = isinstance(node, h5py.Group)
        self.values = node["value"] if self.varies else node
        self.steps = self._clock(node, "step")
        self.times = self._clock(node, "time")

    def __len__(self) -> int:
        return len(self.values) if self.varies else 1

    def _clock(self, node: h5py.Group, name: str) -> np.ndarray | None:
        if not self.varies or (ticks := node.get(name)) is None:
            return None
        if ticks.ndim:
            return np.asarray(ticks[: len(self)])
        return np.asarray(ticks.attrs.get("offset", 0) + ticks[()] * np.arange(len(self)))

    def row_with(self, other: "_Element", row: int, *, or_before: bool = False) -> int | None:
        """The row stored at the step of `other`'s `row`; with `or_before`, the latest by then."""
        if not self.varies:
            return 0
        if self.steps is None or other.steps is None:
            return row if row < len(self) else None
        step = other.steps[row]
        if row < len(self.steps) and self.steps[row] == step:  # a restart may repeat a step
            return row
        latest = int(np.searchsorted(self.steps, step, "right")) - 1
        if or_before and len(self):
            return max(latest, 0)
        return latest if latest >= 0 and self.steps[latest] == step else None

    def __getitem__(self, row: int) -> np.ndarray:
        values = self.values.asstr() if h5py.check_string_dtype(self.values.dtype) else self.values
        return np.asarray(values[row if self.varies else ()])

    def is_filler(self, values: np.ndarray) -> np.ndarray:
        """Where `values` are the dataset's fill value, by which an id says "no particle here"."""
        defined = self.values.id.get_create_plist().fill_value_defined()
        return np.asarray(values == self.values.fillvalue) & (
            defined == h5py.h5d.FILL_VALUE_USER_DEFINED
        )


def _particles(file: h5py.File) -> h5py.Group:
    if file.attrs.get("format") == "bptt_fit run":
        raise InputError("it is a run: open it with bf.load, or export its particles first")
    groups = [group for group in file.get("particles", {}).values() if "position" in group]
    if len(groups) != 1:
        names = [group.name for group in groups]
        raise InputError(f"it must have one group of particles with positions, but has {names}")
    return groups[0]


def _periodic(group: h5py.Group, dimension: int) -> tuple[bool, ...]:
    """From a word for each axis, or one for all."""
    boundary = group["box"].attrs.get("boundary", "periodic") if "box" in group else "periodic"
    words = [word.strip().lower() for word in np.array(boundary, "S").astype(str).ravel().tolist()]
    if len(words) not in (1, dimension) or not {*words} <= {"periodic", "none"}:
        raise InputError(f'its boundary is {words}, and must be "periodic" or "none" for each axis')
    periodic = np.broadcast_to([word == "periodic" for word in words], dimension)
    return tuple(map(bool, in_3d(periodic)))


def _frame(
    found: dict[str, _Element], number: int, periodic: tuple[bool, ...], dimension: int
) -> FileFrame:
    position = found["position"]
    ids, rows = _ids(found, "position", number)

    def value(name: str, *, or_before: bool = False) -> np.ndarray | None:
        """In the order of the ids, which may be another at the step when it was stored."""
        element = found.get(name)
        row = None if element is None else element.row_with(position, number, or_before=or_before)
        if element is None or row is None:
            return None
        return np.asarray(element[row][_ids(found, name, row)[1] if element.varies else rows])

    images, species, force = value("image"), value("species", or_before=True), value("force")
    if "image" in found and images is None:
        raise _other_steps("image", number)
    labels = h5py.check_enum_dtype(found["species"].values.dtype) if "species" in found else None
    return FileFrame(
        number=number,
        position=in_3d(position[number][rows]),
        cell=_cell(found, number),
        periodic=periodic,
        dimension=dimension,
        ids=ids,
        types=species,
        names={kind: name for name, kind in (labels or {}).items()},
        images=None if images is None else in_3d(images),
        force=None if force is None else in_3d(force),
        orientation=value("orientation"),
        step=None if position.steps is None else position.steps[number],
        time=None if position.times is None else position.times[number],
    )


def _ids(
    found: dict[str, _Element], name: str, row: int
) -> tuple[np.ndarray | None, np.ndarray | slice]:
    """The sorted ids of the particles in a row of the element `name`, and where each is in it."""
    if "id" not in found:
        return None, slice(None)
    element = found["id"]
    own = 0 if len(element) == 1 else element.row_with(found[name], row)
    if own is None:
        raise InputError(f"its id is not stored at every step at which its {name} is: save it so")
    ids = element[own].ravel()
    order = np.argsort(ids, kind="stable")
    order = order[~element.is_filler(ids[order])]
    return ids[order], order


def _cell(found: dict[str, _Element], number: int) -> np.ndarray | None:
    if (element := found.get("box/edges")) is None:
        return None
    row = 0 if len(element) == 1 else element.row_with(found["position"], number)
    if row is None:
        raise _other_steps("box", number)
    edges = np.diag(element[row]) if element[row].ndim == 1 else element[row]
    return np.pad(edges, (0, 3 - len(edges)))


def _other_steps(name: str, number: int) -> InputError:
    return InputError(
        f"its {name} is not stored at the step of frame {number}: with frames=slice(...), choose "
        "frames that have it"
    )
