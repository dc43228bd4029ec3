"""Samples and their statistics. A sample is the gradient at one index of the extra axes."""

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import trees
from bptt_fit.types import Params


def sample_shape(grad: Params, params: Params) -> tuple[int, ...]:
    """The extra leading axes that every leaf of `grad` has over its parameter."""
    expected: object = jax.tree.structure(params)
    if expected != jax.tree.structure(grad):
        raise ValueError(
            f"The gradient must be a tree like the parameters, {expected}, "
            f"but it is {jax.tree.structure(grad)}."
        )
    grads, leaves = jax.tree.leaves(grad), jax.tree.leaves(params)
    shape = np.shape(grads[0])[: np.ndim(grads[0]) - np.ndim(leaves[0])]
    if any(np.shape(g) != shape + np.shape(p) for g, p in zip(grads, leaves, strict=True)):
        raise ValueError(
            "Each gradient leaf must have its parameter's shape after the same leading axes, but "
            f"the gradient has {trees.shapes(grad)} and the parameters {trees.shapes(params)}."
        )
    if 0 in shape:
        raise ValueError(
            f"The gradient has no samples: its extra axes are {shape}. "
            "Use 1 or more replicas and windows."
        )
    return shape


def canonicalize_grad_results(grad: Params, params: Params) -> Params:
    """The mean over the extra axes, which brings each leaf to its parameter's shape."""
    axes = tuple(range(len(sample_shape(grad, params))))
    return jax.tree.map(lambda g: jnp.mean(jnp.asarray(g), axes), grad)


def weigh(grad: Params, weights: jax.Array) -> Params:
    """Multiply each sample by its weight."""
    return jax.tree.map(lambda g: g * trees.expand(weights, np.ndim(g)), grad)


def standard_error(
    grad: Params, mean: Params, weights: jax.Array, axis: int | None
) -> tuple[Params, jax.Array]:
    """The standard error of a weighted mean, with the replicas along `axis` as independent units.

    A replica's windows are correlated, so their residuals are summed before they are squared:
    error² = n / (n - 1) Σᵢ (Σⱼ wᵢⱼ (gᵢⱼ - mean) / Σw)², over the n replicas that carry weight.
    It is NaN for fewer than two. n is returned too.
    """
    others = tuple(a for a in range(weights.ndim) if a != axis)
    n = jnp.count_nonzero(weights.sum(others))
    correction = jnp.where(n > 1, jnp.sqrt(n / jnp.maximum(n - 1, 1)), jnp.nan)

    def error(g: jax.Array, m: jax.Array) -> jax.Array:
        residuals = weigh(g - m, weights / weights.sum()).sum(others)
        residuals = jnp.moveaxis(residuals, 0, -1) if axis is not None else residuals
        return (correction * trees.norm(residuals, keep=m.ndim)).astype(m.dtype)

    return jax.tree.map(error, grad, mean), n
