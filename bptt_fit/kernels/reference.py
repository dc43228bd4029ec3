"""The `"xla"` back end: plain JAX that runs on every device, and that the fused one must match.

Its calculus is JAX's own. Like the fused back end, it keeps only states for the adjoint.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.kernels import moving
from bptt_fit.kernels.binding import Arrays, Rules, Varied
from bptt_fit.kernels.lists import Chunk, Chunking, ItemList, item_list
from bptt_fit.kernels.plan import Gives, Integration, Plan

CPU = Chunking(all_pairs_up_to=32, chunks=32)
ACCELERATOR = Chunking(all_pairs_up_to=256, chunks=4)

_SKIN = 0.12  # of the cutoff
# Among so few particles, a search at every step costs less than the pairs in a skin.
_SKINLESS = 100

# The links of a masked item, in cutoffs: in range, and on no axis or plane of symmetry.
_HARMLESS = ((0.48, 0.54, 0.3), (-0.51, 0.36, 0.42))


@dataclass(frozen=True)
class _Lists:
    """A list for each of a plan's groups, and what each has found."""

    lists: list[ItemList]
    found: list[Any]

    @classmethod
    def empty(cls, plan: Plan, layout: Chunking) -> Self:
        lists = [item_list(x, len(plan.coordinates), plan.cell, layout) for x in plan.groups]
        return cls(lists, [one.empty() for one in lists])

    def refreshed(self, plan: Plan, skin: float) -> Self:
        position, pairs = plan.coordinates[:, : plan.cell.dimension], self._pairs()
        return replace(
            self, found=[x.refreshed(old, position, plan.cell, skin) for x, old in pairs]
        )

    @property
    def overflowed(self) -> jax.Array:
        return jnp.array([one.overflowed(found) for one, found in self._pairs()]).any()

    def summed(self, function: Any, total: Any, plan: Plan, passes: list[int]) -> Any:
        """`total`, plus `function(a pass's place, chunk)` for every chunk of these passes."""
        for index in passes:
            one, found = self._pairs()[plan.passes[index].group]
            add = lambda total, chunk, k=index: jax.tree.map(jnp.add, total, function(k, chunk))
            total = one.fold(add, total, found)
        return total

    def _pairs(self) -> list[tuple[ItemList, Any]]:
        return list(zip(self.lists, self.found, strict=True))


def _columns(rows: jax.Array, indices: jax.Array) -> list[jax.Array]:
    """Some rows, as one long array a column: a short last axis wastes most of a vector unit."""
    taken = rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return list(jnp.unstack(taken, axis=1))


def _visit(plan: Plan, densities: jax.Array | None, index: int, chunk: Chunk) -> jax.Array:
    """A chunk's energy, or what it adds to the densities or the forces of all particles."""
    one, dimension = plan.passes[index], plan.cell.dimension
    cutoff, live = plan.groups[one.group].cutoff, chunk.live
    whole_rows = jnp.concatenate([plan.coordinates, plan.attributes], axis=1)
    rows = [_columns(whole_rows, member) for member in chunk.members]
    links = [
        plan.cell.nearest_by_axis([b[k] - a[k] for k in range(dimension)])
        for a, b in pairwise(rows)
    ]
    if cutoff is not None:
        # Masked on both sides of the function, or 0 × NaN would reach the derivatives.
        for link in links:
            live &= ~(sum(x * x for x in link) >= cutoff**2)
        links = [
            [jnp.where(live, x, cutoff * safe) for x, safe in zip(link, harmless, strict=False)]
            for link, harmless in zip(links, _HARMLESS, strict=False)
        ]
        rows = [[jnp.where(live, x, lax.stop_gradient(x)) for x in row] for row in rows]
    results = jax.vmap(partial(one.function, plan.stage))(
        [jnp.stack(link, 1) for link in links],
        [jnp.stack(row, 1) for row in rows],
        [] if densities is None else [densities[member] for member in chunk.members],
        chunk.number.astype(whole_rows.dtype),
    )
    if one.gives is Gives.ENERGY:
        return jnp.sum(jnp.where(live, results[0].T, 0), -1)
    if one.gives is Gives.BINS:
        bins, added = results[0].astype(jnp.int32), jnp.where(live[:, None], results[1], 0)
        return jnp.zeros_like(plan.weights).at[bins].add(added, mode="clip")
    total = jnp.zeros((len(whole_rows), results[0].shape[1]), whole_rows.dtype)
    for member, result in zip(chunk.members, results, strict=True):
        total = total.at[member].add(jnp.where(live[:, None], result, 0))
    return total


