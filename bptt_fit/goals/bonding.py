"""Which particles are bonded, and the groups that the bonds join. The cost is linear in n."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from bptt_fit.cell import Cell, Periodic
from bptt_fit.checks import check_number
from bptt_fit.md.neighborhood import geometry, periodic_neighborhood
from bptt_fit.md.order import frames_of
from bptt_fit.md.patchy import Patches, Patchy
from bptt_fit.types import Params, State

MOST_BONDS = 32  # of one particle
SHELL = 1.3
"""A cutoff for bonds, in bond lengths. It lies short of √2, a square's diagonal."""


class Frame(NamedTuple):
    """All that a goal reads of a state."""

    position: jax.Array
    box: jax.Array
    orientation: jax.Array | None
    periodic: Periodic = True


class Graph(NamedTuple):
    """Arrays `[n, slot]`: a `neighbor`, whether it is `bonded`, and the vector `dr` to it.

    `sound` is 1, or NaN if neighbours were lost.
    """

    neighbor: jax.Array
    bonded: jax.Array
    dr: jax.Array
    sound: jax.Array
    cell: Cell

    @property
    def degree(self) -> jax.Array:
        """`[n]`, each particle's number of bonds."""
        return self.bonded.sum(1)


class Groups(NamedTuple):
    """The graph's connected parts. Each array has an entry for each particle.

    Attributes:
        root: the lowest number in its group.
        place: `[n, d]`, its position from that particle, with the group in one piece.
        size: its group's.
        winds: whether its group joins its own periodic image, and so has no end.
    """

    root: jax.Array
    place: jax.Array
    size: jax.Array
    winds: jax.Array

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """Pass the lowest number along the bonds, until nothing changes."""
        own = jnp.arange(len(graph.neighbor))

        def sweep(carry: Any) -> Any:
            root, place, _ = carry
            offered = jnp.where(graph.bonded, root[graph.neighbor], len(own))
            slot, lower = offered.argmin(1), offered.min(1) < root
            moved = place[graph.neighbor[own, slot]] - graph.dr[own, slot]
            place = jnp.where(lower[:, None], moved, place)
            return jnp.minimum(offered.min(1), root), place, lower.any()

        start = own, jnp.zeros_like(graph.dr[:, 0]), jnp.array(True)
        root, place, _ = jax.lax.while_loop(lambda carry: carry[2], sweep, start)
        gap = place[graph.neighbor] - place[:, None] - graph.dr
        winds = jnp.any(graph.bonded & graph.cell.images(gap).any(-1), 1)
        return cls(root, place, _totals(root, root >= 0), _totals(root, winds) > 0)

    def all(self, flags: jax.Array) -> jax.Array:
        """For each particle, whether every member of its group has its flag raised."""
        return _totals(self.root, flags) == self.size


def _totals(root: jax.Array, flags: jax.Array) -> jax.Array:
    return jnp.zeros_like(root).at[root].add(flags.astype(root.dtype))[root]


@dataclass(frozen=True, eq=False)
class Bonding:
    """A goal's `bonds`: a distance, `(distance, test)`, or `md.angular_patches`."""

    given: Any

    def __post_init__(self) -> None:
        match self.given:
            case Real() | Patchy():
                pass
            case (Real(), test) if callable(test):
                pass
            case _:
                raise TypeError(
                    "bonds must be the distance within which two particles are bonded; or that and "
                    "a function test(params, dr, frame_i, frame_j); or what md.angular_patches "
                    f"returned, with no other term added. Got {self.given!r}."
                )
        check_number("bonds", self.cutoff, above=0)

    @property
    def patches(self) -> Patches | None:
        """Those between which bonds run, if it is not by distance."""
        return self.given.patches if isinstance(self.given, Patchy) else None

    @property
    def cutoff(self) -> float:
        """Within which particles are in contact."""
        if self.patches:
            return SHELL
        return float(self.given if self.test is None else self.given[0])

    @property
    def reach(self) -> float:
        """Of the longest bond."""
        return self.patches.cutoff if self.patches else self.cutoff

    @property
    def test(self) -> Callable[..., Any] | None:
        """`(params, dr, frame_i, frame_j, any species) ->` whether near particles are bonded."""
        if self.patches:
            return self.patches.are_bonded
        return None if isinstance(self.given, Real) else self.given[1]

    @property
    def length(self) -> float:
        """Of a bond, roughly."""
        return self.cutoff / SHELL

    def graph(self, params: Params, state: State) -> Graph:
        """One replica's bonds."""
        given = params, *geometry(state), getattr(state, "orientation", None)
        params, position, cell, turns = jax.lax.stop_gradient(given)
        state = Frame(position, cell.box, turns, cell.periodic)
        patches, test = self.patches, self.test
        near = periodic_neighborhood(state, self.reach, MOST_BONDS)
        bonded = near.present
        if test:
            frames = frames_of(state, "A goal with such bonds")
            kinds = [] if not patches or patches.species is None else [jnp.asarray(patches.species)]

            def is_bond(i: jax.Array, j: jax.Array, dr: jax.Array) -> jax.Array:
                sides = lambda *ends: (x[k] for x in (frames, *kinds) for k in ends)
                both = test(params, dr, *sides(i, j)), test(params, -dr, *sides(j, i))
                return jnp.logical_and(*both)

            each = jax.vmap(jax.vmap(is_bond, (None, 0, 0)))
            bonded &= each(jnp.arange(len(frames)), near.index, near.dr)
        return Graph(near.index, bonded, near.dr, near.sound, cell)
