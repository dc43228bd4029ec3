"""The XLA back end's lists of a group's items. They have a fixed size, and go by in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit.cell import Cell
from bptt_fit.kernels.groups import Exclusions, Group, Listed, Pairs, Triplets
from bptt_fit.kernels.neighbors import largest_of_replicas, neighbor_table, pair_list

_LEAST_CHUNK = 128
_MOST_TRIPLETS, _MOST_TRIPLETS_AT_ONCE = 2**30, 2**18


@dataclass(frozen=True)
class Chunking:
    """How the work is cut up.

    A list has far more room than it usually needs, so it is visited in chunks and the empty ones
    are skipped. Branches are cheap on a CPU; on an accelerator each one waits for the host.
    """

    all_pairs_up_to: int
    chunks: int


class Chunk(NamedTuple):
    """Some items: the particle of each member, the item's place, and whether it counts."""

    members: tuple[jax.Array, ...]
    number: jax.Array
    live: jax.Array


Add = Callable[[Any, Chunk], Any]


class ItemList(ABC):
    """How to list a group's items. What it has `found` is a tree that a run carries along."""

    @abstractmethod
    def empty(self) -> Any:
        """What is found before any search."""

    @abstractmethod
    def refreshed(self, found: Any, position: jax.Array, cell: Cell, skin: float) -> Any:
        """`found`, searched for again if it may have lost an item. `skin` is in cutoffs."""

    @abstractmethod
    def overflowed(self, found: Any) -> Any:
        """Whether there were more items than there is room for."""

    @abstractmethod
    def fold(self, add: Add, total: Any, found: Any) -> Any:
        """`total`, after `add` has taken each chunk."""


