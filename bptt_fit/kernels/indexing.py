"""JAX's indexing primitives, whose indices may differ from lane to lane."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit.kernels.arrays import Lanes, tabulate
from bptt_fit.kernels.graph import ONE, ZERO, Graph, UnsupportedError, Value


class Indexed(NamedTuple):
    """An array that is indexed. `read(start, offset)` is its flat element `start + offset`."""

    shape: tuple[int, ...]
    read: Callable[[Value, int], Value]


def whole(source: Indexed) -> Lanes:
    offsets = np.arange(math.prod(source.shape)).reshape(source.shape)
    return tabulate(source.shape, lambda index: source.read(ZERO, int(offsets[index])))


def from_lanes(g: Graph, array: Lanes) -> Indexed:
    """An array that lives in registers, and so is indexed by a chain of selections."""
    flat = array.ravel()

    def read(start: Value, offset: int) -> Value:
        found: Value = flat[offset]
        for position in range(1, flat.size - offset):
            found = g.where(start, "==", Value(float(position)), flat[offset + position], found)
        return found

    return Indexed(array.shape, read)


def clamped(g: Graph, index: Value, last: int) -> Value:
    """From 0 to `last`. NaN becomes 0: this is what keeps the kernel's reads in bounds."""
    raised, limit = g.where(ZERO, "<", index, index, ZERO), Value(float(last))
    return g.where(raised, "<", limit, raised, limit) if last > 0 else ZERO


def extents(name: str, shape: Sequence[int], params: dict[str, Any]) -> list[Any] | None:
    """For each array of a read's starts, how many places they can have. None if others count."""
    places = np.subtract(shape, params["slice_sizes"]) + 1
    if name == "dynamic_slice":
        return list(places)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return None
    return [places[list(params["dimension_numbers"].start_index_map)]]


def _window(
    g: Graph, source: Indexed, starts: Sequence[Value], sizes: Sequence[int]
) -> tuple[Callable[[Sequence[int]], Value], Value]:
    """A reader of the window at `starts`, moved inside as XLA does, and whether it lay inside."""
    strides = [math.prod(source.shape[axis + 1 :]) for axis in range(len(sizes))]
    flat, inside = ZERO, ONE
    for start, size, extent, stride in zip(starts, sizes, source.shape, strides, strict=True):
        moved = clamped(g, start, extent - size)
        flat = g.add(flat, g.scale(stride, moved))
        inside = g.where(moved, "==", start, inside, ZERO)
    return lambda index: source.read(flat, int(np.dot(index, strides))), inside


def dynamic_slice(g: Graph, source: Indexed, *starts: Lanes, slice_sizes: Any) -> Lanes:
    read, _ = _window(g, source, [start[()] for start in starts], slice_sizes)
    return tabulate(slice_sizes, read)


def gather(
    g: Graph,
    source: Indexed,
    indices: Lanes,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Any,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Lanes:
    numbers = dimension_numbers
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [size for axis, size in enumerate(slice_sizes) if axis not in dropped]
    result = np.empty((*indices.shape[:-1], *kept), object)
    for batch in np.ndindex(*indices.shape[:-1]):
        starts = dict(zip(numbers.start_index_map, indices[batch], strict=True))
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        starts.update({axis: Value(float(batch[along])) for axis, along in pairs})
        corner = [starts.get(axis, ZERO) for axis in range(len(slice_sizes))]
        read, inside = _window(g, source, corner, slice_sizes)
        for index, place in zip(np.ndindex(*slice_sizes), np.ndindex(*kept), strict=True):
            value = read(index)
            if mode == lax.GatherScatterMode.FILL_OR_DROP:
                value = g.select(inside, value, Value(float(fill_value)))
            result[batch + place] = value
    return np.moveaxis(result, range(-len(kept), 0), numbers.offset_dims)


def _scatter(combine: Callable[[Graph, Value, Value], Value]) -> Callable[..., Lanes]:
    def rule(g: Graph, x: Lanes, indices: Lanes, updates: Lanes, **params: Any) -> Lanes:
        if not all(index.is_constant for index in indices.flat):
            raise UnsupportedError("it writes to an array (`.at[]`) at an index that is computed")
        places = np.array([int(index.factor) for index in indices.flat], np.int32)

        def landing(update: Any) -> jax.Array:
            return lax.scatter_add(
                jnp.zeros(x.shape, update.dtype),
                places.reshape(indices.shape),
                update.reshape(updates.shape),
                params["dimension_numbers"],
                mode=params["mode"],
            )

        # JAX itself says where each update lands.
        with jax.ensure_compile_time_eval():
            hits = np.asarray(jax.vmap(landing)(np.eye(updates.size, dtype=np.float32)))
        result = x.copy()
        for update, *place in np.argwhere(hits):
            result[tuple(place)] = combine(g, result[tuple(place)], updates.flat[update])
        return result

    return rule


READS: dict[str, Callable[..., Lanes]] = {"gather": gather, "dynamic_slice": dynamic_slice}
WRITES = {
    "scatter": _scatter(lambda g, old, new: new),
    "scatter-add": _scatter(Graph.add),
    "scatter-mul": _scatter(Graph.mul),
}