def _no_densities(plan: Plan) -> jax.Array:
    return jnp.zeros((len(plan.coordinates), plan.densities), plan.coordinates.dtype)


def _reversed(plan: Plan, lists: _Lists, x: Any, first: Any, last: Any, densities: Any) -> Any:
    """A derivative in `x`, by the chain rule through the densities.

    `first(x, pass, chunk)` is what a first pass adds to `densities`. `last(x, densities, pass,
    chunk)` is a last pass's share of the derivatives in `x` and in the densities.
    """
    zeros = jax.tree.map(jnp.zeros_like, (x, densities))
    densities = lists.summed(partial(first, x), densities, plan, plan.first_passes)
    bar, densities_bar = lists.summed(partial(last, x, densities), zeros, plan, plan.last_passes)
    weighted = lambda x, index, chunk: jnp.vdot(densities_bar, first(x, index, chunk))
    return lists.summed(partial(jax.grad(weighted), x), bar, plan, plan.first_passes)


def _chunk_densities(plan: Plan, q: jax.Array, index: int, chunk: Chunk) -> jax.Array:
    return _visit(replace(plan, coordinates=q), None, index, chunk)


def _chunk_forces(plan: Plan, q: jax.Array, densities: jax.Array, index: int, chunk: Chunk) -> Any:
    """A last pass's force on the coordinates, and that on the densities."""
    visit = lambda q, densities: _visit(replace(plan, coordinates=q), densities, index, chunk)
    if plan.passes[index].gives is Gives.FORCES:
        return visit(q, densities), jnp.zeros_like(densities)
    return jax.grad(lambda *x: -visit(*x), (0, 1))(q, densities)


def _force(plan: Plan, lists: _Lists) -> Any:
    first, last = partial(_chunk_densities, plan), partial(_chunk_forces, plan)
    return _reversed(plan, lists, plan.coordinates, first, last, _no_densities(plan))


def _force_bar(plan_of: Callable[[Any], Plan], x: Any, lists: _Lists, direction: Any) -> Any:
    """The gradient in `x` of the force's product with `direction`."""

    def first(x: Any, index: int, chunk: Chunk) -> jax.Array:
        plan = plan_of(x)
        densities = lambda q: _chunk_densities(plan, q, index, chunk)
        return jnp.stack(jax.jvp(densities, [plan.coordinates], [direction]))

    def work(x: Any, both: jax.Array, index: int, chunk: Chunk) -> jax.Array:
        plan, (densities, rates) = plan_of(x), both
        on_q, on_densities = _chunk_forces(plan, plan.coordinates, densities, index, chunk)
        return jnp.vdot(on_q, direction) + jnp.vdot(on_densities, rates)

    plan = plan_of(x)
    zeros = jnp.stack([_no_densities(plan)] * 2)
    return _reversed(plan, lists, x, first, jax.grad(work, (0, 1)), zeros)


def _lists_now(plan: Plan, layout: Chunking) -> _Lists:
    return _Lists.empty(plan, layout).refreshed(plan, skin=0)


def _unless(overflowed: jax.Array, bars: Arrays) -> Arrays:
    return [jnp.where(overflowed, jnp.nan, x) for x in bars]


def _energy(layout: Chunking, plan: Plan, record: bool) -> tuple[Arrays, Arrays]:
    lists, zero = _lists_now(plan, layout), jnp.zeros_like(plan.weights)
    first = partial(_visit, plan, None)
    densities = lists.summed(first, _no_densities(plan), plan, plan.first_passes)
    total = lists.summed(partial(_visit, plan, densities), zero, plan, plan.last_passes)
    return [total, lists.overflowed.astype(zero.dtype)], []


