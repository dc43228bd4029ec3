"""`export` and `read_frames`, which choose a format by the file's suffix."""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from bptt_fit.errors import InputError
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
_OTHERS = {".table": "lammps_table", ".csv": "history_csv"}


def export(
    run: Run | Sweep | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    source: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write part of a run for another tool. The suffix of `out` says which.

    Args:
        run: a run, or its path. For `.csv`, also a sweep or its folder, to write its table.
        out: `.gsd`, `.h5md` or `.xyz` for the particles; `.table` for the pair potential, as LAMMPS
            reads it; `.csv` for the history.
        source: which particles: `"trajectory"`, `"snapshot"` or `"evaluation"`. By default, the
            first of these that the run has.
        overwrite: replace a file that is at `out` already.
    """
    stored: Any = run if isinstance(run, Run | Sweep) else load(run)
    path = Path(out).expanduser()
    if isinstance(stored, Sweep) and path.suffix.lower() != ".csv":
        raise InputError(f"a sweep can be written only as .csv: for {path}, name one of its runs")
    module = _module(path, _TRAJECTORIES | _OTHERS)
    content = of_run(stored, source) if path.suffix.lower() in _TRAJECTORIES else stored
    if (
        isinstance(content, Frames)
        and not (abs(content.position) < 1e9 * content.box[:, None]).all()
    ):
        raise InputError(
            f"the particles in {stored.path} have blown up or are NaN: try another source"
        )
    with sole_writer(path):
        if path.exists() and (not overwrite or path.samefile(stored.path)):
            raise InputError(
                f"{path} exists: choose another name, or pass --overwrite (overwrite=True)"
            )
        with publishing(path) as draft:
            module.write(Path(draft.name), content)


def read_frames(path: str | os.PathLike[str], frames: slice = slice(None)) -> Frames:
    """Particles from a GSD, H5MD or extended XYZ file, to start from or to fit to.

    No unit is converted.

    Args:
        path: the file, whose suffix is `.gsd`, `.h5md`, `.xyz` or `.extxyz`.
        frames: which to read, such as `slice(-1, None)` for the last.

    Returns:
        An object with `position` `[frame, n, d]`, `box` `[frame, d]`, `orientation` or None, and
        `kind` `[n]`.
    """
    if not isinstance(frames, slice):
        raise TypeError(f"frames must be a slice, such as slice(-1, None); got {frames!r}")
    path = Path(path).expanduser()
    module = _module(path, _TRAJECTORIES)
    path.open("rb").close()  # so that a missing file is reported as one, by every library
    try:
        found: Frames = module.read(path, frames)
    except InputError as error:
        raise InputError(f"cannot use {path}: {error}") from None
    except (OSError, KeyError, IndexError, RuntimeError, ValueError, StopIteration) as error:
        raise InputError(f"{path} is not a readable {path.suffix} file ({error!r})") from error
    return found


def _module(path: Path, known: dict[str, str]) -> ModuleType:
    if (suffix := path.suffix.lower()) not in known:
        raise InputError(f"{path} must end in one of {', '.join(known)}, which gives its format")
    try:
        return import_module(f"{__package__}.{known[suffix]}")
    except ModuleNotFoundError as error:
        package = (error.name or "").split(".")[0]
        raise InputError(f"a {suffix} file needs another package: pip install {package}") from error
