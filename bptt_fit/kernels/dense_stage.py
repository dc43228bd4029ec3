"""One stage of the dense back end: a run's routines, on arrays of all particles and all pairs.

A particle sums over its own row of the matrix of pairs. So each pair is worked out twice, but there
is no list and no scatter, and a pass is one reduction whose order never changes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit.kernels import evaluation, moving, noise
from bptt_fit.kernels.graph import ZERO, Node, Value
from bptt_fit.kernels.groups import Listed, Pairs
from bptt_fit.kernels.plan import Integration
from bptt_fit.kernels.routines import WEIGHT, Column, Noise, Rows
from bptt_fit.kernels.run_routines import RunRoutines

Columns = dict[tuple[Rows, int], Any]
"""By array and column, `[n]`. Those that are left out are zero."""

Bars = list[jax.Array | None]
"""The cotangents of a routine's fixed numbers and of its varying ones, where it finds any."""


class Counters(NamedTuple):
    """Of each stage. They are worked out before the loop, where each would be a launch."""

    kick: jax.Array
    closing: jax.Array
    """The share of the kick that belongs to the step before it."""
    clock: jax.Array
    moves: jax.Array

    @classmethod
    def of(cls, run: Integration) -> Self:
        stages = moving.stages(run)
        kicks = moving.kick(run, stages)
        closing = jnp.where(kicks == 0, 0, run.kicks[2] / kicks)
        return cls(kicks, closing, run.clock + stages.astype(jnp.uint32), stages < run.length)


