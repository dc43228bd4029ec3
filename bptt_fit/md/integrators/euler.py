"""Brownian dynamics."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from bptt_fit.cell import Box, Periodic
from bptt_fit.md import moves, rotation
from bptt_fit.md.barostat import Coupling
from bptt_fit.md.integrators.system import Condition, Inertia, Schedule, Start, dynamics
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.moves import Body, Integrator
from bptt_fit.types import Dynamics


def _kicks(dt: jax.Array) -> jax.Array:
    """The momentum stands for the force itself, which the last stage does not need."""
    return jnp.array([1, 1, 0], dt.dtype)


def _move(body: Body, dt: jax.Array, kT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An Euler-Maruyama step. The momentum holds the force, and is cleared for the next."""
    mobility = dt / body.friction / body.inertia
    shift = mobility * body.momentum + moves.root(2 * kT) * jnp.sqrt(mobility) * body.noise
    cleared = jnp.zeros_like(body.momentum)
    if body.inertia.size == 1:
        return moves.shifted(body.place, shift), cleared
    # A thin rod spins far in one step. Within one rotation, that would swallow its tilt.
    long_axis = moves.axes_by_moment(body.inertia)[0]
    tilted = moves.shifted(body.place, (1 - long_axis) * shift)
    return rotation.product(tilted, rotation.about(long_axis, jnp.sum(long_axis * shift))), cleared


_EULER = Integrator("brownian", _kicks, _move, has_momenta=False, has_friction=True)


def brownian(
    interaction: Interaction,
    *,
    n: int,
    box: Box,
    kT: Condition,
    dt: float,
    gamma: float = 1.0,
    positions: Start = None,
    orientations: Start = None,
    mass: Inertia = 1.0,
    inertia: Inertia = 1.0,
    rotational_gamma: float | None = None,
    schedule: Schedule | None = None,
    periodic: Periodic = True,
    pressure: Condition | None = None,
    coupling: Coupling = "isotropic",
) -> Dynamics:
    """The overdamped limit of `langevin`, with its arguments: γ m dx = F dt + √(2 γ m kT) dW.

    The steps are Euler-Maruyama's, so averages are biased in proportion to `dt`.
    """
    return dynamics(
        _EULER,
        interaction,
        n=n,
        box=box,
        periodic=periodic,
        pressure=pressure,
        coupling=coupling,
        kT=kT,
        dt=dt,
        positions=positions,
        orientations=orientations,
        mass=mass,
        inertia=inertia,
        schedule=schedule,
        gamma=gamma,
        rotational_gamma=rotational_gamma,
    )
