"""Keep small steps from being lost in the rounding of large coordinates and times.

Positions are never wrapped, so in float32 a far one has few digits left for a step. A run
therefore starts from the image next to the origin, and its result is put back afterwards. What
that addition rounds away is carried to the next run, as in Kahan's summation.
"""

import jax
import jax.numpy as jnp

from bptt_fit.cell import Cell


def whole_periods(value: jax.Array, period: jax.Array | float) -> jax.Array:
    """The whole periods in `value`; zero within one period of the origin."""
    # Not a product, which XLA may fuse into one sum unrounded and into another rounded.
    value = jax.lax.stop_gradient(value)
    return value - jnp.fmod(value, period)


def whole_cells(position: jax.Array, cell: Cell) -> jax.Array:
    """`whole_periods`, along each periodic axis of a cell."""
    if not cell.is_slanted:
        return jnp.asarray(cell.where_periodic(whole_periods(position, cell.box)))
    return jnp.asarray(jax.lax.optimization_barrier(cell.cartesian(cell.cells_away(position))))


def with_error(value: jax.Array, error: jax.Array | None) -> jax.Array:
    """`value`, plus what was carried for it."""
    return value if error is None else value + error


def add(
    large: jax.Array, small: jax.Array, carried: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """The sum, and what it rounds away, unless nothing was `carried` before either."""
    total = large + small
    return total, None if carried is None else jax.lax.stop_gradient(small - (total - large))
