"""JAX's primitives that rearrange or reduce small arrays, on NumPy arrays of graph values."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from bptt_fit.kernels.elementwise import ARITHMETIC, LOGIC, Scalar
from bptt_fit.kernels.graph import ONE, ZERO, Graph, Value

Lanes: TypeAlias = Any
"""A NumPy array of `Value` objects: what one lane of the kernel holds."""


def tabulate(shape: Sequence[int], element: Callable[[tuple[int, ...]], Value]) -> Lanes:
    array = np.empty(shape, object)
    for index in np.ndindex(*shape):
        array[index] = element(index)
    return array


def constants(numbers: Any) -> Lanes:
    numbers = np.asarray(numbers)
    return tabulate(numbers.shape, lambda index: Value(float(numbers[index])))


def each(graph: Graph, rule: Scalar, *arrays: Lanes) -> Lanes:
    spread = np.broadcast_arrays(*arrays)
    return tabulate(spread[0].shape, lambda index: rule(graph, *(x[index] for x in spread)))


def _broadcast_in_dim(
    g: Graph, x: Lanes, *, shape: Any, broadcast_dimensions: Any, **_: Any
) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(g: Graph, x: Lanes, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(g: Graph, x: Lanes, fill: Lanes, *, padding_config: Any) -> Lanes:
    shape = [
        low + high + size + gap * max(size - 1, 0)
        for size, (low, high, gap) in zip(x.shape, padding_config, strict=True)
    ]
    placed = {
        tuple(
            low + k * (gap + 1) for k, (low, _, gap) in zip(index, padding_config, strict=True)
        ): v
        for index, v in np.ndenumerate(x)
    }
    return tabulate(shape, lambda index: placed.get(index, fill[()]))


def _dot_general(g: Graph, a: Lanes, b: Lanes, *, dimension_numbers: Any, **_: Any) -> Lanes:
    summed, batched = dimension_numbers

    def arranged(x: Lanes, side: int) -> Lanes:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batched[side])]
        x = x.transpose([*batched[side], *free, *summed[side]])
        return x.reshape([*x.shape[: x.ndim - len(summed[side])], -1])

    a, b, rank = arranged(a, 0), arranged(b, 1), len(batched[0])
    return tabulate(
        a.shape[:-1] + b.shape[rank:-1],
        lambda k: g.sum(map(g.mul, a[k[: a.ndim - 1]], b[k[:rank] + k[a.ndim - 1 :]])),
    )


def _reduction(combine: Callable[[Graph, list[Value]], Value]) -> Callable[..., Lanes]:
    def rule(g: Graph, x: Lanes, *, axes: Sequence[int], **_: Any) -> Lanes:
        x = np.moveaxis(x, axes, range(-len(axes), 0))
        kept = x.shape[: x.ndim - len(axes)]
        return tabulate(kept, lambda index: combine(g, list(x[(*index, ...)].flat)))

    return rule


def _folding(rule: Scalar, start: Value) -> Callable[..., Lanes]:
    return _reduction(lambda g, values: reduce(partial(rule, g), values, start))


def _extreme(name: str) -> Callable[..., Lanes]:
    def combine(g: Graph, values: list[Value]) -> Value:
        best = reduce(partial(ARITHMETIC[name], g), values)
        # JAX shares the derivative equally among ties, which a chain of pairwise ties does not.
        count = g.sum(g.where(value, "==", best, ONE, ZERO) for value in values)
        total = g.sum(g.where(value, "==", best, value, ZERO) for value in values)
        return g.where(count, "<=", ONE, best, g.call("divide", total, count))

    return _reduction(combine)


def _cumulative(rule: Scalar) -> Callable[..., Lanes]:
    def cumulate(g: Graph, x: Lanes, *, axis: int, reverse: bool) -> Any:
        step = np.frompyfunc(partial(rule, g), 2, 1)
        flip = partial(np.flip, axis=axis if reverse else ())
        return flip(step.accumulate(flip(x), axis))

    return cumulate


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "pad": _pad,
    "dot_general": _dot_general,
    "reshape": lambda g, x, *, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda g, x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda g, x, *, permutation: x.transpose(permutation),
    "rev": lambda g, x, *, dimensions: np.flip(x, dimensions),
    "tile": lambda g, x, *, reps: np.tile(x, reps),
    "concatenate": lambda g, *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda g, *xs, axis: np.stack(xs, axis),
    "unstack": lambda g, x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda g, x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "iota": lambda g, *, shape, dimension, **_: constants(np.indices(shape)[dimension]),
    "reduce_sum": _folding(Graph.add, ZERO),
    "reduce_prod": _folding(Graph.mul, ONE),
    "reduce_and": _folding(LOGIC["and"], ONE),
    "reduce_or": _folding(LOGIC["or"], ZERO),
    "reduce_max": _extreme("max"),
    "reduce_min": _extreme("min"),
    "cumsum": _cumulative(Graph.add),
    "cumprod": _cumulative(Graph.mul),
}
"""`(graph, *arrays, **the primitive's parameters) -> an array or a list of them`."""
