"""Extended XYZ files, through ASE."""

import io
import re
import sys
from pathlib import Path
from typing import Any

import ase
import ase.io
import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import Frames, from_file, in_3d, quaternions

MAX_BYTES = 2**31


def write(path: Path, frames: Frames) -> None:
    """Every particle is the element X, with its species in the column `type`, from 1.

    Quaternions are (x, y, z, w) here, as OVITO reads them.
    """
    turns = quaternions(frames)
    with path.open("w", encoding="utf-8") as file:
        for index, (position, box) in enumerate(zip(frames.position, frames.box, strict=True)):
            info = {"step": int(frames.step[index]), "time": float(frames.time[index])}
            periodic = [True, True, frames.dimension == 3]
            atoms = ase.Atoms(
                positions=in_3d(position), cell=in_3d(box, 1), pbc=periodic, info=info
            )
            atoms.new_array("type", frames.kind + 1)
            if turns is not None:
                atoms.new_array("orientation", np.roll(turns[index], -1, -1), float)
            if frames.semi_axes is not None:
                atoms.new_array("aspherical_shape", frames.semi_axes[frames.kind], float)
            ase.io.write(file, atoms, format="extxyz")


def read(path: Path, index: slice) -> Frames:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES:,} bytes: split it, or convert it to GSD")
    text, labels = _for_ase(path)
    found: Any = ase.io.read(text, index, format="extxyz")
    found = [_by_id(atoms, names) for atoms, names in zip(found, labels[index], strict=True)]
    steps = [atoms.info.get("step", number) for number, atoms in enumerate(found)]
    oriented = all("orientation" in atoms.arrays for atoms in found)
    flat = all(a.pbc.tolist() == [True, True, False] and not a.positions[:, 2].any() for a in found)
    return from_file(
        [atoms.positions for atoms in found],
        [atoms.cell[:] for atoms in found],
        [np.roll(atoms.arrays["orientation"], 1, -1) for atoms in found] if oriented else None,
        found[0].arrays["type"] if found else [],
        steps,
        [atoms.info.get("time", step) for atoms, step in zip(found, steps, strict=True)],
        2 if flat else 3,
    )


def _by_id(atoms: Any, labels: list[str]) -> Any:
    """Parallel programs save each frame in another order."""
    atoms.arrays.setdefault("type", np.array(labels or atoms.numbers))
    return atoms[np.argsort(atoms.arrays["id"])] if "id" in atoms.arrays else atoms


def _for_ase(path: Path) -> tuple[io.StringIO, list[list[str]]]:
    """The file with no blank lines and with X for each species, and each frame's real species.

    ASE takes a blank line for the end of the file, and knows only the chemical elements.
    """
    text, labels, remaining, column = io.StringIO(), list[list[str]](), 0, None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = enumerate(file, 1)
        for number, line in lines:
            if not (words := line.split()):
                continue
            if remaining:
                if column is not None:
                    labels[-1].append(sys.intern(words[column]))
                    words[column] = "X"
                text.write(" ".join(words) + "\n")
                remaining -= 1
            elif line.strip().isdecimal():
                _, comment = next(lines, (0, ""))  # which may be blank
                text.write(line + comment)
                remaining, column = int(line), _species_column(comment)
                labels.append([])
            else:
                raise InputError(
                    f"line {number} should give a frame's number of particles, but is {line[:40]!r}"
                )
    if remaining:
        raise InputError(f"its last frame lacks {remaining} particles: it was cut short")
    text.seek(0)
    return text, labels


def _species_column(comment: str) -> int | None:
    given = re.search(r'Properties="?([^\s"]+)', comment)
    fields = (given[1] if given else "species:S:1").split(":")
    names, widths = fields[::3], fields[2::3]
    return sum(map(int, widths[: names.index("species")])) if "species" in names else None
