"""Frames of particles as NumPy arrays, and those that a run holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.store import Run

SOURCES = ("trajectory", "snapshot", "evaluation")
MAX_NUMBERS = 2**30


@dataclass(frozen=True, eq=False, kw_only=True)
class Frames:
    """Particles in a periodic, rectangular box, in the units of their file or run.

    Attributes:
        position: `[frame, n, d]`, unwrapped if the source says how.
        box: `[frame, d]`.
        orientation: quaternions (w, x, y, z) `[frame, n, 4]`, in 2D angles `[frame, n]`, or None.
        kind: `[n]`, each particle's species, from 0.
        step: `[frame]`.
        time: `[frame]`; the step, where the source has no time.
        semi_axes: `[kind, 3]`, the particles' shapes, if they are known.
    """

    position: np.ndarray
    box: np.ndarray
    orientation: np.ndarray | None = None
    kind: np.ndarray
    step: np.ndarray
    time: np.ndarray
    semi_axes: np.ndarray | None = None

    @property
    def dimension(self) -> int:
        """2 or 3."""
        return int(self.position.shape[-1])

    def __len__(self) -> int:
        return len(self.position)


def sources(run: Run) -> list[str]:
    """Those of `SOURCES` under which the run has frames."""
    return [x for x in SOURCES if run.shapes.get(f"{x}/position", ())[2:] in ((2,), (3,))]


def of_run(run: Run, source: str | None = None, index: slice = slice(None)) -> Frames:
    """The frames under `source`; by default under the first of `SOURCES` that has any."""
    if not (present := sources(run)):
        raise InputError(
            f"{run.path} holds no particles. Have `evaluate` return `position` [frame, n, 2 or 3] "
            "and `box`; or, for one system of particles, run it again with --trajectory STRIDE "
            "(trajectory=STRIDE), which adds them to a finished run without fitting again"
        )
    if (source := source or present[0]) not in present:
        raise InputError(f"{run.path} has no frames in {source!r}: choose from {present}")
    count, n, dimension = run.shapes[f"{source}/position"]
    if not (numbers := np.arange(count)[index]).size:
        raise InputError(f"{run.path} has {count} frames in {source!r}, and none was chosen")

    def optional(name: str, default: Any = None) -> Any:
        return run.read(f"{source}/{name}", index) if f"{source}/{name}" in run else default

    if not (boxes := [path for path in (f"{source}/box", "model/box") if path in run]):
        raise InputError(f"{run.path} has no {source}/box. Give the system's state a `.box`")
    # A snapshot's own clock starts again with each fresh replica.
    step = optional("step", numbers)
    return Frames(
        position=optional("position"),
        box=np.broadcast_to(run[boxes[0]], (count, dimension))[index],
        orientation=optional("orientation"),
        kind=run["model/kind"] if run.shapes.get("model/kind") == (n,) else np.zeros(n, int),
        step=step,
        time=optional("time", step) if source == "trajectory" else step,
        semi_axes=semi_axes(run),
    )


def semi_axes(run: Run) -> np.ndarray:
    """`[kind, 3]`: a learned ellipsoid's; or a sphere's out to where its core is kT; or 1/2."""
    axes = np.full((run["model/kind"].max() + 1 if "model/kind" in run else 1, 3), 0.5)
    if "model/semi_axes" in run:
        axes[:] = np.append(learned := run["model/semi_axes"], learned.min())[:3]
    elif "model/potential" in run:
        table = run["model/potential"]
        for kind, energy in enumerate(np.nan_to_num(table["energy"].diagonal().T, nan=np.inf)):
            # The core ends at the first well, which need not be the deepest.
            well = np.append(energy[1:] > energy[:-1], True).argmax()
            if len(core := np.flatnonzero(energy[:well] > run["model/kT"])):
                axes[kind] = table["r"][core[-1]] / 2
    return axes


def in_3d(vectors: np.ndarray, fill: float = 0.0) -> np.ndarray:
    """`[..., d]` as `[..., 3]`."""
    padding = [(0, 0)] * (vectors.ndim - 1) + [(0, 3 - vectors.shape[-1])]
    return np.pad(vectors, padding, constant_values=fill)


def quaternions(frames: Frames) -> np.ndarray | None:
    """The orientations; in 2D, as turns about z."""
    if frames.orientation is None or frames.dimension == 3:
        return frames.orientation
    half, zero = frames.orientation / 2, np.zeros_like(frames.orientation)
    return np.stack([np.cos(half), zero, zero, np.sin(half)], -1)


def check_size(count: int, n: int) -> None:
    """Refuse a trajectory that would not fit in memory, before reading it."""
    if 3 * count * n > MAX_NUMBERS:
        raise InputError(
            f"it has {count:,} frames of {n:,} particles, and the limit is {MAX_NUMBERS:,} "
            "coordinates: choose fewer with frames=slice(...)"
        )


def from_file(
    position: Any, cell: Any, orientation: Any, kind: Any, step: Any, time: Any, dimension: int
) -> Frames:
    """Check what a reader found. `cell` is `[frame, 3, 3]`, and there may be no `orientation`."""
    if not len(position):
        raise InputError("it has no frames, or none was chosen")
    if len({len(frame) for frame in position}) > 1:
        raise InputError("its number of particles changes: choose frames that have the same")
    position = np.asarray(position, float)[..., :dimension]
    cell = np.asarray(cell, float)[:, :dimension, :dimension]
    box = np.diagonal(cell, 0, 1, 2).copy()
    if not (box > 0).all():
        raise InputError('it has no periodic box. In XYZ, give Lattice="Lx 0 0 0 Ly 0 0 0 Lz"')
    if (abs(cell - box[..., None] * np.eye(dimension)) > 1e-6 * box.max()).any():
        raise InputError("its box is tilted, and only rectangular ones are supported")
    if not np.isfinite(position).all():
        bad = np.argwhere(~np.isfinite(position))[0]
        raise InputError(f"particle {bad[1]} has no finite position in frame {bad[0]}")
    if orientation is not None:
        turns = np.asarray(orientation, float)
        if turns.shape != (*position.shape[:2], 4):
            raise InputError("its orientations are not quaternions, four numbers a particle")
        orientation = turns if dimension == 3 else 2 * np.arctan2(turns[..., 3], turns[..., 0])
    return Frames(
        position=position,
        box=box,
        orientation=orientation,
        kind=np.unique(kind, return_inverse=True)[1],
        step=np.asarray(step),
        time=np.asarray(time, float),
    )
