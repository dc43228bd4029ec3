"""The cell that particles live in. It computes in the library of its box, NumPy's or JAX's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bptt_fit.errors import InputError

Box: TypeAlias = ArrayLike | Sequence[float] | Sequence[Sequence[float]]
"""The sides `[d]`, or a matrix `[d, d]` whose rows are the cell's vectors."""
Periodic: TypeAlias = bool | Sequence[bool] | np.ndarray
"""For all axes, or for each."""

_FLAT = 1e-6  # of the volume that the same vectors would span at right angles
_ALIKE = 0.2  # the same; a cell so slanted leaves no room for a cutoff


@dataclass(frozen=True)
class Cell:
    """Axis k runs along the k-th vector, between two faces. An open axis has no images."""

    box: Any
    periodic: tuple[bool, ...] = field(metadata={"static": True})

    @classmethod
    def checked(cls, box: Box, periodic: Periodic = True) -> Self:
        """In NumPy and float64, from a user's arguments."""
        try:
            numbers = np.asarray(box)
        except ValueError:
            raise InputError(f"The rows of box must all be of one length; got {box!r}.") from None
        flags = periodic_axes(numbers, periodic)
        is_real = numbers.dtype.kind in "iuf" and np.isfinite(numbers).all()
        if not is_real or (numbers.ndim == 1 and numbers.min() <= 0):
            why = "" if all(flags) else " Even along an open axis, it sets the volume."
            raise InputError(
                "Each side of box must be a finite number above zero, whether it gives the 2 or 3 "
                f"side lengths or the cell's vectors; got {box!r}.{why}"
            )
        cell = cls(numbers.astype(float), flags)
        if cell.is_flat:
            raise InputError(
                f"The box {numbers.tolist()} is singular: its rows, which are the cell's vectors, "
                "enclose no volume. Give vectors that point in independent directions."
            )
        return cell

    @property
    def dimension(self) -> int:
        return len(self.periodic)

    @property
    def is_slanted(self) -> bool:
        """Whether the box is a matrix, though that may happen to be diagonal."""
        return bool(self.box.ndim == 2)

    @property
    def is_flat(self) -> Any:
        return ~(self.volume > _FLAT * self._xp.prod(self._lengths(self.vectors)))

    @property
    def vectors(self) -> Any:
        """`[d, d]`, in rows."""
        return self.box if self.is_slanted else self._xp.diag(self.box)

    @property
    def volume(self) -> Any:
        return abs(self._determinant) if self.is_slanted else self.box.prod()

    @property
    def heights(self) -> Any:
        """`[d]`, the distances between opposite faces."""
        return 1 / self._lengths(self._reciprocal) if self.is_slanted else self.box

    @property
    def width(self) -> Any:
        """The least height of a periodic axis. Within half of it, nearest images are unique."""
        return self._xp.where(np.array(self.periodic), self.heights, np.inf).min()

    def with_vectors(self, vectors: Any) -> Self:
        """The same kind of cell on other `vectors` `[d, d]`. Sides take only their diagonal."""
        return replace(self, box=vectors if self.is_slanted else vectors.diagonal())

    def fractions(self, position: Any) -> Any:
        """`position` `[..., d]`, as multiples of the vectors."""
        if self.is_slanted:
            return (position[..., None, :] * self._reciprocal).sum(-1)
        return position * (1 / self.box)

    def cartesian(self, fractions: Any) -> Any:
        """The inverse of `fractions`."""
        if self.is_slanted:
            return (fractions[..., None] * self.box).sum(-2)
        return fractions * self.box

    def above_faces(self, position: Any) -> Any:
        """`[..., d]`, the distances from the faces that meet at the origin."""
        return self.fractions(position) * self.heights if self.is_slanted else position

    def where_periodic(self, x: Any, otherwise: Any = 0) -> Any:
        """`x` `[..., d]` along the periodic axes."""
        return x if all(self.periodic) else self._xp.where(np.array(self.periodic), x, otherwise)

    def wrapped(self, position: Any) -> Any:
        """The image of `position` `[..., d]` in the cell."""
        if not self.is_slanted:
            return self.where_periodic(position % self.box, position)
        cells = self._xp.floor(self.fractions(position))
        return position - self.cartesian(self.where_periodic(cells))

    def cells_away(self, position: Any) -> Any:
        """The whole cells between the origin and `position` `[..., d]`."""
        return self._xp.trunc(self.where_periodic(self.fractions(position)))

    def images(self, displacement: Any) -> Any:
        """The whole cells by which `displacement` `[..., d]` is longer than its `nearest` copy."""
        return self.where_periodic(self.fractions(displacement).round())

    def misses_images(self, reach: Any) -> Any:
        """Whether `reach` passes half of the width, by more than rounding."""
        return 2 * reach > self.width * (1 + 1e-6)

    def nearest(self, displacement: Any) -> Any:
        """The shortest copy of `displacement` `[..., d]`, if one is within half of the `width`."""
        return displacement - self.cartesian(self.images(displacement))

    def nearest_by_axis(self, components: Sequence[Any]) -> list[Any]:
        """`nearest`, with one array for each axis. XLA is slow along a short last axis."""
        found = list(components)
        for axis in np.flatnonzero(self.periodic):
            if self.is_slanted:
                parts = zip(components, self._reciprocal[axis], strict=True)
                images: Any = sum(x * share for x, share in parts)
                found = [x - images.round() * self.box[axis, k] for k, x in enumerate(found)]
            else:
                side = self.box[axis]
                found[axis] = found[axis] - side * (found[axis] * (1 / side)).round()
        return found

    @property
    def _xp(self) -> Any:
        return self.box.__array_namespace__()

    @property
    def _cofactors(self) -> Any:
        if self.dimension == 2:
            return self.box[::-1, ::-1] * np.array([[1, -1], [-1, 1]], np.int8)
        return self._xp.cross(self._xp.roll(self.box, -1, 0), self._xp.roll(self.box, 1, 0))

    @property
    def _determinant(self) -> Any:
        return (self.box[0] * self._cofactors[0]).sum()

    @property
    def _reciprocal(self) -> Any:
        """Row k gives a position's k-th fraction."""
        return self._cofactors / self._determinant

    def _lengths(self, rows: Any) -> Any:
        return self._xp.sqrt((rows * rows).sum(-1))


