"""Energies of a particle and two of its neighbours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit import kernels
from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, internal, probes
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum, length
from bptt_fit.md.terms.functions import NUMBER, Function
from bptt_fit.md.terms.neighbors import LOST_SHARE, NeighborTerm
from bptt_fit.types import Flags, Params, PyTree

_DISTANCES = np.linspace(0.5, 0.999, 12)  # that are probed, in cutoffs

_ASYMMETRIC = (
    "The function given to md.triplets is not symmetric in the neighbours j and k{}. Each pair of "
    "neighbours is counted once, in either order, so add the two orders in the function."
)


def triplets(
    fn: Callable[..., ArrayLike],
    *,
    cutoff: float,
    per_particle: PyTree = None,
    backend: Backend = "auto",
    max_neighbors: int = 64,
    check_cutoff: bool = True,
) -> Interaction:
    """An energy for each centre i and each unordered pair j, k of its neighbours within `cutoff`.

    `fn(params, r_ij, r_ik, cosine)`, with the cosine of the angle at i, and then `a_i, a_j, a_k` if
    there is `per_particle`. It must be symmetric in j and k, and should vanish at the cutoff.
    `max_neighbors` is the most that the XLA back end has room for round any one particle. The other
    options are as in `pair`.
    """
    term = Triplets(
        name="triplets",
        fn=fn,
        cutoff=cutoff,
        per_particle=arguments.table("per_particle", per_particle),
        max_neighbors=max_neighbors,
        check_cutoff=check_cutoff,
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Triplets(NeighborTerm):
    usual_neighbors, most_neighbors = 64, 1024

    @property
    def function(self) -> Function:
        geometry = dict.fromkeys(("r_ij", "r_ik", "cosine"), NUMBER)
        return Function(self.fn, self.name, geometry, self.per_particle, ["a_i", "a_j", "a_k"])

    def sums(self, n: int) -> list[Sum]:
        def ordered(params: Params, item: Item) -> Any:
            r_ij, r_ik = map(length, item.links)
            cosine = -internal.dot(*item.links) * ((1 / r_ij) * (1 / r_ik))
            a_j, a_i, a_k = item.data
            return self.function.number(params, [r_ij, r_ik, cosine], [a_i, a_j, a_k])

        # As for pairs, the mean keeps a table's gradient symmetric, and equal halves merge.
        both = lambda params, item: 0.5 * (ordered(params, item) + ordered(params, item.reversed))
        return [Sum(kernels.Triplets(float(self.cutoff), int(self.max_neighbors)), both)]

    def probe(self, params: Params, dimension: int) -> None:
        super().probe(params, dimension)
        if example := probes.asymmetric_example(*probes.run_now(self._probed, params)):
            found = ": a triplet has the energy {:.6g}, and {:.6g} with the two swapped"
            raise ValueError(_ASYMMETRIC.format(found.format(*example)))

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        one, other = self._probed(params)
        flags = {_ASYMMETRIC.format(""): probes.asymmetry(one, other).max() > 0}
        if self.check_cutoff:
            # A steep energy is small at any cutoff beside its core, so its usual size counts too.
            usual = self._probed(params, min(spacing / self.cutoff, _DISTANCES[-1]))[0]
            is_cut = abs(one[-1]).max() > LOST_SHARE * jnp.maximum(kT, abs(one).max())
            is_cut |= (kT > 0) & (abs(usual[-1]).max() > LOST_SHARE * kT)
            flags[self.outgrown("energy of a triplet")] = is_cut
        return flags

    def _probed(self, params: Params, nearest: float = 0.5) -> jax.Array:
        """`[2, distance, triplet]`: some energies, as given and with the neighbours swapped.

        The second neighbour is at least `nearest` cutoffs away.
        """
        random = np.random.default_rng(0)
        others, cosines = random.uniform((nearest, -1), (1, 1), (probes.ITEMS, 2)).T
        a_i, a_j, a_k = probes.some_rows(self.per_particle, 3, random)

        def energy(r: Any, swapped: Any, other: Any, cosine: Any, data: Any) -> Any:
            r_ij, r_ik = jnp.where(swapped, other, r), jnp.where(swapped, r, other)
            return self.function.number(params, [r_ij, r_ik, cosine], data)

        rest, swapped = (others * self.cutoff, cosines), np.ones(probes.ITEMS, bool)
        orders = (~swapped, *rest, [a_i, a_j, a_k]), (swapped, *rest, [a_i, a_k, a_j])
        return probes.in_both_orders(energy, _DISTANCES * self.cutoff, *orders)
