"""Unitwise clipping. A unit is one leaf of the gradient at one index of the extra axes."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit import trees
from bptt_fit.pipeline.samples import sample_shape
from bptt_fit.types import Params

Clipping: TypeAlias = float | Literal["auto"] | None

# Ordinary thermal gradients are skewed: a limit of 10 medians biases the mean of a squared Gaussian
# by 5%, where 5 medians would by 22%. An exploding window is orders of magnitude beyond either.
MEDIANS = 10.0


def unitwise_clip(
    g_norm: ArrayLike, max_norm: ArrayLike, grad: ArrayLike, div_eps: float = 1e-6
) -> jax.Array:
    """Scale `grad` by `max_norm / g_norm` where that is below 1.

    The norms broadcast against `grad`, and `div_eps` is a floor on the divisor.
    """
    clipped = grad / jnp.maximum(g_norm, div_eps) * max_norm
    return jnp.where(jnp.greater(g_norm, max_norm), clipped, grad)


def adaptive_grad_clip(
    grad: Params, params: Params, clipping: Clipping, eps: float = 1e-3
) -> Params:
    """Limit the L2 norm of each unit (after Brock et al. 2021, arXiv:2102.06171).

    A unit is one leaf of one sample. A limit that is a number depends on the parameters' units, and
    nearly stalls a parameter at 0; raise `eps` then, or use `"auto"`.

    Args:
        grad: the parameters' tree, with extra leading axes.
        params: the parameters.
        clipping: a number sets the limit to `clipping * max(norm(parameter leaf), eps)`. `"auto"`
            sets it to 10 times the median of the leaf's nonzero unit norms. `None` sets none.
        eps: the least norm that a parameter counts as having, so that one at 0 can move.
    """
    check_clipping(clipping, eps)
    extra = len(sample_shape(grad, params))
    if clipping is None:
        return grad

    def clip(g: jax.Array, p: jax.Array) -> jax.Array:
        norms = trees.norm(g, keep=extra)
        limits = jnp.finfo(norms.dtype)
        if isinstance(clipping, str):
            # Zeros are dropped samples, or windows in which nothing touched. Counted, a majority
            # of them would set the limit to 0.
            limit = MEDIANS * jnp.nanmedian(jnp.where(norms > 0, norms, jnp.nan))
        else:
            limit = clipping * jnp.maximum(trees.norm(p), eps)
        norms = trees.expand(norms, np.ndim(g))
        return unitwise_clip(norms, limit, g, float(limits.tiny)).astype(jnp.result_type(g, 0.0))

    return jax.tree.map(clip, grad, params)


def check_clipping(clipping: Clipping, eps: float) -> None:
    """Refuse settings that would stop the fit or reverse it."""
    automatic = isinstance(clipping, str) and clipping == "auto"
    if not (clipping is None or automatic or _is_positive(clipping)):
        raise ValueError(
            f'clipping must be a positive number, "auto", or None for none; got {clipping!r}.'
        )
    if not _is_positive(eps):
        raise ValueError(f"eps must be a positive number; got {eps!r}.")


def _is_positive(value: Any) -> bool:
    is_number = np.ndim(value) == 0 and (trees.is_float(value) or type(value) is int)
    return is_number and (trees.is_traced(value) or float(value) > 0)
