"""Observables that are sums over pairs, which the kernels find without a table of neighbours."""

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
            "The particles have more neighbours in range than there is room for. Raise "
            f"max_neighbors above their mean number; it is {max_neighbors}."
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
    sound = jnp.where(cell.misses_images(pairs.cutoff), jnp.nan, 1).astype(dtype)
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
