"""One frame as a file holds it, and the checks that turn a file's frames into `Frames`.

A format's reader only finds what the file says. Whatever is common to the formats is done here.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import Frames

MAX_NUMBERS = 2**30


@dataclass(frozen=True, eq=False, kw_only=True)
class FileFrame:
    """Vectors have three components, and particles are in the file's order. None is "not given".

    Attributes:
        number: the frame's place in the file, from 0.
        position: `[n, 3]`.
        cell: `[3, 3]`, whose rows are the box's vectors.
        periodic: for each axis.
        dimension: 2, if the file says that the system is flat.
        ids: `[n]`, which follow the particles from frame to frame.
        types: `[n]` numbers or names, in whose order the species are numbered.
        names: a name for each type, if the file gives one apart from the type itself.
        images: `[n, 3]`, how many boxes each particle has crossed.
        force: `[n, 3]`.
        orientation: `[n, 4]` quaternions (w, x, y, z).
    """

    number: int
    position: np.ndarray
    cell: np.ndarray | None
    periodic: tuple[bool, ...] = (True, True, True)
    dimension: int = 3
    ids: np.ndarray | None = None
    types: np.ndarray | None = None
    names: Mapping[Any, str] = field(default_factory=dict)
    images: np.ndarray | None = None
    force: np.ndarray | None = None
    orientation: np.ndarray | None = None
    step: int | None = None
    time: float | None = None


def cut_short(number: int) -> InputError:
    """The error for a frame of a binary file that cannot be read."""
    return InputError(
        f"frame {number} is damaged or was cut short. To leave it out, pass frames=slice({number})"
    )


@dataclass(frozen=True)
class Choice:
    """Which frames to read, and whether they are held all `at_once` or a piece at a time."""

    index: slice
    at_once: bool

    def numbers(self, count: int) -> range:
        """Those that are taken of `count` frames, in the file's order."""
        numbers = range(count)[self.index]
        return numbers if numbers.step > 0 else numbers[::-1]

    def check_size(self, count: int, n: int) -> None:
        """Refuse a trajectory that would not fit in memory, before reading it."""
        if self.at_once and 3 * count * n > MAX_NUMBERS:
            raise InputError(
                f"it has {count:,} frames of {n:,} particles, and the limit is {MAX_NUMBERS:,} "
                "coordinates: choose fewer with frames=slice(...), or read it with pieces="
            )


def in_pieces(found: Iterable[FileFrame], size: int) -> Iterator[list[FileFrame]]:
    """`size` frames at a time, or fewer at the end. All must hold the same particles."""
    frames = map(_by_id, found)
    first = next(frames, None)
    piece = [] if first is None else [first]
    for frame in frames:
        if len(piece) == size:
            _check_alike(piece[0], frame)
            yield piece
            piece = []
        piece.append(frame)
    yield piece


def collect(found: Iterable[FileFrame], box: np.ndarray | None, *, backwards: bool) -> Frames:
    """A reader's frames as arrays. `box` takes the place of the file's."""
    frames = _in_order(found)
    kind, names = _species(frames[0])
    if backwards:
        frames.reverse()
    dimension = _dimension(frames, box)
    cells = np.array([_vectors(frame, dimension, box) for frame in frames])
    position = np.empty((len(frames), len(kind), dimension))
    for out, frame, cell in zip(position, frames, cells, strict=True):
        out[:] = frame.position[:, :dimension]
        if frame.images is not None:
            # The crossings were counted in the file's own box, if it has one.
            own = cell if frame.cell is None else frame.cell[:dimension, :dimension]
            own = np.where(own.any(1, keepdims=True), own, cell)
            closed = np.flatnonzero(frame.periodic[:dimension])
            out += frame.images[:, closed] @ own[closed]
        if not (finite := np.isfinite(out).all(1)).all():
            raise InputError(
                f"particle {finite.argmin()} has no finite position in frame {frame.number}"
            )
    force = _stacked([None if f.force is None else f.force[:, :dimension] for f in frames])
    turns = _stacked([frame.orientation for frame in frames])
    if turns is not None and turns.shape[2:] != (4,):
        raise InputError("its orientations are not quaternions, four numbers a particle")
    if turns is not None and dimension == 2:
        turns = 2 * np.arctan2(turns[..., 3], turns[..., 0])
    step = np.array([frame.number if frame.step is None else frame.step for frame in frames])
    times = (k if frame.time is None else frame.time for frame, k in zip(frames, step, strict=True))
    return Frames(
        position=position,
        box=cells.diagonal(axis1=1, axis2=2).copy() if all(map(_is_upright, cells)) else cells,
        periodic=np.array(frames[0].periodic[:dimension]),
        orientation=turns,
        force=force,
        kind=kind,
        names=names,
        step=step,
        time=np.fromiter(times, float),
    )


