"""The radial distribution function. The kernel bins the pairs, and the bins are smoothed."""

from __future__ import annotations

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit import analysis
from bptt_fit.checks import check_number
from bptt_fit.kernels import Exclusions, Gives
from bptt_fit.md import arguments
from bptt_fit.md.neighborhood import (
    Neighborhood,
    geometry,
    periodic_neighborhood,
)
from bptt_fit.md.pair_sums import PairSum, pair_sum
from bptt_fit.md.terms.base import length
from bptt_fit.trees import is_traced
from bptt_fit.types import State

_TAIL = 5  # widths, where the Gaussian is below 4e-6
_MOST_WIDTHS = 10_000
_PARTICLES_AT_ONCE = 128
_TRACED = (
    "md.radial_distribution got distances that JAX is tracing, so it runs about 40 times slower, "
    "and gives NaN past max_neighbors. Make them with NumPy, or outside the loss."
)

_NODES_A_WIDTH = 8
"""Of the grid under a smoothed histogram. Its error is then 1e-6 of a Gaussian's height."""

_BAND = 6  # widths on each side of a Gaussian's centre
_POINTS_AT_ONCE = 64


def radial_distribution(
    state: State,
    r: ArrayLike,
    width: float | None = None,
    *,
    between: tuple[ArrayLike, ArrayLike] | None = None,
    exclude: arguments.Indices | None = None,
    max_neighbors: int = 256,
) -> jax.Array:
    """g at the distances `r` `[k]`, smoothed by a Gaussian whose standard deviation is `width`.

    Pairs are normalised by N²/2V; LAMMPS's g(r) of one type with itself is N/(N − 1) times that.
    The largest `r` plus five widths must fit in half of the box.

    Args:
        state: one replica.
        r: the distances. Make them with NumPy: under `jit`, a traced array is far slower.
        width: of the smoothing. The default blurs as much as a histogram whose bins are centred
            on `r`, so that it can be compared with one. A wider one gives a backpropagated
            gradient less noise, but biases a fit to a curve that was not smoothed alike.
        between: two sets of particles, as masks `[n]` or as indices, such as `(species == 0,
            species == 1)`. Only pairs from one to the other count, normalised by their sizes.
        exclude: pairs `[m, 2]` that do not count. They leave the normalisation as it is.
        max_neighbors: how many in range of each particle to make room for, if XLA runs it.
    """
    if width is None:
        arguments.known("r", r, "Make it with NumPy, or give a width.")
        width = analysis.histogram_width(np.asarray(r))
    check_number("width", width, above=0)
    distances: Any = r if is_traced(r) else np.asarray(r)
    if distances.ndim != 1:
        raise ValueError(f"r must be a vector of distances; got shape {list(distances.shape)}.")
    if is_traced(r):
        warnings.warn(_TRACED, stacklevel=2)
    position, cell = geometry(state)
    n = len(position)
    sets, pairs = None, float(n) * n
    if between is not None:
        sets = np.transpose(analysis.selections(between, n))
        pairs = float(sets.sum(0, float).prod())
    if (listed := arguments.exclusions(exclude)) is not None:
        arguments.within("exclusion", listed, n)
    excluded = None if listed is None else Exclusions.of(listed, n)
    reach = distances.max() + _TAIL * width
    if is_traced(reach) or reach > _MOST_WIDTHS * width:  # no grid can be laid out
        near = periodic_neighborhood(state, reach, max_neighbors)
        return _gaussian_sums(near, distances, width, sets, excluded) * (cell.volume / pairs)
    counts = PairSum(_in_shell, Gives.BINS, _grid_shape(reach, width))
    bins = pair_sum(state, counts, width, reach, max_neighbors, attributes=sets, excluded=excluded)
    return _smoothed(bins, distances, float(width)) * (cell.volume / pairs)


def _shell(r: jax.Array, width: Any, dimension: int) -> jax.Array:
    return 2 * (dimension - 1) * math.pi * jnp.maximum(r, width) ** (dimension - 1)


def _in_shell(width: Any, dr: jax.Array, sets_i: Any, sets_j: Any) -> Any:
    r, orders = length(dr), sets_i @ sets_j[::-1] if len(sets_i) else 2
    return _on_grid(r, width, orders / _shell(r, width, len(dr)))


def _gaussian_sums(
    near: Neighborhood, r: Any, width: Any, sets: np.ndarray | None, excluded: Exclusions | None
) -> jax.Array:
    """Each pair's Gaussian at each of `r`, which is a hundred times slower than a grid."""
    n, _, dimension = near.dr.shape
    counted = near.present
    if sets is not None:
        counted &= sets[:, :1] & jnp.asarray(sets[:, 1])[near.index]
    if excluded is not None:
        own = jnp.broadcast_to(jnp.arange(n)[:, None], near.index.shape)
        counted &= ~excluded.contains(own, near.index)
    grid = jnp.asarray(r, near.r.dtype)[:, None]

    @jax.checkpoint
    def around(neighbors: tuple[jax.Array, jax.Array]) -> jax.Array:
        separation, weight = neighbors
        return jnp.sum(weight * jnp.exp(-0.5 * ((grid - separation) / width) ** 2), 1)

    weights = counted / _shell(near.r, width, dimension)
    counts = lax.map(around, (near.r, weights), batch_size=min(n, _PARTICLES_AT_ONCE))
    return near.sound * counts.sum(0) / (width * math.sqrt(2 * math.pi))


def _on_grid(r: jax.Array, width: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
    """A summand that spreads `weight` over the four nodes around `r`, by the cubic B-spline."""
    x = r * (_NODES_A_WIDTH / width)
    t = x - jnp.floor(x)
    u = 1 - t
    shares = jnp.stack([u**3, 4 + t * t * (3 * t - 6), 4 + u * u * (3 * u - 6), t**3])
    return jnp.floor(x), weight / 6 * shares


def _grid_shape(reach: float, width: float) -> tuple[int, int]:
    return int(reach * _NODES_A_WIDTH / width) + 2, 4


def _smoothed(bins: jax.Array, r: np.ndarray, width: float) -> jax.Array:
    """Σ weight × a normal density of that `width`, at each of `r`, from the bins of `_on_grid`."""
    nodes = sum(jnp.pad(column, (k, 3 - k)) for k, column in enumerate(bins.T))
    places = (np.arange(len(bins) + 3) - 1) / _NODES_A_WIDTH  # in widths
    variance = 1 - 1 / (3 * _NODES_A_WIDTH**2)  # the B-spline has supplied the rest

    def at(centres: np.ndarray) -> jax.Array:
        first, end = np.searchsorted(places, [centres.min() - _BAND, centres.max() + _BAND])
        offsets = places[first:end, None] - centres
        heights = np.exp(-0.5 * offsets**2 / variance) / (width * math.sqrt(math.tau * variance))
        return jnp.matmul(
            jnp.asarray(nodes)[first:end], heights.astype(bins.dtype), precision="highest"
        )

    batches = np.array_split(np.asarray(r, float) / width, math.ceil(len(r) / _POINTS_AT_ONCE))
    return jnp.concatenate([at(centres) for centres in batches])
