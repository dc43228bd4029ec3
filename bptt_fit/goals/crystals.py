"""A crystal."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from bptt_fit.goals.bonding import MOST_BONDS, SHELL, Bonding, Graph
from bptt_fit.goals.goal import Classes, Goal
from bptt_fit.goals.lattices import NAMED, Lattice
from bptt_fit.goals.surroundings import FADE
from bptt_fit.md.neighborhood import geometry
from bptt_fit.md.order import bond_order
from bptt_fit.md.structure import coordination
from bptt_fit.types import Params, State

_MOST_SITES = 256
_BENT = np.radians(15)  # the RMS error of a finished particle's bond angles
_SYMMETRIES = {2: (3, 4, 6), 3: (4, 6)}  # of the guide's bond orders, by dimension
_FRAMES, _JITTER = 64, 0.055  # bond lengths; about half of what melts a crystal

_GOLDEN = (1 + 5**0.5) / 2
_ICOSAHEDRAL = np.array(
    [np.roll((0, a, b), k) for a in (1, -1) for b in (_GOLDEN, -_GOLDEN) for k in range(3)]
)


def crystal(lattice: Any, bonds: Any) -> "Crystal":
    """The share of the particles whose surroundings are those of a lattice.

    Such a particle has a site's number of bonds. The angles between them, once sorted, are within
    an RMS of 15° of that site's, and nearer to them than to any other named lattice's. So one at a
    surface never counts. The guide compares the coordination and the bond orders with a site's.

    Args:
        lattice: in 2D "hexagonal", "square", "honeycomb" or "kagome"; in 3D "cubic", "bcc" (with 14
            neighbours), "fcc", "hcp" or "diamond". Or `(sides, positions)` of a rectangular cell.
        bonds: as in `rings`.
    """
    bonding = Bonding(bonds)
    if not isinstance(lattice, str):
        return Crystal(bonding, _own_lattice(lattice, bonding.cutoff))
    if lattice.lower() not in NAMED:
        raise ValueError(f"lattice must be one of {list(NAMED)}, or a cell; got {lattice!r}.")
    return Crystal(bonding, NAMED[lattice.lower()].scaled(bonding.length))


@dataclass(frozen=True, eq=False)
class Crystal(Goal):
    """What `crystal` returns."""

    lattice: Lattice

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return {"goal": "crystal", "bonds": self.bonding.given, **self.lattice._asdict()}

    def guide(self, params: Params, state: State) -> jax.Array:
        """As `crystal` says."""
        dimension = self._checked(geometry(state)[1].dimension)
        cutoff = self.bonding.cutoff
        options: dict[str, Any] = {"width": FADE * cutoff, "per_particle": True}
        count = coordination(state, cutoff, **options)
        orders = {k: bond_order(state, k, cutoff, **options) for k in _SYMMETRIES[dimension]}

        def misfit(angles: np.ndarray) -> jax.Array:
            wrong = (jnp.square(x - _bond_order(angles, k, dimension)) for k, x in orders.items())
            return jnp.square(count / _bond_count(angles) - 1) + sum(wrong) / len(orders)

        return jnp.stack([misfit(angles) for angles in self._sites]).min(0).mean()

    def reference(self, state: State) -> np.ndarray | None:
        """The lattice with thermal noise, if points can fill the box with it."""
        position, cell = geometry(state)
        if cell.is_slanted or not all(cell.periodic):
            return None
        box = np.asarray(cell.box)
        sites = self.lattice.filling(len(position), box.astype(float), self.bonding.cutoff)
        if sites is None or getattr(state, "orientation", None) is not None:
            return None
        stretch = box.prod() * len(self.lattice.sites) / len(sites) / self.lattice.cell.prod()
        nearest = min(
            np.linalg.norm(x, axis=1).min() for x in self.lattice.bonds(self.bonding.cutoff)
        )
        width = _JITTER * nearest * stretch ** (1 / len(box))
        return sites + np.random.default_rng(0).normal(0, width, (_FRAMES, *sites.shape))

    def _classify(self, graph: Graph) -> Classes:
        self._checked(graph.cell.dimension)
        templates = [*self._sites, *self._rivals.values()]
        errors = jnp.stack([_angle_error(graph, angles) for angles in templates])
        nearest = jnp.where(errors.min(0) < _BENT, errors.argmin(0), -1)
        finished = (nearest >= 0) & (nearest < len(self._sites))
        fewest = min(map(_bond_count, self._sites))
        others = {name: nearest == k for k, name in enumerate(self._rivals, len(self._sites))} | {
            "too few bonds": (nearest < 0) & (graph.degree < fewest),
            "disordered": (nearest < 0) & (graph.degree >= fewest),
        }
        return Classes(jnp.where(finished, 0, -1), others)

    @cached_property
    def _sites(self) -> list[np.ndarray]:
        """The sorted bond angles of each distinct site."""
        every = (_angles(x) for x in self.lattice.bonds(self.bonding.cutoff))
        return list({tuple(angles.round(3)): angles for angles in every}.values())

    @cached_property
    def _rivals(self) -> dict[str, np.ndarray]:
        """The same of the other structures that are known."""
        known = {name: lattice.bonds(SHELL)[0] for name, lattice in NAMED.items()}
        rivals = {
            name: _angles(vectors)
            for name, vectors in (known | {"icosahedral": _ICOSAHEDRAL}).items()
            if vectors.shape[1] == len(self.lattice.cell)
        }
        same = lambda a, b: a.shape == b.shape and np.allclose(a, b, atol=np.radians(3))
        return {k: x for k, x in rivals.items() if not any(same(x, y) for y in self._sites)}

    def _checked(self, dimension: int) -> int:
        if dimension != len(self.lattice.cell):
            raise ValueError(
                f"The lattice is in {len(self.lattice.cell)}D, but the system is in {dimension}D."
            )
        return dimension


def _angles(vectors: Any, xp: Any = np) -> Any:
    """Between each two of `vectors` `[..., bond, d]`, sorted."""
    i, j = np.triu_indices(vectors.shape[-2], 1)
    units = vectors / xp.linalg.norm(vectors, axis=-1, keepdims=True)
    return xp.sort(xp.arccos(xp.clip((units[..., i, :] * units[..., j, :]).sum(-1), -1, 1)))


def _bond_count(angles: np.ndarray) -> int:
    return round((1 + (1 + 8 * len(angles)) ** 0.5) / 2)


def _bond_order(angles: np.ndarray, symmetry: int, dimension: int) -> float:
    """What `md.bond_order` gives for bonds at these angles, by the addition theorem."""
    count = _bond_count(angles)
    terms = (
        np.cos(symmetry * angles)
        if dimension == 2
        else special.eval_legendre(symmetry, np.cos(angles))
    )
    return float(np.sqrt(max(count + 2 * terms.sum(), 0)) / count)


def _angle_error(graph: Graph, angles: np.ndarray) -> jax.Array:
    """`[n]`: the RMS difference from `angles`; infinite for another number of bonds."""
    count = _bond_count(angles)
    if count > graph.bonded.shape[1]:
        return jnp.full(len(graph.bonded), jnp.inf)
    slots = jax.lax.top_k(graph.bonded.astype(jnp.float32), count)[1]
    found = _angles(jnp.take_along_axis(graph.dr, slots[..., None], 1), jnp)
    return jnp.where(graph.degree == count, jnp.sqrt(jnp.square(found - angles).mean(1)), jnp.inf)


def _own_lattice(given: Any, cutoff: float) -> Lattice:
    try:
        cell, sites = (np.asarray(x, float) for x in given)
    except (TypeError, ValueError):
        cell = sites = np.zeros(0)
    shaped = cell.shape in ((2,), (3,)) and sites.shape[1:] == cell.shape
    if not (shaped and 0 < len(sites) <= _MOST_SITES and np.isfinite([cell, *sites]).all()):
        raise ValueError(
            f"lattice must be a name, or (sides [d], positions [site, d]) of a cell with at most "
            f"{_MOST_SITES} sites; got {given!r}."
        )
    if cell.min() < cutoff / 4:
        raise ValueError(
            f"The cell's sides, {cell.tolist()}, are too short for bonds of {cutoff:g}."
        )
    lattice = Lattice(cell, sites / cell % 1)
    counts = [len(vectors) for vectors in lattice.bonds(cutoff)]
    if not 2 <= min(counts) <= max(counts) <= MOST_BONDS:
        raise ValueError(
            f"The sites have {min(counts)} to {max(counts)} neighbours within {cutoff:g}, and need "
            f"2 to {MOST_BONDS}. Give the cell in the simulation's units."
        )
    return lattice
