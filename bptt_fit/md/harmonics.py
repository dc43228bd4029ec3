"""Real spherical harmonics, as polynomials, so that they are smooth at the poles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.trees import is_traced

MAX_DEGREE = 32


def spherical_harmonics(direction: ArrayLike, l_max: int) -> jax.Array:
    """The orthonormal real harmonics `[..., (l_max + 1)²]` of unit vectors `[..., 3]`.

    Y_lm is at index l (l + 1) + m. Positive m goes with cos mφ and negative with sin |m|φ, and
    there is no Condon-Shortley sign: l = 1 is √(3/4π) (y, z, x).
    """
    return jnp.stack([y for degree in by_degree(_unit(direction), l_max) for y in degree], -1)


def by_degree(direction: jax.Array, l_max: int) -> Iterator[list[Any]]:
    """For each l from 0, its harmonics from m = −l to l."""
    around, z = azimuthal(direction, l_max), direction[..., 2]
    # For each m, the last two of its monic polynomials in z.
    polynomials: list[tuple[Any, Any]] = []
    for degree in range(l_max + 1):
        polynomials = [
            (last, z * last - _recurrence(degree - 1, m) * before)
            for m, (before, last) in enumerate(polynomials)
        ]
        polynomials.append((0.0, jnp.ones_like(z)))
        polar = [_normalization(degree, m) * last for m, (_, last) in enumerate(polynomials)]
        yield [polar[abs(m)] * around[m] for m in range(-degree, degree + 1)]


def series(direction: ArrayLike, coefficients: jax.Array, l_max: int) -> jax.Array:
    """Σ c_lm Y_lm by Clenshaw's recurrence, which costs half as much as forming each Y_lm."""
    total: jax.Array = _series(_unit(direction), coefficients, l_max)
    return total


@partial(jax.jit, static_argnums=2)  # a fit calls it a dozen times, and it is slow to trace
def _series(direction: jax.Array, coefficients: jax.Array, l_max: int) -> jax.Array:
    around, z = azimuthal(direction, l_max), direction[..., 2]
    scales = [_normalization(k, abs(m)) for k in range(l_max + 1) for m in range(-k, k + 1)]
    scaled = coefficients * np.array(scales, jnp.result_type(coefficients, float))
    total = jnp.zeros_like(z)
    for m, factor in around.items():
        last: Any = 0.0
        before: Any = 0.0
        for degree in range(l_max, abs(m) - 1, -1):
            constant = scaled[degree * (degree + 1) + m] - _recurrence(degree + 1, abs(m)) * before
            last, before = constant + z * last if degree < l_max else constant, last
        total += factor * last
    return total


def _unit(direction: ArrayLike) -> jax.Array:
    direction = jnp.asarray(direction)
    if direction.shape[-1:] != (3,):
        raise ValueError(f"direction must have shape [..., 3]; got {list(direction.shape)}.")
    if not is_traced(direction) and (abs(np.linalg.norm(direction, axis=-1) - 1) > 1e-3).any():
        raise ValueError("direction must hold unit vectors. Divide each by its length.")
    return direction.astype(jnp.result_type(direction, float))


def azimuthal(direction: jax.Array, l_max: int) -> dict[int, Any]:
    """The real part of (x + iy)^m at m, and its imaginary part at −m."""
    if not isinstance(l_max, int | np.integer) or not 0 <= l_max <= MAX_DEGREE:
        raise ValueError(f"The degree must be an integer from 0 to {MAX_DEGREE}; got {l_max!r}.")
    x, y = direction[..., 0], direction[..., 1]
    parts: dict[int, Any] = {0: 1.0}
    cosine, sine = x, y
    for m in range(1, l_max + 1):
        parts[m], parts[-m] = cosine, sine
        cosine, sine = x * cosine - y * sine, x * sine + y * cosine
    return parts


def _recurrence(degree: int, m: int) -> float:
    """β in P_(l+1) = z P_l − β P_(l−1), for the monic associated Legendre polynomials."""
    return (degree**2 - m**2) / (4 * degree**2 - 1)


def _normalization(degree: int, m: int) -> float:
    factorial = math.factorial
    leading = factorial(2 * degree) / (2**degree * factorial(degree) * factorial(degree - m))
    weight = (2 * degree + 1) / (4 * math.pi) * factorial(degree - m) / factorial(degree + m)
    return leading * math.sqrt(weight * (2 if m else 1))
