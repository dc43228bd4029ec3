"""Energies of the density that a particle's neighbours give it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend, Gives
from bptt_fit.md import arguments, curves, probes
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum, length
from bptt_fit.md.terms.fields import each_particle
from bptt_fit.md.terms.functions import NUMBER, Function
from bptt_fit.md.terms.neighbors import LOST_SHARE, NeighborTerm, just_inside
from bptt_fit.types import Flags, Params, PyTree

_DISTANCES = np.linspace(0.5, 0.999, 12)  # that are probed, in cutoffs


def embedded(
    density: Callable[..., ArrayLike],
    embedding: Callable[..., ArrayLike],
    *,
    cutoff: float,
    per_particle: PyTree = None,
    backend: Backend = "auto",
    max_neighbors: int = 256,
    check_cutoff: bool = True,
) -> Interaction:
    """Σᵢ `embedding(params, ρᵢ)`, where ρᵢ = Σⱼ `density(params, r_ij)` within `cutoff`.

    It is the many-body part of the embedded-atom method (Daw and Baskes 1984); add a `pair` for
    the rest. With `per_particle`, `density(params, r, a_i, a_j)` is what j gives to i, and the
    embedding is `embedding(params, rho, a_i)`. The other options are those of `pair`.
    """
    term = Embedded(
        name="embedded",
        fn=density,
        embedding=embedding,
        cutoff=cutoff,
        per_particle=arguments.table("per_particle", per_particle),
        max_neighbors=max_neighbors,
        check_cutoff=check_cutoff,
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedded(NeighborTerm):
    embedding: Callable[..., Any]

    @property
    def function(self) -> Function:
        data = self.per_particle
        return Function(self.fn, self.name, {"r": NUMBER}, data, ["a_i", "a_j"], "density")

    @cached_property
    def functions(self) -> dict[str, Function]:
        data = self.per_particle
        embedding = Function(self.embedding, self.name, {"rho": NUMBER}, data, ["a_i"], "embedding")
        return {"density": self.function, "embedding": embedding}

    def sums(self, n: int) -> list[Sum]:
        def densities(params: Params, item: Item) -> Any:
            r = length(item.links[0])
            return [
                self.function.number(params, [r], x)[None] for x in (item.data, item.data[::-1])
            ]

        def energy(params: Params, item: Item) -> Any:
            rho = item.densities[0][0]
            # The floor keeps the slopes of √ρ finite for a particle with no neighbours.
            rho += float(jnp.finfo(rho.dtype).tiny) ** 0.5
            return self.functions["embedding"].number(params, [rho], item.data)

        return [Sum(self.pairs(n), densities, Gives.DENSITIES, 1), Sum(each_particle(n), energy)]

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        if not self.check_cutoff:
            return {}
        rows = probes.some_rows(self.per_particle, 2, np.random.default_rng(0))

        def each(name: str, x: Any) -> jax.Array:
            one = lambda x, rows: self.functions[name].number(params, [x], rows)
            own = rows[: len(self.functions[name].rows)]
            return jax.vmap(one)(jnp.broadcast_to(x, probes.ITEMS), own)

        found = jax.vmap(partial(each, "density"))(np.append(spacing, _DISTANCES * self.cutoff))
        is_cut = abs(found[-1]).max() > LOST_SHARE * abs(found[1:]).max()
        # A steep density is small at any cutoff beside its core, so its step in energy counts too.
        rho = 12 * found[0] * (spacing < self.cutoff)
        inside, outside = each("embedding", rho + found[-1]), each("embedding", rho)
        step = 2 * abs(inside - outside) > LOST_SHARE * jnp.maximum(kT, 0.01 * abs(outside).max())
        return {self.outgrown("density"): is_cut | (step.any() & (kT + rho.max() > 0))}

    def tables(self, params: Params, conditions: curves.Conditions) -> dict[str, Any]:
        density, embedding = (curves.tabulator(x, params) for x in self.functions.values())
        if not (density and embedding):
            return {}
        found = density(curves.up_to(just_inside(self.cutoff, jnp.zeros(()).dtype)))
        given = lambda r: np.interp(r, found["x"], np.abs(found["value"]).max(0))
        centres, _, vectors = conditions.bonds_at_start(found["x"][-1])
        at_start = np.bincount(centres, given(np.linalg.norm(vectors, axis=1))).max(initial=0)
        # A gas may condense, so it is at least that of twelve neighbours at half of the cutoff.
        highest = max(at_start, 12 * given(self.cutoff / 2)) or 1
        return {"density": found, "embedding": embedding(curves.up_to(3 * highest))}
