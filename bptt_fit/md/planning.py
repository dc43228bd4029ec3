"""Turn terms into a plan for the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit import kernels
from bptt_fit.cell import Cell
from bptt_fit.kernels import Backend, Gives, Listed
from bptt_fit.md import attributes
from bptt_fit.md.terms.base import Item, Sum, System, Term
from bptt_fit.types import Params

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@dataclass(frozen=True)
class Situation:
    """Where the particles are, and the parameters at each stage of a run.

    Attributes:
        extra: further attributes `[n, k]`. They go last, since a 3D point's first one is loaded
            with its position, and is better spent on a pair's species.
        shift: `[n, d]`, what was taken off the positions, in whole boxes.
    """

    params_at: Callable[[jax.Array], Params]
    coordinates: jax.Array
    cell: Cell
    extra: Sequence[jax.Array] = ()
    shift: jax.Array | None = None


def plan(
    sums: Sequence[tuple[Term, list[Sum]]], now: Situation, backend: Backend, shape: tuple[int, ...]
) -> kernels.Plan:
    """The plan for some terms, each with the sums wanted of it. An energy has this `shape`."""
    (n, moving), dtype = now.coordinates.shape, now.coordinates.dtype
    own = [x for term, _ in sums for x in attributes.columns(term.per_particle, dtype)]
    carried = jnp.concatenate([jnp.zeros((n, 0), dtype), *own, *now.extra], axis=1)
    ranges: list[tuple[int, int] | None] = []
    ends = np.cumsum([0, *(sum(one.densities for one in its) for _, its in sums)]).tolist()
    groups: list[kernels.Group] = []
    passes, whole = [], []
    for (term, its), first, last in zip(sums, ends, ends[1:], strict=False):
        columns = _Columns(moving + len(ranges), moving + carried.shape[1], first, last, ends[-1])
        ranges += attributes.ranges(term.per_particle)
        for one in its:
            if one.over is None:
                whole.append(_of_whole(one, now))
                continue
            if one.over not in groups:  # terms with the same cutoff share a list
                groups.append(one.over)
            function = _of_item(term, one, columns, now)
            passes.append(kernels.Pass(function, groups.index(one.over), one.gives))
    ranges += [None] * (carried.shape[1] - len(ranges))
    return kernels.Plan(
        groups=tuple(groups),
        passes=tuple(passes),
        whole=tuple(whole),
        coordinates=now.coordinates,
        attributes=carried,
        cell=now.cell,
        stage=jnp.zeros((), jnp.int32),
        weights=jnp.ones(shape, dtype),
        densities=ends[-1],
        attribute_ranges=tuple(ranges),
        backend=backend,
    )


@dataclass(frozen=True)
class _Columns:
    """Where a term's data begin in a row of `width`, and which of all densities are its own."""

    data: int
    width: int
    first_density: int
    end_of_densities: int
    densities: int


def _of_item(term: Term, one: Sum, columns: _Columns, now: Situation) -> kernels.Traced:
    assert one.over is not None
    dimension, moving, dtype = now.cell.dimension, now.coordinates.shape[1], now.coordinates.dtype
    own = slice(columns.first_density, columns.end_of_densities)

    def origin(row: jax.Array, number: jax.Array) -> jax.Array:
        assert isinstance(one.over, Listed)
        if now.shift is None:
            return row[:dimension]
        return row[:dimension] + now.shift[one.over.indices[:, 0]].at[number].get(**_IN_BOUNDS)

    def function(stage: jax.Array, links: Any, rows: Any, densities: Any, number: Any) -> Any:
        item = Item(
            links,
            [row[dimension:moving] for row in rows],
            [attributes.row(term.per_particle, row[columns.data :]) for row in rows],
            [row[own] for row in densities],
            number.astype(jnp.int32),
            partial(origin, rows[0], number.astype(jnp.int32)),
            [row[columns.width - sum(x.shape[1] for x in now.extra) :] for row in rows],
        )
        found = jax.tree.map(lambda x: x.astype(dtype), one.function(now.params_at(stage), item))
        if one.gives is Gives.DENSITIES:
            return [jnp.pad(row, (own.start, columns.densities - own.stop)) for row in found]
        return found

    vectors = lambda count, size: [jax.ShapeDtypeStruct((size,), dtype)] * count
    members = one.over.members
    return kernels.Traced.of(
        function,
        np.int32(0),
        vectors(members - 1, dimension),
        vectors(members, columns.width),
        vectors(0 if one.gives is Gives.DENSITIES else members, columns.densities),
        np.zeros((), dtype),
    )


def _of_whole(one: Sum, now: Situation) -> kernels.Traced:
    def function(stage: jax.Array, coordinates: jax.Array, cell: Cell) -> Any:
        position = coordinates[:, : cell.dimension] + (0 if now.shift is None else now.shift)
        energy = one.function(now.params_at(stage), System(position, cell))
        return energy.astype(coordinates.dtype)

    return kernels.Traced.of(function, np.int32(0), now.coordinates, now.cell)
