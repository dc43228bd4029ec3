"""`export` and `read_frames`, which choose a format by the file's suffix."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from bptt_fit.cell import Box, Cell
from bptt_fit.checks import check_count
from bptt_fit.errors import InputError
from bptt_fit.exchange import bead_model
from bptt_fit.exchange.collecting import Choice, collect, in_pieces
from bptt_fit.exchange.frames import Frames, of_run
from bptt_fit.store import Run
from bptt_fit.store.files import publishing, sole_writer
from bptt_fit.store.folder import Sweep, load

# Imported on use, since some need a package that is an extra.
_TRAJECTORIES = {
    ".gsd": "gsd_file",
    ".h5md": "h5md_file",
    ".xyz": "xyz_file",
    ".extxyz": "xyz_file",
}
_WRITERS = _TRAJECTORIES | {".table": "lammps_table", ".csv": "history_csv"}
_READERS = _TRAJECTORIES | {
    ".h5": "h5md_file",
    ".hdf5": "h5md_file",
    ".dump": "lammps_dump",
    ".lammpstrj": "lammps_dump",
    ".lammpsdump": "lammps_dump",
    ".data": "lammps_data",
    ".lmp": "lammps_data",
    ".gro": "gro_file",
    ".xtc": "xdr_file",
    ".trr": "xdr_file",
    ".dcd": "dcd_file",
    ".pdb": "pdb_file",
}


def export(
    run: Run | Sweep | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    source: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write part of a run for another tool. The suffix of `out` says which.

    Quaternions are (w, x, y, z), except in XYZ, where they are (x, y, z, w) as OVITO reads them. A
    2D system lies at z = 0. GSD needs a cell's first vector along x, so a slanted system is turned
    as a whole. H5MD has no units, so give MDAnalysis `convert_units=False`.

    Particles have one type if their `per_particle` data are equal. Types follow the array named
    `species`, `type` or `kind`, and count from 0 in GSD and H5MD, and from 1 in XYZ and LAMMPS.
    Each file names them. Past 32 types, the species alone give them, and there is no table.

    A table holds only the pair terms, unshifted. Keep the `special_bonds` that its first lines
    give, since LAMMPS by default leaves out bonded pairs. In a CSV, text that a spreadsheet would
    run as a formula gets a leading apostrophe.

    Args:
        run: a run, or its path. For `.csv`, also a sweep or its folder, to write its table.
        out: `.gsd`, `.h5md` or `.xyz` for the particles; `.table` for the pair potential, as LAMMPS
            reads it; `.csv` for the history. For a run of `cg.fit`, a name with no suffix gives
            a folder with the model for LAMMPS and VOTCA.
        source: which particles: `"trajectory"`, `"snapshot"` or `"evaluation"`. By default, the
            first of these that the run has.
        overwrite: replace a file that is at `out` already.
    """
    stored: Any = run if isinstance(run, Run | Sweep) else load(run)
    path = Path(out).expanduser()
    if isinstance(stored, Sweep) and path.suffix.lower() != ".csv":
        raise InputError(f"a sweep can be written only as .csv: for {path}, name one of its runs")
    if (path.is_dir() or not path.suffix) and bead_model.GROUP in stored:
        return _export_folder(bead_model.files(stored), path, overwrite)
    if not path.suffix and isinstance(stored, Run) and stored.status != "finished":
        raise InputError(f"{stored.path} is unfinished, so it has no model for a folder: resume it")
    module = _module(path, path.suffix.lower(), _WRITERS)
    content = of_run(stored, source) if path.suffix.lower() in _TRAJECTORIES else stored
    if (
        isinstance(content, Frames)
        and not abs(content.position).max() < 1e9 * abs(content.box).max()
    ):
        raise InputError(
            f"the particles in {stored.path} have blown up or are NaN: try another source"
        )
    with sole_writer(path):
        if path.exists() and (not overwrite or path.samefile(stored.path)):
            raise _taken(path)
        with publishing(path) as draft:
            module.write(Path(draft.name), content)


