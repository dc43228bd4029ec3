"""Rows of a table that each lane picks, such as a spline's coefficients for a pair of species.

Work on such a row is done by XLA, once for each row that could be picked. A lane then loads only
the few numbers of the result that it needs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bptt_fit.kernels import indexing
from bptt_fit.kernels.arrays import Lanes
from bptt_fit.kernels.graph import Graph, Value
from bptt_fit.kernels.uniforms import Uniform, Uniforms, evaluate

_LEAST_ROW = 9  # a shorter one is cheap to load whole
_LARGEST_TABLE = 2**20


class Index(NamedTuple):
    """A whole number from 0 to `extent - 1`."""

    value: Value
    extent: int


@dataclass(frozen=True, eq=False)
class Picked:
    """`table[indices]`."""

    table: Uniform
    indices: tuple[Index, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.table.aval.shape[len(self.indices) :])


class Picks:
    """Makes and reads picked rows. `read(table, start, offset)` gives a table's flat element."""

    def __init__(
        self, graph: Graph, uniforms: Uniforms, read: Callable[[Uniform, Value, int], Value]
    ) -> None:
        self._graph, self._uniforms, self._read_table = graph, uniforms, read
        self._places: dict[int, tuple[Uniform, Value, int]] = {}
        self._merged = cache(self._merge)

    def source(self, picked: Picked) -> indexing.Indexed:
        """The row, to be indexed."""
        graph, first, stride = self._graph, Value(0.0), math.prod(picked.shape)
        for index in reversed(picked.indices):
            first, stride = (
                graph.add(first, graph.scale(stride, index.value)),
                stride * index.extent,
            )
        read = lambda start, offset: self._read(picked.table, graph.add(first, start), offset)
        return indexing.Indexed(picked.shape, read)

    def of_starts(self, starts: Lanes, extents: Any, aval: Any) -> Picked | None:
        """The starts of a window, each of which is first moved to below its extent."""
        pairs = zip(starts.flat, np.broadcast_to(extents, starts.shape).flat, strict=True)
        moved = [Index(indexing.clamped(self._graph, x, int(n) - 1), int(n)) for x, n in pairs]
        indices = _in_order([x for x in moved if not x.value.is_constant])
        shape = [x.extent for x in indices]
        if not 0 < math.prod(shape) * len(moved) <= _LARGEST_TABLE:
            return None
        grids = dict(zip(indices, np.indices(shape), strict=True))
        table = np.stack([grids.get(x, np.full(shape, x.value.factor)) for x in moved], -1)
        table = table.reshape([*shape, *starts.shape]).astype(aval.dtype)
        return Picked(self._uniforms.literal(table, jax.typeof(table)), indices)

    def apply(self, eqn: core.JaxprEqn, args: Sequence[Picked]) -> list[Picked] | None:
        """The equation's outputs, unless the table of them would be too large."""
        indices = _in_order([index for x in args for index in x.indices])
        extents = tuple(x.extent for x in indices)
        avals: list[Any] = [variable.aval for variable in eqn.outvars]
        largest = max(math.prod(x.shape) for x in (*args, *avals))
        if not indices or math.prod(extents) * largest > _LARGEST_TABLE:
            return None

        def tables(*arrays: jax.Array) -> list[jax.Array]:
            rows = [_spread(array, x, indices) for array, x in zip(arrays, args, strict=True)]
            return [y.reshape(extents + y.shape[1:]) for y in _row_by_row(eqn, rows)]

        key = (eqn.primitive, tuple(eqn.params.items()), *(x.indices for x in args))
        shapes = [jax.core.ShapedArray(extents + x.shape, x.dtype) for x in avals]
        found = self._uniforms.derive(key, tables, [x.table for x in args], shapes)
        return [Picked(table, indices) for table in found]

    def add(self, a: Value, b: Value) -> Value:
        """`a + b`. If they are one linear formula in two tables, it is that in the tables' sum.

        A function of two species is averaged over both orders, which would else double its cost.
        """
        return (self._merged(a, b) if self._places else None) or self._graph.add(a, b)

    def _read(self, table: Uniform, start: Value, offset: int) -> Value:
        value = self._read_table(table, start, offset)
        self._places[value.node] = table, start, offset
        return value

    def _merge(self, a: Value, b: Value, depth: int = 24) -> Value | None:
        graph = self._graph
        (op, xs, tag), (other_op, ys, other_tag) = graph.nodes[a.node], graph.nodes[b.node]
        if a.node == b.node or op != other_op or not depth:
            return None
        if op == "lookup":
            return self._of_summed_tables(a, b)

        def sums(these: Sequence[Value], those: Sequence[Value]) -> list[Value] | None:
            scaled = zip(these, those, strict=True)
            pairs = [(graph.scale(a.factor, x), graph.scale(b.factor, y)) for x, y in scaled]
            found = [self._merged(x, y, depth - 1) for x, y in pairs]
            both = zip(found, pairs, strict=True)
            return [x or graph.add(*pair) for x, pair in both] if any(found) else None

        if op == "add" and (terms := sums(xs, ys) or sums(xs, ys[::-1])):
            return graph.add(*terms)
        if op == "mul" and (shared := [x for x in xs if x in ys]):
            rest = sums(*([args[1 - args.index(shared[0])]] for args in (xs, ys)))
            return graph.mul(shared[0], *rest) if rest else None
        if op == "where" and (xs[:2], tag) == (ys[:2], other_tag):
            branches = sums(xs[2:], ys[2:])
            return graph.where(xs[0], str(tag), xs[1], *branches) if branches else None
        return None

    def _of_summed_tables(self, a: Value, b: Value) -> Value | None:
        if a.node not in self._places or b.node not in self._places:
            return None
        (one, start, offset), (other, *place) = self._places[a.node], self._places[b.node]
        if [start, offset] != place or one.aval != other.aval:
            return None
        ratio = b.factor / a.factor
        total = lambda x, y: [x + ratio * y]
        (table,) = self._uniforms.derive(("sum", ratio), total, [one, other], [one.aval])
        return self._graph.scale(a.factor, self._read(table, start, offset))


