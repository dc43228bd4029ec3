"""Choosing some of a system's molecules, and packing them into another box."""

from collections import Counter
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from bptt_fit import analysis, md
from bptt_fit.cg import geometry
from bptt_fit.errors import InputError

_MOST_MOLECULES = 1_000_000
_COMPOSITION = 0.05  # of a species' share, by which rounding may change it
_LOOSER = (1.0, 0.8, 0.6, 0.4, 0.2)  # of the spacing, since a rigid coil may not fit in at once


def groups(labels: np.ndarray) -> list[np.ndarray]:
    """The places that have each label."""
    ends = np.cumsum(np.unique_counts(labels).counts)
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def species(labels: np.ndarray, types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each bead: the kind of its group, told by its types; and its place in the group."""
    kinds, places = np.zeros((2, len(labels)), int)
    seen: dict[bytes, int] = {}
    for members in groups(labels):
        kinds[members] = seen.setdefault(types[members].tobytes(), len(seen))
        places[members] = np.arange(len(members))
    return kinds, places


def chosen(molecule: np.ndarray, types: np.ndarray, bonds: np.ndarray, count: Any) -> np.ndarray:
    """`count` molecules' numbers, in order, with each species in its share. They may repeat."""
    if not (isinstance(count, Integral) and 1 <= int(count) <= _MOST_MOLECULES):
        raise InputError(f"molecules must be a count up to {_MOST_MOLECULES:,}; got {count!r}.")
    # Isomers may list the same types, but then seldom with as many bonds to each.
    degrees = np.bincount(bonds.ravel(), minlength=len(types))
    kinds = species(molecule, np.char.add(types, degrees.astype(str)))[0]
    members = groups(kinds[np.unique(molecule, return_index=True)[1]])
    shares = np.array([len(x) for x in members]) / (molecule.max() + 1)
    counts = np.floor(wanted := shares * int(count)).astype(int)
    counts[np.argsort(counts - wanted)[: int(count) - counts.sum()]] += 1
    if (off := abs(counts / wanted - 1)).max() > _COMPOSITION:
        worst = off.argmax()
        beads = Counter(types[molecule == members[worst][0]].tolist())
        raise InputError(
            f"{count} molecules cannot keep the composition: {wanted[worst]:.2f} of them would be "
            f"of the beads {dict(beads)}. Choose a count that makes this nearly a whole number."
        )
    return np.sort(np.concatenate(list(map(np.resize, members, counts))))


def copied(listed: np.ndarray, molecule: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The rows of `listed` for copies of the molecules `sources`, one after another."""
    owners = molecule[listed]
    if (owners != owners[:, :1]).any():
        raise InputError("An exclusion or an angle joins two molecules, so they cannot be resized.")
    order = np.argsort(owners[:, 0], kind="stable")
    ends = np.searchsorted(owners[order, 0], np.arange(molecule.max() + 2))
    places = species(molecule, molecule)[1][listed[order]]
    starts = np.cumsum([0, *np.bincount(molecule)[sources[:-1]]])
    rows = (places[ends[k] : ends[k + 1]] + start for k, start in zip(sources, starts, strict=True))
    return np.concatenate(list(rows))


def contact(position: np.ndarray, molecule: np.ndarray, box: np.ndarray) -> float:
    """How close the beads of different molecules come, but for a few, and at most their spacing."""
    reach = min(
        0.8 * (geometry.cell(box).volume / len(position)) ** (1 / 3), geometry.cell(box).width / 2
    )
    i, j, vector = analysis.bonds(position, box, reach)
    distances = np.sort(np.linalg.norm(vector[molecule[i] != molecule[j]], axis=1))
    return float(np.append(distances, reach)[min(len(distances), len(position) // 100)])


def packed(molecules: list[np.ndarray], box: np.ndarray, spacing: float) -> np.ndarray:
    """Positions for the `molecules`, with their beads `spacing` apart or as near that as fits."""
    for share in _LOOSER:
        with suppress(ValueError):
            return md.place_molecules(molecules, box=box, spacing=share * spacing)
    raise InputError(f"{len(molecules)} molecules are too few to pack at this density. Use more.")
