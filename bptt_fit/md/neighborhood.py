"""Each particle's surroundings, for the observables: O(N), and safe to differentiate."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.cell import Cell, periodic_axes
from bptt_fit.checks import check_count, check_number
from bptt_fit.kernels.neighbors import NeighborTable, neighbor_table
from bptt_fit.md import arguments
from bptt_fit.trees import is_traced
from bptt_fit.types import State

WIDTH = 0.2
"""By default a bond fades between 1 − WIDTH and 1 + WIDTH cutoffs."""

_SHRINK = 0.7


class Neighborhood(NamedTuple):
    """Arrays `[n, slot]`. An empty slot holds the particle itself, put at the edge of the reach."""

    index: jax.Array  # type: ignore[assignment]
    present: jax.Array
    dr: jax.Array
    r: jax.Array
    sound: jax.Array
    """1, or NaN if neighbours were lost or a position is not finite: a factor for any result."""
    reach: jax.Array


def geometry(state: State) -> tuple[jax.Array, Cell]:
    """One replica's positions and cell. A state that does not say otherwise is periodic."""
    if not hasattr(state, "position"):
        raise TypeError(f"An observable takes a state with a position, not {type(state).__name__}.")
    if getattr(state, "box", None) is None:
        raise ValueError("This observable needs state.box. Give md.from_jax_md its box=.")
    position = jnp.asarray(state.position)
    position = position.astype(jnp.result_type(position, float))
    box = jnp.asarray(state.box, position.dtype)
    if position.ndim != 2 or box.shape not in (position.shape[1:], position.shape[1:] * 2):
        raise ValueError(
            "An observable takes one replica, with position [n, d] and box [d] or [d, d]; got "
            f"{list(position.shape)} and {list(box.shape)}. Use jax.vmap for several."
        )
    return position, Cell(box, periodic_axes(box, getattr(state, "periodic", True)))


def neighborhood(state: State, reach: Any, max_neighbors: int, tries: int = 1) -> Neighborhood:
    """The nearest images of the other particles within `reach`.

    While they do not fit and `tries` remain, the search is repeated with a shorter reach.
    """
    check_count("max_neighbors", max_neighbors, 1, arguments.MAX_PARTICLES)
    position, cell = geometry(state)
    capacity = max(1, min(max_neighbors, len(position) - 1))
    found, most = _search(position, cell, reach, capacity, tries)
    if not is_traced(most) and most > max_neighbors:
        raise ValueError(
            f"A particle has {most} neighbours in range, but there is room for {max_neighbors}. "
            "Raise max_neighbors."
        )
    result: Neighborhood = found
    return result


def periodic_neighborhood(state: State, reach: Any, max_neighbors: int) -> Neighborhood:
    """`neighborhood`, for a sum that is wrong unless it sees every image within `reach`."""
    _, cell = geometry(state)
    arguments.fits_box("The observable's range", reach, cell.box, cell.periodic)
    found = neighborhood(state, reach, max_neighbors)
    return found._replace(sound=jnp.where(cell.misses_images(reach), jnp.nan, found.sound))


def bonded(state: State, cutoff: Any, width: Any, max_neighbors: int) -> tuple[Neighborhood, Any]:
    """The neighbours and how far each counts as bonded."""
    width = fade_width(cutoff, width)
    near = periodic_neighborhood(state, cutoff + width, max_neighbors)
    return near, near.present * bond_weight(near.r, cutoff, width)


def fade_width(cutoff: Any, width: Any) -> Any:
    """`width`, or its default. Both are checked."""
    check_number("cutoff", cutoff, above=0)
    width = WIDTH * cutoff if width is None else width
    check_number("width", width, above=0)
    return width


def bond_weight(r: jax.Array, cutoff: Any, width: Any) -> jax.Array:
    """From 1 at `cutoff − width` to 0 at `cutoff + width`, with two continuous derivatives."""
    t = jnp.clip((cutoff + width - r) / (2 * width), 0, 1)
    return t**3 * (10 + t * (6 * t - 15))


def safe_sqrt(x: jax.Array) -> jax.Array:
    """√x, with a slope of zero at zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


@partial(jax.jit, static_argnums=(3, 4))
def _search(position: jax.Array, cell: Cell, reach: Any, capacity: int, tries: int) -> Any:
    def attempt(carry: Any) -> Any:
        tried, scale, _ = carry
        scale *= jnp.where(tried > 0, _SHRINK, 1)
        return tried + 1, scale, neighbor_table(position, cell, scale * reach, capacity)

    def crowded(carry: Any) -> jax.Array:
        tried, _, table = carry
        return jnp.asarray((tried < tries) & (table.counts.max() > capacity))

    n = len(position)
    full = NeighborTable(jnp.zeros((n, capacity), jnp.int32), jnp.full(n, capacity + 1, jnp.int32))
    start = 0, jnp.ones((), position.dtype), full
    _, scale, (index, counts) = lax.while_loop(crowded, attempt, start)
    reach = scale * reach
    present = jnp.arange(capacity) < counts[:, None]
    dr = cell.nearest(position[index] - position[:, None])
    dr = jnp.where(present[..., None], dr, reach * jnp.eye(cell.dimension, dtype=dr.dtype)[0])
    lost = (counts.max() > capacity) | ~jnp.isfinite(position).all()
    sound = jnp.where(lost, jnp.nan, 1).astype(dr.dtype)
    r = safe_sqrt(jnp.sum(dr * dr, -1))
    return Neighborhood(index, present, dr, r, sound, reach), counts.max()