def item_list(group: Group, n: int, cell: Cell, layout: Chunking) -> ItemList:
    match group:
        case Listed():
            return _Fixed(tuple(jnp.unstack(jnp.asarray(group.indices), axis=1)), True)
        case Pairs() if n <= layout.all_pairs_up_to:
            first, second = (jnp.asarray(x, jnp.int32) for x in np.triu_indices(n, 1))
            return _Fixed((first, second), _are_kept(group.excluded, first, second))
        case Pairs():
            room = n * min(group.max_neighbors, n - 1) // 2
            length = -(-room // layout.chunks)
            return _PairSearch(n, cell, group.cutoff, room, length, group.excluded)
        case Triplets():
            slots = max(2, min(group.max_neighbors, n - 1))
            room = min(n * slots * (slots - 1) // 2, _MOST_TRIPLETS)
            # The room grows as the square of the slots, so most of it stays empty.
            length = min(room // (4 * layout.chunks), _MOST_TRIPLETS_AT_ONCE)
            return _TripletSearch(n, cell, group.cutoff, room, length, slots)


def _are_kept(excluded: Exclusions | None, first: jax.Array, second: jax.Array) -> Any:
    return True if excluded is None else ~excluded.contains(first, second)


@dataclass(frozen=True)
class _Fixed(ItemList):
    members: tuple[jax.Array, ...]
    live: Any

    def empty(self) -> None:
        return None

    def refreshed(self, found: None, position: jax.Array, cell: Cell, skin: float) -> None:
        return None

    def overflowed(self, found: None) -> bool:
        return False

    def fold(self, add: Add, total: Any, found: None) -> Any:
        number = jnp.arange(len(self.members[0]), dtype=jnp.int32)
        chunk = Chunk(self.members, number, jnp.broadcast_to(self.live, number.shape))
        return add(total, chunk) if len(number) else total


class _Found(NamedTuple):
    arrays: Any
    size: jax.Array
    """The number of items, which may exceed the room."""
    anchor: jax.Array
    """The positions at the search."""


@dataclass(frozen=True)
class _Search(ItemList):
    n: int
    cell: Cell
    cutoff: float
    least_room: int
    wanted_length: int

    @abstractmethod
    def _search(self, position: jax.Array, cell: Cell, reach: Any) -> tuple[Any, jax.Array]:
        """Arrays that hold the items, and their number."""

    @abstractmethod
    def _items(self, arrays: Any, number: jax.Array) -> tuple[tuple[jax.Array, ...], Any]:
        """The members of consecutive items, and whether each counts."""

    @property
    def _length(self) -> int:
        return max(_LEAST_CHUNK, self.wanted_length)

    @property
    def _room(self) -> int:
        return -(-self.least_room // self._length) * self._length

    def empty(self) -> _Found:
        never = jnp.full((self.n, self.cell.dimension), jnp.inf, self.cell.box.dtype)
        shapes = jax.eval_shape(lambda: self._search(never, self.cell, self.cutoff))
        arrays, size = jax.tree.map(jnp.zeros_like, shapes)
        return _Found(arrays, size, never)

    def refreshed(self, found: _Found, position: jax.Array, cell: Cell, skin: float) -> Any:
        position = lax.stop_gradient(position)
        # Past half of a slanted cell's width, a search may see the wrong image.
        room = lax.stop_gradient(cell.width) / 2 - self.cutoff if cell.is_slanted else jnp.inf
        margin = jnp.clip(room, 0, skin * self.cutoff).astype(position.dtype)
        moved = jnp.any(jnp.sum((position - found.anchor) ** 2, -1) > margin**2 / 4)
        search = lambda: _Found(*self._search(position, cell, self.cutoff + margin), position)
        return lax.cond(largest_of_replicas(moved), search, lambda: found)

    def overflowed(self, found: _Found) -> jax.Array:
        return found.size > self._room

    def fold(self, add: Add, total: Any, found: _Found) -> Any:
        size = largest_of_replicas(found.size)

        def add_from(total: Any, start: jax.Array) -> Any:
            number = start + jnp.arange(self._length, dtype=jnp.int32)
            members, counts = self._items(found.arrays, number)
            return add(total, Chunk(members, number, counts & (number < found.size)))

        def visit(total: Any, start: jax.Array) -> Any:
            return lax.cond(start < size, add_from, lambda same, _: same, total, start), None

        return lax.scan(visit, total, jnp.arange(0, self._room, self._length, dtype=jnp.int32))[0]


@dataclass(frozen=True)
class _PairSearch(_Search):
    excluded: Exclusions | None

    def _search(self, position: jax.Array, cell: Cell, reach: Any) -> tuple[Any, jax.Array]:
        first, second, size = pair_list(position, cell, reach, self._room)
        return (first, jnp.where(_are_kept(self.excluded, first, second), second, first)), size

    def _items(self, arrays: Any, number: jax.Array) -> tuple[tuple[jax.Array, ...], Any]:
        first, second = (lax.dynamic_slice_in_dim(x, number[0], len(number)) for x in arrays)
        return (first, second), first != second


@dataclass(frozen=True)
class _TripletSearch(_Search):
    """It keeps each particle's neighbours, and works out a triplet from its number."""

    slots: int

    def _search(self, position: jax.Array, cell: Cell, reach: Any) -> tuple[Any, jax.Array]:
        neighbors, counts = neighbor_table(position, cell, reach, self.slots)
        each = counts * (counts - 1) // 2
        ends = jnp.cumsum(each, dtype=jnp.int32)
        lost = (counts.max() > self.slots) | (ends.min() < 0)
        return (neighbors, ends - each), jnp.where(lost, self._room + 1, ends[-1])

    def _items(self, arrays: Any, number: jax.Array) -> tuple[tuple[jax.Array, ...], Any]:
        neighbors, starts = arrays
        centre = jnp.searchsorted(starts, number, side="right").astype(jnp.int32) - 1
        # In this order, the first c (c − 1) / 2 pairs of slots are those among the first c.
        slots = (jnp.asarray(x, jnp.int32) for x in np.tril_indices(self.slots, -1))
        j, k = (neighbors[centre, x.at[number - starts[centre]].get(mode="clip")] for x in slots)
        return (j, centre, k), True
