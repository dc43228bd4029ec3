"""What spoils a replica, and which parameters the model represents badly."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels.neighbors import largest_of_replicas
from bptt_fit.md import (
    interactions,
    long_bonds,
    spinning,
)
from bptt_fit.md.dynamics.model import Model
from bptt_fit.md.state import Particles, cell_of
from bptt_fit.types import Flags, Params

_RUNAWAY = (
    "Particles are flying apart: one crosses half of the box in a step, or is 10,000 boxes away. "
    "Lower dt, or start from a state without overlaps."
)
_NEGATIVE_KT = "kT(params, time) is below zero. Bound the parameter that sets it, or learn log kT."


def faults(model: Model, params: Params, state: Particles) -> Flags:
    cell = cell_of(state)
    # Along an open axis, the box may be a mere formality.
    sizes = cell.where_periodic(cell.heights, jnp.maximum(cell.heights, 2 * model.length))
    runaway = jnp.any(jnp.abs(cell.above_faces(state.position)) > 1e4 * sizes)
    if state.momentum is not None:
        stride = state.momentum * model.numbers.dt / state.mass[..., None]
        runaway |= jnp.any(jnp.abs(cell.above_faces(stride)) > sizes / 2)
    kT = model.kT_at(model.numbers, params, state.time - model.numbers.dt / 2)
    of_box = {interactions.SMALL_BOX: interactions.too_small(model.interaction, cell)}
    flags = {
        interactions.OVERFLOW: state.overflowed,
        _RUNAWAY: runaway,
        **(model.barostat.faults(cell, model.cell) if model.barostat else of_box),
        **interactions.term_faults(model.interaction, model.schedule(params, state.time), cell),
        _NEGATIVE_KT: kT < 0,
    }
    if model.linked:
        flags[long_bonds.TOO_LONG] = _has_long_bonds(model, params, state, kT)
    if spinning.is_top(model.inertia, model.cell.dimension) and model.integrator.has_momenta:
        flags[spinning.TOO_FAST] = spinning.loses_energy(state, model.numbers.dt)
    return flags


def cautions(model: Model, params: Params) -> Flags:
    start = jnp.zeros(())
    at_start = jax.tree.map(jnp.asarray, model.schedule(params, start))
    kT = model.kT_at(model.numbers, params, start)
    dimension = model.cell.dimension
    spacing = float(model.cell.volume / model.n) ** (1 / dimension)
    flags = interactions.of_any_term(
        model.interaction, lambda term: term.cautions(at_start, dimension, kT, spacing)
    )
    if model.inertia is not None and not model.integrator.has_momenta:
        flags[spinning.TOO_FAR] = spinning.turns_too_far(
            model.inertia,
            model.cell.dimension,
            kT,
            model.numbers.dt,
            model.numbers.rotational_gamma,
        )
    return flags


def _has_long_bonds(model: Model, params: Params, state: Particles, kT: jax.Array) -> jax.Array:
    now, cell = model.schedule(params, state.time), cell_of(state)
    rows = jnp.column_stack([x for x in (state.position, state.orientation) if x is not None])
    found = jnp.array(False)
    for index, term in enumerate(model.linked):
        found |= long_bonds.rests_beyond(term, now, state.position, cell)
        if state._overstretched is not None:
            pulls = partial(long_bonds.pulls_beyond, term, now, rows, cell, kT)
            stretched = state._overstretched[index]
            found |= stretched & lax.cond(largest_of_replicas(stretched), pulls, lambda: False)
    return found
