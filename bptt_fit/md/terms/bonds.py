"""Energies of the distance between two listed particles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, curves, long_bonds
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, length
from bptt_fit.md.terms.functions import NUMBER, Function
from bptt_fit.md.terms.lists import ListTerm, Stretch
from bptt_fit.types import Params, PyTree


def bonds(
    fn: Callable[..., ArrayLike],
    pairs: arguments.Indices,
    *,
    per_bond: PyTree = None,
    backend: Backend = "auto",
) -> Interaction:
    """An energy of the length of each bond in `pairs` `[m, 2]`, by the minimum image.

    `fn(params, r)`, or `fn(params, r, b)` with `per_bond`, which has a row for each bond. Bonded
    particles feel a pair term unless it has `exclude=`.
    A bond that reaches past half of the box is a fault.
    """
    indices, data = (
        arguments.indices("pairs", pairs, "bond", 2),
        arguments.table("per_bond", per_bond),
    )
    return Interaction((Bonds(name="bonds", fn=fn, indices=indices, per_item=data),), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bonds(ListTerm):
    words = "bond", "pairs", "per_bond"

    @property
    def function(self) -> Function:
        return Function(self.fn, self.name, {"r": NUMBER}, self.per_item, ["b"])

    def energy(self, params: Params, item: Item, row: PyTree) -> Any:
        return self.function.number(params, [length(item.links[0])], [row])

    def rests_beyond(
        self, params: Params, links: jax.Array, nearest: jax.Array, origins: Any
    ) -> Any:
        given, short = (jnp.linalg.norm(x[:, 0], axis=1) for x in (links, nearest))
        own, *others = self._energies(params, [given, short, (given + short) / 2, 2 * given])
        return own < jnp.stack(others).min(0)

    def pulls_beyond(self, params: Params, now: Stretch) -> Any:
        lengths = jnp.linalg.norm(now.links[:, 0], axis=1)
        half = jnp.full_like(lengths, now.half)
        here, there, beyond = self._energies(params, [lengths, half, 1.5 * half])
        return long_bonds.is_felt(here, there, beyond, now.kT)

    def tables(self, params: Params, conditions: curves.Conditions) -> dict[str, Any]:
        """Out to twice the length at rest or to 100 kT above it, but within half of the box."""
        if not (table := curves.tabulator(self.function, params)):
            return {}
        r = np.geomspace(1e-5, 1, curves.POINTS) * min(conditions.cell.width / 2, conditions.extent)
        energy = np.nan_to_num(table(r)["value"], nan=np.inf)
        within = (energy <= energy.min(1, keepdims=True) + 100 * conditions.kT).any(0)
        end = max(2 * r[energy.argmin(1)].max(), r[within].max())
        return {self.name: table(curves.up_to(min(end, r[-1])))}

    def _energies(self, params: Params, lengths: list[jax.Array]) -> jax.Array:
        """`[len(lengths), bond]`."""
        each_bond = jax.vmap(lambda r, row: self.energy(params, Item([r[None]]), row))
        return jax.vmap(each_bond, (0, None))(jnp.stack(lengths), self.per_item)
