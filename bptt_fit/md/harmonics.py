"""Real spherical harmonics, as polynomials, so that they are smooth at the poles."""

import math
from collections.abc import Iterator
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
    direction = jnp.asarray(direction)
    if direction.shape[-1:] != (3,):
        raise ValueError(f"direction must have shape [..., 3]; got {list(direction.shape)}.")
    if not is_traced(direction) and (abs(np.linalg.norm(direction, axis=-1) - 1) > 1e-3).any():
        raise ValueError("direction must hold unit vectors. Divide each by its length.")
    return jnp.stack([y for degree in by_degree(direction, l_max) for y in degree], -1)


def by_degree(direction: jax.Array, l_max: int) -> Iterator[list[Any]]:
    """For each l from 0, its harmonics from m = −l to l."""
    if not isinstance(l_max, int | np.integer) or not 0 <= l_max <= MAX_DEGREE:
        raise ValueError(f"The degree must be an integer from 0 to {MAX_DEGREE}; got {l_max!r}.")
    x, y, z = jnp.unstack(direction, axis=-1)
    cosines: list[Any] = [1.0]  # with the sines, the parts of (x + iy)^m
    sines: list[Any] = [0.0]
    # For each m, the last two monic polynomials in z of the associated Legendre recurrence.
    polynomials: list[tuple[Any, Any]] = []
    for degree in range(l_max + 1):
        polynomials = [
            (last, z * last - ((degree - 1) ** 2 - m**2) / (4 * (degree - 1) ** 2 - 1) * before)
            for m, (before, last) in enumerate(polynomials)
        ]
        polynomials.append((0.0, 1.0))
        polar = [_normalization(degree, m) * last for m, (_, last) in enumerate(polynomials)]
        yield [
            *(polar[m] * sines[m] for m in range(degree, 0, -1)),
            polar[0] * jnp.ones_like(z),
            *(polar[m] * cosines[m] for m in range(1, degree + 1)),
        ]
        cosine, sine = cosines[-1], sines[-1]
        cosines.append(x * cosine - y * sine)
        sines.append(x * sine + y * cosine)


def _normalization(degree: int, m: int) -> float:
    factorial = math.factorial
    leading = factorial(2 * degree) / (2**degree * factorial(degree) * factorial(degree - m))
    weight = (2 * degree + 1) / (4 * math.pi) * factorial(degree - m) / factorial(degree + m)
    return leading * math.sqrt(weight * (2 if m else 1))
