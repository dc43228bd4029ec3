"""Ellipsoids: how near two are to touching, and a hook that holds their volume."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from bptt_fit import trees
from bptt_fit.types import Params

_NEWTON_STEPS = 4

# A symmetric matrix is held as its entries xx, yy, zz, yz, xz, xy.
_ENTRIES = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))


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
    a, b = ([(q[i, j] + q[j, i]) * (unit / 2) for i, j in _ENTRIES] for q in (q1, q2))
    outer = [dr[i] * dr[j] for i, j in _ENTRIES]

    # With t = λ / (1 − λ), μ² is the maximum of t P(t) / ((1 + t) D(t)).
    adjugate_a, adjugate_b = _adjugate(a), _adjugate(b)
    adjugate_sum = _adjugate([x + y for x, y in zip(a, b, strict=True)])
    first, last = _trace(adjugate_a, outer), _trace(adjugate_b, outer)
    p = first, _trace(adjugate_sum, outer) - first - last, last
    d = (
        _determinant(a, adjugate_a),
        _trace(adjugate_a, b),
        _trace(adjugate_b, a),
        _determinant(b, adjugate_b),
    )

    coincide = first == 0
    safe = [jnp.where(coincide, 1, coefficient) for coefficient in p]
    fixed_p, fixed_d = lax.stop_gradient((safe, d))
    t = jnp.sqrt(fixed_p[2] * fixed_d[0] / (fixed_p[0] * fixed_d[3]))
    for _ in range(_NEWTON_STEPS):
        slope, curvature = _log_derivatives(t, fixed_p, fixed_d)
        step = jnp.clip(slope / jnp.maximum(-curvature, 1e-3), -1, 1)
        t *= (2 + step) / (2 - step)
    # One more step that is differentiated: holding t fixed gives the force but not the Hessian.
    slope, curvature = _log_derivatives(t, safe, d)
    t *= 1 + slope / lax.stop_gradient(jnp.maximum(-curvature, 1e-3))
    return unit * t * _polynomial(t, p) / ((1 + t) * _polynomial(t, d))


def canonicalize_eigvals(params: Params) -> Params:
    """A hook that divides the field `eigvals` by its geometric mean, which holds the volume.

    The semi-axes are 0.5 √eigvals. They are not sorted: that would misalign an optimizer's moments.
    """
    eigvals = jnp.asarray(trees.get_field(params, "eigvals"))
    mean = jnp.exp(jnp.log(eigvals).mean(-1, keepdims=True))
    return trees.replace_fields(params, {"eigvals": eigvals / mean})


def _adjugate(m: list[jax.Array]) -> list[jax.Array]:
    xx, yy, zz, yz, xz, xy = m
    diagonal = [yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy]
    return [*diagonal, xz * xy - xx * yz, yz * xy - yy * xz, yz * xz - zz * xy]


def _trace(a: list[jax.Array], b: list[jax.Array]) -> jax.Array:
    """Of the product of two symmetric matrices."""
    terms = [x * y for x, y in zip(a, b, strict=True)]
    return terms[0] + terms[1] + terms[2] + 2 * (terms[3] + terms[4] + terms[5])


def _determinant(m: list[jax.Array], adjugate: list[jax.Array]) -> jax.Array:
    return m[0] * adjugate[0] + m[5] * adjugate[5] + m[4] * adjugate[4]


def _polynomial(t: jax.Array, ascending: Any, order: int = 0) -> jax.Array:
    """The polynomial's derivative of that order in log t."""
    total = (len(ascending) - 1) ** order * ascending[-1]
    for power in range(len(ascending) - 2, 0, -1):
        total = total * t + power**order * ascending[power]
    return jnp.asarray(total * t if order else total * t + ascending[0])


def _log_derivatives(t: jax.Array, p: Any, d: Any) -> tuple[jax.Array, jax.Array]:
    """The first two derivatives of log μ² in log t."""
    slope = 1 / (1 + t)
    curvature = -t * slope * slope
    for sign, ascending in ((1, p), (-1, d)):
        inverse = 1 / _polynomial(t, ascending)
        first, second = (_polynomial(t, ascending, order) * inverse for order in (1, 2))
        slope, curvature = slope + sign * first, curvature + sign * (second - first * first)
    return slope, curvature
