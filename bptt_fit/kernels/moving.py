"""The parts of one stage of a run, in plain JAX."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit.kernels import noise
from bptt_fit.kernels.plan import Integration, Plan


def stages(run: Integration) -> jax.Array:
    return jnp.arange(run.steps + 1, dtype=jnp.int32)


def of_passes(run: Integration, stage: jax.Array) -> jax.Array:
    """The stage that the passes see. A schedule need not be defined past the run's end."""
    return run.plan.stage + jnp.minimum(stage, run.length)


def of_move(run: Integration, stage: jax.Array) -> jax.Array:
    return run.plan.stage + jnp.clip(stage, 0, jnp.maximum(run.length - 1, 0))


def plan_at(run: Integration, stage: jax.Array, q: jax.Array) -> Plan:
    return replace(run.plan, coordinates=q, stage=of_passes(run, stage))


def kick(run: Integration, stage: jax.Array) -> jax.Array:
    which = jnp.where(stage == 0, 0, jnp.where(stage < run.length, 1, 2))
    return jnp.where(stage <= run.length, run.kicks[which], 0)


def moved(
    run: Integration, stage: jax.Array, q: jax.Array, p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The move that follows `stage`; none follows the last."""
    assert run.move is not None
    last, clock = stage >= run.length, run.clock + stage.astype(jnp.uint32)
    normals = noise.normal(run.key, clock, len(q), run.noise_size, q.dtype)
    new = jax.vmap(partial(run.move, of_move(run, stage)))(q, p, run.plan.attributes, normals)
    return jnp.where(last, q, new[0]), jnp.where(last, p, new[1])


def result(run: Integration, last: Sequence[Any], path: Sequence[Any]) -> Sequence[Any]:
    """A run's coordinates and momenta, from the `last` ones or the `path` through the stages."""
    return [x[1:] for x in path] if run.every_step else last


def result_bars(run: Integration, cotangents: Sequence[Any]) -> tuple[Any, Any]:
    """The transpose of `result`. Without `every_step`, each stage's cotangents are plain zeros."""
    if run.every_step:
        path = [jnp.pad(x, [(1, 0), (0, 0), (0, 0)]) for x in cotangents]
        return [jnp.zeros_like(run.momenta)] * 2, path
    return cotangents, [jnp.zeros(run.steps + 1, run.momenta.dtype)] * 2
