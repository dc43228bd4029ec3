"""One iteration as pure functions: draw the replicas, take the step, and report."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import memory, trees
from bptt_fit.errors import InputError
from bptt_fit.estimators.replicas import over_replicas
from bptt_fit.estimators.rollout import advance
from bptt_fit.pipeline import Step
from bptt_fit.pipeline.iterates import with_slow_params
from bptt_fit.runs.definition.experiment import Experiment, is_recipe, simulation_of
from bptt_fit.runs.loop.carry import Carry
from bptt_fit.runs.loop.trajectories import particles
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.types import Flags, Params, PyTree, Results, State

_REDRAWN = "A persistent replica was flagged or not finite, so it is redrawn and counted."

_RECORDED = (
    *("grad", "grad_error", "units", "grad_norm", "free_grad", "snr", "growth", "sample_norm"),
    *("clipped", "clipped_share", "clip_cosine", "unclipped_snr"),
    *("dropped", "dropped_share", "rejected"),
)

EXTRAS = {"gradients": "sample_grad", "snapshots": "snapshot"}
"""What is recorded only on request, and a name in the history that shows that it was."""


class Stream(IntEnum):
    """A run's independent uses of randomness. The numbers are part of what a seed means."""

    START = 0
    REPLICAS = 1
    EVALUATION = 2
    SCAN = 3
    TRAJECTORY = 4
    AUDIT = 5


Supplier: TypeAlias = Callable[[Carry, jax.Array, int], State]
"""`(carry, key, index) -> replicas`, whose randomness comes from `key` and `index` alone."""


class Report(NamedTuple):
    """An iteration's row of each recorded dataset, and what the user should hear of."""

    row: dict[str, Any]
    reasons: Flags
    cautions: Flags


def stream_key(seed: int, stream: Stream) -> jax.Array:
    """The root key of one stream."""
    return jax.random.fold_in(jax.random.key(seed), int(stream))


def starting_values(experiment: Experiment, seed: int) -> tuple[Params, PyTree]:
    """The parameters and the update rule's state before the first iteration."""
    params = _strong(_value(experiment.params, stream_key(seed, Stream.START)))
    opt_state = _value(experiment.opt_state, params)
    if isinstance(experiment.step, Step):
        params, opt_state = with_slow_params(params, opt_state)
    return params, opt_state


def start(experiment: Experiment, seed: int) -> Carry:
    """The carry before the first iteration."""
    params, opt_state = starting_values(experiment, seed)
    carry = Carry(params, opt_state, experiment.aux)
    shapes = replica_shapes(experiment, params)
    if make_room := simulation_of(experiment).start:
        carry = carry._replace(aux=make_room(params, shapes, carry.aux))
    if experiment.persistent:
        # Placeholders, all stale: the first draw is then a redraw, and compiles with it.
        replicas = memory.zeros(shapes)
        carry = carry._replace(replicas=replicas, stale=jnp.ones(experiment.replicas, bool))
    return _strong(carry)


def iterate(
    experiment: Experiment, record: frozenset[str], carry: Carry, replicas: State
) -> tuple[Carry, Report]:
    """One step on `replicas`, which come from `supplier`."""
    params, opt_state, given, aux, clipped = experiment.step(
        carry.params, carry.opt_state, replicas, carry.aux
    )
    results, info = Results.of(given), given.info
    row = {
        "params": carry.params,
        "loss": results.loss,
        "mean_loss": info.loss,
        **{name: getattr(info, name) for name in _RECORDED},
        "metrics": dict(results.metrics) or None,
    }
    if "gradients" in record:
        row |= {"sample_grad": results.grad, "clipped_grad": clipped}
    if "snapshots" in record:
        row["snapshot"] = particles(jax.tree.map(lambda x: x[0], results.state))
    following, reasons = Carry(params, opt_state, aux), dict(info.reasons)
    if experiment.persistent:
        stale = _spoiled(results, experiment.replicas)
        following = following._replace(replicas=results.state, stale=stale)
        row["redrawn"], reasons[_REDRAWN] = stale.sum(), stale.any()
    row = {name: value for name, value in row.items() if value is not None}
    return _strong(following), Report(row, reasons, dict(results.cautions))


def supplier(experiment: Experiment, devices: Devices) -> Supplier:
    """Gives fresh replicas, or the persistent ones with the stale among them redrawn.

    It is a program of its own, so that a scan or another window does not compile it again.
    """

    def supply(params: Params, replicas: State, stale: Any, key: jax.Array, index: Any) -> State:
        key = jax.random.fold_in(key, index)
        if stale is None:
            return _draw(experiment, key, params)
        return _strong(_redraw(experiment, key, params, replicas, stale))

    program = devices.jit(supply, replicas_at=1, read=False, brief=True)
    return lambda c, key, index: program(c.params, c.replicas, c.stale, key, np.uint32(index))


def replica_shapes(experiment: Experiment, params: Params) -> State:
    """The shapes and dtypes of what a supplier gives."""
    return jax.eval_shape(lambda: _draw(experiment, jax.random.key(0), params))


def _value(given: Any, argument: Any) -> PyTree:
    return given(argument) if is_recipe(given) else given


def _strong(tree: PyTree) -> PyTree:
    """Arrays with no weak types, which would make the second iteration compile again."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def _draw(experiment: Experiment, key: jax.Array, params: Params) -> State:
    keys = jax.random.split(key, experiment.replicas)
    return _strong(over_replicas(experiment.init, (0, None))(keys, params))


def _redraw(
    experiment: Experiment, key: jax.Array, params: Params, replicas: State, stale: jax.Array
) -> State:
    """`replicas`, with the stale ones replaced by fresh ones that have warmed up."""
    dynamics = simulation_of(experiment).dynamics

    def renew(is_stale: jax.Array, fresh: State, old: State) -> State:
        if dynamics is not None and experiment.warm_up:
            fresh = advance(dynamics, params, fresh, experiment.warm_up)
        return jax.tree.map(lambda new, kept: jnp.where(is_stale, new, kept), fresh, old)

    return jax.lax.cond(
        stale.any(),
        lambda: over_replicas(renew)(stale, _draw(experiment, key, params), replicas),
        lambda: replicas,
    )


def _spoiled(results: Results, count: int) -> jax.Array:
    """`[replica]`: whether a fault was raised for it, or its state is not finite."""
    if results.state is None:
        raise InputError("persistent replicas need the simulation's results to have a `.state`")
    spoiled = ~jax.vmap(trees.all_finite, axis_size=count)(results.state)
    for flag in results.faults.values():
        spoiled |= flag.reshape(count, -1).any(1)
    return spoiled
