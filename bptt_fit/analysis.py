"""Sharp measures of stored frames, in NumPy, for checks and notebooks.

They share only the cell's geometry with the smooth observables of `md`, from which losses are
built. `box` and `periodic` are as in `md.langevin`, and positions need not be wrapped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from bptt_fit.cell import Box, Cell, Periodic, each_frame
from bptt_fit.errors import InputError

__all__ = ["bonds", "clusters", "fit_sphere", "radial_distribution"]

_TAIL = 5  # widths, where a Gaussian is below 4e-6
_BINS_PER_WIDTH = 20


class Bonds(NamedTuple):
    """Each bond twice, once from either end: `vector` `[bond, d]` runs from `i` to `j`."""

    i: np.ndarray
    j: np.ndarray
    vector: np.ndarray


class Cluster(NamedTuple):
    """The particles' numbers, and their positions unwrapped by following the bonds."""

    members: np.ndarray
    position: np.ndarray


def bonds(position: ArrayLike, box: Box, cutoff: float, *, periodic: Periodic = True) -> Bonds:
    """The pairs within `cutoff` in one frame `[n, d]`, as the arrays `i`, `j` and `vector`.

    Each comes twice, so `np.bincount(i, minlength=n)` counts every particle's neighbours.
    """
    place, cell = _one_frame(position, box, periodic)
    if not 0 < cutoff <= cell.width / 2:
        raise InputError(
            f"The range must be above 0 and at most half of the box, {cell.width / 2:g}; "
            f"got {cutoff:g}."
        )
    # An open axis is given a period too long to matter.
    above = cell.above_faces(place)
    periods = cell.where_periodic(cell.heights, np.ptp(above, axis=0) + 2 * cutoff)
    tree = KDTree(above % periods % periods, boxsize=periods)  # the first may round to a period
    # In a slanted cell these are not Cartesian, but none differs by more than the distance.
    pairs = tree.query_pairs(cutoff, np.inf if cell.is_slanted else 2, output_type="ndarray")
    i, j = np.concatenate([pairs, pairs[:, ::-1]]).T
    vector = cell.nearest(place[j] - place[i])
    near = np.linalg.norm(vector, axis=1) <= cutoff if cell.is_slanted else slice(None)
    return Bonds(i[near], j[near], vector[near])


def clusters(
    position: ArrayLike, box: Box, cutoff: float, *, periodic: Periodic = True
) -> list[Cluster]:
    """The groups that bonds within `cutoff` join in one frame `[n, d]`, largest first.

    Each has its `members`, and their `position` in one piece, even if it straddles the box's edge.
    """
    i, j, _ = bonds(position, box, cutoff, periodic=periodic)
    place, cell = _one_frame(position, box, periodic)
    n = len(place)
    labels = csgraph.connected_components(coo_array((np.ones(len(i)), (i, j)), (n, n)))[1]
    # One walk covers all clusters, from an extra node that is tied to a member of each.
    roots = np.unique(labels, return_index=True)[1]
    ends = np.append(i, np.full(len(roots), n)), np.append(j, roots)
    graph = coo_array((np.ones(len(ends[0])), ends), (n + 1, n + 1))
    order, parent = csgraph.breadth_first_order(graph.tocsr(), n)
    for member in order[1 + len(roots) :]:
        place[member] -= cell.cartesian(cell.images(place[member] - place[parent[member]]))
    groups = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    return [Cluster(group, place[group]) for group in sorted(groups, key=len, reverse=True)]


