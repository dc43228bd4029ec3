"""Any energy of a few listed particles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, long_bonds
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item
from bptt_fit.md.terms.functions import FRAME, VECTOR, Function
from bptt_fit.md.terms.lists import ListTerm, Stretch
from bptt_fit.types import Params, PyTree


def listed(
    fn: Callable[..., ArrayLike],
    indices: arguments.Indices,
    per_item: PyTree = None,
    oriented: bool = False,
    *,
    backend: Backend = "auto",
) -> Interaction:
    """An energy of the particles in each row of `indices` `[m, k]`.

    `fn(params, x)`, where `x` `[k, d]` is in one piece: the first particle is at its unwrapped
    position, and each other at its image nearest to the one before. `fn` also gets their `frames`
    `[k, d, d]` if `oriented`, and then the item's row of `per_item`.
    """
    term = Listed(
        name="listed",
        fn=fn,
        oriented=oriented,
        indices=arguments.indices("indices", indices, "item", None),
        per_item=arguments.table("per_item", per_item),
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Listed(ListTerm):
    words = "item", "indices", "per_item"

    @property
    def function(self) -> Function:
        members = self.indices.shape[1]
        frames = {"frames": (members, *FRAME)} if self.oriented else {}
        geometry = {"x": (members, *VECTOR), **frames}
        return Function(self.fn, self.name, geometry, self.per_item, ["b"])

    def energy(self, params: Params, item: Item, row: PyTree) -> Any:
        x = jnp.stack(list(accumulate(item.links, initial=item.origin())))
        frames = [jnp.stack(item.frames)] if self.oriented else []
        return self.function.number(params, [x, *frames], [row])

    def rests_beyond(
        self, params: Params, links: jax.Array, nearest: jax.Array, origins: Any
    ) -> Any:
        if self.oriented:
            return False

        # Each link is tried at other lengths, in the direction that it was given.
        given, short = (jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (links, nearest))
        shares = jnp.where(short < given, short / given, 1)
        tried = jnp.stack([x * links for x in (1, shares, (1 + shares) / 2, 2 - shares)])
        found = self._energies(params, tried, [], origins)
        return found[0] < found[1:].min(0)

    def pulls_beyond(self, params: Params, now: Stretch) -> Any:
        """Tries each link that has crossed at half of the box, beyond it, and turned round."""

        def is_felt(which: jax.Array) -> jax.Array:
            changes = (now.crossed & (jnp.arange(now.crossed.shape[1]) == which))[..., None]
            half = now.half * now.links / jnp.linalg.norm(now.links, axis=-1, keepdims=True)
            tried = [jnp.where(changes, x * half, now.links) for x in (1, 1.5, -1)]
            found = self._energies(params, jnp.stack([now.links, *tried]), now.turns, now.origins)
            return long_bonds.is_felt(found[0], found[1], found[2:], now.kT)

        return jax.lax.map(is_felt, jnp.arange(now.crossed.shape[1])).any()

    def _energies(self, params: Params, links: jax.Array, turns: Any, origins: Any) -> jax.Array:
        """`[trial, item]`, for `links` `[trial, item, k − 1, d]`."""

        def energy(links: Any, turns: Any, origin: Any, row: Any) -> Any:
            return self.energy(params, Item(list(links), list(turns), origin=lambda: origin), row)

        return jax.vmap(lambda x: jax.vmap(energy)(x, turns, origins, self.per_item))(links)
