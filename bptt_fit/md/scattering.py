"""The structure factor."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit.checks import check_count
from bptt_fit.md.neighborhood import geometry
from bptt_fit.trees import is_traced
from bptt_fit.types import State


def structure_factor(
    state: State, q: ArrayLike, *, weights: ArrayLike | None = None, directions: int = 48
) -> jax.Array:
    """S(q) = |Σ bⱼ exp(i q · xⱼ)|² / Σ bⱼ², at the nearest waves that fit the box.

    Args:
        state: one replica.
        q: wave numbers `[k]`, each averaged over `directions`; or wave vectors `[k, d]`. The box's
            waves are 2π/L apart, so that is the resolution, and about the least `q`. Along
            an open axis, any wave fits.
        weights: the scattering lengths b `[n]`; by default 1. A mask picks out one species.
        directions: how many, spread evenly over a half sphere. They miss a crystal's sharp peaks,
            so give those as vectors.
    """
    position, cell = geometry(state)
    n, dimension = position.shape
    given = jnp.asarray(q, position.dtype) if is_traced(q) else np.asarray(q, float)
    if given.shape[1:] not in ((), (dimension,)) or not given.ndim:
        raise ValueError(
            f"q must be wave numbers [k] or vectors [k, {dimension}]; got {list(given.shape)}."
        )
    if weights is not None and np.shape(weights) != (n,):
        raise ValueError(f"weights must have shape [{n}]; got {list(np.shape(weights))}.")
    rays = _half_sphere(check_count("directions", directions, 1, 10_000), dimension)
    vectors = given[:, None] if given.ndim == 2 else given[:, None, None] * rays
    waves = jnp.sum(jnp.asarray(vectors, position.dtype)[..., None, :] * cell.vectors, -1)
    waves = cell.where_periodic(jnp.round(waves / (2 * math.pi)), waves / (2 * math.pi))
    counts = waves.any(-1)  # the wave of zero length would give N
    if not is_traced(counts) and not counts.any(1).all():
        raise ValueError(
            f"q must be near 2π/L = {2 * math.pi / float(cell.heights.max()):.4g}, the longest "
            "wave that fits the box, or above. Start there, or enlarge the box."
        )
    lengths = jnp.asarray(jnp.ones(n) if weights is None else weights, position.dtype)
    turns = jnp.unstack(2 * math.pi * cell.fractions(cell.wrapped(position)), axis=1)

    @jax.checkpoint
    def intensities(waves: jax.Array) -> jax.Array:
        phases = sum(waves[:, axis, None] * turn for axis, turn in enumerate(turns))
        return (
            jnp.sum(lengths * jnp.cos(phases), 1) ** 2 + jnp.sum(lengths * jnp.sin(phases), 1) ** 2
        )

    found: jax.Array = lax.map(intensities, waves)
    return jnp.sum(counts * found, 1) / counts.sum(1) / jnp.sum(lengths**2)


def _half_sphere(count: int, dimension: int) -> np.ndarray:
    """Unit vectors: in 3D, on Fibonacci's spiral. The other half gives the same S."""
    share = (np.arange(count) + 0.5) / count
    if dimension == 2:
        return np.column_stack([np.cos(np.pi * share), np.sin(np.pi * share)])
    turn, radius = np.pi * (3 - 5**0.5) * np.arange(count), np.sqrt(1 - share**2)
    return np.column_stack([radius * np.cos(turn), radius * np.sin(turn), share])
