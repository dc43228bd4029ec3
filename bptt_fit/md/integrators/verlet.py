"""Dynamics at constant energy."""

from __future__ import annotations

import jax

from bptt_fit.cell import Box, Periodic
from bptt_fit.md import moves
from bptt_fit.md.integrators.system import Condition, Inertia, Schedule, Start, dynamics
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.moves import Body, Integrator
from bptt_fit.types import Dynamics


def _move(body: Body, dt: jax.Array, kT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Free motion, in two halves, so that it is Langevin's without friction."""
    halfway = moves.coast(body.place, body.momentum, body.inertia, dt / 2)
    return moves.coast(*halfway, body.inertia, dt / 2)


_VERLET = Integrator("nve", moves.half_kicks, _move, has_momenta=True, has_friction=False)


def nve(
    interaction: Interaction,
    *,
    n: int,
    box: Box,
    kT: Condition,
    dt: float,
    positions: Start = None,
    orientations: Start = None,
    mass: Inertia = 1.0,
    inertia: Inertia = 1.0,
    schedule: Schedule | None = None,
    periodic: Periodic = True,
) -> Dynamics:
    """Constant energy, by velocity Verlet. `kT` sets only the starting momenta.

    The arguments are those of `langevin`.
    """
    return dynamics(
        _VERLET,
        interaction,
        n=n,
        box=box,
        periodic=periodic,
        kT=kT,
        dt=dt,
        positions=positions,
        orientations=orientations,
        mass=mass,
        inertia=inertia,
        schedule=schedule,
    )
