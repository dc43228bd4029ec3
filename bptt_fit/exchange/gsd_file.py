"""GSD files in HOOMD's schema, through the `gsd` package."""

from collections.abc import Iterator
from pathlib import Path

import gsd.hoomd
import numpy as np
from scipy.spatial.transform import Rotation

from bptt_fit.cell import Cell
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.frames import Frames, cell_at, in_3d, quaternions, type_names, vectors_in_3d

_EDGE = 0.5 - 1e-7  # of the box; it stays inside when it is rounded to float32


def write(path: Path, frames: Frames) -> None:
    """The box is centred on the origin. Images count the crossings, so nothing is shifted.

    The format wants the first vector along x and the second in the xy plane, so a system whose
    cell lies otherwise is turned as a whole. It has no open axes.
    """
    types = [name.encode("ascii", "backslashreplace").decode() for name in type_names(frames)]
    turns = quaternions(frames)
    with gsd.hoomd.open(path, "w") as file:
        for index, position in enumerate(frames.position):
            vectors, turn = _upright(cell_at(frames, index))
            fractions = turn.apply(in_3d(position)) @ np.linalg.inv(vectors)
            images = np.floor(fractions + 0.5)
            (x, _, _), (xy, y, _), (xz, yz, z) = vectors
            frame = gsd.hoomd.Frame()
            frame.configuration.step = frames.step[index]
            frame.configuration.dimensions = frames.dimension
            frame.configuration.box = [x, y, z * (frames.dimension == 3), xy / y, xz / z, yz / z]
            particles = frame.particles
            particles.N, particles.types, particles.typeid = len(position), types, frames.kind
            particles.position = np.clip(fractions - images, -_EDGE, _EDGE) @ vectors
            particles.image = images
            if turns is not None:
                particles.orientation = _turned(turns[index], turn)
            if frames.semi_axes is not None:
                particles.type_shapes = [
                    _shape(*x) for x in frames.semi_axes[: len(types)].tolist()
                ]
            frame.log["time"] = np.array([frames.time[index]], float)
            file.append(frame)


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    with gsd.hoomd.open(path) as file:
        numbers = choice.numbers(len(file))
        choice.check_size(len(numbers), file[0].particles.N if numbers else 0)
        oriented = any(file.file.chunk_exists(k, "particles/orientation") for k in (0, *numbers))
        for number in numbers:
            frame = file[number]
            configuration, particles = frame.configuration, frame.particles
            yield FileFrame(
                number=number,
                position=particles.position,
                cell=_cell(*configuration.box),
                dimension=int(configuration.dimensions),
                types=particles.typeid,
                names=dict(enumerate(particles.types)),
                images=particles.image,
                orientation=particles.orientation if oriented else None,
                step=int(configuration.step),
                time=frame.log["time"][0] if "time" in frame.log else None,
            )


def _upright(cell: Cell) -> tuple[np.ndarray, Rotation]:
    """The cell's vectors as a lower triangle `[3, 3]`, and the rotation that takes them there."""
    vectors = vectors_in_3d(cell)
    vectors[cell.dimension - 1] *= np.sign(np.linalg.det(vectors))  # the same lattice, right-handed
    lower = np.linalg.cholesky(vectors @ vectors.T)
    return lower, Rotation.from_matrix(np.linalg.solve(vectors, lower).T)


def _turned(turns: np.ndarray, by: Rotation) -> np.ndarray:
    """Quaternions (w, x, y, z). SciPy keeps w last."""
    return np.asarray(np.roll((by * Rotation.from_quat(np.roll(turns, -1, -1))).as_quat(), 1, -1))


def _shape(a: float, b: float, c: float) -> dict[str, object]:
    if a == b == c:
        return {"type": "Sphere", "diameter": 2 * a}
    return {"type": "Ellipsoid", "a": a, "b": b, "c": c}


def _cell(x: float, y: float, z: float, xy: float, xz: float, yz: float) -> np.ndarray:
    return np.array([[x, 0, 0], [xy * y, y, 0], [xz * z, yz * z, z]], float)
