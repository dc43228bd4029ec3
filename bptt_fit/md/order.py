"""Order parameters of bonds and of orientations."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit.checks import check_count
from bptt_fit.md import harmonics
from bptt_fit.md.neighborhood import (
    Neighborhood,
    bond_weight,
    geometry,
    neighborhood,
    safe_sqrt,
)
from bptt_fit.md.pair_sums import OfBond, over_bonds, over_slots
from bptt_fit.md.rotation import frame
from bptt_fit.types import State

# In mean nearest distances. The bond is gone before √2, a square lattice's second shell.
_FIRST_SHELL, _FADE = 1.27, 0.14
_TRIES = 24


def bond_order(
    state: State,
    symmetry: int,
    cutoff: float | None = None,
    *,
    width: float | None = None,
    per_particle: bool = False,
    max_neighbors: int = 96,
) -> jax.Array:
    """In 2D |ψ_k|, and in 3D Steinhardt's Q_l, with k or l the `symmetry`.

    A particle's ψ_k is the mean of exp(i k θ) over its bonds, and its q_lm that of Y_lm;
    Q_l = √(4π / (2l + 1) Σ_m |q_lm|²). The result is the size of the mean over particles, which
    needs order across the box, or with `per_particle` each particle's own size, `[n]`. A particle
    with less than one bond counts for less, down to zero.

    Bonds fade from `cutoff − width` to `cutoff + width`, as in `coordination`. Without a cutoff,
    they fade from 1.13 to 1.41 times the mean distance to the nearest neighbour.

    Give a cutoff where a crystal coexists with a gas, since that mean is then too long. A
    triangular lattice has ψ₆ = 1, and fcc has Q₄ = 0.191 and Q₆ = 0.575.
    """
    check_count("symmetry", symmetry, 1, harmonics.MAX_DEGREE)
    if cutoff is None and width is not None:
        raise ValueError("width needs a cutoff. Give both, or neither.")
    if cutoff is None:
        sums = over_slots(*_first_shell(state, max_neighbors), _harmonics_of_bond(symmetry))
    else:
        sums = over_bonds(state, _harmonics_of_bond(symmetry), cutoff, width, max_neighbors)
    local = sums[:, 1:] / jnp.maximum(sums[:, :1], 1)
    return safe_sqrt(jnp.sum((local if per_particle else local.mean(0)) ** 2, -1))


@cache
def _harmonics_of_bond(symmetry: int) -> OfBond:
    """A bond's weight, and then its weighted harmonics, scaled so that their squares sum to 1."""

    def of_bond(weight: jax.Array, r: jax.Array, direction: jax.Array) -> jax.Array:
        if direction.shape[-1] == 2:
            around = harmonics.azimuthal(direction, symmetry)
            parts, scale = [around[symmetry], around[-symmetry]], 1.0
        else:
            *_, parts = harmonics.by_degree(direction, symmetry)
            scale = math.sqrt(4 * math.pi / (2 * symmetry + 1))
        return jnp.stack([weight, *(scale * weight * part for part in parts)], -1)

    return of_bond


def _first_shell(state: State, max_neighbors: int) -> tuple[Neighborhood, jax.Array]:
    position, cell = geometry(state)
    n, dimension = position.shape
    # Along an open axis, the particles need not be in the box.
    stretch = 2 * jnp.ptp(jax.lax.stop_gradient(position), axis=0).max() / cell.heights
    volume = cell.volume * cell.where_periodic(jnp.ones_like(stretch), stretch).prod()
    # No arrangement keeps particles further apart than close packing does.
    close_packed = (volume / n * (2 / 3**0.5 if dimension == 2 else 2**0.5)) ** (1 / dimension)
    # A droplet in a large box is far denser than that, and needs a shorter reach.
    near = neighborhood(state, (_FIRST_SHELL + _FADE) * close_packed, max_neighbors, _TRIES)
    furthest = near.reach / (_FIRST_SHELL + _FADE)
    nearest = jnp.clip(near.r.min(1).mean(), 1e-6 * furthest, furthest)
    return near, near.present * bond_weight(near.r, _FIRST_SHELL * nearest, _FADE * nearest)


def nematic_order(state: State, axis: int = -1) -> jax.Array:
    """The largest eigenvalue of ⟨d u uᵀ − I⟩ / (d − 1), where u is the body axis `axis`.

    It is 1 for aligned bodies and near 0 for random ones.
    """
    frames = frames_of(state, "md.nematic_order")
    n, dimension, _ = frames.shape
    check_count("axis", axis, -dimension, dimension - 1)
    u = frames[:, axis]
    tensor = (dimension * u.T @ u / n - jnp.eye(dimension, dtype=u.dtype)) / (dimension - 1)
    # With the director held still the first derivative is exact, and finite at equal eigenvalues.
    director = jnp.linalg.eigh(jax.lax.stop_gradient(tensor))[1][:, -1]
    return jnp.asarray(director @ tensor @ director)


def frames_of(state: Any, asker: str) -> jax.Array:
    if getattr(state, "orientation", None) is None:
        raise ValueError(f"{asker} needs oriented particles, as from md.oriented_pair.")
    return frame(jnp.asarray(state.orientation), geometry(state)[1].dimension)
