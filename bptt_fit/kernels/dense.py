"""Runs on an accelerator, where a small system's step costs by the launch.

The fused back end's routines hold only scalar arithmetic, so XLA makes few kernels of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels import moving
from bptt_fit.kernels.binding import Arrays, Rules, Varied
from bptt_fit.kernels.dense_stage import Columns, Counters, Stage, added
from bptt_fit.kernels.groups import Pairs, Triplets
from bptt_fit.kernels.plan import Integration
from bptt_fit.kernels.routines import Rows, Task
from bptt_fit.kernels.run_routines import RunRoutines

MOST_PARTICLES = 1024

_STATE, _BARS = (Rows.COORDINATES, Rows.MOMENTA), (Rows.COORDINATES_BAR, Rows.MOMENTA_BAR)


def suits(run: Integration) -> bool:
    kinds = {type(group) for group in run.plan.groups}
    return Triplets not in kinds and (Pairs not in kinds or len(run.momenta) <= MOST_PARTICLES)


def _split(names: tuple[Rows, ...], arrays: Any) -> Columns:
    """Of arrays `[column, n]`."""
    named = zip(names, arrays, strict=True)
    return {(name, k): x for name, array in named for k, x in enumerate(array)}


def _stacked(columns: Columns, names: tuple[Rows, ...], size: int) -> jax.Array:
    """`[name, column, n]`. Stacking twice would be two launches."""
    zeros = jnp.zeros_like(columns[names[0], 0])
    flat = [columns.get((name, k), zeros) for name in names for k in range(size)]
    return jnp.stack(flat).reshape(len(names), size, -1)


def _starting_rows(run: Integration) -> Columns:
    return _split(
        _STATE, [jnp.hstack([run.plan.coordinates, run.plan.attributes]).T, run.momenta.T]
    )


def _kicked(rows: Columns, name: Rows, kick: Any) -> Columns:
    """A stage hands on its kick apart from its rows, since adding it would take launches."""
    return added(rows, _split((name,), [kick]))


def _run(run: Integration, record: bool) -> tuple[Arrays, Arrays]:
    routines = RunRoutines.of(run, jax.tree.map(lambda _: False, run), Task.FORCE)
    inputs, start, size = routines.inputs(run), _starting_rows(run), run.momenta.shape[1]
    no_kick = list(jnp.zeros_like(run.momenta.T))

    # The move comes first, so that no row is needed after it has been overwritten.
    def one_stage(carry: Any, given: Any) -> Any:
        last, stage = (Stage(run, routines, inputs["fixed"], *x) for x in given)
        rows, _ = last.move(start | _kicked(carry[0], Rows.MOMENTA, carry[1]))
        pushed, _ = stage.interact(rows | _split(_STATE[1:], [no_kick]))
        kick = [pushed[Rows.MOMENTA, k] for k in range(size)]
        kicked = lambda share: _kicked(rows, Rows.MOMENTA, [share * x for x in kick])
        state = lambda share: _stacked(kicked(share), _STATE, size)
        kept = [state(stage.counters.closing)] * run.every_step, [state(1)] * record
        return ({key: rows[key] for key in carry[0]}, kick), kept

    stages = inputs["varying"], Counters.of(run)
    earlier = jax.tree.map(lambda x: jnp.roll(x, 1, 0), stages)  # the last stage has no move
    first = {key: x for key, x in start.items() if key[1] < size}, no_kick
    (end, kick), kept = lax.scan(one_stage, first, (earlier, stages))
    last = _stacked(_kicked(end, Rows.MOMENTA, kick), _STATE, size)
    last, (path, tape) = jax.tree.map(lambda x: x.mT, (last, kept))
    rows = moving.result(run, last, path and jnp.unstack(path[0], axis=1))
    return [*rows, jnp.zeros((), run.momenta.dtype)], tape


def _run_adjoint(varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    run = varied.inputs
    routines = RunRoutines.of(run, varied.wanted, Task.FORCE_ADJOINT)
    inputs, pull = jax.vjp(lambda values: routines.inputs(varied.rebuild(values)), varied.values)
    start, size = _starting_rows(run), run.momenta.shape[1]
    width = size + run.plan.attributes.shape[1]
    with_kick = lambda bars, kick: _kicked(bars, Rows.COORDINATES_BAR, kick)

    def one_stage(carry: Any, taped: Any) -> Any:
        (bars, of_kick, fixed), (given, state, (q_seed, p_seed)) = carry, taped
        stage = Stage(run, routines, inputs["fixed"], *given)
        seeds = lambda *x: _split(_BARS[-len(x) :], [y.T for y in x]) if run.every_step else {}
        closed = stage.counters.closing * p_seed
        rows, of_move = stage.move(start | _split(_STATE, state) | with_kick(bars, of_kick))
        rows = added(rows, seeds(q_seed, closed))
        kicked, of_passes = stage.interact(rows | _split(_BARS[:1], [jnp.zeros_like(of_kick)]))
        rows = added(rows, seeds(p_seed - closed))
        more, varying = zip(*of_passes, of_move, strict=True)
        fixed = [x if y is None else x + y for x, y in zip(fixed, more, strict=True)]
        return (
            {key: rows[key] for key in bars},
            _stacked(kicked, _BARS[:1], width)[0],
            fixed,
        ), varying

    last, seeds = moving.result_bars(run, cotangents[:2])
    padded = jnp.pad(jnp.stack(last).mT, [(0, 0), (0, width - size), (0, 0)])
    end = _split(_BARS, padded), jnp.zeros_like(padded[0]), [*map(jnp.zeros_like, inputs["fixed"])]
    taped = (inputs["varying"], Counters.of(run)), tape[0].mT, seeds
    (*carried, fixed), varying = lax.scan(one_stage, end, taped, reverse=True)
    bars = _stacked(with_kick(*carried), _BARS, width)
    both = zip(inputs["varying"], varying, strict=True)
    found = {
        "coordinates": [bars[0, :size].T],
        "attributes": [bars[0, size:].T],
        "momenta": [bars[1, :size].T],
        "fixed": fixed,
        "varying": [jnp.zeros_like(like) if x is None else x for like, x in both],
    }
    return list(pull(found)[0])


RUN = Rules(_run, _run_adjoint)