class Stage(NamedTuple):
    run: Integration
    routines: RunRoutines
    fixed: Sequence[jax.Array]
    varying: Sequence[jax.Array]
    counters: Counters

    def interact(self, rows: Columns) -> tuple[Columns, list[Bars]]:
        """`rows` after all the passes, and each one's cotangents."""
        found: list[tuple[Columns, Bars]] = []
        for phase in self.routines.passes_by_phase:
            found += [self._visit(index, rows) for index in phase]
            rows = added(rows, *(found[index][0] for index in phase))
        return rows, [bars for _, bars in found]

    def move(self, rows: Columns) -> tuple[Columns, Bars]:
        """The same for the move. The last stage has none."""
        run, n = self.run, len(self.run.momenta)
        normals = noise.columns(run.key, self.counters.clock, n, run.noise_size, run.momenta.dtype)
        given = lambda tag: normals[tag.number] if isinstance(tag, Noise) else _read(rows, tag)
        value, moves = self._values(-1, given), jnp.full(n, self.counters.moves)
        columns = {
            _key(column): jnp.where(moves, value(x), _read(rows, column))
            for column, x in self.routines.all[-1].columns.items()
        }
        shares = lambda x: jnp.where(moves, value(x), 0)
        return rows | columns, self._bars(-1, value, shares, list(map(shares, self._scalars(-1))))

    def _visit(self, index: int, rows: Columns) -> tuple[Columns, Bars]:
        number = self.routines.all[index].group
        assert number is not None
        if isinstance(group := self.run.plan.groups[number], Listed):
            return self._visit_listed(index, rows, group.indices.T)
        assert isinstance(group, Pairs)
        return self._visit_pairs(index, rows, group)

    def _visit_pairs(self, index: int, rows: Columns, group: Pairs) -> tuple[Columns, Bars]:
        routine, n = self.routines.all[index], len(self.run.momenta)
        spread = lambda x, member: lax.broadcast_in_dim(x, (n, n), [member] * jnp.ndim(x))
        value = self._values(index, partial(_of_members, rows, spread, 0.0))
        first, second = (lax.broadcasted_iota(jnp.int32, (n, n), axis) for axis in range(2))
        live = (first != second) & ~(value(routine.squares[0]) >= routine.cutoff**2)
        if group.excluded is not None:
            live &= ~group.excluded.contains(first, second)
        own = {_key(c): x for c, x in routine.columns.items() if c.member == 0 and x != ZERO}
        halves = lambda x: jnp.where(live, value(x) / 2, 0)
        matrices = [jnp.where(live, value(x), 0) for x in own.values()]
        matrices += map(halves, self._scalars(index))
        sums = _row_sums(matrices)
        columns = dict(zip(own, sums, strict=False))
        return columns, self._bars(index, value, halves, sums[len(own) :])

    def _visit_listed(self, index: int, rows: Columns, members: jax.Array) -> tuple[Columns, Bars]:
        count, zeros = members.shape[1], jnp.zeros_like(self.run.momenta[:, 0])
        taken = lambda x, member: x[members[member]] if jnp.ndim(x) else x
        value = self._values(index, partial(_of_members, rows, taken, jnp.arange(count)))
        shares = lambda x: jnp.broadcast_to(value(x), count)
        columns: Columns = {}
        for c, x in self.routines.all[index].columns.items():
            if x != ZERO:
                columns[_key(c)] = columns.get(_key(c), zeros).at[members[c.member]].add(shares(x))
        return columns, self._bars(index, value, shares, list(map(shares, self._scalars(index))))

    def _values(self, index: int, given: Callable[[Any], Any]) -> Callable[[Value], Any]:
        def of_input(node: Node) -> Any:
            return self.counters.kick if node.op == WEIGHT else given(node.tag)

        uniforms = self.fixed[index], self.varying[index]
        return evaluation.on_arrays(self.routines.all[index], of_input, uniforms)

    def _scalars(self, index: int) -> list[Value]:
        """The cotangents of the numbers that are not looked up."""
        return [bar for _, start, bar in self.routines.all[index].cotangents if start is None]

    def _bars(self, index: int, value: Any, shares: Any, of_scalars: list[jax.Array]) -> Bars:
        """`shares(a cotangent)` has each item's, and `of_scalars` those of `_scalars`."""
        routine, bars = self.routines.all[index], []
        scalars = [routine.place(slot) for slot, start, _ in routine.cotangents if start is None]
        totals = jnp.append(jnp.stack(of_scalars).sum(1), 0) if scalars else None
        for kind, vector in enumerate([self.fixed[index], self.varying[index]]):
            bar = None
            if own := {place: k for k, (its, place) in enumerate(scalars) if its == kind}:
                assert totals is not None
                bar = totals[
                    np.array([own.get(place, len(scalars)) for place in range(len(vector))])
                ]
            for slot, start, x in routine.cotangents:
                if start is not None and slot.table.kind == kind:
                    places, each = routine.place(slot)[1] + value(start).astype(int), shares(x)
                    bar = jnp.zeros_like(vector) if bar is None else bar
                    bar = bar.at[jnp.broadcast_to(places, each.shape)].add(each)
            bars.append(bar)
        return bars


def added(rows: Columns, *others: Columns) -> Columns:
    total = dict(rows)
    for columns in others:
        total |= {key: total.get(key, 0) + x for key, x in columns.items()}
    return total


def _row_sums(matrices: list[jax.Array]) -> list[jax.Array]:
    """As one reduction, and so one launch."""
    zeros = [jnp.zeros((), x.dtype) for x in matrices]
    add = lambda these, those: [x + y for x, y in zip(these, those, strict=True)]
    return list(lax.reduce(matrices, zeros, add, [1])) if matrices else []


def _key(column: Column) -> tuple[Rows, int]:
    return column.rows, column.index_in_row


def _read(rows: Columns, column: Column) -> Any:
    return rows.get(_key(column), 0.0)


def _of_members(rows: Columns, of_member: Callable[..., Any], number: Any, tag: Any) -> Any:
    if not isinstance(tag, Column):
        return number
    own = of_member(_read(rows, tag), tag.member)
    return of_member(_read(rows, tag), tag.member + 1) - own if tag.is_link else own
