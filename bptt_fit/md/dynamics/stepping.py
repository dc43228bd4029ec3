"""Runs of steps, as calls of a kernel with the barostat's moves between them."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit import kernels
from bptt_fit.md import (
    interactions,
    long_bonds,
    moves,
    planning,
    rotation,
    rounding,
)
from bptt_fit.md.coordinates import Packed
from bptt_fit.md.dynamics.model import Model, Numbers
from bptt_fit.md.state import Particles, cell_of
from bptt_fit.trees import shapes
from bptt_fit.types import Params

# A kernel call tabulates the schedule for each of its steps, so long runs are cut into pieces.
_LONGEST_CALL = 1000


def advance(
    model: Model, numbers: Numbers, params: Params, state: Particles, steps: int
) -> Particles:
    numbers, state = _settled(model, numbers, state)
    run = partial(_run, model, numbers, params)
    if model.barostat and steps:
        return model.barostat.advance(run, partial(_rescaled, model, numbers, params), state, steps)
    pieces, rest = divmod(steps, _LONGEST_CALL)
    if pieces:
        piece = lambda state, _: (run(state, _LONGEST_CALL, _LONGEST_CALL), None)
        state, _ = lax.scan(piece, state, length=pieces)
    return run(state, rest, rest) if rest else state


def trajectory(model: Model, numbers: Numbers, params: Params, state: Particles, steps: int) -> Any:
    """All of its states are kept, so a schedule's table is no reason to cut it up."""
    numbers, state = _settled(model, numbers, state)
    if not model.barostat:
        return _run(model, numbers, params, state, steps, steps, every_step=True)
    step = jax.checkpoint(partial(advance, model, numbers, params, steps=1), prevent_cse=False)
    return lax.scan(lambda state, _: (step(state),) * 2, state, length=steps)[1]


def _settled(model: Model, numbers: Numbers, state: Particles) -> tuple[Numbers, Particles]:
    """With the types that a run returns, since a scan's must hold still."""
    dtype = jnp.result_type(state.position, jnp.float32)
    if shapes(state._stiffness) != shapes(fresh := model.no_stiffness(dtype)):
        state = replace(state, _stiffness=fresh)  # it comes from a system with another barostat
    state = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, state)
    if state.orientation is not None and model.cell.dimension == 3:
        state = state.replace(orientation=rotation.normalized(state.orientation))
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), numbers), state


def _rescaled(model: Model, numbers: Numbers, params: Params, state: Particles) -> Particles:
    assert model.barostat is not None
    kT = model.kT_at(numbers, params, state.time)
    pressure = model.barostat.pressure_at(params, state.time)
    return model.barostat.moved(model.schedule(params, state.time), state, kT, pressure)


def _run(
    model: Model,
    numbers: Numbers,
    params: Params,
    state: Particles,
    room: int,
    steps: Any,
    *,
    every_step: bool = False,
) -> Particles:
    """One call of a kernel. `steps` may be traced, and is at most `room`."""
    dimension, dt = model.cell.dimension, numbers.dt
    packed = Packed.of(state)
    coordinates, momenta = packed.coordinates, packed.momenta
    time_at = lambda stage: state.time + rounding.with_error(stage * dt, state._time_error)
    turning = coordinates.shape[1] - dimension
    noise_size = dimension + min(turning, 3) if model.integrator.has_friction else 0
    # What differs between particles travels with them; the rest is the same in every lane.
    inertias: dict[str, Any] = {
        "mass": (state.mass, 0),
        "inertia": (state.inertia, int(dimension == 3)),
    }
    own = {
        name: value.reshape(model.n, -1)
        for name, (value, rank) in inertias.items()
        if value is not None and value.ndim > rank
    }

    def move(stage: Any, q: Any, p: Any, attributes: Any, noise: Any) -> Any:
        starts = np.cumsum([0, *(columns.shape[1] for columns in own.values())])
        pieces = jnp.split(attributes, starts[:-1] + len(attributes) - starts[-1])
        found = dict(zip(own, pieces[1:], strict=True))
        mass, inertia = (found.get(name, value) for name, (value, _) in inertias.items())
        kT = model.kT_at(numbers, params, time_at(stage.astype(dt.dtype) + 0.5))
        body = lambda part, *rest: moves.Body(q[part], p[part], noise[part], *rest)
        centre = body(np.s_[:dimension], mass, numbers.gamma)
        turn = body(np.s_[dimension:], inertia, numbers.rotational_gamma) if turning else None
        return model.integrator.advance(centre, turn, dt, kT)

    now = planning.Situation(
        lambda stage: model.schedule(params, time_at(stage.astype(dt.dtype))),
        coordinates,
        cell_of(state),
        list(own.values()),
        packed.shift[:, :dimension],
    )
    plan = interactions.plan(model.interaction, now)
    sizes = coordinates.shape[1], coordinates.shape[1], plan.attributes.shape[1], noise_size
    rows = (jax.ShapeDtypeStruct((size,), dt.dtype) for size in sizes)
    run = kernels.Integration(
        plan=plan,
        momenta=momenta,
        move=kernels.Traced.of(move, np.int32(0), *rows),
        kicks=model.integrator.kicks(dt) * (steps > 0),
        key=state.key,
        clock=state.clock,
        length=jnp.asarray(steps, jnp.int32),
        steps=room,
        noise_size=noise_size,
        every_step=every_step,
    )
    moved, momenta, overflowed = kernels.integrate(run)

    def after(steps: Any, moved: jax.Array, momenta: jax.Array) -> Particles:
        elapsed = rounding.with_error(steps * dt, state._time_error)
        time, time_error = rounding.add(state.time, elapsed, state._time_error)
        return packed.unpack(moved, momenta).replace(
            time=time,
            _time_error=time_error,
            clock=state.clock + jnp.asarray(steps, jnp.uint32),
            overflowed=state.overflowed | overflowed,
            _overstretched=_overstretched(model, state, coordinates, moved),
        )

    if every_step:
        return jax.vmap(after)(jnp.arange(1, room + 1), moved, momenta)
    return after(steps, moved, momenta)


def _overstretched(model: Model, state: Particles, before: jax.Array, after: jax.Array) -> Any:
    if state._overstretched is None:
        return None
    old, new = (x[:, : model.cell.dimension] for x in (before, after))
    changed = [long_bonds.changed_images(x, old, new, cell_of(state)) for x in model.linked]
    return state._overstretched | jnp.stack(changed)
