"""LAMMPS's text dumps, through MDAnalysis, a frame at a time.

MDAnalysis takes only the four plainest items, and of the columns only numbers in 3D. So the time,
the box and the species are found here.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from MDAnalysis.coordinates.LAMMPS import DumpReader

from bptt_fit.errors import InputError
from bptt_fit.exchange import lammps_box, mdanalysis, text_frames
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.text_frames import Block, Lines

# By their x column, best first: those that are unwrapped need no images.
_CONVENTIONS = {"xu": "unwrapped", "xsu": "scaled_unwrapped", "x": "unscaled", "xs": "scaled"}
# In it, MDAnalysis neither scales the positions nor shifts them.
_UNIT_BOX = ["ITEM: BOX BOUNDS pp pp pp\n", *["0 1\n"] * 3]
_BOX_WORDS = ("xy", "xz", "yz", "abc", "origin")
_IMAGES = ["ix", "iy", "iz"]
_FORCES = ["fx", "fy", "fz"]


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    return text_frames.read_text(path, choice, _split, _parse)


def _split(lines: Lines) -> Iterator[Block]:
    """A frame ends with its item ATOMS."""
    block: Block = []
    in_atoms = False
    for number, line in text_frames.filled(lines):
        if line.startswith("ITEM:"):
            if in_atoms:
                yield block
                block = []
            in_atoms = line.startswith(("ITEM: ATOMS", "ITEM: ENTRIES"))
        elif not block:
            raise InputError(
                f"line {number} should begin with ITEM:, as a LAMMPS text dump does, but is "
                f"{line[:40]!r}"
            )
        block.append((number, line))
    if block:
        yield block


def _parse(number: int, lines: list[str]) -> FileFrame:
    def item(name: str, length: int) -> list[str]:
        """Its title and the lines after it, or nothing."""
        start = next((k for k, x in enumerate(lines) if x.split()[1:2] == [name]), len(lines))
        return lines[start : start + 1 + length]

    if item("ENTRIES", 0):
        raise InputError("there are bonds or pairs, and no particles: use dump atom or dump custom")
    step, count, box = item("TIMESTEP", 1), item("NUMBER", 1), item("BOX", 3)
    atoms = item("ATOMS", len(lines))
    text_frames.check_whole(atoms, 1)
    text_frames.check_whole(atoms, int(count[1]) + 1)
    if len(atoms) > int(count[1]) + 1:
        raise InputError(f"there are more lines than its {int(count[1])} particles: mend it")
    cell = lammps_box.Box.of_dump(np.loadtxt(box[1:]))
    columns = atoms[0].split()[2:]
    x, dimension = _coordinates(columns)
    wrapped = x in ("x", "xs") and any(name in columns for name in _IMAGES)
    defaults = dict.fromkeys([x.replace("x", "z"), *(_IMAGES if wrapped else [])], "0")
    if any(name in columns for name in _FORCES):
        defaults |= dict.fromkeys(_FORCES, "nan")
    with (
        mdanalysis.quietly(),
        DumpReader(
            mdanalysis.stream([*step, *count, *_UNIT_BOX, *_completed(atoms, defaults)]),
            lammps_coordinate_convention=_CONVENTIONS[x],
            additional_columns=_IMAGES if wrapped else None,
        ) as reader,
    ):
        timestep = reader.ts

    boundary = [x for x in box[0].split()[3:] if x not in _BOX_WORDS] or ["pp"] * 3
    # Positions are measured from the box's corner, but one that follows the particles is no origin.
    moving = np.array([flags[0] in "sm" for flags in boundary])
    position = timestep.positions @ cell.vectors if "s" in x else timestep.positions - cell.origin
    position = position.astype(np.float32) + cell.origin * moving

    labels = _labels(atoms, columns)
    names = labels.get("typelabel", labels.get("element"))
    types = labels.get("type", names)
    return FileFrame(
        number=number,
        position=position,
        cell=cell.vectors.astype(np.float32),
        periodic=tuple(flags == "pp" for flags in boundary),
        dimension=dimension,
        ids=labels["id"],
        types=types,
        names={} if types is None or names is None else dict(zip(types, names, strict=True)),
        images=np.column_stack([timestep.data[name] for name in _IMAGES]) if wrapped else None,
        force=timestep.forces if timestep.has_forces else None,
        step=timestep.data["step"],
        time=float(time[1]) if (time := item("TIME", 1)) else None,
    )


def _coordinates(columns: list[str]) -> tuple[str, int]:
    """The x column of the best form of the positions, and their dimension."""
    if "id" not in columns:
        raise InputError(
            f"the columns are {columns}. Dump also id, since LAMMPS changes the particles' order"
        )
    axes = "xyz" if any(x.replace("x", "z") in columns for x in _CONVENTIONS) else "xy"
    for x in _CONVENTIONS:
        if all(x.replace("x", axis) in columns for axis in axes):
            return x, len(axes)
    raise InputError(
        f"the columns are {columns}. Dump the positions in one form, as x y z or xu yu zu"
    )


def _completed(atoms: list[str], defaults: dict[str, str]) -> list[str]:
    """The item ATOMS with those of the columns `defaults` that it lacks, as it may in 2D."""
    missing = {name: x for name, x in defaults.items() if name not in atoms[0].split()}
    if not missing:
        return atoms
    filler = " ".join(missing.values())
    return [
        " ".join([*atoms[0].split(), *missing, "\n"]),
        *(f"{x.rstrip()} {filler}\n" for x in atoms[1:]),
    ]


def _labels(atoms: list[str], columns: list[str]) -> dict[str, np.ndarray]:
    """The columns that say which particle each is, sorted by id as MDAnalysis sorts the rest."""
    names = [name for name in ("id", "type", "typelabel", "element") if name in columns]
    # The last column too, so that a row that lacks a number is not read with the others shifted.
    used = [*map(columns.index, names), len(columns) - 1]
    table = np.loadtxt(atoms[1:], str, comments=None, usecols=used, ndmin=2)
    ids = table[:, 0].astype(int)
    return dict(zip(names, table[np.argsort(ids)].T, strict=False)) | {"id": np.sort(ids)}
