"""Measures of how far a mean gradient can be trusted."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from bptt_fit import trees
from bptt_fit.pipeline.averaging import Mean
from bptt_fit.types import Params

# Of the parameters' norm: far above their rounding, and short enough for a hook to be linear.
_PROBE = 1e-3


class Freedom(NamedTuple):
    """The ways in which the parameters can move.

    Attributes:
        free: booleans like the parameters; false where frozen, or pressed against a bound.
        rescale: the hooks, or `None` without any.
    """

    params: Params
    free: Params
    rescale: Callable[[Params], Params] | None

    def part_of(self, mean: Mean) -> Mean:
        """`mean`, less what bounds and hooks would undo. That need not vanish at the optimum."""
        grad, error = (
            jax.tree.map(lambda x, free: jnp.where(free, x, 0), tree, self.free) for tree in mean
        )
        if self.rescale is None:
            return Mean(grad, error)
        # By a difference, since a hook need not be differentiable.
        start = self.rescale(jax.tree.map(trees.widen, self.params))
        size, steepness = trees.tree_norm(start), trees.tree_norm(grad)
        reach = _PROBE * jnp.where(size > 0, size, 1) / jnp.where(steepness > 0, steepness, 1)
        moved = (jax.tree.map(lambda p, g, h=h: p + h * g, start, grad) for h in (reach, -reach))
        slope = lambda up, down, g: ((up - down) / (2 * reach)).astype(g.dtype)
        return Mean(jax.tree.map(slope, *map(self.rescale, moved), grad), error)


def signal_to_noise(mean: Mean) -> jax.Array:
    """The gradient's norm over its error's: about 1 for pure noise, and 0 for no gradient."""
    signal, noise = trees.norm(_rows(*mean), keep=1)
    return jnp.where((signal == 0) & (noise == 0), 0, signal / noise)


def cosine(one: Params, other: Params) -> jax.Array:
    """Of the angle between two gradients; 1 if either is zero."""
    rows = _rows(one, other)
    norms = trees.norm(rows, keep=1)
    return jnp.where(norms.all(), (rows / norms[:, None]).prod(0).sum(), 1)


def growth(grad: Params, half: Params, kept: jax.Array) -> jax.Array:
    """The median ratio of a sample's norm to that of the window's second `half` alone.

    It tends to 1 where the system forgets, and grows without limit where it is chaotic.
    """
    whole, later = (trees.tree_norm(g, keep=kept.ndim) for g in (grad, half))
    ratios = jnp.where(jnp.isfinite(whole), whole / later, jnp.inf)
    known = (later > 0) & jnp.isfinite(later) & (kept | ~jnp.isfinite(whole))
    return jnp.nanquantile(jnp.where(known, ratios, jnp.nan), 0.5, method="lower")


def _rows(*vectors: Params) -> jax.Array:
    """Each tree as one row. Working leaf by leaf would give XLA many more kernels to compile."""
    return jnp.stack([ravel_pytree(vector)[0] for vector in vectors])
