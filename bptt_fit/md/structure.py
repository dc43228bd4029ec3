"""How particles lie together: g(r), coordination, bond lengths and clusters."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit import analysis
from bptt_fit.checks import check_number
from bptt_fit.kernels import Exclusions, Gives
from bptt_fit.kernels.neighbors import largest_of_replicas
from bptt_fit.md import arguments, pair_sums
from bptt_fit.md.neighborhood import (
    Neighborhood,
    bonded,
    geometry,
    periodic_neighborhood,
)
from bptt_fit.md.pair_sums import PairSum, over_bonds, pair_sum
from bptt_fit.md.terms.base import length
from bptt_fit.trees import is_traced
from bptt_fit.types import State

_TAIL = 5  # widths, where the Gaussian is below 4e-6
_MOST_WIDTHS = 10_000
_PARTICLES_AT_ONCE = 128


class Neighbors(NamedTuple):
    """Each particle's neighbours, in slots. An empty slot has a weight of zero."""

    index: jax.Array  # type: ignore[assignment]
    vector: jax.Array
    distance: jax.Array
    weight: jax.Array


def neighbors(
    state: State, cutoff: float, *, width: float | None = None, max_neighbors: int = 96
) -> Neighbors:
    """The bonds of each particle, from which to build an observable of your own.

    Returns:
        `index` `[n, slot]` of the neighbour; the `vector` `[n, slot, d]` to its nearest image; that
        vector's length, `distance`; and the bond's `weight`, which fades as in `coordination`.
        An empty slot is finite and has a weight of zero, so multiply each term by the weight.
    """
    near, weight = bonded(state, cutoff, width, max_neighbors)
    return Neighbors(near.index, near.dr, near.r, near.sound * weight)


def radial_distribution(
    state: State,
    r: ArrayLike,
    width: float,
    *,
    between: tuple[ArrayLike, ArrayLike] | None = None,
    exclude: arguments.Indices | None = None,
    max_neighbors: int = 256,
) -> jax.Array:
    """g at the distances `r` `[k]`, smoothed by a Gaussian whose standard deviation is `width`.

    Pairs are normalised by N²/2V. The largest `r` plus five widths must fit in half of the box.

    Args:
        state: one replica.
        r: the distances.
        width: of the smoothing.
        between: two sets of particles, as masks `[n]` or as indices, such as `(species == 0,
            species == 1)`. Only pairs from one to the other count, normalised by their sizes.
        exclude: pairs `[m, 2]` that do not count. They leave the normalisation as it is.
        max_neighbors: how many in range of each particle to make room for, if XLA runs it.
    """
    check_number("width", width, above=0)
    distances: Any = r if is_traced(r) else np.asarray(r)
    if distances.ndim != 1:
        raise ValueError(f"r must be a vector of distances; got shape {list(distances.shape)}.")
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
    counts = PairSum(_in_shell, Gives.BINS, pair_sums.grid_shape(reach, width))
    bins = pair_sum(state, counts, width, reach, max_neighbors, attributes=sets, excluded=excluded)
    return pair_sums.smoothed(bins, distances, float(width)) * (cell.volume / pairs)


def _shell(r: jax.Array, width: Any, dimension: int) -> jax.Array:
    return 2 * (dimension - 1) * math.pi * jnp.maximum(r, width) ** (dimension - 1)


def _in_shell(width: Any, dr: jax.Array, sets_i: Any, sets_j: Any) -> Any:
    r, orders = length(dr), sets_i @ sets_j[::-1] if len(sets_i) else 2
    return pair_sums.on_grid(r, width, orders / _shell(r, width, len(dr)))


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


def coordination(
    state: State,
    cutoff: float,
    *,
    width: float | None = None,
    per_particle: bool = False,
    max_neighbors: int = 96,
) -> jax.Array:
    """The mean number of neighbours within `cutoff`, or with `per_particle` each one's, `[n]`.

    A neighbour counts in full up to `cutoff − width`, half at `cutoff`, and not at all from
    `cutoff + width`. By default the width is a fifth of the cutoff.
    """
    counts = _bond_sums(state, cutoff, width, max_neighbors)[:, 0]
    return counts if per_particle else counts.mean()


def bond_length(
    state: State, cutoff: float, *, width: float | None = None, max_neighbors: int = 96
) -> jax.Array:
    """The mean distance between bonded particles, or zero if there are none.

    Bonds are as in `coordination`, and count as constants: a fit must stretch them, and cannot
    gain by breaking some.
    """
    count, total = _bond_sums(state, cutoff, width, max_neighbors).sum(0)
    return total / lax.stop_gradient(jnp.where(count == 0, 1, count))


def _bond_sums(state: State, cutoff: Any, width: Any, max_neighbors: int) -> jax.Array:
    """`[n, 2]`: the number of each particle's bonds, and their total length."""
    return over_bonds(state, _counted_and_measured, cutoff, width, max_neighbors)


def _counted_and_measured(weight: jax.Array, r: jax.Array, direction: jax.Array) -> jax.Array:
    return jnp.stack([weight, lax.stop_gradient(weight) * r], -1)


def cluster_size(
    state: State, cutoff: float, *, width: float | None = None, max_neighbors: int = 96
) -> jax.Array:
    """The size of the cluster that a particle is in, averaged over the particles: Σ s² / N.

    Bonds fade as in `coordination`, and two particles count as joined by the weakest bond of the
    strongest path between them. So it is continuous, and exact where no bond is partly formed.
    """
    near, weight = bonded(state, cutoff, width, max_neighbors)
    n = len(weight)
    own = jnp.broadcast_to(jnp.arange(n, dtype=near.index.dtype)[:, None], weight.shape)
    weight = jnp.where(own < near.index, weight, 0).ravel()
    joined = _pairs_joined(n, own.ravel(), near.index.ravel(), lax.stop_gradient(weight))
    return near.sound * (1 + 2 * jnp.sum(joined * weight) / n)


def _pairs_joined(n: int, first: jax.Array, second: jax.Array, weight: jax.Array) -> jax.Array:
    """Kruskal's algorithm: how many pairs each bond connects, when the strongest come first."""
    order = jnp.argsort(-weight)

    def add_bond(rank: jax.Array, forest: Any) -> Any:
        parent, size, joined = forest
        bond = order[rank]
        a, b = (
            lax.while_loop(lambda k: parent[k] != k, lambda k: parent[k], ends[bond])
            for ends in (first, second)
        )
        gained = jnp.where(a == b, 0, size[a] * size[b])
        small, large = jnp.where(size[a] < size[b], jnp.stack([a, b]), jnp.stack([b, a]))
        size = size.at[large].add(jnp.where(a == b, 0, size[small]))
        return parent.at[small].set(large), size, joined.at[bond].set(gained)

    forest = jnp.arange(n, dtype=first.dtype), jnp.ones(n, weight.dtype), jnp.zeros_like(weight)
    joined: jax.Array = lax.fori_loop(
        0, largest_of_replicas(jnp.sum(weight > 0)), add_bond, forest
    )[2]
    return joined
