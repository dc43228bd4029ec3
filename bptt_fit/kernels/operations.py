"""What can be done with a plan. Each result is NaN if a neighbour list overflowed, and says so."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels import dense, fused, moving, reference
from bptt_fit.kernels.backends import Implementations, choose
from bptt_fit.kernels.binding import bind
from bptt_fit.kernels.plan import Integration, Plan


def energy(plan: Plan) -> tuple[jax.Array, jax.Array]:
    """The total energy, and whether a list overflowed. No pass may give forces."""
    implementations = Implementations(fused.ENERGY, reference.energy_rules)
    total, overflow = _of_passes(plan, implementations, plan.weights.shape)
    return _spoilt(plan, total + _whole_energy(plan, plan.coordinates), overflow)


def forces(plan: Plan) -> tuple[jax.Array, jax.Array]:
    """The force on each of the coordinates, and whether a list overflowed."""
    return _spoilt(plan, *_forces(plan))


def integrate(run: Integration) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The coordinates and momenta, and whether a list overflowed."""
    q, p, overflow = _step_by_step(run) if run.plan.whole else _in_one_call(run)
    return jnp.where(overflow > 0, jnp.nan, q), jnp.where(overflow > 0, jnp.nan, p), overflow > 0


def _spoilt(plan: Plan, value: jax.Array, overflow: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A list leaves out a particle that is nowhere, so its NaN has to be put back.
    spoilt = (overflow > 0) | ~jnp.isfinite(plan.coordinates).all()
    return value * jnp.where(spoilt, jnp.nan, 1).astype(value.dtype), overflow > 0


def _of_passes(plan: Plan, implementations: Implementations, shape: tuple[int, ...]) -> Any:
    shapes = [jax.ShapeDtypeStruct(x, plan.coordinates.dtype) for x in (shape, ())]
    if not plan.passes:
        return [jnp.zeros_like(x) for x in shapes]
    chooser = partial(choose, plan.backend, implementations)
    return bind(chooser, replace(plan, whole=()), shapes, [])


def _whole_energy(plan: Plan, coordinates: jax.Array) -> jax.Array:
    parts = (function(plan.stage, coordinates, plan.cell)[0] for function in plan.whole)
    return sum(parts, jnp.zeros(plan.weights.shape, coordinates.dtype))


def _forces(plan: Plan) -> tuple[jax.Array, jax.Array]:
    q = plan.coordinates
    force, overflow = _of_passes(
        plan, Implementations(fused.FORCES, reference.force_rules), q.shape
    )
    return force - jax.grad(_whole_energy, 1)(plan, q), overflow


def _in_one_call(run: Integration) -> Any:
    like = partial(jax.ShapeDtypeStruct, dtype=run.momenta.dtype)
    implementations = Implementations(
        fused.RUN, reference.run_rules, dense.RUN if dense.suits(run) else None
    )
    chooser = partial(choose, run.plan.backend, implementations)
    rows = like(run.result_shape)
    return bind(chooser, run, [rows, rows, like(())], [like(run.tape_shape)])


def _step_by_step(run: Integration) -> Any:
    """The loop in JAX, which calls a back end for the forces of the passes alone."""

    # The move comes first, so that the reverse pass need not find the force again.
    @partial(jax.checkpoint, prevent_cse=False)
    def one_stage(carry: Any, stage: jax.Array) -> Any:
        q, p, overflow = carry
        q, p = moving.moved(run, jnp.where(stage == 0, run.steps, stage - 1), q, p)
        force, more = _forces(moving.plan_at(run, stage, q))
        closed = (q, p + run.kicks[2] * force) if run.every_step else ()
        return (q, p + moving.kick(run, stage) * force, overflow + more), closed

    start = run.plan.coordinates, run.momenta, jnp.zeros((), run.momenta.dtype)
    (q, p, overflow), path = lax.scan(one_stage, start, moving.stages(run))
    return *moving.result(run, (q, p), path), overflow
