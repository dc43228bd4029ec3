"""How particles lie together: coordination, bond lengths and clusters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels.neighbors import largest_of_replicas
from bptt_fit.md.neighborhood import (
    bonded,
)
from bptt_fit.md.pair_sums import over_bonds
from bptt_fit.types import State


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
