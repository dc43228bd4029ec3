"""Ellipsoids: how near two are to touching, and a hook that holds their volume."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit import trees
from bptt_fit.types import Params

_NEWTON_STEPS = 4

# Where two centres coincide P is zero; the search for t then runs on this one instead.
_ANY_P = np.array([1, 1, 1, 0], np.float32)


def ellipsoid_contact(dr: ArrayLike, q1: ArrayLike, q2: ArrayLike) -> jax.Array:
    """Perram and Wertheim's μ² = max over λ of λ (1 − λ) drᵀ [(1 − λ) Q₁ + λ Q₂]⁻¹ dr.

    Two ellipsoids touch when both are scaled by μ, so they overlap where μ < 1. A body's matrix
    is Q = frameᵀ diag(semi-axes²) frame. The first and second derivatives are right for aspect
    ratios up to 10, which backpropagating through a force needs.
    """
    dr, q1, q2 = jnp.asarray(dr), jnp.asarray(q1), jnp.asarray(q2)
    if (dr.shape, q1.shape, q2.shape) != ((3,), (3, 3), (3, 3)):
        raise ValueError(
            "ellipsoid_contact takes one pair: dr [3] and two matrices [3, 3]; got "
            f"{list(dr.shape)}, {list(q1.shape)} and {list(q2.shape)}. Use jax.vmap for several."
        )
    # μ² does not depend on the unit of length, but these sixth powers would leave float32's range.
    unit = lax.stop_gradient(1 / (jnp.trace(q1) + jnp.trace(q2)))
    a, b = ((q + q.T) * (unit / 2) for q in (q1, q2))

    # With t = λ / (1 − λ), μ² is the maximum of t P(t) / ((1 + t) D(t)).
    adjugates = _adjugate(jnp.stack([a, b, a + b]))
    first, last, both = adjugates @ dr @ dr
    traces = jnp.einsum("kij,lij->kl", adjugates[:2], jnp.stack([a, b]))
    p = jnp.stack([first, both - first - last, last, jnp.zeros_like(first)])
    d = traces.ravel() * jnp.array([1 / 3, 1, 1, 1 / 3], traces.dtype)
    safe = jnp.stack([jnp.where(first == 0, _ANY_P, p), d])
    fixed = lax.stop_gradient(safe)

    def newton(_: jax.Array, t: jax.Array) -> jax.Array:
        slope, curvature = _log_derivatives(t, fixed)
        step = jnp.clip(slope / jnp.maximum(-curvature, 1e-3), -1, 1)
        return t * (2 + step) / (2 - step)

    # A real loop: unrolled, XLA would repeat all of it for each value that it feeds.
    start = jnp.sqrt(fixed[0, 2] * fixed[1, 0] / (fixed[0, 0] * fixed[1, 3]))
    t = lax.fori_loop(0, _NEWTON_STEPS, newton, start)
    # One more step that is differentiated: holding t fixed gives the force but not the Hessian.
    slope, curvature = _log_derivatives(t, safe)
    t *= 1 + slope / lax.stop_gradient(jnp.maximum(-curvature, 1e-3))
    above, below = jnp.stack([p, d]) @ _powers(t)
    return unit * t * above / ((1 + t) * below)


def canonicalize_eigvals(params: Params) -> Params:
    """A hook that divides the field `eigvals` by its geometric mean, which holds the volume.

    The semi-axes are 0.5 √eigvals. They are not sorted: that would misalign an optimizer's moments.
    """
    eigvals = jnp.asarray(trees.get_field(params, "eigvals"))
    mean = jnp.exp(jnp.log(eigvals).mean(-1, keepdims=True))
    return trees.replace_fields(params, {"eigvals": eigvals / mean})


def _adjugate(m: jax.Array) -> jax.Array:
    """Of symmetric matrices `[..., 3, 3]`."""
    return jnp.cross(jnp.roll(m, -1, -2), jnp.roll(m, -2, -2))


def _powers(t: jax.Array) -> jax.Array:
    return jnp.stack([jnp.ones_like(t), t, t * t, t * t * t])


def _log_derivatives(t: jax.Array, coefficients: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first two derivatives of log μ² in log t, from P's and D's ascending coefficients."""
    orders = (np.arange(4) ** np.arange(3)[:, None]).astype(t.dtype)
    value, first, second = orders @ (coefficients * _powers(t)).T
    first, share = first / value, 1 / (1 + t)
    second = second / value - first * first
    return share + first[0] - first[1], second[0] - second[1] - t * share * share


def describe(params: Params, dimension: int) -> dict[str, np.ndarray]:
    """The semi-axes, for a stored run's pictures, if `params` has them as the field `eigvals`."""
    leaves = {trees.path_name(path): x for path, x in jax.tree.leaves_with_path(params)}
    eigvals = np.asarray(leaves.get("eigvals", ()))
    return {"semi_axes": 0.5 * np.sqrt(eigvals)} if eigvals.shape == (dimension,) else {}
