"""From atoms to beads."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array

import bptt_fit as bf
from bptt_fit.cg import geometry, histograms, resizing
from bptt_fit.cg import units as known
from bptt_fit.cg.mistakes import UNLIKE
from bptt_fit.cg.system import System
from bptt_fit.cg.targets import as_frames
from bptt_fit.errors import InputError

Beads: TypeAlias = Sequence[tuple[str | None, str]]
"""A residue's beads, each as its type and its atoms' names."""

_ATOMS_AT_ONCE = 2**20


def map_frames(
    atoms: System,
    frames: Any,
    beads: Beads | Mapping[str, Beads],
    *,
    units: str = "gromacs",
    exclude: int = 3,
) -> tuple[System, dict[str, np.ndarray]]:
    """The beads' system, and their frames: a dict of `position`, `box` and, if given, `force`.

    A bead lies at its atoms' centre of mass, even if the box splits them, and feels the sum of
    their forces. Two beads are bonded if any of their atoms are.

    Args:
        atoms: the atoms' system, such as `read_system` gives.
        frames: a trajectory's path, which is read in pieces; or what `read_frames` returns.
        beads: by the name of each residue, its beads, as in `{"MOH": [("M", "C O H*")]}`. Each
            has a type and its atoms' names, in which `*` stands for any letters. Atoms whose type
            is None are left out. A plain list holds for all residues.
        units: those of the trajectory: `"gromacs"`, or LAMMPS's `"real"` or `"metal"`.
        exclude: as in `System`.
    """
    if not isinstance(atoms, System):
        raise InputError(f"map_frames takes a cg.System first; got a {type(atoms).__name__}.")
    scales = known.of_files(units)
    types, members = _assigned(atoms, beads)
    mapper = _Mapper(atoms, members)
    _check_joined(atoms, mapper)
    pieces = [mapper.mapped(as_frames(x), *scales) for x in _pieces(frames, len(atoms))]
    if not pieces:
        raise InputError("There are no frames. An iterator over pieces can be used only once.")
    mapped = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in [*pieces[0]]}
    if np.isnan(mapped["force"]).all():
        del mapped["force"]
    joined, first = mapper.bead[atoms.bonds], mapper.first
    system = System(
        mapper.centres(atoms.position, atoms.box),
        types,
        box=atoms.box,
        kT=atoms.kT,
        mass=mapper.sums @ atoms.mass,
        bonds=joined[(joined >= 0).all(1) & (joined[:, 0] != joined[:, 1])],
        exclude=exclude,
        residues=atoms.residues[first],
        residue_names=atoms.residue_names[first],
    )
    return system, mapped


def _pieces(frames: Any, n: int) -> Any:
    if isinstance(frames, str | os.PathLike):
        return bf.read_frames(frames, pieces=max(1, _ATOMS_AT_ONCE // n))
    return frames if isinstance(frames, Iterator | list) else [frames]


def _assigned(atoms: System, beads: Any) -> tuple[list[str], list[np.ndarray]]:
    """Each bead's type, and its atoms."""
    present = list(dict.fromkeys(atoms.residue_names.tolist()))
    rules = beads if isinstance(beads, Mapping) else dict.fromkeys(present, beads)
    if rules.keys() != set(present):
        raise InputError(
            f"beads must name the residues {present}; got {list(rules)}. To leave one out, give it "
            '[(None, "*")].'
        )
    types, members = [], []
    seen: dict[tuple[str, ...], list[tuple[str, np.ndarray]]] = {}
    for own in resizing.groups(atoms.residues):
        residue, *names = labels = (str(atoms.residue_names[own[0]]), *atoms.names[own].tolist())
        if labels not in seen:
            seen[labels] = _of_residue(residue, names, rules[residue])
        types += [name for name, _ in seen[labels]]
        members += [own[places] for _, places in seen[labels]]
    if not types:
        raise InputError("The mapping leaves out every atom.")
    return types, members


