"""Saving pictures, such as the one beside a run."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from bptt_fit.errors import InputError
from bptt_fit.store.files import publish
from bptt_fit.store.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Where each format has room for a picture to say what it is of.
_MARK_FIELDS = {"png": "Comment", "pdf": "Subject", "svg": "Description"}


def picture_path(run: Run) -> Path:
    """`<stem>.png`, beside the run."""
    return run.path.with_suffix(".png")


def save_picture(path: Path, subject: str, draw: Callable[[], "Figure"]) -> bool:
    """Draw and save a picture, unless a file that is not one of `subject` is in the way."""
    mark = f"bptt_fit picture of {subject}"
    if os.path.lexists(path) and not (path.is_file() and mark.encode() in path.read_bytes()):
        warnings.warn(
            f"{path} is not a picture of this {subject.split()[0]}, and is left as it is. "
            "To get the picture, move that file away and run again",
            stacklevel=3,
        )
        return False
    if (kind := path.suffix.lower()[1:]) not in _MARK_FIELDS:
        raise InputError(f"{path} must end in .png, .pdf or .svg, which gives its format")
    figure, image = draw(), io.BytesIO()
    figure.savefig(image, format=kind, metadata={_MARK_FIELDS[kind]: mark})
    if figure.canvas.manager is not None:  # pyplot made it, and keeps it until it is closed
        import matplotlib.pyplot as plt

        plt.close(figure)
    publish(path, image.getvalue())
    return True
