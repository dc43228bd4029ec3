"""What made a run, and whether a stored run is the one being asked for."""

import difflib
import platform
import subprocess
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

import bptt_fit
from bptt_fit.errors import InputError
from bptt_fit.runs import scripts, settings, source
from bptt_fit.store.header import Header

_PACKAGES = ("jax", "jaxlib", "jax-md", "optax", "numpy", "h5py")
_MARKS = ("--", "++", "@@")  # of a diff's headings
_MOST_SHOWN = 12


def name(experiment: Callable[..., Any]) -> str:
    """The script's stem, and the function's name unless that is `experiment`."""
    file, function = scripts.origin(experiment)
    if file is None:
        return function
    return file.stem if function == "experiment" else f"{file.stem}.{function}"


def describe(experiment: Callable[..., Any]) -> dict[str, Any]:
    """This process, as an entry of `Run.provenance`."""
    file, _ = scripts.origin(experiment)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "bptt_fit": bptt_fit.__version__,
            "python": platform.python_version(),
            **{package: version(package) for package in _PACKAGES},
        },
        "device": jax.devices()[0].device_kind,
        "x64": jax.config.read("jax_enable_x64"),
        "git_commit": _git_commit(file.parent if file else Path()),
        "script": source.text(experiment),
        "code": source.essence(experiment),
    }


def require_same(stored: Header, asked: Header) -> None:
    """Refuse a stored run of another experiment, seed or settings, and show the difference."""
    there, here = (
        {"the experiment": run.experiment, "the seed": run.seed, **run.settings}
        for run in (stored, asked)
    )
    differences = [
        f"{key} is {_side(there, key)} there and {_side(here, key)} here"
        for key in settings.differing(there, here)
    ]
    if differences:
        raise InputError(
            f"{stored.path} holds another run: {'; '.join(differences)}. "
            "Choose another path (--out), or move that file away"
        )


def require_unedited(stored: Header, asked: Header) -> None:
    """Refuse a run that other code last wrote to, and show the difference."""
    there, here = (run.provenance[-1]["code"].splitlines() for run in (stored, asked))
    changes = [line for line in difflib.unified_diff(there, here, n=0) if line[:2] not in _MARKS]
    if changes:
        shown = [f"{line[0]} {line[1:].strip()}" for line in changes[:_MOST_SHOWN]]
        shown += [f"and {len(changes) - len(shown)} more lines"] * (len(changes) > len(shown))
        cure = (
            f"the experiment has been edited since {stored.path} was saved. To go on with that "
            "run anyway, pass --allow-edits (allow_edits=True). To start again, choose another "
            "path (--out) or move that file away. The edits:"
        )
        raise InputError("\n    ".join([cure, *shown]))


def _git_commit(folder: Path) -> str | None:
    """The commit checked out around `folder`, with `-dirty` if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=folder, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):  # no git, or no repository
        return None


def _side(values: dict[str, Any], key: str) -> str:
    return settings.show(values[key]) if key in values else "absent"