def fit_sphere(points: ArrayLike) -> tuple[np.ndarray, float]:
    """The centre and radius of the sphere nearest to `points` `[n, 3]`.

    Fewer than five points test no sphere, so their radius is infinite.
    """
    points = np.asarray(points, float)
    if points.ndim != 2 or points.shape[1] != 3 or not len(points):
        raise InputError(f"fit_sphere takes points [n, 3]; got shape {list(points.shape)}.")
    middle = points.mean(0)
    if len(points) < 5:
        return middle, np.inf
    _, spreads, axes = np.linalg.svd(points - middle, full_matrices=False)
    size = spreads[0] / np.sqrt(len(points))
    scaled = (points - middle) / size

    def misses(centre: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm(scaled - centre, axis=1)
        return np.asarray(distances - distances.mean())

    # A cap may bend either way, and a closed shell neither.
    fits = [least_squares(misses, side * axes[-1], method="lm") for side in (2, -2, 0.1)]
    centre = middle + size * min(fits, key=lambda fit: fit.cost).x
    return centre, float(np.linalg.norm(points - centre, axis=1).mean())


def histogram_width(r: ArrayLike) -> float:
    """The standard deviation of a bin, in a histogram whose bins are centred on `r`."""
    steps = np.diff(np.ravel(r))
    if not (len(steps) and steps.min() > 0 and np.ptp(steps) <= steps.mean() / 4):
        raise InputError(
            "r must rise in even steps, like a histogram's bins, or else give a width."
        )
    return float(steps.mean() / np.sqrt(12))


def radial_distribution(
    position: ArrayLike,
    box: Box,
    r: ArrayLike,
    width: float | None = None,
    *,
    between: tuple[ArrayLike, ArrayLike] | None = None,
    exclude: ArrayLike | None = None,
    periodic: Periodic = True,
) -> np.ndarray:
    """g at the distances `r` `[k]`, averaged over the frames `[frame, n, d]`.

    As in `md.radial_distribution`, it is smoothed by a Gaussian whose standard deviation is
    `width`, by default like a histogram. Pairs are normalised by N²/2V, and `between` and `exclude`
    choose among them. `box` may be one for all frames, or one for each.
    """
    frames, distances = np.asarray(position), np.asarray(r, float)
    width = histogram_width(distances) if width is None else width
    if frames.ndim != 3 or not len(frames) or distances.ndim != 1 or not width > 0:
        raise InputError(
            "radial_distribution takes positions [frame, n, d], distances [k] and a width above "
            f"zero; got shapes {list(frames.shape)} and {list(distances.shape)}, and {width}."
        )
    reach, (n, dimension) = distances.max() + _TAIL * width, frames.shape[1:]
    count = int(np.ceil(reach / width * _BINS_PER_WIDTH))
    first, second = np.ones((2, n), bool) if between is None else selections(between, n)
    excluded = _codes([] if exclude is None else exclude, n)

    def histogram(frame: np.ndarray, box: np.ndarray) -> np.ndarray:
        i, j, vector = bonds(frame, box, reach, periodic=periodic)
        counted = first[i] & second[j] & ~np.isin(i * n + j, excluded)
        pairs = np.histogram(np.linalg.norm(vector[counted], axis=1), count, (0, reach))[0]
        return np.asarray(pairs * Cell.checked(box).volume)

    boxes = each_frame(box, len(frames), dimension)
    found = sum(map(histogram, frames, boxes)) / len(frames) / first.sum() / second.sum()
    centres = (np.arange(count) + 0.5) * reach / count
    shell = 2 * (dimension - 1) * np.pi * centres ** (dimension - 1)
    kernel = np.exp(-0.5 * ((distances[:, None] - centres) / width) ** 2)
    return np.asarray(kernel @ (found / shell) / (width * np.sqrt(2 * np.pi)))


def selections(between: Any, n: int) -> np.ndarray:
    """`between=` as two masks, `[2, n]`."""
    sets = [np.asarray(x) for x in between] if np.iterable(between) else []
    masks = np.zeros((2, n), bool)
    for mask, chosen in zip(masks, sets, strict=False):
        is_mask = chosen.dtype == bool and chosen.shape == (n,)
        is_list = chosen.dtype.kind in "iu" and chosen.ndim == 1
        # Labels in place of a mask would repeat.
        if is_mask or (is_list and np.isin(np.arange(n), chosen).sum() == len(chosen)):
            mask[chosen] = True
    if len(sets) != 2 or not masks.any(1).all():
        raise InputError(
            f"between must be two sets of particles, neither empty: masks of shape [{n}], such as "
            f"(species == 0, species == 1), or lists of different indices from 0 to {n - 1}."
        )
    return masks


def _codes(exclude: ArrayLike, n: int) -> np.ndarray:
    """i n + j for each pair, in both orders."""
    pairs = np.asarray(exclude) if np.size(exclude) else np.zeros((0, 2), int)
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
        raise InputError(f"exclude must be integers of shape [m, 2]; got {list(pairs.shape)}.")
    if (wrong := ((pairs < 0) | (pairs >= n)).any(1)).any():
        raise InputError(
            f"Exclusion {wrong.argmax()} is {pairs[wrong.argmax()].tolist()}, but the particles "
            f"are numbered 0 to {n - 1}."
        )
    return np.concatenate([pairs, pairs[:, ::-1]]).astype(np.int64) @ (n, 1)


def _one_frame(position: ArrayLike, box: Box, periodic: Periodic) -> tuple[np.ndarray, Cell]:
    place = np.array(position, float)
    if place.ndim != 2 or np.shape(box) not in (place.shape[1:], place.shape[1:] * 2):
        raise InputError(
            "Expected one frame, with position [n, d] and box [d] or [d, d]; got "
            f"{list(place.shape)} and {list(np.shape(box))}. Loop over the frames."
        )
    if not np.isfinite(place).all():
        raise InputError("This frame holds NaN or infinity. Leave it out.")
    return place, Cell.checked(box, periodic)
