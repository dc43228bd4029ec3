"""A box of molecules: where their beads are, and how they are joined."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from bptt_fit import md
from bptt_fit.cg import geometry, resizing, units
from bptt_fit.cg.kinds import KINDS, Key
from bptt_fit.errors import InputError

_HIGHEST_KT = 50.0  # kJ/mol, or 6,000 K
_LISTS = ("bonds", "angles", "dihedrals", "exclusions")
_COLUMNS = ("position", "types", "mass", "names", "residue_names")


class System:
    """Beads, or atoms that are to be mapped, in a periodic box. The arguments become attributes.

    It also has each bead's `molecule` `[n]`, the `exclusions` `[m, 2]`, and the `original` system
    from which it was resized, which otherwise is itself.

    Args:
        position: `[n, 3]`. Molecules may be split by the box.
        types: `[n]`, the names by which targets refer to the beads.
        box: the sides, or a matrix of the cell's vectors.
        kT: in kJ/mol: 2.494 at 300 K.
        mass: one number, or `[n]`, or a dict by type.
        bonds: `[m, 2]`, counted from 0. They define the molecules.
        angles: `[m, 3]`; by default, all that the bonds make.
        dihedrals: `[m, 4]`; the same.
        exclude: beads up to so many bonds apart have no pair potential; or such pairs, `[m, 2]`.
        names: `[n]`, for `map_frames`. By default, each one's place in its residue, from "1".
        residues: `[n]`, a number for each residue. By default each molecule is one.
        residue_names: `[n]`. By default, the kinds of residue are "1", "2" and so on.
    """

    def __init__(
        self,
        position: ArrayLike,
        types: Sequence[str] | np.ndarray,
        *,
        box: ArrayLike,
        kT: float,
        mass: ArrayLike | Mapping[str, float],
        bonds: ArrayLike = (),
        angles: ArrayLike | None = None,
        dihedrals: ArrayLike | None = None,
        exclude: int | ArrayLike = 3,
        names: Sequence[str] | np.ndarray | None = None,
        residues: ArrayLike | None = None,
        residue_names: Sequence[str] | np.ndarray | None = None,
    ) -> None:
        place = np.asarray(position, float)
        if place.shape[1:] != (3,) or not place.size or not np.isfinite(place).all():
            raise InputError(f"position must be finite, of shape [n, 3]; got {list(place.shape)}.")
        n = len(place)
        self.box, self.kT = _box(box), _kT(kT)
        self.types = _column("types", types, n).astype(str)
        if odd := [x for x in np.unique(self.types).tolist() if len(x.split()) != 1 or " " in x]:
            raise InputError(f"The name of a type must be one word; got {odd[0]!r}.")
        self.mass = _mass(mass, self.types)

        self.bonds = _list("bonds", bonds, 2, n)
        paths = lambda given, k: md.paths(self.bonds, k) if given is None else given
        has_bonds = len(self.bonds) > 0
        self.angles = _list("angles", paths(angles, 3) if has_bonds else (), 3, n)
        self.dihedrals = _list("dihedrals", paths(dihedrals, 4) if has_bonds else (), 4, n)
        if isinstance(exclude, Integral):
            exclude = md.exclusions(self.bonds, int(exclude)) if has_bonds else ()
        self.exclusions = _list("exclude", exclude, 2, n)
        self.molecule = geometry.molecules(self.bonds, n)
        self.position = geometry.made_whole(place, self.bonds, self.box)

        self.residues = _column("residues", self.molecule if residues is None else residues, n)
        kinds, places = resizing.species(self.residues, self.types)
        self.names = _column("names", places + 1 if names is None else names, n).astype(str)
        given = kinds + 1 if residue_names is None else residue_names
        self.residue_names = _column("residue_names", given, n).astype(str)
        self.original = self

    def __len__(self) -> int:
        return len(self.types)

    def __repr__(self) -> str:
        types = ", ".join(f"{k} {x}" for x, k in zip(*np.unique_counts(self.types), strict=True))
        return (
            f"<cg.System of {self.molecule.max() + 1} molecules, {self.density:.1f} kg/m³: {types}>"
        )

    @property
    def density(self) -> float:
        """In kg/m³."""
        return float(self.mass.sum() / geometry.cell(self.box).volume / units.KG_PER_M3)

    def resized(self, molecules: int) -> Self:
        """So many molecules, packed anew at the same density and composition."""
        sources = resizing.chosen(self.molecule, self.types, self.bonds, molecules)
        members = resizing.groups(self.molecule)
        beads = np.concatenate([members[k] for k in sources])
        new = copy.copy(self)
        for name in _COLUMNS:
            setattr(new, name, getattr(self, name)[beads])
        for name in _LISTS:
            setattr(new, name, resizing.copied(getattr(self, name), self.molecule, sources))
        new.molecule = np.arange(len(sources)).repeat([len(members[k]) for k in sources])
        labels = np.column_stack([new.molecule, self.residues[beads]])
        new.residues = np.unique(labels, axis=0, return_inverse=True)[1]
        new.box = self.box * (new.mass.sum() / self.mass.sum()) ** (1 / 3)
        spacing = resizing.contact(self.position, self.molecule, self.box)
        new.position = resizing.packed(
            [self.position[members[k]] for k in sources], new.box, spacing
        )
        return new


def at_density(system: System, density: float) -> System:
    """With the box, and the molecules' centres, scaled to `density`."""
    new, scale = copy.copy(system), (system.density / density) ** (1 / 3)
    sizes = np.bincount(system.molecule)
    centres = np.column_stack([np.bincount(system.molecule, x) / sizes for x in system.position.T])
    new.position = system.position + (scale - 1) * centres[system.molecule]
    new.box = scale * system.box
    new.original = new if system.original is system else at_density(system.original, density)
    return new