def _export_folder(files: dict[str, str], folder: Path, overwrite: bool) -> None:
    """Other files in the folder are left alone."""
    if not overwrite and (taken := [x for x in files if (folder / x).exists()]):
        raise _taken(folder / taken[0])
    for name, text in files.items():
        with sole_writer(folder / name), publishing(folder / name) as draft:
            Path(draft.name).write_text(text, encoding="ascii")


def _taken(path: Path) -> InputError:
    return InputError(f"{path} exists: choose another name, or pass --overwrite (overwrite=True)")


def read_frames(
    path: str | os.PathLike[str],
    frames: slice = slice(None),
    *,
    box: Box | None = None,
    pieces: int | None = None,
) -> Any:
    """Particles from another program's file, to start from or to fit to.

    No unit is converted. Particles are sorted by id and unwrapped, if the file has ids and images.

    - A LAMMPS dump needs `id`, and positions in one form. They are measured from the box's lower
      corner. Without z it is 2D. If a data file's columns leave doubt, name its style, as in `Atoms
      # full`.
    - `.gro`, `.xtc` and `.trr` are in nm, and `.pdb` in Å. These and LAMMPS's files are read by
      MDAnalysis, in single precision.
    - Orientations come only from GSD, H5MD and XYZ. Forces that some frames lack are NaN there.
    - Species are numbered from 0, in the order of the file's types.
    - A compressed or damaged file is refused, as are particles that change between frames. If the
      last frame was cut short, `slice(-1)` leaves it out.

    Args:
        path: the file. Its suffix gives the format: `.gsd`; `.h5md` or `.h5`; `.xyz`; LAMMPS's
            `.dump`, `.lammpstrj` or `.data`; `.gro`, `.xtc`, `.trr`, `.dcd` or `.pdb`.
        frames: which to read, such as `slice(-1, None)` for the last.
        box: the 2 or 3 sides or vectors, for a file that has none. They replace a file's own.
        pieces: for a file larger than memory, the number of frames to hold at a time. The result
            is then an iterator over such pieces.

    Returns:
        An object with `position` `[frame, n, d]`; `box` `[frame, d]`, or `[frame, d, d]` if it is
        slanted; `periodic` `[d]`; `step` and `time` `[frame]`; and each particle's species `kind`
        `[n]`. It also has the species' `names`, `force` `[frame, n, d]` and `orientation`, each of
        which is None if the file lacks it.
    """
    if not isinstance(frames, slice):
        raise TypeError(f"frames must be a slice, such as slice(-1, None); got {frames!r}")
    backwards = range(0)[frames].step < 0
    if pieces is not None and backwards:
        raise InputError("pieces are read from first to last: give frames a step above zero")
    sides = None if box is None else Cell.checked(box).box
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    # LAMMPS's users put the format first, as in dump.melt.
    if suffix not in _READERS and (prefix := path.name.lower().split(".")[0]) in ("dump", "data"):
        suffix = f".{prefix}"
    module = _module(path, suffix, _READERS)
    path.open("rb").close()  # so that a missing file is reported as one, by every library
    with _reading(path, suffix):
        found = module.read(path, Choice(frames, at_once=pieces is None))
        if pieces is None:
            return collect(found, sides, backwards=backwards)

    def each_piece(size: int) -> Iterator[Frames]:
        with _reading(path, suffix):
            yield from (collect(x, sides, backwards=False) for x in in_pieces(found, size))

    return each_piece(check_count("pieces", pieces, 1))


@contextmanager
def _reading(path: Path, suffix: str) -> Iterator[None]:
    """Names the file in any error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {path}: {error}") from None
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, StopIteration) as error:
        raise InputError(f"{path} is not a readable {suffix} file ({error!r})") from error


def _module(path: Path, suffix: str, known: dict[str, str]) -> ModuleType:
    if suffix not in known:
        raise InputError(f"{path} must end in one of {', '.join(known)}, which gives its format")
    try:
        return import_module(f"{__package__}.{known[suffix]}")
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        raise InputError(f"a {suffix} file needs another package: pip install {package}") from error
