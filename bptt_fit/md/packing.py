"""Starting positions for molecules and chains, with no overlaps. It is done once, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy  # whose stats take half a second to import, and so wait until they are used
from numpy.typing import ArrayLike

from bptt_fit import analysis
from bptt_fit.cell import Box, Cell, Periodic
from bptt_fit.checks import check_count, check_number
from bptt_fit.md import arguments, placement

_ROUNDS = 1500
_MARGIN = 1.04  # pushing to just the spacing would approach it for ever
_MOMENTUM = 0.8
_BOND_ERROR = 0.01


def place_molecules(
    molecules: Sequence[ArrayLike],
    *,
    box: Box,
    spacing: float,
    seed: int = 0,
    periodic: Periodic = True,
) -> np.ndarray:
    """Positions `[n, d]` for rigid copies of `molecules`, one after another, each in one piece.

    Args:
        molecules: each one's coordinates `[k, d]`, such as `[butane] * 100 + [water] * 50`.
        box: the sides, or the cell's vectors.
        spacing: the least distance between particles of different molecules.
        seed: another gives another arrangement.
        periodic: along an open axis, the particles keep half of the spacing from the faces.
    """
    cell, random = Cell.checked(box, periodic), _generator(spacing, seed)
    shapes = [np.asarray(x, float) for x in molecules]
    for number, shape in enumerate(shapes):
        if shape.shape[1:] != (cell.dimension,) or not len(shape) or not np.isfinite(shape).all():
            raise ValueError(
                f"Molecule {number} must be finite coordinates [k, {cell.dimension}], but has "
                f"shape {list(shape.shape)}. For 100 copies of one, pass [coordinates] * 100."
            )
    sizes = np.array([len(shape) for shape in shapes], int)
    check_count("The number of particles", int(sizes.sum()), 1, arguments.MAX_PARTICLES)
    owner = np.arange(len(sizes)).repeat(sizes)
    total = lambda x: np.add.reduceat(x, np.cumsum(sizes) - sizes)
    own = np.concatenate([shape - shape.mean(0) for shape in shapes])
    posed = lambda centres, turns: centres[owner] + np.einsum("ni,nij->nj", own, turns[owner])

    def restored(position: np.ndarray, push: np.ndarray) -> np.ndarray:
        """The nearest rigid copies, by Kabsch's method. Each moves by the mean of its pushes."""
        position = position + push * (sizes / np.maximum(total(1 * push.any(1)), 1))[owner, None]
        left, _, right = np.linalg.svd(total(own[:, :, None] * position[:, None]))
        left[..., -1] *= np.linalg.det(left @ right)[:, None]  # never a mirror image
        return np.asarray(posed(total(position) / sizes[:, None], left @ right))

    centres = random.permutation(placement.roomiest_lattice(len(sizes), cell)[0])[: len(sizes)]
    turns = scipy.stats.special_ortho_group.rvs(cell.dimension, len(sizes) + 1, random)
    apart = lambda i, j: owner[i] != owner[j]
    return _pushed_apart(posed(centres, turns), cell, spacing, apart, restored, lambda _: True)


