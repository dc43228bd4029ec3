"""A system from a structure and a topology, through MDAnalysis."""

import io
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bptt_fit import md
from bptt_fit.cg.system import System
from bptt_fit.errors import InputError

_ANGSTROM = 0.1  # nm. MDAnalysis converts every format to it
_USUAL_DEPTH = 3


def read_system(
    structure: str | os.PathLike[str],
    topology: str | os.PathLike[str] | None = None,
    *,
    kT: float,
    molecules: int | None = None,
    exclude: int | None = None,
    mass: Mapping[str, float] | None = None,
    **options: Any,
) -> System:
    """A `System` from any files that MDAnalysis reads. Charges and force fields are not read.

    Args:
        structure: the positions and the box, such as a `.gro`, a `.pdb` or a LAMMPS `.data` file.
        topology: the types, masses and bonds, such as a `.top`, `.tpr` or `.psf`, if `structure`
            lacks them. Where it lists no angles or no dihedrals, the bonds' own are taken.
        kT: in kJ/mol: 2.494 at 300 K.
        molecules: rebuild the box with so many, at the same density and composition.
        exclude: beads up to so many bonds apart have no pair potential. By default, a GROMACS
            topology's `nrexcl` and `[ exclusions ]`; for other formats, 3.
        mass: by type, where the files give none.
        options: for `MDAnalysis.Universe`, such as `atom_style="id type x y z"`.
    """
    paths = [Path(x).expanduser() for x in (topology or structure, structure)]
    for path in paths:
        path.open("rb").close()  # so that a missing file is reported as one
    if paths[1].suffix.lower() in (".top", ".itp", ".psf"):
        raise InputError(f"{structure} is a topology. Give the structure first, and then that.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of elements and masses, which beads need not have
            universe, sections = _universe(paths[0], paths[1], options)
            position, cell = universe.atoms.positions, universe.trajectory.ts.triclinic_dimensions
            has_names = topology and paths[1].suffix.lower() in (".gro", ".pdb")
            labelled = _universe(paths[1], paths[1], {})[0] if has_names else universe
    except ModuleNotFoundError as error:
        raise InputError(
            f"cg.read_system needs another package: pip install {error.name}"
        ) from None
    except (OSError, EOFError, LookupError, StopIteration, TypeError, ValueError) as error:
        files = " with ".join(map(str, dict.fromkeys(paths[::-1])))
        raise InputError(f"cannot read a system from {files}: {error!r}") from error
    if cell is None:
        raise InputError(f"{structure} has no periodic box. Save it with one.")

    atoms = universe.atoms
    _check_order(atoms, labelled.atoms)
    column = lambda name: getattr(atoms, name, None)
    listed = {x: getattr(atoms, x).indices for x in ("bonds", "angles", "dihedrals") if column(x)}
    types = next((x for x in map(column, ("types", "names")) if x is not None), None)
    if types is None:
        raise InputError(f"{paths[0]} gives its beads no types. Pass a topology too.")
    masses = np.full(len(atoms), np.nan) if column("masses") is None else atoms.masses
    for name, value in (mass or {}).items():
        if name not in types:
            raise InputError(f"mass names {name!r}, but the types are {sorted({*types})}.")
        masses[types == name] = value
    bonds = listed.get("bonds", np.zeros((0, 2), int))
    usual = _exclusions(atoms, bonds, sections) if sections else _USUAL_DEPTH
    is_upright = not np.tril(cell, -1).any()
    system = System(
        _ANGSTROM * position.astype(float),
        types,
        box=_ANGSTROM * (cell.diagonal() if is_upright else cell).astype(float),
        kT=kT,
        mass=masses,
        bonds=bonds,
        angles=listed.get("angles"),
        dihedrals=listed.get("dihedrals"),
        exclude=usual if exclude is None else exclude,
        names=column("names"),
        residues=atoms.resindices if len(universe.residues) > 1 else None,
        residue_names=column("resnames"),
    )
    return system if molecules is None else system.resized(molecules)


def _check_order(of_topology: Any, of_structure: Any) -> None:
    """The same names in another order. Different names are common, and say nothing."""
    ours, theirs = (np.asarray(getattr(x, "names", ()), str) for x in (of_topology, of_structure))
    if np.array_equal(np.sort(ours), np.sort(theirs)) and (differ := ours != theirs).any():
        k = int(differ.argmax())
        raise InputError(
            f"Atom {k + 1} is {theirs[k]} in the structure, but {ours[k]} in the topology. List "
            "the molecules in the same order in both."
        )


_Sections = list[tuple[str, str]]
"""The lines of a GROMACS topology and of all that it includes, each with its section's name."""


def _universe(topology: Path, structure: Path, options: dict[str, Any]) -> tuple[Any, _Sections]:
    from MDAnalysis import Universe

    options = {"to_guess": ()} | options
    with topology.open("rb") as file:
        is_amber = file.read(1) == b"%"  # whose files end in .top too
    if is_amber or topology.suffix.lower() not in (".top", ".itp"):
        return Universe(*map(str, dict.fromkeys([topology, structure])), **options), []
    sections = list(_gromacs_lines(topology, options.get("include_dir")))
    text = "\n".join(f"[ {name} ]" if line[0] == "[" else line for name, line in sections)
    with tempfile.TemporaryDirectory() as folder:
        (flat := Path(folder, "flat.itp")).write_text(text, encoding="utf-8")
        universe = Universe(str(flat), str(structure), **options)
    return universe, [(name, line) for name, line in sections if line[0] != "["]


def _gromacs_lines(path: Path, library: str | None) -> Iterator[tuple[str, str]]:
    """MDAnalysis would pass over a section in capitals, and keeps no exclusions."""
    from MDAnalysis.lib.util import NamedStream
    from MDAnalysis.topology.ITPParser import GmxTopIterator

    class Lines(GmxTopIterator):
        def find_path(self, path: str) -> Any:
            found = super().find_path(path)
            return NamedStream(io.StringIO(Path(found).read_text("utf-8-sig", "replace")), found)

    section = ""
    library = library or os.environ.get("GMXLIB", "/usr/share/gromacs/top")
    for line in Lines(str(path.absolute()), library, {}):
        if line.startswith("["):
            section = line.strip("[] ").lower()
        yield section, line


def _exclusions(atoms: Any, bonds: np.ndarray, sections: _Sections) -> np.ndarray:
    """From each molecule type's `nrexcl` and `[ exclusions ]`."""
    depths: dict[str, int] = {}
    extra: dict[str, list[tuple[int, int]]] = defaultdict(list)
    try:
        for section, line in sections:
            first, *rest = line.split()
            if section == "moleculetype":
                name, depths[first] = first, int(rest[0])
            elif section == "exclusions":
                extra[name] += [(int(first) - 1, int(other) - 1) for other in rest]
    except (IndexError, ValueError):
        raise InputError(f"In [ {section} ], the line {line!r} lacks a whole number.") from None
    found, moltypes = [np.zeros((0, 2), int)], atoms.moltypes
    starts = np.unique(atoms.molnums, return_index=True)[1]
    for name, depth in depths.items():
        if len(own := bonds[moltypes[bonds[:, 0]] == name]):
            found.append(md.exclusions(own, depth))
        pairs = np.array(extra[name], int).reshape(-1, 2)
        found.append((starts[moltypes[starts] == name, None, None] + pairs).reshape(-1, 2))
    return np.concatenate(found)
