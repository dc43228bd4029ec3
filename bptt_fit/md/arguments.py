"""Checks on the arguments that describe a system of particles."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.cell import Cell, Periodic, periodic_axes
from bptt_fit.checks import check_count
from bptt_fit.trees import is_traced
from bptt_fit.types import PyTree

MAX_PARTICLES = 4_000_000
MAX_ITEMS = 16_000_000
MAX_MEMBERS = 32
MAX_COLUMNS = 64

Indices: TypeAlias = ArrayLike | Sequence[Sequence[int]]

# Integers travel through the kernel as reals.
_LARGEST_INTEGER = 2**24


def known(name: str, value: Any, cure: str) -> None:
    """Refuse a value that sizes the program, but is known only when it runs."""
    if is_traced(*jax.tree.leaves(value)):
        raise ValueError(f"{name} must be a constant, but JAX is tracing it. {cure}")


def cell(box: Any, periodic: Periodic, dtype: Any = float) -> Cell:
    """`box=` and `periodic=` in JAX, checked as far as they are known."""
    if not is_traced(*jax.tree.leaves(box)):
        Cell.checked(box, periodic)
    numbers = jnp.asarray(box, dtype)
    return Cell(numbers, periodic_axes(numbers, periodic))


def all_periodic(asker: str, cell: Cell) -> None:
    if not all(cell.periodic):
        raise ValueError(
            f"{asker} needs every axis to be periodic, but axis {cell.periodic.index(False)} is "
            "open. Make it periodic, or do without."
        )


def fits_box(name: str, reach: Any, box: Any, periodic: Periodic) -> None:
    if is_traced(reach, *jax.tree.leaves(box)):
        return
    # In NumPy: under `jit`, arithmetic on even a constant JAX array is traced.
    known = Cell.checked(box, periodic)
    if known.misses_images(float(reach)):
        what = "least width between opposite faces" if known.is_slanted else "shortest side"
        raise ValueError(
            f"{name}, {float(reach):g}, is more than half of the box's {what}, "
            f"{known.width:g}, so pairs would be missed. Shorten it or enlarge the box."
        )


def table(name: str, data: PyTree) -> PyTree:
    """`data` as a tree of arrays with one row an item. A list or a tuple of numbers is one."""

    def checked(leaf: Any) -> Any:
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if array.ndim == 0 or array.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} must hold arrays of numbers with one row an item; got {leaf!r}. "
                "Number the species 0, 1, 2, ..."
            )
        whole = array.dtype.kind in "iu" and not is_traced(array)
        if whole and np.abs(array).max(initial=0) > _LARGEST_INTEGER:
            raise ValueError(f"The integers in {name} must be at most {_LARGEST_INTEGER:,}.")
        return array

    def is_column(node: Any) -> bool:
        numbers = isinstance(node, tuple) and all(np.isscalar(x) for x in node)
        return numbers or isinstance(node, list)

    return jax.tree.map(checked, data, is_leaf=is_column)


def rows(name: str, data: PyTree, expected: int, items: str) -> None:
    for leaf in jax.tree.leaves(data):
        if len(leaf) != expected:
            raise ValueError(f"{name} has {len(leaf)} rows, but there are {expected} {items}.")


def indices(
    name: str, given: Indices, noun: str, members: int | None, most_members: int = MAX_MEMBERS
) -> np.ndarray:
    """A list `[m, members]` of different particles. `noun` is what one row is called."""
    known(name, given, "Build it with NumPy, outside of jit.")
    try:
        listed = np.asarray(given)
    except ValueError:
        raise ValueError(f"The rows of {name} must all be of one length.") from None
    if listed.ndim != 2 or members not in (None, listed.shape[1]) or listed.dtype.kind not in "iu":
        example = [tuple(range(k, k + (members or 2))) for k in (0, 1)]
        raise ValueError(
            f"{name} must be integers of shape [{noun}s, {members or 'k'}], such as {example}; got "
            f"{listed.dtype} of shape {list(listed.shape)}."
        )
    if not len(listed):
        raise ValueError(f"{name} is empty: there is no {noun}. Leave this term out.")
    check_count(f"The number of {noun}s", len(listed), 1, MAX_ITEMS)
    check_count(f"The number of particles in each {noun}", listed.shape[1], 1, most_members)
    ordered = np.sort(listed, axis=1)
    if (wrong := (ordered[:, 0] < 0) | (ordered[:, 1:] == ordered[:, :-1]).any(1)).any():
        raise ValueError(
            f"{noun.capitalize()} {wrong.argmax()} is {listed[wrong.argmax()].tolist()}. Each "
            f"{noun} joins different particles, numbered from 0."
        )
    return listed


def exclusions(given: Indices | None) -> np.ndarray | None:
    """`exclude=`, or None if it leaves nothing out."""
    is_empty = isinstance(given, Sequence | np.ndarray | jax.Array) and len(given) == 0
    return None if given is None or is_empty else indices("exclude", given, "exclusion", 2)


def in_radians(name: str, angles: Any) -> None:
    if not is_traced(*jax.tree.leaves(angles)) and np.abs(angles).max(initial=0) > 2.001 * np.pi:
        raise ValueError(f"{name} must be in radians, but reaches {np.abs(angles).max():g}.")


def within(noun: str, listed: np.ndarray, n: int) -> None:
    """Refuse a list that names a particle beyond the last."""
    if (wrong := (listed >= n).any(1)).any():
        row = listed[wrong.argmax()]
        raise ValueError(
            f"{noun.capitalize()} {wrong.argmax()}, {row.tolist()}, names particle {row.max()}, "
            f"but they are numbered 0 to {n - 1}."
        )
