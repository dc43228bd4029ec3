"""Observables that are sums over pairs, which the kernels find without a table of neighbours."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import kernels
from bptt_fit.cell import Cell
from bptt_fit.checks import check_count
from bptt_fit.kernels import Exclusions, Gives
from bptt_fit.md import arguments
from bptt_fit.md.neighborhood import geometry
from bptt_fit.md.terms.base import length
from bptt_fit.trees import is_traced
from bptt_fit.types import State

Summand = Callable[[Any, jax.Array, jax.Array, jax.Array], Any]
"""`(numbers, r, a_i, a_j) ->` a vector to add up, or a bin and four numbers to add to it."""

NODES_A_WIDTH = 8
"""Of the grid under a smoothed histogram. Its error is then 1e-6 of a Gaussian's height."""

_BAND = 6  # widths on each side of a Gaussian's centre
_POINTS_AT_ONCE = 64


def pair_sum(
    state: State,
    summand: Summand,
    numbers: Any,
    reach: float,
    shape: tuple[int, ...],
    max_neighbors: int,
    *,
    attributes: Any = None,
    excluded: Exclusions | None = None,
) -> jax.Array:
    """Over each pair within `reach` once: a vector, or for a `shape` of `[bins, 4]`, the bins.

    `summand` must be the same object in each call, which is then compiled once.
    """
    check_count("max_neighbors", max_neighbors, 1, arguments.MAX_PARTICLES)
    position, cell = geometry(state)
    arguments.fits_box("The observable's range", reach, cell.box, cell.periodic)
    attributes = np.zeros((len(position), 0)) if attributes is None else attributes
    pairs = kernels.Pairs(excluded, float(reach), max_neighbors)
    backend = "auto" if kernels.can_compile() else "xla"
    total, overflowed = _sum(summand, shape, backend, numbers, position, cell, attributes, pairs)
    if not is_traced(overflowed) and overflowed:
        raise ValueError(
            f"The particles have more neighbours in range than there is room for, which is "
            f"{max_neighbors} each. Raise max_neighbors."
        )
    return jnp.asarray(total)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _sum(
    summand: Summand,
    shape: tuple[int, ...],
    backend: kernels.Backend,
    numbers: Any,
    position: jax.Array,
    cell: Cell,
    attributes: jax.Array,
    pairs: kernels.Pairs,
) -> tuple[jax.Array, jax.Array]:
    dimension, dtype = cell.dimension, position.dtype
    numbers, attributes = jax.tree.map(lambda x: jnp.asarray(x, dtype), (numbers, attributes))

    def of_pair(stage: Any, links: Any, rows: Any, densities: Any, number: Any) -> Any:
        return summand(numbers, length(links[0]), *(row[dimension:] for row in rows))

    link, row = (jax.ShapeDtypeStruct((dimension + k,), dtype) for k in (0, attributes.shape[1]))
    nothing = [jax.ShapeDtypeStruct((0,), dtype)] * 2
    function = kernels.Traced.of(of_pair, np.int32(0), [link], [row] * 2, nothing, dtype.type(0))
    total, overflowed = kernels.energy(
        kernels.Plan(
            groups=(pairs,),
            passes=(kernels.Pass(function, 0, Gives.BINS if len(shape) == 2 else Gives.ENERGY),),
            whole=(),
            coordinates=position,
            attributes=attributes,
            cell=cell,
            stage=jnp.zeros((), jnp.int32),
            weights=jnp.ones(shape, dtype),
            densities=0,
            attribute_ranges=(None,) * attributes.shape[1],
            backend=backend,
        )
    )
    misses_images = 2 * pairs.cutoff > cell.width * (1 + 1e-6)
    return total * jnp.where(misses_images, jnp.nan, 1).astype(dtype), overflowed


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
