"""Langevin dynamics."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from bptt_fit.cell import Box, Periodic
from bptt_fit.md import moves
from bptt_fit.md.barostat import Coupling
from bptt_fit.md.integrators.system import Condition, Inertia, Schedule, Start, dynamics
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.moves import Body, Integrator
from bptt_fit.types import Dynamics


def _move(body: Body, dt: jax.Array, kT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The middle of BAOAB (Leimkuhler and Matthews 2013): drift, thermostat, drift."""
    place, momentum = moves.coast(body.place, body.momentum, body.inertia, dt / 2)
    spread = moves.root(-jnp.expm1(-2 * body.friction * dt)) * moves.root(kT)
    momentum = jnp.exp(-body.friction * dt) * momentum
    momentum += spread * jnp.sqrt(body.inertia) * body.noise
    return moves.coast(place, momentum, body.inertia, dt / 2)


_BAOAB = Integrator("langevin", moves.half_kicks, _move, has_momenta=True, has_friction=True)


def langevin(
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
    """Langevin dynamics by the BAOAB splitting: m dv = F dt − γ m v dt + √(2 γ m kT) dW.

    The particles are rigid bodies if any term of the interaction is oriented, and else points.
    The state is a `Particles`, in float64 if JAX's `jax_enable_x64` is on.

    The barostat is stochastic cell rescaling, and samples the isothermal-isobaric ensemble. The box
    moves every 50 steps, so windows that are multiples of 100 cost least. A side changes by about
    1% at most in a move, so start within a factor of two. Molecules of up to 32 particles move as
    wholes. A move also scales the unwrapped positions, so measure diffusion at constant volume. A
    liquid does not resist a change of shape, so couple its axes isotropically.

    Along an open axis the box still has a side, which sets the volume and where particles start.

    Args:
        interaction: the potential energy.
        n: the number of particles.
        box: the sides, whose number is the dimension, 2 or 3; or, for a slanted cell, a matrix
            whose rows are its vectors.
        kT: a number, or `(params, time) -> kT`, which may be learned.
        dt: the time step.
        gamma: the friction, as a rate.
        positions: `[n, d]`, or `key -> positions`. By default the particles are spread out at
            random, nearly as far apart as the box allows.
        orientations: the same for quaternions `[n, 4]` or angles `[n]`. By default, random.
        mass: a number, or `[n]`.
        inertia: a number; in 3D also the three principal moments, or `[n, 3]`; or `[n]`.
        rotational_gamma: the rotational friction; by default `gamma`.
        schedule: `(params, time) -> the parameters that the interaction gets at that time`.
        periodic: for all axes, or for each. Along an open one, particles may leave the box.
        pressure: a number, or `(params, time) -> pressure`, at which a barostat holds the box.
        coupling: the axes grow together if `"isotropic"`; all but the last together if
            `"lateral"`, as for a membrane; or each by itself if `"axes"`.
    """
    return dynamics(
        _BAOAB,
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