def periodic_axes(box: Any, periodic: Periodic) -> tuple[bool, ...]:
    """`periodic=` for each axis of an array `box`, of which only the shape is looked at."""
    if box.shape not in ((2,), (3,), (2, 2), (3, 3)):
        raise InputError(
            "box must give the 2 or 3 side lengths, such as (10.0, 10.0, 10.0), or a matrix whose "
            f"rows are the cell's vectors; got {box!r}."
        )
    flags = np.asarray(periodic)
    if flags.dtype != bool or flags.shape not in ((), (len(box),)):
        raise InputError(
            f"periodic must be True, False, or one of them for each of the box's {len(box)} axes; "
            f"got {periodic!r}."
        )
    return tuple(np.broadcast_to(flags, len(box)).tolist())


def each_frame(box: ArrayLike, count: int, dimension: int) -> np.ndarray:
    """`[count, d]` or `[count, d, d]`, from those shapes or from one box for all frames."""
    boxes, square = np.asarray(box), (dimension, dimension)
    is_one = boxes.shape == (dimension,) or (boxes.shape == square and count != dimension)
    if boxes.shape == square and count == dimension:
        is_one = boxes.min() <= 0
        # Sides that change a little from frame to frame are rows that are all but parallel.
        if not is_one and abs(np.linalg.det(boxes)) > _ALIKE * np.linalg.norm(boxes, axis=1).prod():
            raise InputError(
                f"With {count} frames, the box {boxes.tolist()} may be one slanted cell or each "
                f"frame's sides. Give a matrix for each frame, of shape {[count, *square]}."
            )
    if is_one:
        return np.broadcast_to(boxes, (count, *boxes.shape))
    if boxes.shape not in ((count, dimension), (count, *square)):
        raise InputError(
            f"For {count} frames in {dimension}D, box must be the sides or a matrix, once or for "
            f"each frame; got shape {list(boxes.shape)}."
        )
    return boxes
