"""Extended XYZ files, through ASE."""

import io
from pathlib import Path
from typing import Any

import ase
import ase.io
import numpy as np

from bptt_fit.errors import InputError
from bptt_fit.exchange.frames import Frames, from_file, in_3d, quaternions

MAX_BYTES = 2**31


def write(path: Path, frames: Frames) -> None:
    """Every particle is the element X, with its species in the column `type`, from 1."""
    turns, n = quaternions(frames), len(frames.kind)
    with path.open("w", encoding="utf-8") as file:
        for index, (position, box) in enumerate(zip(frames.position, frames.box, strict=True)):
            info = {"step": int(frames.step[index]), "time": float(frames.time[index])}
            periodic = [True, True, frames.dimension == 3]
            atoms = ase.Atoms(
                positions=in_3d(position), cell=in_3d(box, 1), pbc=periodic, info=info
            )
            atoms.new_array("type", frames.kind + 1)
            if turns is not None:
                atoms.new_array("orientation", turns[index], float)
            if frames.semi_axes is not None:
                atoms.new_array("aspherical_shape", np.tile(frames.semi_axes, (n, 1)), float)
            ase.io.write(file, atoms, format="extxyz")


def read(path: Path, index: slice) -> Frames:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES:,} bytes: split it, or convert it to GSD")
    found: Any = ase.io.read(_without_gaps(path), index, format="extxyz")
    steps = [atoms.info.get("step", number) for number, atoms in enumerate(found)]
    oriented = all("orientation" in atoms.arrays for atoms in found)
    flat = all(a.pbc.tolist() == [True, True, False] and not a.positions[:, 2].any() for a in found)
    return from_file(
        [atoms.positions for atoms in found],
        [atoms.cell[:] for atoms in found],
        [atoms.arrays["orientation"] for atoms in found] if oriented else None,
        found[0].arrays.get("type", found[0].numbers) if found else [],
        steps,
        [atoms.info.get("time", step) for atoms, step in zip(found, steps, strict=True)],
        2 if flat else 3,
    )


def _without_gaps(path: Path) -> io.StringIO:
    """ASE takes a blank line between frames for the end of the file, and says nothing."""
    text = io.StringIO()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines, remaining = enumerate(file, 1), 0
        for number, line in lines:
            if not line.strip():
                continue
            if remaining:
                text.write(line)
                remaining -= 1
            elif line.strip().isdecimal():
                text.write(line + next(lines, (0, ""))[1])  # the comment, which may be blank
                remaining = int(line)
            else:
                raise InputError(
                    f"line {number} should give a frame's number of particles, but is {line[:40]!r}"
                )
    if remaining:
        raise InputError(f"its last frame lacks {remaining} particles: it was cut short")
    text.seek(0)
    return text
