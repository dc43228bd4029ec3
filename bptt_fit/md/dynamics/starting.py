"""A replica's first state."""

from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit.md import (
    interactions,
    moves,
)
from bptt_fit.md.dynamics.model import Model
from bptt_fit.md.state import Particles, key_words
from bptt_fit.types import Params


def first_state(model: Model, key: jax.Array, params: Params) -> Particles:
    place, turn, push, noise = jax.random.split(key, 4)
    shape, time = (model.n, model.cell.dimension), jnp.zeros((), float)
    position = jnp.asarray(model.positions(place), float)
    if position.shape != shape:
        raise ValueError(f"positions must have shape {list(shape)}; got {list(position.shape)}.")
    mass, kT = jnp.asarray(model.mass, float), model.kT_at(model.numbers, params, time)

    pushes, spins = jax.random.normal(push, (2, *shape))

    def thermal(normals: jax.Array, inertia: jax.Array) -> Any:
        return moves.thermal(normals, inertia, kT) if model.integrator.has_momenta else None

    orientation = inertia = angular_momentum = None
    if model.inertia is not None:
        given = model.orientations(turn)
        orientation = interactions.checked_orientation("orientations", given, position)
        inertia = jnp.asarray(model.inertia, float)
        angular_momentum = thermal(spins if shape[1] == 3 else spins[:, 0], inertia)
    return Particles(
        position,
        orientation,
        thermal(pushes, mass[..., None]),
        angular_momentum,
        mass,
        inertia,
        jnp.asarray(model.cell.box, float),
        time,
        key_words(noise),
        jnp.zeros((), jnp.uint32),
        jnp.zeros((), bool),
        model.cell.periodic,
        _position_error=jnp.zeros_like(position),
        _orientation_error=jax.tree.map(jnp.zeros_like, orientation) if shape[1] == 2 else None,
        _time_error=jnp.zeros_like(time),
        _overstretched=jnp.zeros(len(model.linked), bool) if model.linked else None,
        _stiffness=model.no_stiffness(position.dtype),
    )
