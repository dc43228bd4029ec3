"""Temperature, density, pressure, stress and enthalpy."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bptt_fit.md.interactions import VIRIAL, VIRIAL_TENSOR, Interaction, Quantity, total
from bptt_fit.md.neighborhood import geometry
from bptt_fit.md.state import Particles
from bptt_fit.md.terms.whole import reads_sides
from bptt_fit.types import Params


def temperature(state: Particles, *, rotational: bool = False) -> jax.Array:
    """kT from the momenta, or from the angular momenta: twice the kinetic energy of a freedom."""
    momentum, inertia = _motion(state, rotational=rotational)
    geometry(state)
    return jnp.mean(momentum * (momentum / inertia))


def density(state: Particles) -> jax.Array:
    """The number of particles over the box's volume."""
    position, cell = geometry(state)
    return jnp.asarray(len(position) / cell.volume)


def pressure(
    interaction: Interaction, params: Params, state: Particles, kT: float | None = None
) -> jax.Array:
    """(N kT + Σ r · F / d) / V. It has no correction for the cutoff, unless a term has `tail`.

    Every term counts but the external ones, `md.field` and `md.force`; of an `md.pair_force`, the
    reciprocal part. `kT` defaults to the state's own; giving the thermostat's lowers the noise.
    """
    position, cell = geometry(state)
    n, dimension = position.shape
    (slope,) = _total(VIRIAL, interaction, params, state)
    kinetic = n * (temperature(state) if kT is None else kT)
    return jnp.asarray((kinetic - slope / dimension) / cell.volume)


def stress(
    interaction: Interaction, params: Params, state: Particles, kT: float | None = None
) -> jax.Array:
    """The tensor (Σ p ⊗ p / m + Σ r ⊗ F) / V, `[d, d]`, whose trace over d is `pressure`.

    So compression is positive. With `kT`, its first sum is N kT on the diagonal.
    """
    position, cell = geometry(state)
    n, dimension = position.shape
    diagonal = jnp.eye(dimension, dtype=position.dtype)
    if kT is None:
        momentum, mass = _motion(state, rotational=False)
        kinetic = jnp.sum(momentum[:, :, None] * (momentum / mass)[:, None], 0)
    else:
        kinetic = n * kT * diagonal
    slopes = _total(VIRIAL_TENSOR[dimension], interaction, params, state)
    found = (kinetic - slopes.reshape(dimension, dimension)) / cell.volume
    if reads_sides(interaction, params, position, cell):
        warnings.warn(
            "An md.whole term reads the box's sides, which cannot be sheared, so the shear "
            "stresses are NaN. For those, give the box as a matrix, and write the term for one.",
            stacklevel=2,
        )
        return jnp.where(diagonal, found, jnp.nan)
    return jnp.asarray(found)


def enthalpy(
    interaction: Interaction,
    params: Params,
    state: Particles,
    pressure: ArrayLike,
    kT: float | None = None,
) -> jax.Array:
    """U + K + P V, of all the particles, at the barostat's `pressure`.

    With `kT`, the kinetic energy K is kT/2 for each freedom, and not the state's own.
    """
    position, cell = geometry(state)
    n, dimension = position.shape
    turns = getattr(state, "orientation", None)
    freedoms = {False: n * dimension} | ({} if turns is None else {True: n * (2 * dimension - 3)})
    kinetic = sum(
        count * (temperature(state, rotational=turning) if kT is None else kT) / 2
        for turning, count in freedoms.items()
    )
    energy = interaction.energy(params, position, turns, box=cell.box, periodic=cell.periodic)
    return jnp.asarray(energy + kinetic + pressure * cell.volume)


def _total(quantity: Quantity, interaction: Interaction, params: Params, state: Any) -> jax.Array:
    position, cell = geometry(state)
    turns = getattr(state, "orientation", None)
    return jnp.asarray(
        total(quantity, interaction, params, position, turns, cell.box, cell.periodic)
    )


def _motion(state: Particles, *, rotational: bool) -> tuple[jax.Array, jax.Array]:
    """The momenta, and the masses or moments that go with them."""
    momentum, inertia = (
        (state.angular_momentum, state.inertia)
        if rotational
        else (state.momentum, jnp.reshape(state.mass, (-1, 1)))
    )
    if momentum is None or inertia is None:
        raise ValueError(
            "This state has no such momenta: points do not rotate, and Brownian particles and "
            "minima have none. For their pressure pass kT, which for a minimum is 0."
        )
    return momentum, inertia
