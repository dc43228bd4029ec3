"""The shapes of molecules: bond lengths, angles, dihedrals and sizes."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit.checks import check_number
from bptt_fit.md import arguments, internal
from bptt_fit.md.neighborhood import geometry, safe_sqrt
from bptt_fit.md.terms.base import length
from bptt_fit.types import State

_POINTS_AT_ONCE = 16


def internal_coordinates(state: State, indices: arguments.Indices) -> jax.Array:
    """`[m]`: the lengths of pairs `[m, 2]`, the angles of triples, or the dihedrals of quadruples.

    They are those that `md.bonds`, `md.angles` and `md.dihedrals` give their functions.
    """
    listed = arguments.indices("indices", indices, "item", None)
    measures: dict[int, Any] = {2: length, 3: internal.angle, 4: internal.dihedral}
    if listed.shape[1] not in measures:
        raise ValueError(
            "indices must have 2 columns for bonds, 3 for angles or 4 for dihedrals; got "
            f"{listed.shape[1]}."
        )
    links = jnp.unstack(_links(state, listed, "item"), axis=1)
    return jnp.asarray(jax.vmap(measures[listed.shape[1]])(*links))


def distribution(state: State, indices: arguments.Indices, x: ArrayLike, width: float) -> jax.Array:
    """The probability density of the `internal_coordinates`, at the values `x` `[k]`.

    It is smoothed by a Gaussian whose standard deviation is `width`, and integrates to 1: what
    would spill past an end is reflected, or for dihedrals comes round. No Jacobian is divided out.
    """
    check_number("width", width, above=0)
    values = internal_coordinates(state, indices)
    grid, members = jnp.asarray(x, values.dtype), np.shape(indices)[1]
    if grid.ndim != 1:
        raise ValueError(f"x must be a vector of values; got shape {list(grid.shape)}.")
    if members > 2:
        arguments.in_radians("x", x)
    copies = {
        2: [values, -values],
        3: [values, -values, 2 * math.pi - values],
        4: [values + 2 * math.pi * turns for turns in (-1, 0, 1)],
    }[members]

    @jax.checkpoint
    def density(point: jax.Array) -> Any:
        return sum(jnp.exp(-0.5 * ((point - copy) / width) ** 2).mean() for copy in copies)

    found: jax.Array = lax.map(density, grid, batch_size=_POINTS_AT_ONCE)
    return found / (width * math.sqrt(2 * math.pi))


def radius_of_gyration(
    state: State, molecules: ArrayLike | None = None, *, weights: ArrayLike | None = None
) -> jax.Array:
    """The RMS distance of a molecule's particles from their centre.

    Args:
        state: one replica.
        molecules: the particles `[k]` of one, or `[m, k]` of several, which gives `[m]`. By default
            all are one. A chain, in which each particle is within a quarter of the box of the one
            before, may be wrapped. Any other molecule must be in one piece, as a state's are.
        weights: `[n]`, such as the masses. By default they are equal.
    """
    position, cell = geometry(state)
    n = len(position)
    listed: Any = np.arange(n) if molecules is None else molecules
    arguments.known("molecules", listed, "Build it with NumPy, outside of jit.")
    is_one = not np.iterable(listed) or np.ndim(next(iter(listed), 0)) == 0
    rows = arguments.indices("molecules", [listed] if is_one else listed, "molecule", None, n)
    if weights is not None and np.shape(weights) != (n,):
        raise ValueError(f"weights must have shape [{n}]; got {list(np.shape(weights))}.")
    links = _links(state, rows, "molecule")
    is_chain = jnp.all(jnp.sum(links * links, -1) < (cell.width / 4) ** 2, 1)
    links = jnp.where(is_chain[:, None, None], links, jnp.diff(position[rows], axis=1))
    place = jnp.cumsum(jnp.pad(links, ((0, 0), (1, 0), (0, 0))), 1)
    shares = jnp.asarray(jnp.ones(n) if weights is None else weights, place.dtype)[rows][..., None]
    shares /= shares.sum(1, keepdims=True)
    place -= jnp.sum(shares * place, 1, keepdims=True)
    radii = safe_sqrt(jnp.sum(shares * place * place, (1, 2)))
    return radii[0] if is_one else radii


def _links(state: State, listed: np.ndarray, noun: str) -> jax.Array:
    """`[m, k − 1, d]`."""
    position, cell = geometry(state)
    arguments.within(noun, listed, len(position))
    return jnp.asarray(cell.nearest(jnp.diff(position[listed], axis=1)))