def items(system: System, key: Key) -> np.ndarray:
    """The bonds, angles or dihedrals whose beads have the types of `key`, either way round."""
    listed: np.ndarray = getattr(system, f"{key.kind}s")
    types = system.types[listed]
    return listed[(types == key.beads).all(1) | (types == key.beads[::-1]).all(1)]


def bond_lengths(system: System, key: Key) -> np.ndarray:
    return _lengths(system, items(system, key))


def thermal_speed(system: System, key: Key) -> float:
    """Roughly, the RMS rate at which the coordinate of `key` changes."""
    lightest = [system.mass[system.types == bead].min() for bead in key.beads]
    speed = float(np.sqrt(system.kT * np.reciprocal(lightest).sum()))
    if key.kind in ("pair", "bond"):
        return speed
    return speed * 2**0.5 / float(np.median(_lengths(system, items(system, key)[:, :2])))


def exclusion_depth(system: System) -> float | None:
    """The number of bonds up to 3 that gives the exclusions; infinity for whole molecules."""
    for depth in (3, 2, 1, 0):
        found = md.exclusions(system.bonds, depth) if len(system.bonds) else system.bonds
        if np.array_equal(found, system.exclusions):
            return float(depth)
    sizes, (first, second) = np.bincount(system.molecule), system.molecule[system.exclusions].T
    is_whole = (first == second).all() and len(first) == np.sum(sizes * (sizes - 1)) // 2
    return np.inf if is_whole else None


def keys(system: System, kind: str) -> list[Key]:
    """Those of one kind that the system has."""
    if kind == "pair":
        types = np.unique(system.types).tolist()
        return [Key.of(kind, a, b) for k, a in enumerate(types) for b in types[k:]]
    found = np.unique(system.types[getattr(system, f"{kind}s")], axis=0).tolist()
    return sorted({Key.of(kind, *beads) for beads in found})


def check_key(key: Key, systems: Sequence[System]) -> None:
    """Refuse beads that none of the `systems` has, or has joined so."""
    types = np.unique(np.concatenate([system.types for system in systems])).tolist()
    if unknown := [bead for bead in key.beads if bead not in types]:
        raise InputError(
            f"There is no bead of type {unknown[0]!r}, which the {key} needs. Beads are named by "
            f"their type in the topology: {', '.join(types)}."
        )
    known = sorted({x for system in systems for x in keys(system, key.kind)})
    if key not in known:
        has = ", ".join(map(str, known)) or f"no {key.kind} of {KINDS[key.kind].members} beads"
        raise InputError(f"The topology has no {key}. It has: {has}.")


def _lengths(system: System, pairs: np.ndarray) -> np.ndarray:
    links = geometry.cell(system.box).nearest(np.subtract(*system.position[pairs.T]))
    return np.asarray(np.linalg.norm(links, axis=1))


def _box(box: ArrayLike) -> np.ndarray:
    found = np.asarray(box, float)
    is_box = found.shape == (3, 3) or (found.shape == (3,) and found.min() > 0)
    if not (is_box and 0 < geometry.cell(found).volume < np.inf):
        raise InputError(f"box must be 3 sides above zero, or the cell's 3 vectors; got {box!r}.")
    return found


def _kT(kT: Any) -> float:
    if not (isinstance(kT, Real) and 0 < float(kT) < _HIGHEST_KT):
        raise InputError(
            f"kT must be an energy in kJ/mol, from 0 to {_HIGHEST_KT:g}; got {kT!r}. Multiply a "
            f"temperature in kelvin by {units.KELVIN:.6f}."
        )
    return float(kT)


def _mass(mass: Any, types: np.ndarray) -> np.ndarray:
    if isinstance(mass, Mapping):
        mass = [mass.get(x, np.nan) for x in types.tolist()]
    found = _column("mass", np.full(len(types), mass) if np.ndim(mass) == 0 else mass, len(types))
    if (wrong := ~(found.astype(float) >= 0)).any():
        name = str(types[wrong.argmax()])
        raise InputError(
            f"The type {name!r} has no mass. Give it in g/mol: mass={{{name!r}: ...}}."
        )
    return found.astype(float)


def _column(name: str, values: Any, n: int) -> np.ndarray:
    if np.shape(values) != (n,):
        raise InputError(
            f"{name} must have one entry for each of {n} beads; got {np.shape(values)}."
        )
    return np.asarray(values)


def _list(name: str, given: Any, members: int, n: int) -> np.ndarray:
    """Each item once, whichever way round it is given."""
    listed = np.asarray(given) if np.size(given) else np.zeros((0, members), int)
    is_list = listed.dtype.kind in "iu" and listed.shape[1:] == (members,)
    if not is_list or ((listed < 0) | (listed >= n)).any():
        raise InputError(f"{name} must be rows of {members} whole numbers from 0 to {n - 1}.")
    return np.unique(np.where(listed[:, :1] < listed[:, -1:], listed, listed[:, ::-1]), axis=0)