def _in_order(found: Iterable[FileFrame]) -> list[FileFrame]:
    """The frames, sorted by id, if all hold the same particles. The first keeps their labels."""
    frames: list[FileFrame] = []
    for frame in map(_by_id, found):
        if frames:
            _check_alike(frames[0], frame)
            frame = replace(frame, ids=None, types=None, names={})
        frames.append(frame)
    if not frames or not len(frames[0].position):
        raise InputError("it has no frames with positions, or none was chosen")
    return frames


def _species(frame: FileFrame) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """`kind` and `names`, in the order of the types, with 2 before 10 even as text."""
    if frame.types is None:
        return np.zeros(len(frame.position), int), None
    types, kind = np.unique(frame.types, return_inverse=True)
    if types.dtype.kind not in "iuf":
        order = sorted(range(len(types)), key=lambda k: _natural(types[k]))
        types, kind = types[order], np.argsort(order)[kind]
    names = tuple(str(frame.names.get(x, x)) for x in types.tolist())
    # An element is no name for a type if two types share it.
    return kind, names if len(set(names)) == len(names) else tuple(map(str, types))


def _by_id(frame: FileFrame) -> FileFrame:
    """Parallel programs save each frame in another order."""
    if frame.ids is None:
        return frame
    order = np.argsort(frame.ids, kind="stable")
    if (repeated := frame.ids[order][1:] == frame.ids[order][:-1]).any():
        raise InputError(
            f"two particles have the id {frame.ids[order][repeated.argmax()]} in frame "
            f"{frame.number}: give each its own"
        )
    fields = "position", "ids", "types", "images", "force", "orientation"
    arrays: dict[str, Any] = {name: getattr(frame, name) for name in fields}
    return replace(frame, **{name: x[order] for name, x in arrays.items() if x is not None})


def _check_alike(first: FileFrame, frame: FileFrame) -> None:
    where = f"between frames {first.number} and {frame.number}"
    cure = "with frames=slice(...), choose frames that have the same"
    if len(frame.position) != len(first.position):
        raise InputError(f"its number of particles changes {where}: {cure}")
    if not _equal(frame.ids, first.ids):
        raise InputError(f"its particles' ids change {where}: {cure}")
    if frame.periodic != first.periodic:
        raise InputError(f"its periodic axes change {where}: {cure}")
    if not _equal(frame.types, first.types):
        reordered = "If the particles only change their order, save their ids too. Otherwise, "
        raise InputError(
            f"its species differ {where}. {reordered if frame.ids is None else 'So, '}{cure}"
        )


def _equal(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is other if one is None or other is None else np.array_equal(one, other)


def _natural(name: str) -> list[str | int]:
    return [int(x) if k % 2 else x for k, x in enumerate(re.split(r"(\d+)", name))]


def _dimension(frames: list[FileFrame], box: np.ndarray | None) -> int:
    if box is None:
        plane = frames[0].periodic == (True, True, False)
        flat = plane and not any(frame.position[:, 2].any() for frame in frames)
        return 2 if flat else frames[0].dimension
    if len(box) == 2 and any(np.ptp(frame.position[:, 2]) for frame in frames):
        raise InputError("box has two sides, but its particles differ in z: give three")
    return len(box)


def _vectors(frame: FileFrame, dimension: int, box: np.ndarray | None) -> np.ndarray:
    """`[d, d]`. An open axis that the file gives no vector is infinitely long."""
    if box is not None:
        return box if box.ndim == 2 else np.diag(box)
    cell = np.zeros((3, 3)) if frame.cell is None else np.asarray(frame.cell, float)
    cell = cell[:dimension, :dimension]
    given = np.asarray(np.isfinite(cell).all(1) & cell.any(1))
    if (~given & frame.periodic[:dimension]).any():
        raise InputError(
            f"it has no periodic box in frame {frame.number}. Give the sides, as in "
            "box=(10.0, 10.0, 10.0)"
        )
    if given.any() and np.linalg.matrix_rank(cell[given], rtol=1e-6) < given.sum():
        raise InputError(
            f"its box is singular in frame {frame.number}: the vectors {cell.tolist()} enclose no "
            "volume. Give the right ones with box="
        )
    return np.where(given[:, None], cell, np.diag(np.full(dimension, np.inf)))


def _is_upright(cell: np.ndarray) -> bool:
    """Whether a box's vectors run along the axes, but for rounding."""
    sides, tilts = cell.diagonal(), np.where(np.eye(len(cell)), 0, cell)
    return bool(sides.min() > 0 and abs(tilts).max() <= 1e-6 * sides[sides < np.inf].max(initial=0))


def _stacked(values: list[np.ndarray | None]) -> np.ndarray | None:
    """`[frame, ...]`, with NaN for the frames that lack the value, or None if all do."""
    shape = next((value.shape for value in values if value is not None), None)
    if shape is None:
        return None
    stacked = np.full((len(values), *shape), np.nan)
    for out, value in zip(stacked, values, strict=True):
        if value is not None:
            out[...] = value
    return stacked
