"""LAMMPS's data files, through MDAnalysis, which must be told the style and gives no images."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from MDAnalysis.coordinates.LAMMPS import DATAReader
from MDAnalysis.topology.LAMMPSParser import DATAParser

from bptt_fit.errors import InputError
from bptt_fit.exchange import lammps_box, mdanalysis, text_frames
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.text_frames import Block, Lines

# The columns of the section Atoms. Three of images may follow.
_STYLES = {
    "atomic": "id type x y z",
    "charge": "id type charge x y z",
    "molecular": "id resid type x y z",
    "bond": "id resid type x y z",
    "angle": "id resid type x y z",
    "full": "id resid type charge x y z",
    "sphere": "id type diameter density x y z",
    "ellipsoid": "id type flag density x y z",
    "dipole": "id type charge x y z mux muy muz",
}
_LIMITS = ("xlo xhi", "ylo yhi", "zlo zhi")
_VECTOR = re.compile(r"^([^#\n]*) (avec|bvec|cvec|abc origin)\b.*", re.M)


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    return text_frames.read_text(path, choice, _split, _parse)


def _split(lines: Lines) -> Iterator[Block]:
    if block := list(lines):
        yield block


def _parse(number: int, lines: list[str]) -> FileFrame:
    title, text = lines[0], "".join(lines[1:])
    if vectors := {key: numbers for numbers, key in _VECTOR.findall(text)}:
        # MDAnalysis does not know this form, in which OVITO saves even a rectangular box.
        text = "".join(f"0 1 {limits}\n" for limits in _LIMITS) + _VECTOR.sub("", text)
    with DATAParser(mdanalysis.stream(text)) as parser:
        header, sections = parser.grab_datafile()
    if "atoms" not in header or "Atoms" not in sections:
        raise InputError(
            "there is no count of atoms or no section Atoms, as a LAMMPS data file has"
        )
    if missing := [key for key in _LIMITS if key not in header]:
        raise InputError(f"the box lacks a line. Add one such as `-0.5 0.5 {missing[0]}`")
    n = int(header["atoms"])
    if len(sections["Atoms"]) != n:
        raise InputError(
            f"the section Atoms has {len(sections['Atoms'])} rows for {n} atoms: it is damaged, or "
            "was cut short"
        )
    table = np.loadtxt(sections["Atoms"], str, ndmin=2)
    table = table[np.argsort(table[:, 0].astype(int))]  # as MDAnalysis sorts the positions
    hint = re.search(r"^\s*Atoms[ \t]*#[ \t]*(\w+)", text, re.M)
    if hint and hint[1].lower() in (*_STYLES, "hybrid"):
        columns = _stated_columns(hint[1].lower(), table.shape[1])
    else:
        columns = _likely_columns(table, header, sections)
    timestep = DATAReader(
        mdanalysis.stream(text), n_atoms=n, atom_style=" ".join(columns), convert_units=False
    ).ts
    types, labels = table[:, columns.index("type")], _type_labels(text)
    # Rows may give a type by its label, and then it is still the number that orders them.
    numbers = {label: key for key, label in labels.items()}
    return FileFrame(
        number=number,
        position=timestep.positions,
        cell=_cell(header, vectors).astype(np.float32),  # as MDAnalysis gives the positions
        ids=table[:, 0].astype(int),
        types=np.array([numbers.get(x, x) for x in types]),
        names=labels,
        images=table[:, -3:].astype(int) if table.shape[1] == len(columns) + 3 else None,
        step=text_frames.step_in(title),
    )


def _cell(header: dict[str, str], vectors: dict[str, str]) -> np.ndarray:
    if vectors:
        return np.loadtxt([vectors[key] for key in ("avec", "bvec", "cvec")])
    limits, tilts = [header[key] for key in _LIMITS], [header.get("xy xz yz", "0 0 0")]
    return lammps_box.Box.of_limits(np.loadtxt(limits), np.loadtxt(tilts)).vectors


def _stated_columns(style: str, width: int) -> list[str]:
    if style == "hybrid":
        raise InputError(
            "atom_style hybrid does not show which columns are images. Save the system with "
            "write_dump all custom FILE.dump id type x y z ix iy iz"
        )
    columns = _STYLES[style].split()
    if width not in (len(columns), len(columns) + 3):
        raise InputError(f"the section Atoms has {width} columns, which atom_style {style} has not")
    return columns


def _likely_columns(
    table: np.ndarray, header: dict[str, str], sections: dict[str, list[str]]
) -> list[str]:
    """The columns of the one style that fits, since the file need not name it."""
    count = int(header["atom types"])

    def fits(columns: list[str]) -> bool:
        if table.shape[1] not in (len(columns), len(columns) + 3):
            return False
        if int(header.get("bonds", 0)) and "resid" not in columns:
            return False
        if "Masses" in sections and "density" in columns:
            return False
        whole = [k for k, name in enumerate(columns) if name in ("resid", "type")]
        whole += range(len(columns), table.shape[1])
        if not np.char.isdecimal(np.char.lstrip(table[:, whole], "+-")).all():
            return False
        types = table[:, columns.index("type")].astype(int)
        return bool(((types >= 1) & (types <= count)).all())

    likely = {style: x.split() for style, x in _STYLES.items() if fits(x.split())}
    readings = {(x.index("x"), table[:, x.index("type")].tobytes()) for x in likely.values()}
    if len(readings) != 1:
        raise InputError(
            "the section Atoms does not show its atom_style. Name it, as in `Atoms # full`: "
            f"one of {', '.join(likely or _STYLES)}"
        )
    return next(iter(likely.values()))


def _type_labels(text: str) -> dict[str, str]:
    """Each type's label by its number, from the section Atom Type Labels."""
    section = re.search(r"^[ \t]*Atom Type Labels.*((?:\n[ \t]*(?:\d.*)?$)*)", text, re.M)
    return dict(re.findall(r"^[ \t]*(\d+)[ \t]+(\S+)", section[1], re.M)) if section else {}