def _energy_adjoint(layout: Chunking, varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    plan = varied.inputs
    visit = lambda values, *rest: _visit(varied.rebuild(values), *rest)
    first = lambda values, index, chunk: visit(values, None, index, chunk)
    last = jax.grad(lambda *args: jnp.vdot(cotangents[0], visit(*args)), (0, 1))
    lists = _lists_now(plan, layout)
    bars = _reversed(plan, lists, varied.values, first, last, _no_densities(plan))
    return _unless(lists.overflowed, bars)


def _forces(layout: Chunking, plan: Plan, record: bool) -> tuple[Arrays, Arrays]:
    lists = _lists_now(plan, layout)
    return [_force(plan, lists), lists.overflowed.astype(plan.coordinates.dtype)], []


def _forces_adjoint(layout: Chunking, varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    lists = _lists_now(varied.inputs, layout)
    bars = _force_bar(varied.rebuild, varied.values, lists, cotangents[0])
    return _unless(lists.overflowed, bars)


def _follow(empty: _Lists, found: list[Any], plan: Plan) -> _Lists:
    skin = _SKIN if len(plan.coordinates) > _SKINLESS else 0.0
    return replace(empty, found=found).refreshed(plan, skin)


def _run(layout: Chunking, run: Integration, record: bool) -> tuple[Arrays, Arrays]:
    empty = _Lists.empty(run.plan, layout)

    def one_stage(carry: Any, stage: jax.Array) -> Any:
        q, p, found, overflowed = carry
        plan = moving.plan_at(run, stage, q)
        lists = _follow(empty, found, plan)
        force = _force(plan, lists)
        closed, p = (q, p + run.kicks[2] * force), p + moving.kick(run, stage) * force
        carry = (*moving.moved(run, stage, q, p), lists.found, overflowed | lists.overflowed)
        return carry, (closed if run.every_step else (), [jnp.stack([q, p])] if record else [])

    start = run.plan.coordinates, run.momenta, empty.found, jnp.array(False)
    (q, p, _, overflowed), (path, tape) = lax.scan(one_stage, start, moving.stages(run))
    return [*moving.result(run, (q, p), path), overflowed.astype(q.dtype)], tape


def _run_adjoint(layout: Chunking, varied: Varied, tape: Arrays, cotangents: Arrays) -> Arrays:
    run, values = varied.inputs, varied.values
    empty = _Lists.empty(run.plan, layout)

    def one_stage(carry: Any, taped: Any) -> Any:
        q_bar, p_bar, values_bar, found, overflowed = carry
        stage, (q, p), (q_seed, p_seed) = taped
        move = lambda values, q, p: moving.moved(varied.rebuild(values), stage, q, p)
        moved_bar, q_bar, p_bar = jax.vjp(move, values, q, p)[1]((q_bar, p_bar))
        plan_of = lambda x: moving.plan_at(varied.rebuild(x[0]), stage, x[1])
        lists = _follow(empty, found, plan_of((values, q)))
        direction = moving.kick(run, stage) * p_bar + run.kicks[2] * p_seed
        kicked_bar, more = _force_bar(plan_of, (values, q), lists, direction)
        values_bar = [sum(x) for x in zip(values_bar, moved_bar, kicked_bar, strict=True)]
        bars = q_bar + more + q_seed, p_bar + p_seed, values_bar
        return (*bars, lists.found, overflowed | lists.overflowed), None

    def starting(values: Arrays) -> Any:
        run = varied.rebuild(values)
        return run.plan.coordinates, run.momenta, values

    last, seeds = moving.result_bars(run, cotangents[:2])
    end = *last, [jnp.zeros_like(x) for x in values], empty.found, jnp.array(False)
    start: Any
    start, _ = lax.scan(one_stage, end, (moving.stages(run), tape[0], seeds), reverse=True)
    return _unless(start[4], jax.vjp(starting, values)[1](start[:3])[0])


def energy_rules(layout: Chunking) -> Rules:
    return Rules(partial(_energy, layout), partial(_energy_adjoint, layout))


def force_rules(layout: Chunking) -> Rules:
    return Rules(partial(_forces, layout), partial(_forces_adjoint, layout))


def run_rules(layout: Chunking) -> Rules:
    return Rules(partial(_run, layout), partial(_run_adjoint, layout))
