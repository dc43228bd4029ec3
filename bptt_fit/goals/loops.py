"""Rings."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.checks import check_count
from bptt_fit.goals.bonding import Bonding, Graph, Groups
from bptt_fit.goals.goal import Classes, Goal
from bptt_fit.goals.surroundings import distance_misfit
from bptt_fit.md.neighborhood import geometry
from bptt_fit.types import Params, State

_LARGEST = 256
_NAMED = 3  # sizes on either side of the wanted one


def rings(m: int, bonds: Any) -> "Rings":
    """The share of the particles that are in closed rings of `m`.

    A ring is a group of exactly `m`, each bonded to two of the others and to nothing else. A chain
    that closes through the periodic box is none. The guide compares each particle's distances to
    its nearest neighbours with those in a regular polygon.

    Args:
        m: the particles in a ring.
        bonds: the distance within which two particles are bonded; or `(distance, test)`, where
            `test(params, dr, frame_i, frame_j)` must hold too, from both sides; or the
            `md.angular_patches` between which they are.
    """
    return Rings(Bonding(bonds), check_count("m", m, 3, _LARGEST))


@dataclass(frozen=True, eq=False)
class Rings(Goal):
    """What `rings` returns."""

    m: int

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return {"goal": "rings", "m": self.m, "bonds": self.bonding.given}

    def guide(self, params: Params, state: State) -> jax.Array:
        """As `rings` says."""
        self._check(len(geometry(state)[0]))
        angle, length = 2 * np.pi * np.arange(self.m) / self.m, self.bonding.length
        corners = np.stack([np.cos(angle), np.sin(angle)], 1) * length / 2 / np.sin(np.pi / self.m)
        return distance_misfit(state, corners, length)[:, 0].mean()

    def _classify(self, graph: Graph) -> Classes:
        self._check(len(graph.neighbor))
        groups = Groups.of(graph)
        closed = groups.all(graph.degree == 2) & ~groups.winds
        unbranched = groups.all(graph.degree <= 2)
        sizes = [k for k in range(max(3, self.m - _NAMED), self.m + _NAMED + 1) if k != self.m]
        others = {f"rings of {k}": closed & (groups.size == k) for k in sizes} | {
            "other rings": closed & (abs(groups.size - self.m) > _NAMED),
            "chains": unbranched & ~closed & (groups.size > 1),
            "branched": ~unbranched,
            "alone": groups.size == 1,
        }
        return Classes(jnp.where(closed & (groups.size == self.m), groups.root, -1), others)

    def _check(self, n: int) -> None:
        if n < self.m:
            raise ValueError(f"A ring of {self.m} cannot form from {n} particles. Add some.")
