"""Frames with reference forces. They stay outside JAX's programs, which ask for a few at a time."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from bptt_fit.cell import Periodic, each_frame
from bptt_fit.errors import InputError

_FIELDS = ("position", "force", "box", "orientation", "periodic")
_AT_ONCE = 2**22  # numbers


@dataclass(frozen=True, eq=False)
class ForceFrames:
    """`arrays` holds `position`, `force`, `box` and perhaps `orientation`, with a row a frame.

    Attributes:
        usable: the numbers of the frames that have forces.
        sums: `[usable, 2]`, the mean squares of their positions and forces.
    """

    arrays: dict[str, np.ndarray]
    periodic: Periodic
    usable: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, given: Any) -> Self:
        """From one set of frames, or from pieces, which are gathered in temporary files."""
        is_whole = isinstance(given, Mapping) or not isinstance(given, Iterable)
        arrays = _fields(given) if is_whole else _spooled(map(_fields, given))
        periodic = arrays.pop("periodic")[0].tolist()
        step = max(1, _AT_ONCE // arrays["position"][0].size)
        chunks = [slice(k, k + step) for k in range(0, len(arrays["position"]), step)]
        squares = lambda x: np.concatenate(
            [np.square(x[k], dtype=float).mean((1, 2)) for k in chunks]
        )
        sums = np.column_stack([squares(arrays[name]) for name in ("position", "force")])
        has_forces = np.concatenate([~np.isnan(arrays["force"][k]).all((1, 2)) for k in chunks])
        if not has_forces.any():
            raise InputError("None of the frames has forces. Save them with the positions.")
        if (spoilt := has_forces & ~np.isfinite(sums).all(1)).any():
            raise InputError(f"Frame {spoilt.argmax()} holds NaN or infinity. Leave it out.")
        return cls(arrays, periodic, np.flatnonzero(has_forces), sums[has_forces])

    def take(self, places: jax.Array) -> dict[str, jax.Array]:
        """The usable frames at these `places`, in the fit's precision."""
        dtype = jax.dtypes.canonicalize_dtype(float)

        def rows(places: Any) -> dict[str, np.ndarray]:
            numbers = self.usable[np.asarray(places)]
            return {name: np.asarray(x[numbers], dtype) for name, x in self.arrays.items()}

        like = lambda x: jax.ShapeDtypeStruct((*places.shape, *x.shape[1:]), dtype)
        found: dict[str, jax.Array] = jax.pure_callback(
            rows, jax.tree.map(like, self.arrays), places, vmap_method="expand_dims"
        )
        return found


def _fields(frames: Any) -> dict[str, np.ndarray]:
    given = frames if isinstance(frames, Mapping) else getattr(frames, "__dict__", {})
    arrays = {name: np.asarray(given[name]) for name in _FIELDS if given.get(name) is not None}
    if missing := [name for name in _FIELDS[:3] if name not in arrays]:
        raise InputError(
            f"These frames have no {missing[0]}. Pass what bf.read_frames returns for a file with "
            "forces, or a dict of position, force and box."
        )
    shape = arrays["position"].shape
    if len(shape) != 3 or 0 in shape or arrays["force"].shape != shape:
        raise InputError(
            f"position and force must both have the shape [frame, n, d]; got {list(shape)} and "
            f"{list(arrays['force'].shape)}."
        )
    box = each_frame(arrays["box"], shape[0], shape[2])
    periodic = np.broadcast_to(arrays.get("periodic", True), (shape[0], shape[2]))
    # A file gives an open axis no length, and none changes a force.
    return arrays | {"box": np.where(np.isposinf(box), 1, box), "periodic": periodic}


def _spooled(pieces: Iterator[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for piece in pieces:
            rows = {name: (x.dtype, x.shape[1:]) for name, x in piece.items()}
            if not files:
                files = {name: stack.enter_context(tempfile.TemporaryFile()) for name in piece}
                first = rows
            if rows != first:
                raise InputError(f"The pieces must be alike, but one has {first}, and one {rows}.")
            for name, array in piece.items():
                array.tofile(files[name])
        if not files:
            raise InputError("There are no frames. An iterator over pieces can be used only once.")
        # A map outlives its file, and the system frees the disk when the map goes.
        return {name: np.memmap(file, np.dtype(first[name]), "r") for name, file in files.items()}
