"""A given cluster."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csgraph

from bptt_fit.checks import check_number
from bptt_fit.goals import surroundings
from bptt_fit.goals.bonding import Bonding, Graph, Groups
from bptt_fit.goals.goal import Classes, Goal
from bptt_fit.goals.isomorphism import Shape, is_copy
from bptt_fit.md.neighborhood import geometry
from bptt_fit.types import Params, State

_LARGEST = 256


def cluster(
    bonds: Any,
    *,
    positions: ArrayLike | None = None,
    contacts: ArrayLike | None = None,
    labels: ArrayLike | bool = False,
    species: ArrayLike | None = None,
    tolerance: float = 0.15,
) -> Cluster:
    """The share of the particles that are in copies of one cluster of m.

    A copy has exactly the cluster's bonds, and none to any other particle. The guide compares each
    particle's contacts and distances with those of the site that it most resembles.

    Args:
        bonds: as in `rings`.
        positions: `[m, d]`. Each distance in a copy must then be right too. A mirror image counts.
        contacts: the bonded pairs `[bond, 2]`, or a boolean matrix `[m, m]`. By default, the pairs
            of `positions` within `bonds`, or for patches within 1.3.
        labels: `[m]`, the species that each site takes; `True` for 0 to m − 1. By default, any.
        species: `[n]`, those of the system's particles. By default they are those of the patches,
            or else particle i has `labels[i % m]`.
        tolerance: a distance r may be off by this share of (r + a bond's length). A bend changes
            distances little, so lower it to hold a straight chain.
    """
    bonding = Bonding(bonds)
    if positions is None and contacts is None:
        raise ValueError("cluster needs positions=[m, d], or contacts=[(0, 1), (1, 2), ...].")
    places = None if positions is None else _checked_positions(positions)
    if contacts is not None:
        touching = _contact_matrix(contacts, places)
    else:
        assert places is not None
        touching = (_distances(places) < bonding.cutoff) & ~np.eye(len(places), dtype=bool)
    if (pieces := csgraph.connected_components(touching)[0]) > 1:
        raise ValueError(
            f"The cluster falls into {pieces} pieces. Give contacts that join all its particles, "
            "numbered from 0, or positions in the simulation's units, where bonds reach to "
            f"{bonding.cutoff:g}."
        )
    check_number("tolerance", tolerance, above=0)
    if species is None and labels is not False and bonding.patches:
        species = bonding.patches.species
    sites, kinds = _checked_labels(labels, species, len(touching))
    return Cluster(bonding, touching, places, sites, kinds, tolerance)


@dataclass(frozen=True, eq=False)
class Cluster(Goal):
    """What `cluster` returns. The labels run from 0, and a species with no site is -1."""

    contacts: np.ndarray
    positions: np.ndarray | None
    labels: np.ndarray
    species: np.ndarray | None
    tolerance: float

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        names = ("contacts", "positions", "labels", "species", "tolerance")
        given = {name: getattr(self, name) for name in names}
        return {"goal": "cluster", "bonds": self.bonding.given, **given}

    def guide(self, params: Params, state: State) -> jax.Array:
        """As `cluster` says."""
        labels, kinds = self._labels_of(*geometry(state)[0].shape), self.labels.max() + 1
        near, weight = surroundings.smooth_bonds(state, self.bonding)
        own, weight = jnp.arange(len(labels))[:, None], weight * (labels[near.index] >= 0)
        by_label = jnp.zeros((len(labels), kinds)).at[own, labels[near.index]].add(weight)
        contacts = self.contacts.astype(float)
        wanted, typical = contacts @ np.eye(kinds)[self.labels], contacts.sum(1).mean()
        squares = (by_label**2).sum(1)[:, None] - 2 * by_label @ wanted.T + (wanted**2).sum(1)
        misfit = squares * kinds / typical**2 if kinds < typical else squares / typical
        if kinds == len(self.labels):
            pass  # the contacts by label say it all
        elif self.positions is not None:
            misfit += surroundings.distance_misfit(state, self.positions, self.bonding.length)
        else:
            found = surroundings.triangles(near, weight, self.bonding)[:, None]
            misfit += jnp.square(found - np.sum(contacts @ contacts * contacts, 1) / 2) / typical**2
        least = jnp.where(labels[:, None] == self.labels, misfit, jnp.inf).min(1)
        return near.sound * least.mean(where=labels >= 0)

    def _classify(self, graph: Graph) -> Classes:
        (n, _, dimension), m = graph.dr.shape, len(self.labels)
        labels, groups = self._labels_of(n, dimension), Groups.of(graph)
        sized = (groups.size == m) & ~groups.winds
        # The groups of the right size come first, and so each fills one row.
        members = jnp.argsort(jnp.where(sized, groups.root, n))[: n // m * m].reshape(-1, m)
        rank = jnp.zeros(n, int).at[members].set(jnp.arange(m))

        def matches(row: jax.Array) -> jax.Array:
            pairs = jnp.arange(m)[:, None], rank[graph.neighbor[row]]
            contacts = jnp.zeros((m, m), bool).at[pairs].max(graph.bonded[row])
            found = Shape(contacts, labels[row], _distances(groups.place[row]))
            return is_copy(found, *self._wanted, sized[row[0]])

        copies = jnp.zeros(n, bool).at[members].set(jax.vmap(matches)(members)[:, None])
        others = {
            "alone": groups.size == 1,
            "smaller": (groups.size > 1) & (groups.size < m),
            "other shapes": (groups.size == m) & ~copies,
            "larger": groups.size > m,
        }
        return Classes(jnp.where(copies, groups.root, -1), others)

    @cached_property
    def _wanted(self) -> tuple[Shape, np.ndarray]:
        """In an order in which each particle touches an earlier one; and the tolerances."""
        order = csgraph.breadth_first_order(self.contacts, 0, return_predecessors=False)
        contacts = self.contacts[order][:, order]
        if self.positions is None:
            distances, tolerance = np.zeros(contacts.shape), np.full(contacts.shape, np.inf)
        else:
            distances = _distances(self.positions[order])
            tolerance = self.tolerance * (distances + distances[contacts].mean())
        return Shape(contacts, self.labels[order], distances), tolerance

    def _labels_of(self, n: int, dimension: int) -> jax.Array:
        """Those of a system's particles, if it can hold the cluster."""
        if n < len(self.labels):
            raise ValueError(
                f"A cluster of {len(self.labels)} cannot form from {n} particles. Add some."
            )
        if self.positions is not None and self.positions.shape[1] > dimension:
            raise ValueError("The cluster's positions are in 3D, but the system is in 2D.")
        if self.species is not None and len(self.species) != n:
            raise ValueError(f"species has {len(self.species)} entries, for {n} particles.")
        return jnp.asarray(np.resize(self.labels, n) if self.species is None else self.species)


def _distances(positions: Any) -> Any:
    return ((positions - positions[:, None]) ** 2).sum(-1) ** 0.5


def _checked_positions(positions: ArrayLike) -> np.ndarray:
    places = np.asarray(positions, float)
    if places.shape[1:] not in ((2,), (3,)) or not 2 <= len(places) <= _LARGEST:
        raise ValueError(
            f"positions must be [m, 2] or [m, 3], for 2 to {_LARGEST} particles; got shape "
            f"{list(places.shape)}."
        )
    if not np.isfinite(places).all():
        raise ValueError("positions holds NaN or infinity.")
    return places


def _contact_matrix(contacts: ArrayLike, places: np.ndarray | None) -> np.ndarray:
    given = np.asarray(contacts)
    is_matrix = given.ndim == 2 and len(given) == len(given.T) and np.isin(given, (0, 1)).all()
    if is_matrix and not np.array_equal(given, given.T):
        raise ValueError("A matrix of contacts must be symmetric.")
    pairs = np.argwhere(np.triu(given, 1)) if is_matrix else given
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu" or not pairs.size:
        raise ValueError(
            "contacts must be one or more pairs of integers, such as [(0, 1), (1, 2)], or a square "
            f"matrix of booleans; got {given.dtype} of shape {list(given.shape)}."
        )
    m = len(given) if is_matrix else pairs.max() + 1
    if pairs.min() < 0 or m > _LARGEST or np.any(pairs[:, 0] == pairs[:, 1]):
        raise ValueError(
            f"A contact joins two different particles, numbered from 0 to at most {_LARGEST - 1}."
        )
    if places is not None and len(places) != m:
        raise ValueError(f"contacts joins {m} particles, but positions has {len(places)}.")
    matrix = np.zeros((m, m), bool)
    matrix[*pairs.T] = True
    return np.asarray(matrix | matrix.T)


def _checked_labels(
    labels: ArrayLike | bool, species: ArrayLike | None, m: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The sites' and the particles', numbered alike."""
    if labels is False and species is not None:
        raise ValueError("species needs labels, which say what species each site takes.")
    given = np.arange(m) * labels if isinstance(labels, bool) else np.asarray(labels)
    if given.shape != (m,):
        raise ValueError(
            f"labels must be True, False, or one for each of the cluster's {m} particles; got "
            f"{labels!r}. Those of the system's particles go in species."
        )
    names, sites = np.unique(given, return_inverse=True)
    if species is None:
        return sites, None
    matches = np.ravel(species)[:, None] == names
    if lacking := names[~matches.any(0)].tolist():
        raise ValueError(f"No particle has the species {lacking}, which the labels ask for.")
    return sites, np.where(matches.any(1), matches.argmax(1), -1)
