"""What made a run, and whether a stored run is the one being asked for."""

import hashlib
import platform
import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jax

import bptt_fit
from bptt_fit.errors import InputError
from bptt_fit.runs import scripts, settings
from bptt_fit.store import Run

_PACKAGES = ("jax", "jaxlib", "jax-md", "optax", "numpy", "h5py")


def name(experiment: Callable[..., Any]) -> str:
    """The script's stem, and the function's name unless that is `experiment`."""
    file, function = scripts.origin(experiment)
    if file is None:
        return function
    return file.stem if function == "experiment" else f"{file.stem}.{function}"


def describe(experiment: Callable[..., Any]) -> dict[str, Any]:
    """This process, as an entry of `Run.provenance`."""
    file, _ = scripts.origin(experiment)
    script = file.read_bytes() if file and file.is_file() else None
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {
            "bptt_fit": bptt_fit.__version__,
            "python": platform.python_version(),
            **{package: version(package) for package in _PACKAGES},
        },
        "device": jax.devices()[0].device_kind,
        "x64": jax.config.read("jax_enable_x64"),
        "script_sha256": hashlib.sha256(script).hexdigest() if script else None,
    }


def require_same(stored: Run, asked: Run) -> None:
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


def warn_if_edited(stored: Run, asked: Run) -> None:
    """Say so if the script is not the one that last wrote to `stored`."""
    if stored.provenance[-1]["script_sha256"] != asked.provenance[-1]["script_sha256"]:
        warnings.warn(
            f"the script has changed since {stored.path} was saved, and the stored iterations "
            "are kept. To start again, choose another path (--out) or move that file away",
            stacklevel=3,
        )


def _side(values: dict[str, Any], key: str) -> str:
    return settings.show(values[key]) if key in values else "absent"
