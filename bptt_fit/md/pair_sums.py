"""Observables that are sums over pairs, which the kernels find without a table of neighbours."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import kernels
from bptt_fit.cell import Cell
from bptt_fit.checks import check_count
from bptt_fit.kernels import Exclusions, Gives
from bptt_fit.md import arguments
from bptt_fit.md.neighborhood import (
    Neighborhood,
    bond_weight,
    bonded,
    fade_width,
    geometry,
    misses_images,
)
from bptt_fit.md.terms.base import length
from bptt_fit.trees import is_traced
from bptt_fit.types import State

Summand = Callable[[Any, jax.Array, jax.Array, jax.Array], Any]
"""`(numbers, dr, a_i, a_j) ->` what a pair adds."""


OfBond = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(weight, r, direction) -> [..., k]`."""


class PairSum(NamedTuple):
    """What to add up. It is compiled once, so `summand` must be the same object each time."""

    summand: Summand
    gives: Gives
    """A vector as an energy; bins; or as forces, a row for each of the two particles."""
    shape: tuple[int, ...]


NODES_A_WIDTH = 8
"""Of the grid under a smoothed histogram. Its error is then 1e-6 of a Gaussian's height."""

_BAND = 6  # widths on each side of a Gaussian's centre
_POINTS_AT_ONCE = 64


def pair_sum(
    state: State,
    what: PairSum,
    numbers: Any,
    reach: float,
    max_neighbors: int,
    *,
    attributes: Any = None,
    excluded: Exclusions | None = None,
) -> jax.Array:
    """Over each pair within `reach`, once."""
    check_count("max_neighbors", max_neighbors, 1, arguments.MAX_PARTICLES)
    position, cell = geometry(state)
    arguments.fits_box("The observable's range", reach, cell.box, cell.periodic)
    attributes = np.zeros((len(position), 0)) if attributes is None else attributes
    pairs = kernels.Pairs(excluded, float(reach), max_neighbors)
    backend = "auto" if kernels.can_compile() else "xla"
    total, overflowed = _sum(what, backend, numbers, position, cell, attributes, pairs)
    if not is_traced(overflowed) and overflowed:
        raise ValueError(
            f"The particles have more neighbours in range than there is room for, which is "
            f"{max_neighbors} each. Raise max_neighbors."
        )
    return jnp.asarray(total)


@partial(jax.jit, static_argnums=(0, 1))
def _sum(
    what: PairSum,
    backend: kernels.Backend,
    numbers: Any,
    position: jax.Array,
    cell: Cell,
    attributes: jax.Array,
    pairs: kernels.Pairs,
) -> tuple[jax.Array, jax.Array]:
    dimension, dtype = cell.dimension, jnp.promote_types(position.dtype, jnp.float32)
    numbers, position, cell, attributes = jax.tree.map(
        lambda x: jnp.asarray(x, dtype), (numbers, position, cell, attributes)
    )

    by_particle = what.gives is Gives.FORCES
    # A force has a column for each coordinate, so the rows are made as wide as the sums.
    width = max(dimension, what.shape[1]) if by_particle else dimension

    def of_pair(stage: Any, links: Any, rows: Any, densities: Any, number: Any) -> Any:
        found = what.summand(numbers, links[0], *(row[width:] for row in rows))
        return [jnp.pad(row, (0, width - len(row))) for row in found] if by_particle else found

    link, row, none = (
        jax.ShapeDtypeStruct((size,), dtype) for size in (dimension, width + attributes.shape[1], 0)
    )
    function = kernels.Traced.of(of_pair, np.int32(0), [link], [row] * 2, [none] * 2, dtype.type(0))
    plan = kernels.Plan(
        groups=(pairs,),
        passes=(kernels.Pass(function, 0, what.gives),),
        whole=(),
        coordinates=jnp.pad(position, [(0, 0), (0, width - dimension)]),
        attributes=attributes,
        cell=cell,
        stage=jnp.zeros((), jnp.int32),
        weights=jnp.ones(() if by_particle else what.shape, dtype),
        densities=0,
        attribute_ranges=(None,) * attributes.shape[1],
        backend=backend,
    )
    total, overflowed = (kernels.forces if by_particle else kernels.energy)(plan)
    total = total[..., : what.shape[-1]]
    sound = jnp.where(misses_images(pairs.cutoff, cell), jnp.nan, 1).astype(dtype)
    return total * sound, overflowed


def over_bonds(
    state: State, of_bond: OfBond, cutoff: Any, width: Any, max_neighbors: int
) -> jax.Array:
    """`[n, k]`: `of_bond`, summed over each particle's bonds. They fade as in `coordination`."""
    width = fade_width(cutoff, width)
    if is_traced(cutoff, width):  # a kernel must know its range
        return over_slots(*bonded(state, cutoff, width, max_neighbors), of_bond)
    n, dimension = geometry(state)[0].shape
    size = len(jax.eval_shape(of_bond, 0.0, 0.0, np.zeros(dimension, np.float32)))
    what = PairSum(_from_both_ends(of_bond), Gives.FORCES, (n, size))
    return pair_sum(state, what, (cutoff, width), cutoff + width, max_neighbors)


def over_slots(near: Neighborhood, weight: jax.Array, of_bond: OfBond) -> jax.Array:
    """The same from a table of neighbours, for bonds of these weights."""
    direction = near.dr / jnp.where(near.r > 0, near.r, 1)[..., None]
    return near.sound * of_bond(weight, near.r, direction).sum(1)


@cache
def _from_both_ends(of_bond: OfBond) -> Summand:
    def summand(fade: Any, dr: jax.Array, *_: Any) -> Any:
        r = length(dr)
        weight, direction = bond_weight(r, *fade), dr / jnp.where(dr.any(), r, 1)
        return [of_bond(weight, r, sign * direction) for sign in (1, -1)]

    return summand


def on_grid(r: jax.Array, width: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    """A summand that spreads `weight` over the four nodes around `r`, by the cubic B-spline."""
    x = r * (NODES_A_WIDTH / width)
    t = x - jnp.floor(x)
    u = 1 - t
    shares = jnp.stack([u**3, 4 + t * t * (3 * t - 6), 4 + u * u * (3 * u - 6), t**3])
    return jnp.floor(x), weight / 6 * shares


def grid_shape(reach: float, width: float) -> tuple[int, int]:
    return int(reach * NODES_A_WIDTH / width) + 2, 4


def smoothed(bins: jax.Array, r: np.ndarray, width: float) -> jax.Array:
    """Σ weight × a normal density of that `width`, at each of `r`, from the bins of `on_grid`."""
    nodes = sum(jnp.pad(column, (k, 3 - k)) for k, column in enumerate(bins.T))
    places = (np.arange(len(bins) + 3) - 1) / NODES_A_WIDTH  # in widths
    variance = 1 - 1 / (3 * NODES_A_WIDTH**2)  # the B-spline has supplied the rest

    def at(centres: np.ndarray) -> jax.Array:
        first, end = np.searchsorted(places, [centres.min() - _BAND, centres.max() + _BAND])
        offsets = places[first:end, None] - centres
        heights = np.exp(-0.5 * offsets**2 / variance) / (width * math.sqrt(math.tau * variance))
        return jnp.matmul(
            jnp.asarray(nodes)[first:end], heights.astype(bins.dtype), precision="highest"
        )

    batches = np.array_split(np.asarray(r, float) / width, math.ceil(len(r) / _POINTS_AT_ONCE))
    return jnp.concatenate([at(centres) for centres in batches])
