"""The nearest minimum of the energy, and a solid's elastic constants there."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit.cell import Box, Cell, Periodic
from bptt_fit.checks import check_number
from bptt_fit.kernels import noise
from bptt_fit.md import arguments, interactions, solvers
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.local_enthalpy import LocalEnthalpy
from bptt_fit.md.neighborhood import geometry
from bptt_fit.md.state import Particles
from bptt_fit.md.terms.whole import reads_sides
from bptt_fit.types import Flags, Params

_ROUNDS, _STEPS = 100, 500  # between rounds, the tolerance is measured again
_LONGEST_STEP = 0.1  # of the distance between neighbours
_ROUNDINGS = 2  # of the coordinates, which may be left as forces; one more in each round
_MOST_GROWTH = 20  # of the volume, under tension
_PROBE = 1024  # roundings, by which the particles are moved to find the stiffness

_NOT_REACHED = (
    f"No minimum was reached in {_ROUNDS * _STEPS:,} steps, or the forces are not finite. The "
    "energy may fall for ever, or have a kink: give it a repulsive core, let a force fall to zero "
    "at its cutoff, and start with no two particles in one place."
)
_TORN = (
    "There is no minimum: the negative pressure is more tension than the particles can hold, and "
    "the box grows for ever. Compression is positive."
)
_CRUSHED = (
    "The pressure has shrunk the box to less than twice the cutoff, so pairs are missed. Use more "
    "particles, a shorter cutoff or a lower pressure."
)
_VOIGT = {2: ([0, 1, 0], [0, 1, 1]), 3: ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])}


def minimize(
    interaction: Interaction,
    params: Params,
    position: ArrayLike,
    orientation: ArrayLike | None = None,
    *,
    box: Box,
    pressure: ArrayLike | None = None,
    periodic: Periodic = True,
) -> Particles:
    """The nearest minimum, as a state without momenta. The forces there are down to rounding.

    Its derivatives are implicit: they follow the minimum, at no cost in memory for the steps that
    led there. Nothing moves along a zero mode, so a rattler stays where it is. If no minimum is
    reached it raises an error, or under `jit` gives NaN, which a fit counts as a fault.

    It gives up after 50,000 steps. A perfect lattice feels no force even if it is unstable, so
    shake it a little first.

    Args:
        interaction: it must have an energy.
        params: its parameters.
        position: `[n, d]`, where to start.
        orientation: the same for rigid bodies.
        box: the sides, or a matrix of the cell's vectors.
        pressure: if given, the cell relaxes too: each side, or for a matrix its whole shape.
        periodic: for all axes, or for each.
    """
    _check_energy(interaction, "md.minimize")
    if isinstance(position, Particles):
        raise TypeError("md.minimize takes positions: pass state.position, and box=state.box.")
    cell = arguments.cell(box, periodic)
    if pressure is not None:
        check_number("pressure", pressure)
        arguments.all_periodic("pressure=", cell)
        interaction = interactions.sized(
            interaction, len(jnp.atleast_2d(jnp.asarray(position))), box, periodic, moves=True
        )
    place = position, orientation, box, periodic
    found: Particles = interactions.total(_minimum, interaction, params, *place, pressure)
    return found


def elastic_constants(interaction: Interaction, params: Params, state: Particles) -> jax.Array:
    """The change in tension for each strain, as the particles relax, at the nearest minimum.

    It is Voigt's matrix, in the order xx, yy, zz, yz, xz, xy, or in 2D xx, yy, xy. Under stress
    these are the stress-strain coefficients that a measurement gives. They can be differentiated
    once.

    That takes the energy's third derivative, so give an overlap a floor before raising it to a
    power below 3, as in `jnp.maximum(overlap, 1e-12) ** 2.5`.
    """
    _check_energy(interaction, "md.elastic_constants")
    position, cell = geometry(state)
    if reads_sides(interaction, params, position, cell):
        raise ValueError(
            "An md.whole term reads the box's sides, which cannot be sheared. Give the box as a "
            "matrix, and write the term for one."
        )
    place = position, getattr(state, "orientation", None), cell.box, cell.periodic
    return jnp.asarray(interactions.total(_stiffness, interaction, params, *place))


def _check_energy(interaction: Interaction, asker: str) -> None:
    if name := interactions.term_without_energy(interaction):
        raise ValueError(f"{asker} needs an energy, and an md.{name} term has none. Leave it out.")


def _minimum(
    interaction: Interaction, params: Params, coordinates: jax.Array, cell: Cell, pressure: Any
) -> tuple[Particles, Flags]:
    dtype, d = coordinates.dtype, cell.dimension
    pressure = None if pressure is None else jnp.asarray(pressure, dtype)
    there, flags = _relaxed(LocalEnthalpy.of(interaction, params, coordinates, cell, pressure))
    there = there.followed()
    position, turns = jnp.split(interactions.spoilt(there.unwrapped, flags), [d], 1)
    is_body, one, words = turns.size > 0, jnp.ones((), dtype), jnp.zeros(2, jnp.uint32)
    state = Particles(
        position=position,
        orientation=(turns if d == 3 else turns[:, 0]) if is_body else None,
        momentum=None,
        angular_momentum=None,
        mass=one,
        inertia=one if is_body else None,
        box=there.cell.box if pressure is None else interactions.spoilt(there.cell.box, flags),
        time=0 * one,
        key=words,
        clock=words[0],
        overflowed=jnp.asarray(flags[interactions.OVERFLOW]),
        periodic=cell.periodic,
    )
    return state, flags


def _stiffness(
    interaction: Interaction, params: Params, coordinates: jax.Array, cell: Cell
) -> tuple[jax.Array, Flags]:
    d, slanted = cell.dimension, replace(cell, box=cell.vectors)
    there, flags = _relaxed(LocalEnthalpy.of(interaction, params, coordinates, slanted))
    rows, columns = map(np.array, _VOIGT[d])
    units = np.eye(d)[rows, :, None] * np.eye(d)[columns, None]
    strains = jnp.asarray((units + units.mT) / 2, coordinates.dtype)
    in_voigt = lambda tensors: jnp.sum(tensors[..., None, :, :] * strains, (-2, -1))

    # The particles relax so as to make the energy least, so their moves count as constants.
    frozen = lax.stop_gradient(there)
    pushes = jax.jacrev(lambda x: in_voigt(frozen.moved(x).work()))(frozen.zero)
    pull = jax.vjp(frozen.gradient, frozen.zero)[1]
    moves = -jax.vmap(partial(solvers.least_squares, lambda x: pull(x)[0]))(pushes)

    there = there.followed()
    a, b = np.triu_indices(len(strains))
    paths = strains[a] + strains[b], moves[a] + moves[b]
    both = (
        jnp.zeros((len(strains),) * 2, moves.dtype).at[a, b].set(jax.vmap(there.curvature)(*paths))
    )
    alone = both.diagonal() / 4
    second = (both + jnp.triu(both, 1).T - alone - alone[:, None]) / 2
    # A stress that is there already is carried along by the strain, and thinned with the volume.
    work = there.work()
    carried = jnp.sum(strains[..., None] * work, -2) - strains.trace(0, 1, 2)[:, None, None] * work
    return interactions.spoilt((second + in_voigt(carried).T) / there.cell.volume, flags), flags


def _relaxed(start: LocalEnthalpy) -> tuple[LocalEnthalpy, Flags]:
    """At the minimum. It keeps the derivatives of `start`, as if the way there were a constant."""
    eps = float(jnp.finfo(start.coordinates.dtype).eps)
    shake = noise.normal(
        jnp.zeros(2, jnp.uint32), jnp.uint32(0), len(start.zero), 1, start.zero.dtype
    )

    def one_round(carry: Any) -> Any:
        here, _, count = carry
        rounding = eps * (abs(here.coordinates[:, : here.cell.dimension]).max() + here.length)
        slope, shaken = lax.map(
            here.gradient, np.array([[0], [_PROBE]], np.int32) * rounding * shake.T
        )
        stiffness = abs(shaken - slope).max() / (_PROBE * rounding)
        limits = {
            "longest": _LONGEST_STEP * here.length,
            "tolerance": (_ROUNDINGS + count) * rounding * stiffness,
        }
        # With no stiffness yet, the first step is the longest.
        stiffness = jnp.maximum(stiffness, abs(slope).max() / here.length)
        stiffness = jnp.where(stiffness > 0, stiffness, 1)
        unknowns = solvers.descend(here.gradient, slope, stiffness=stiffness, most=_STEPS, **limits)
        return here.moved(unknowns), abs(slope).max() - limits["tolerance"], count + 1

    def lost_cell(cell: Cell) -> dict[str, Any]:
        if frozen.pressure is None:
            return {}
        is_torn = (frozen.pressure < 0) & (cell.volume > _MOST_GROWTH * frozen.cell.volume)
        return {_TORN: is_torn, _CRUSHED: interactions.too_small(start.interaction, cell)}

    def goes_on(carry: Any) -> jax.Array:
        here, excess, count = carry
        is_lost = jnp.array(list(lost_cell(here.cell).values()), bool).any()
        return jnp.asarray((excess > 0) & (count < _ROUNDS) & ~is_lost)

    frozen = lax.stop_gradient(start)
    end, excess, _ = lax.while_loop(goes_on, one_round, (frozen, jnp.ones_like(start.length), 0))
    end = lax.stop_gradient(end)
    flags = {
        interactions.OVERFLOW: end.find(interactions.FORCES)[1],
        **interactions.faults(start.interaction, frozen.params, end.unwrapped, end.cell),
    }
    if frozen.pressure is not None:
        del flags[interactions.SMALL_BOX]
    flags |= lost_cell(end.cell)
    flags[_NOT_REACHED] = ~(excess <= 0) & ~jnp.array(list(flags.values())).any()
    with_slopes = lambda new, old: new + (old - lax.stop_gradient(old))
    place = jax.tree.map(with_slopes, (end.coordinates, end.cell), (start.coordinates, start.cell))
    return replace(start, coordinates=place[0], cell=place[1]), flags
