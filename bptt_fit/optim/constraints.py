"""What bounds and hooks allow, read from the projection alone."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from bptt_fit.types import Params

Map: TypeAlias = Callable[[Params], Params]

# Adding an update to the parameters can leave them a few roundings short of a bound.
_ROUNDINGS = 4


def clipped(project: Map, point: Params) -> Params:
    """Booleans: the entries of `point` that lie beyond a bound."""
    # A clip's derivative is exactly zero. A hook's is not, in so arbitrary a direction.
    arbitrary = lambda x: 2 + jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)
    _, response = jax.jvp(project, (point,), (jax.tree.map(arbitrary, point),))
    return jax.tree.map(lambda change: change == 0, response)


def pressed(project: Map, params: Params, grad: Params) -> Params:
    """Booleans: the entries at a bound that descent would cross."""

    def nudge(p: jax.Array, g: jax.Array) -> jax.Array:
        limits = jnp.finfo(p.dtype)
        reach = _ROUNDINGS * limits.eps * (jnp.abs(p) + limits.eps)
        return p - jnp.sign(g).astype(p.dtype) * reach

    return clipped(project, jax.tree.map(nudge, params, grad))


def tangent(project: Map, params: Params, free: Params) -> tuple[Map, Map]:
    """The projection onto the moves of `free` entries that no hook undoes, and its transpose."""
    _, through_hooks = jax.linearize(project, project(params))
    along = lambda move: only(free, through_hooks(only(free, move)))
    transpose = jax.linear_transpose(along, params)
    return along, lambda grad: transpose(grad)[0]


def only(mask: Params, tree: Params) -> Params:
    """`tree`, with zeros outside `mask`."""
    return jax.tree.map(lambda keep, x: jnp.where(keep, x, 0), mask, tree)
