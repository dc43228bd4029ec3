"""Plain and extended XYZ files, through ASE."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.io import extxyz

from bptt_fit.errors import InputError
from bptt_fit.exchange import text_frames
from bptt_fit.exchange.collecting import Choice, FileFrame
from bptt_fit.exchange.frames import Frames, cell_at, in_3d, quaternions, type_names, vectors_in_3d
from bptt_fit.exchange.text_frames import Block, Lines

# Columns by the names that files give them, in lower case, and by those given to ASE. It would
# take species for elements, and move others to a calculator.
_COLUMNS = {
    "pos": "pos",
    "positions": "pos",
    "id": "id",
    "type": "type",
    "species": "label",
    "element": "label",
    "z": "atomic_number",
    "map_shift": "images",
    "image": "images",
    "force": "force",
    "forces": "force",
    "orientation": "orientation",
}


def write(path: Path, frames: Frames) -> None:
    """Types count from 1, and the keys `type_1`, `type_2`, ... say what each is.

    OVITO takes the type from `species`. ASE needs an element, and takes it from `Z`, which is the
    type as well. Quaternions are (x, y, z, w) here, as OVITO reads them.
    """
    turns, types = quaternions(frames), frames.kind + 1
    elements = np.where(types < len(chemical_symbols), types, 0)
    legend = {f"type_{k}": name for k, name in enumerate(type_names(frames), 1)}
    with path.open("w", encoding="utf-8") as file:
        for index, position in enumerate(frames.position):
            columns = {"species:S:1": types, "pos:R:3": in_3d(position), "type:I:1": types}
            if turns is not None:
                columns["orientation:R:4"] = np.roll(turns[index], -1, -1)
            if frames.semi_axes is not None:
                columns["aspherical_shape:R:3"] = frames.semi_axes[frames.kind]
            columns["Z:I:1"] = elements
            keys = {
                "Lattice": vectors_in_3d(cell_at(frames, index)).T,  # ASE takes them in columns
                "Properties": ":".join(columns),
                "step": int(frames.step[index]),
                "time": float(frames.time[index]),
                "pbc": in_3d(frames.periodic),
            }
            file.write(f"{len(position)}\n{extxyz.key_val_dict_to_str(keys)}")
            file.write("".join(f' {key}="{_escaped(name)}"' for key, name in legend.items()) + "\n")
            # ASE's own writer keeps eight decimals, which in metres are all zeros.
            digits = "%.9g" if position.dtype == np.float32 else "%.17g"
            np.savetxt(file, np.column_stack(list(columns.values())), digits)


def read(path: Path, choice: Choice) -> Iterator[FileFrame]:
    return text_frames.read_text(path, choice, _split, _parse)


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"')


def _split(lines: Lines) -> Iterator[Block]:
    """The number of particles, a comment, which may be blank, and a line for each particle."""
    for count in text_frames.filled(lines):
        n = text_frames.particle_count(*count)
        yield [count, *islice(lines, 1), *islice(text_frames.filled(lines), n)]


def _parse(number: int, lines: list[str]) -> FileFrame:
    text_frames.check_whole(lines, int(lines[0]) + 2)
    comment = lines[1]
    given = extxyz.key_val_str_to_dict(comment) if "=" in comment else {}
    keys = {key.lower(): value for key, value in given.items()}
    if "properties" not in keys:
        _check_plain(lines[2:])
    properties = _renamed(str(keys.get("properties", "species:S:1:pos:R:3")))
    text = io.StringIO("".join([lines[0], f"Properties={properties}\n", *lines[2:]]))
    columns = next(extxyz.read_xyz(text, 0)).arrays

    types, names = _species(columns, keys)
    turns = columns.get("orientation")
    return FileFrame(
        number=number,
        position=columns["positions"],
        cell=_cell(given),
        periodic=_periodic(keys.get("pbc", True)),
        ids=columns.get("id"),
        types=types,
        names=names,
        images=columns.get("images"),
        force=columns.get("force"),
        orientation=None if turns is None else np.roll(turns, 1, -1),
        step=text_frames.step_in(comment),
        time=text_frames.time_in(comment),
    )


def _species(
    columns: dict[str, np.ndarray], keys: dict[str, Any]
) -> tuple[np.ndarray | None, dict[Any, str]]:
    """Each particle's type, and the types' names: from a legend, or else from another column."""
    types = columns.get("type", columns.get("label", columns.get("atomic_number")))
    if types is None:
        return None, {}
    distinct, first = np.unique(types, return_index=True)
    if "type_1" in keys:
        names = [keys.get(f"type_{x}", x) for x in distinct]
    elif "label" in columns:
        names = columns["label"][first].tolist()
    elif "atomic_number" in columns:
        names = [chemical_symbols[z] for z in columns["atomic_number"][first]]
    else:
        return types, {}
    return types, dict(zip(distinct.tolist(), names, strict=True))


def _check_plain(rows: list[str]) -> None:
    """Refuse rows of "id type x y z", which would be read as "species x y z" and one more."""
    if rows and all(len(x := row.split()) > 4 and (x[0] + x[1]).isdecimal() for row in rows):
        raise InputError(
            "each row begins with two whole numbers, so it is not clear which columns are the "
            "positions. Say so in the comment line, as in Properties=id:I:1:species:S:1:pos:R:3"
        )


def _renamed(properties: str) -> str:
    """`Properties` with the names in `_COLUMNS`, and with any other column as mere text."""
    fields, renamed = properties.split(":"), {}
    for k, (name, kind, width) in enumerate(zip(*(fields[j::3] for j in range(3)), strict=True)):
        known = _COLUMNS.get(name.lower())
        if known is None or known in renamed or (known == "atomic_number" and kind != "I"):
            renamed[f"other{k}_"] = f"S:{width}"
        else:
            renamed[known] = f"{kind.upper()}:{width}"
    if renamed.get("pos") != "R:3":
        raise InputError(f"Properties={properties} has no positions, which are pos:R:3")
    return ":".join(f"{name}:{form}" for name, form in renamed.items())


def _cell(keys: dict[str, Any]) -> np.ndarray | None:
    """ASE transposes the nine numbers only if their key is spelled Lattice."""
    for key, numbers in keys.items():
        if key.lower() == "lattice":
            if np.size(numbers) != 9:
                raise InputError(f'{key} must have nine numbers, as in "Lx 0 0 0 Ly 0 0 0 Lz"')
            return np.array(numbers, float).ravel("F").reshape(3, 3)
    return None


def _periodic(flags: Any) -> tuple[bool, ...]:
    if isinstance(flags, str) or np.size(flags) not in (1, 3):
        raise InputError(f'pbc is {flags!r}, and must be like "T T F"')
    return tuple(map(bool, np.broadcast_to(flags, 3)))