def _of_residue(residue: str, names: list[str], beads: Any) -> list[tuple[str, np.ndarray]]:
    is_bead = lambda x: isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[1], str)
    if not (isinstance(beads, tuple | list) and all(map(is_bead, beads))):
        raise InputError(f'The beads of {residue} must be a list like [("A", "C1 H1*"), ...].')
    found, uses = [], np.zeros(len(names), int)
    for name, patterns in beads:
        inside = np.zeros(len(names), bool)
        for pattern in patterns.split() or [""]:
            if not any(matches := [fnmatchcase(x, pattern) for x in names]):
                raise InputError(f"{residue} has no atom {pattern!r}. It has: {' '.join(names)}.")
            inside |= matches
        uses += inside
        found += [] if name is None else [(name, np.flatnonzero(inside))]
    if (uses != 1).any():
        wrong = int(np.argmax(uses != 1))
        raise InputError(
            f"The atom {names[wrong]} of {residue} is in {uses[wrong]} beads, and must be in one. "
            "To leave it out, put it in a bead of type None."
        )
    return found


class _Mapper:
    """`bead` is each atom's, or −1, and `first` is each bead's first atom."""

    def __init__(self, atoms: System, members: list[np.ndarray]) -> None:
        used = np.concatenate(members)
        beads = np.arange(len(members)).repeat([len(x) for x in members])
        self._atoms, self.first = atoms, np.array([x[0] for x in members])
        self.bead = np.full(len(atoms), -1)
        self.bead[used] = beads
        self.sums = csr_array((np.ones(len(used)), (beads, used)), (len(members), len(atoms)))
        if not (self.sums @ atoms.mass).all():
            raise InputError("A bead's atoms have no mass. Give cg.read_system their mass=.")

    def centres(self, position: np.ndarray, box: np.ndarray) -> np.ndarray:
        anchors, mass = position[self.first], self._atoms.mass[:, None]
        offsets = geometry.cell(box).nearest(position - anchors[self.bead])
        return np.asarray(anchors + self.sums @ (mass * offsets) / (self.sums @ mass))

    def mapped(self, frames: Mapping[str, Any], length: float, energy: float) -> dict[str, Any]:
        position, boxes = np.asarray(frames["position"]), histograms.each_box(frames)
        if position.shape[1] != len(self._atoms):
            raise InputError(
                f"The frames have {position.shape[1]:,} atoms, and the system {len(self._atoms):,}."
            )
        ratio = length * geometry.cell(boxes[0]).width / geometry.cell(self._atoms.box).width
        if not 1 / UNLIKE < ratio < UNLIKE:
            raise InputError(
                f"The trajectory's box is {ratio:.3g} times as wide as the system's. Name its "
                'units: "gromacs" for nm and kJ/mol, "real" for Å and kcal/mol, or "metal" for Å '
                "and eV."
            )
        centres = length * np.stack(list(map(self.centres, position, boxes)))
        if frames.get("force") is None:
            force = np.broadcast_to(np.float32("nan"), centres.shape)
        else:
            force = energy / length * np.stack([self.sums @ x for x in frames["force"]])
        return {"position": centres, "force": force, "box": length * boxes}


def _check_joined(atoms: System, mapper: _Mapper) -> None:
    """A pattern such as `H1*` easily takes an atom from the molecule's other end."""
    inner = atoms.bonds[np.equal(*mapper.bead[atoms.bonds].T)]
    piece, anchor = geometry.molecules(inner, len(atoms)), mapper.first[mapper.bead]
    apart = (
        (mapper.bead >= 0) & (piece != piece[anchor]) & (atoms.molecule == atoms.molecule[anchor])
    )
    if apart.any():
        one, other = atoms.names[[anchor[apart][0], apart.argmax()]]
        warnings.warn(
            f"The atoms {one} and {other} are in one bead, but no bonds within it join them. Check "
            "the mapping.",
            stacklevel=3,
        )
