"""Energies of two particles within a cutoff."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, probes, rotation
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum, length
from bptt_fit.md.terms.functions import FRAME, NUMBER, VECTOR, Function
from bptt_fit.md.terms.neighbors import LOST_SHARE, NeighborTerm, just_inside
from bptt_fit.md.terms.tails import Tail
from bptt_fit.types import Flags, Params, PyTree

_INSIDE = 20  # of the probed distances, lie within the cutoff
_DISTANCES = np.arange(1, 31) / _INSIDE * 0.999  # in cutoffs

_ASYMMETRIC = (
    "The function given to md.{} is not symmetric under exchange{}. A table of species must be "
    "symmetric. For oriented particles the swap also turns dr into -dr, so the bond is "
    "frame_i @ dr for i but -frame_j @ dr for j."
)


def pair(
    fn: Callable[..., ArrayLike],
    *,
    cutoff: float,
    per_particle: PyTree = None,
    exclude: arguments.Indices | None = None,
    backend: Backend = "auto",
    max_neighbors: int = 256,
    check_cutoff: bool = True,
    tail: bool = False,
) -> Interaction:
    """An energy of the distance between two particles.

    The energy is not shifted at the cutoff. With `per_particle`, `fn` must be symmetric under
    exchange. That and the cutoff are checked on 32 made-up pairs at time 0, which can miss a rare
    species, a narrow patch, or a range that grows later. A tail's pressure includes the jump at the
    cutoff, so it is not meant for minima.

    Args:
        fn: `(params, r) -> energy` for one pair, in plain JAX; with `per_particle`,
            `(params, r, a_i, a_j)`.
        cutoff: pairs this far apart or more are ignored. At most half of the box.
        per_particle: an array with a row for each particle, such as its species, or a tree of them.
            To learn a value for each, pass `jnp.arange(n)` and index the parameters with it.
        exclude: pairs `[m, 2]` to leave out, such as those of `md.exclusions`.
        backend: `"fused"` generates C++, `"xla"` is plain JAX, and `"auto"` takes the first where
            it can and else says why not. Off the CPU, XLA always runs.
        max_neighbors: the mean number of neighbours that the XLA back end makes room for.
        check_cutoff: whether `train` should object if `fn` reaches well beyond the cutoff.
        tail: add what `fn` gives beyond the cutoff in a uniform fluid, to the energy and pressure.

    Examples:
        >>> springs = md.pair(lambda k, r: k * (r - 1) ** 2 / 2, cutoff=3.0, backend="xla")
        >>> position = jnp.array([[0.5, 0.0], [8.5, 0.0]])  # 2 apart, across the box's edge
        >>> round(float(springs.energy(4.0, position, box=(10, 10))), 3)
        2.0
    """
    term = Pair(
        name="pair",
        fn=fn,
        cutoff=cutoff,
        per_particle=arguments.table("per_particle", per_particle),
        exclude=arguments.exclusions(exclude),
        max_neighbors=max_neighbors,
        check_cutoff=check_cutoff,
    )
    tails = [Tail(name="pair", fn=fn, per_particle=term.per_particle, start=cutoff)] if tail else []
    return Interaction((term, *tails), backend)


def oriented_pair(
    fn: Callable[..., ArrayLike],
    *,
    cutoff: float,
    per_particle: PyTree = None,
    exclude: arguments.Indices | None = None,
    backend: Backend = "auto",
    max_neighbors: int = 256,
    check_cutoff: bool = True,
) -> Interaction:
    """An energy of two rigid bodies. The options are those of `pair`.

    `fn(params, dr, frame_i, frame_j)`, with `a_i, a_j` after them if there is `per_particle`.
    `dr = x_j - x_i`, and a frame's rows are the body's axes, so `frame_i @ dr` is the bond as i
    sees it and `-frame_j @ dr` as j does. `fn` must be symmetric under exchange, and is checked.
    """
    term = Pair(
        name="oriented_pair",
        fn=fn,
        oriented=True,
        cutoff=cutoff,
        per_particle=arguments.table("per_particle", per_particle),
        exclude=arguments.exclusions(exclude),
        max_neighbors=max_neighbors,
        check_cutoff=check_cutoff,
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pair(NeighborTerm):
    @property
    def function(self) -> Function:
        bodies = {"dr": VECTOR, "frame_i": FRAME, "frame_j": FRAME}
        geometry = bodies if self.oriented else {"r": NUMBER}
        return Function(self.fn, self.name, geometry, self.per_particle, ["a_i", "a_j"])

    def as_written(self, params: Params, dr: jax.Array, frames: Any, data: Any) -> Any:
        """`fn`, for the particles in the order of `frames` and `data`."""
        return self.function.number(params, [dr, *frames] if self.oriented else [length(dr)], data)

    def sums(self, n: int) -> list[Sum]:
        return [Sum(self.pairs(n), self._energy)]

    def sampled_sums(self, n: int) -> list[Sum]:
        """The forces ignore a jump at the cutoff, so what they sample is the shifted energy."""

        def shifted(params: Params, item: Item) -> Any:
            (dr,) = item.links
            direction = dr / length(dr) if self.oriented else jnp.eye(len(dr), dtype=dr.dtype)[0]
            edge = item._replace(links=[just_inside(self.cutoff, dr.dtype) * direction])
            return self._energy(params, item) - self._energy(params, edge)

        return [Sum(self.pairs(n), shifted)]

    def probe(self, params: Params, dimension: int) -> None:
        super().probe(params, dimension)
        if self._has_sides:
            energies = probes.run_now(lambda params: self._probed(params, dimension), params)
            if example := probes.asymmetric_example(*energies[:, :_INSIDE]):
                found = ": a pair has the energy {:.6g}, and {:.6g} with i and j swapped"
                raise ValueError(_ASYMMETRIC.format(self.name, found.format(*example)))

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        if not (self.check_cutoff or self._has_sides):
            return {}
        one, other = self._probed(params, dimension)
        flags = {}
        if self._has_sides:
            excess = probes.asymmetry(one[:_INSIDE], other[:_INSIDE])
            flags[_ASYMMETRIC.format(self.name, "")] = excess.max() > 0
        if self.check_cutoff:
            shifted = one - one[_INSIDE - 1]
            depth, lost = -shifted[:_INSIDE].min(), jnp.abs(shifted[_INSIDE:]).max()
            flags[self.outgrown("pair energy")] = lost > LOST_SHARE * jnp.maximum(kT, depth)
        return flags

    @property
    def _has_sides(self) -> bool:
        """Whether the function can tell one particle of a pair from the other."""
        return self.oriented or self.per_particle is not None

    def _ordered(self, params: Params, item: Item) -> Any:
        return self.as_written(
            params, item.links[0], item.frames if self.oriented else (), item.data
        )

    def _energy(self, params: Params, item: Item) -> Any:
        if self.per_particle is None:
            return self._ordered(params, item)
        # The mean over both orders keeps a table's gradient symmetric, whichever particle a list
        # names first. Where the formula is symmetric as written, the two halves merge.
        return 0.5 * (self._ordered(params, item) + self._ordered(params, item.reversed))

    def _probed(self, params: Params, dimension: int) -> jax.Array:
        """`[2, distance, pair]`: the energies of some pairs, as given and exchanged."""
        random = np.random.default_rng(0)
        direction = random.normal(size=(probes.ITEMS, dimension))
        direction /= np.linalg.norm(direction, axis=1, keepdims=True)
        turns = 3 * random.normal(size=(probes.ITEMS, 2, 4 if dimension == 3 else 1))
        # Long bodies reach furthest tip to tip, which random pairs all but never are.
        direction[:dimension] = np.eye(dimension)
        turns[:dimension] = (1, 0, 0, 0) if dimension == 3 else 0
        data = probes.some_rows(self.per_particle, 2, random)

        def energy(distance: jax.Array, direction: jax.Array, turns: jax.Array, data: Any) -> Any:
            turns = rotation.normalized(turns) if dimension == 3 else turns
            return self._ordered(params, Item([distance * direction], list(turns), data))

        orders = (direction, turns, data), (-direction, turns[:, ::-1], data[::-1])
        return probes.in_both_orders(energy, _DISTANCES * self.cutoff, *orders)
