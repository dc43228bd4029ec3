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
    _, response = jax.jvp(project, (point,), (jax.tree.map(_arbitrary, point),))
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
    # On its bound, a clip's slope is 1/2, though a free entry moves off it in full.
    probe = jax.tree.map(_arbitrary, params)
    halved = jax.tree.map(lambda out, x: 2 * out == x, through_hooks(probe), probe)
    mend = lambda move: jax.tree.map(lambda half, x: jnp.where(half, 2 * x, x), halved, move)
    along = lambda move: only(free, mend(through_hooks(only(free, move))))
    transpose = jax.linear_transpose(along, params)
    return along, lambda grad: transpose(grad)[0]


def only(mask: Params, tree: Params) -> Params:
    """`tree`, with zeros outside `mask`."""
    return jax.tree.map(lambda keep, x: jnp.where(keep, x, 0), mask, tree)


def _arbitrary(like: jax.Array) -> jax.Array:
    return 2 + jnp.cos(jnp.arange(like.size, dtype=like.dtype)).reshape(like.shape)