def place_chains(
    count: int,
    length: int,
    *,
    box: Box,
    bond: float,
    angle: float | None = None,
    spacing: float | None = None,
    seed: int = 0,
    periodic: Periodic = True,
) -> tuple[np.ndarray, np.ndarray]:
    """The positions `[count × length, d]` of coiled chains, each in one piece, and their bonds.

    Args:
        count: how many chains.
        length: the beads of each.
        box: the sides, or the cell's vectors.
        bond: the length of a bond, which is met within 1%.
        angle: between two bonds, in radians, where π is straight. By default it is free.
        spacing: the least distance between beads that are not bonded; by default 0.9 `bond`.
        seed: another gives another arrangement.
        periodic: as in `place_molecules`.
    """
    check_number("bond", bond, above=0)
    spacing = 0.9 * bond if spacing is None else spacing
    cell, random = Cell.checked(box, periodic), _generator(spacing, seed)
    n = check_count("count", count, 1) * check_count("length", length, 2)
    check_count("The number of particles", n, 1, arguments.MAX_PARTICLES)
    held = {1: bond}  # distances, by the number of bonds between
    if angle is not None:
        if not 0 < angle <= np.pi:
            raise ValueError(f"angle must be in radians, above 0 and at most π; got {angle!r}.")
        held[2] = 2 * bond * np.sin(angle / 2)
    beads = np.arange(n).reshape(count, length)
    # Within each of these lists, no bead comes twice, so all of its distances can be set at once.
    lists = [
        (beads[:, :-step][:, np.arange(length - step) // step % 2 == half].ravel(), step)
        for step in sorted(held, reverse=True)
        for half in (0, 1)
    ]

    def restored(position: np.ndarray, push: np.ndarray) -> np.ndarray:
        position = position + push
        for first, step in lists * 4:
            link = position[first + step] - position[first]
            excess = link * (1 - held[step] / np.linalg.norm(link, axis=1, keepdims=True)) / 2
            position[first] += excess
            position[first + step] -= excess
        return position

    def is_sound(position: np.ndarray) -> bool:
        lengths = ((np.linalg.norm(position[k + x] - position[k], axis=1), x) for k, x in lists)
        return all(np.allclose(found, held[x], rtol=_BOND_ERROR, atol=0) for found, x in lengths)

    draw = _random_walks if cell.dimension == 3 else _rows
    start = draw(count, length, cell, bond, angle, random)
    apart = lambda i, j: (i // length != j // length) | (abs(i - j) > max(held))
    position = _pushed_apart(start, cell, spacing, apart, restored, is_sound)
    return position, np.stack([beads[:, :-1], beads[:, 1:]], -1).reshape(-1, 2)


def _generator(spacing: float, seed: int) -> np.random.Generator:
    check_number("spacing", spacing, above=0)
    return np.random.default_rng(check_count("seed", seed))


def _random_walks(
    count: int, length: int, cell: Cell, bond: float, angle: float | None, random: Any
) -> np.ndarray:
    unit = lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)
    steps = unit(random.normal(size=(length, count, 3)))
    # A free angle is kept above 60°, as by beads that touch.
    cosines = random.uniform(-0.5, 1, (length, count, 1))
    cosines = cosines if angle is None else np.full_like(cosines, -np.cos(angle))
    for k in range(1, length):
        across = unit(np.cross(steps[k - 1], steps[k]))
        steps[k] = cosines[k] * steps[k - 1] + np.sqrt(1 - cosines[k] ** 2) * across
    walks = cell.cartesian(random.uniform(size=(count, 3))) + bond * np.cumsum(steps, 0)
    return np.asarray(walks.swapaxes(0, 1).reshape(-1, 3))


def _rows(
    count: int, length: int, cell: Cell, bond: float, angle: float | None, random: Any
) -> np.ndarray:
    """In 2D, chains that cross can never part. So they lie along one line that winds round."""
    beads = np.arange(count * length)
    half = np.pi / 2 if angle is None else angle / 2
    along = bond * (np.sin(half) * beads + (1 - np.sin(half)) * (beads // length))
    round_, across = cell.vectors[:: -1 if cell.periodic == (False, True) else 1]
    x, y = np.ceil((along[-1] + bond) / np.linalg.norm(round_)) * round_ + across
    line = np.array([[x, y], [-y, x]]) / np.hypot(x, y)
    position = np.column_stack([along, bond * np.cos(half) * (beads % 2)]) @ line
    position -= cell.cartesian(np.floor(cell.fractions(position[::length]))).repeat(length, 0)
    return np.asarray(position + random.normal(0, 0.01 * bond, position.shape))


def _pushed_apart(
    position: np.ndarray,
    cell: Cell,
    spacing: float,
    apart: Callable[[np.ndarray, np.ndarray], np.ndarray],
    restored: Callable[[np.ndarray, np.ndarray], np.ndarray],
    is_sound: Callable[[np.ndarray], bool],
) -> np.ndarray:
    """Takes turns at pushing the pairs that must be `apart`, and restoring the molecules."""
    # Over five times as dense as close packing. Refused at once, since the search would be slow.
    if len(position) * spacing**cell.dimension > 8 * cell.volume:
        raise ValueError(_too_dense(spacing, "the box is far too small"))
    velocity = np.zeros_like(position)
    for _ in range(_ROUNDS):
        i, j, vector = analysis.bonds(position, cell.box, _MARGIN * spacing, periodic=cell.periodic)
        i, vector = i[counts := apart(i, j)], vector[counts]
        distance = np.linalg.norm(vector, axis=1, keepdims=True)
        is_inside = not _inwards(position, cell, spacing / 2).any()
        if distance.min(initial=np.inf) >= spacing and is_inside and is_sound(position):
            return position
        push = _inwards(position, cell, _MARGIN * spacing / 2)
        np.add.at(push, i, vector * (1 - _MARGIN * spacing / np.maximum(distance, 1e-300)) / 2)
        moved = restored(position + _MOMENTUM * velocity, push)
        position, velocity = moved, moved - position
    closest = f"two are still {distance.min(initial=spacing):.3g} apart"
    raise ValueError(_too_dense(spacing, closest if is_inside else "some stick out of the box"))


def _inwards(position: np.ndarray, cell: Cell, margin: float) -> np.ndarray:
    """The moves that take particles `margin` inside the faces of the open axes."""
    above = cell.above_faces(position)
    missing = np.clip(above, margin, cell.heights - margin) - above
    return np.asarray(cell.cartesian(np.where(cell.periodic, 0, missing) / cell.heights))


def _too_dense(spacing: float, why: str) -> str:
    return (
        f"The particles cannot be placed with a spacing of {spacing:g}: {why}. Lower the spacing, "
        "or enlarge the box."
    )
