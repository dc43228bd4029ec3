"""A block of curvature as a Kronecker product, with one factor for each axis of its array.

A factor is a matrix `[n, n]`, or only its diagonal `[n]`. Its root is the Cholesky factor of the
damped matrix, or the square root of the damped diagonal.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

Factors: TypeAlias = tuple[jax.Array, ...]

# A GPU's default rounds to 10 bits, which would make a Gram matrix indefinite.
_matmul = functools.partial(jnp.matmul, precision="highest")


def gram(rows: jax.Array, like: Factors) -> Factors:
    """The factors of the sum of the outer products of `rows` `[row, *shape]`.

    For matrices R of shape [m, n] they are Σ RRᵀ/n and Σ RᵀR/m. Each has the whole block's mean
    eigenvalue s, and where the block is a Kronecker product, it is theirs divided by s.
    """

    def factor(axis: int, old: jax.Array) -> jax.Array:
        x = jnp.moveaxis(rows, axis, 0).reshape(len(old), -1)
        total = _matmul(x, x.T) if old.ndim == 2 else jnp.square(x).sum(1)
        return total / (math.prod(rows.shape[1:]) // len(old))

    return tuple(factor(axis, old) for axis, old in enumerate(like, 1))


def balanced(factors: Factors) -> Factors:
    """`gram`'s factors, scaled equally so that their product is the block."""
    if len(factors) == 1:
        return factors
    size = jnp.sqrt(_diagonal(factors[0]).mean())
    return tuple(factor / jnp.where(size > 0, size, 1) for factor in factors)


def diagonal(factors: Factors) -> jax.Array:
    """The product's diagonal, in the shape of the block's array."""
    return functools.reduce(jnp.outer, map(_diagonal, factors))


def root(factor: jax.Array, damping: jax.Array | float, used: jax.Array | bool = True) -> jax.Array:
    """The root of `factor + damping`, with the identity in the rows and columns not `used`."""
    used = jnp.broadcast_to(used, len(factor))
    if factor.ndim == 1:
        return jnp.sqrt(jnp.where(used, factor + damping, 1))
    # Less than this is lost in the factor's own rounding, and Cholesky may meet a negative pivot.
    floor = 4 * len(factor) * jnp.finfo(factor.dtype).eps * jnp.diag(factor)
    added = jnp.where(used, jnp.maximum(damping, floor), 1)
    return jnp.linalg.cholesky(jnp.where(jnp.outer(used, used), factor, 0) + jnp.diag(added))


def solve(roots: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """The damped block's inverse times `x`."""
    for low in roots:
        x = (cho_solve((low, True), x) if low.ndim == 2 else (x.T / low**2).T).T
    return x


def multiply(roots: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """The damped block times `x`."""
    for low in roots:
        x = (_matmul(low, _matmul(low.T, x)) if low.ndim == 2 else (x.T * low**2).T).T
    return x


def whiten(roots: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """An array whose plain norm is that of `x` in the damped block's metric."""
    for low in roots:
        x = (_matmul(low.T, x) if low.ndim == 2 else (x.T * low).T).T
    return x


def _diagonal(factor: jax.Array) -> jax.Array:
    return jnp.diag(factor) if factor.ndim == 2 else factor