def gives_rows(eqn: core.JaxprEqn) -> bool:
    """Whether its outputs are long enough to be left in tables."""
    avals: list[Any] = [variable.aval for variable in eqn.outvars]
    return all(jnp.issubdtype(x.dtype, jnp.floating) and x.size >= _LEAST_ROW for x in avals)


def _in_order(indices: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(sorted(set(indices), key=lambda x: (x.value.node, x.value.factor, x.extent)))


def _spread(table: jax.Array, picked: Picked, indices: Sequence[Index]) -> jax.Array:
    """One row for each combination of `indices`, which include the table's own."""
    own = [x.extent if x in picked.indices else 1 for x in indices]
    extents = [x.extent for x in indices]
    rows = jnp.broadcast_to(jnp.reshape(table, [*own, *picked.shape]), [*extents, *picked.shape])
    return rows.reshape(math.prod(extents), *picked.shape)


def _row_by_row(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> Any:
    """The equation under `vmap`. A row that no lane picks has no derivative, and so no NaN."""
    is_real = [jnp.issubdtype(x.dtype, jnp.floating) for x in args]

    def one(reals: list[Any], others: list[Any]) -> list[Any]:
        return evaluate(eqn, *(y if x is None else x for x, y in zip(reals, others, strict=True)))

    def pull(inputs: Any, cotangents: list[jax.Array]) -> Any:
        is_used = jnp.array([(x != 0).any() for x in cotangents]).any()
        (bars,) = jax.vjp(partial(one, others=inputs[1]), inputs[0])[1](cotangents)
        return jax.tree.map(lambda x: jnp.where(is_used, x, 0), bars)

    guarded = jax.custom_vjp(lambda reals, others: jax.vmap(one)(reals, others))
    guarded.defvjp(
        lambda *inputs: (jax.vmap(one)(*inputs), inputs),
        lambda inputs, cotangents: (jax.vmap(pull)(inputs, cotangents), None),
    )
    kinds = list(zip(args, is_real, strict=True))
    return guarded(*([x if real == wanted else None for x, real in kinds] for wanted in (1, 0)))
