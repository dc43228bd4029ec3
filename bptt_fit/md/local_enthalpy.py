"""The enthalpy's gradient around some coordinates, in unknowns that are all lengths."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit.cell import Cell
from bptt_fit.md import interactions, planning, rotation, solvers, strain
from bptt_fit.md.interactions import Interaction
from bptt_fit.types import Params

_SAMPLE = 32  # particles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalEnthalpy:
    """The unknowns are each particle's move and turn, and under a `pressure` the cell's strain.

    Attributes:
        coordinates: `[n, k]`, brought next to the origin, where they have the most digits.
        images: `[n, d]`, the whole cells that were taken off them.
        length: the distance between neighbours.
    """

    interaction: Interaction = field(metadata={"static": True})
    params: Params
    coordinates: jax.Array
    images: jax.Array
    cell: Cell
    pressure: jax.Array | None
    length: jax.Array

    @classmethod
    def of(
        cls,
        interaction: Interaction,
        params: Params,
        coordinates: jax.Array,
        cell: Cell,
        pressure: jax.Array | None = None,
    ) -> Self:
        position = coordinates[:, : cell.dimension]
        images = cell.cells_away(position)
        near = coordinates.at[:, : cell.dimension].subtract(cell.cartesian(images))
        length = _spacing(position, cell, interactions.longest_cutoff(interaction))
        return cls(interaction, params, near, images, cell, pressure, lax.stop_gradient(length))

    @property
    def unwrapped(self) -> jax.Array:
        return self.coordinates.at[:, : self.cell.dimension].add(self.cell.cartesian(self.images))

    @property
    def zero(self) -> jax.Array:
        """The unknowns here."""
        strains = 0 if self.pressure is None else self.cell.box.size
        return jnp.zeros(len(self.coordinates) * self._freedoms + strains, self.coordinates.dtype)

    def find(
        self, quantity: interactions.Quantity, *extra: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        place = self.coordinates, self.cell, extra, self.cell.cartesian(self.images)
        return quantity.of(self.interaction, planning.Situation(lambda _: self.params, *place))

    def work(self) -> jax.Array:
        """`[d, d]`, the energy's derivative in each strain."""
        d = self.cell.dimension
        return self.find(interactions.strained(strain.UniformStrain(d, external=True)))[0].reshape(
            d, d
        )

    def curvature(self, deformation: jax.Array, unknowns: jax.Array) -> jax.Array:
        """The energy's second derivative, along a strain and a move of the particles together."""
        moves, d = self._split(unknowns)[0], self.cell.dimension
        moves = moves.at[:, d:].multiply(2 / self.length)
        return self.find(interactions.strained(strain.Path(deformation, moves)), moves)[0][1]

    def moved(self, unknowns: jax.Array) -> Self:
        moves, strains = self._split(unknowns)
        return self._moved(moves, self._deformation(strains))

    def gradient(self, unknowns: jax.Array) -> jax.Array:
        moves, strains = self._split(unknowns)
        deformation, to_strains = jax.vjp(self._deformation, strains)
        there = self._moved(moves, deformation)
        to_moves = jax.vjp(lambda x: self._moved(x, deformation).coordinates, moves)[1]
        (on_moves,) = to_moves(-there.find(interactions.FORCES)[0])
        if self.pressure is None:
            return jnp.ravel(on_moves)
        work = there.work() + self.pressure * there.cell.volume * jnp.eye(
            len(deformation), dtype=unknowns.dtype
        )
        return jnp.append(on_moves, to_strains(jnp.linalg.solve(deformation.T, work))[0])

    def followed(self) -> Self:
        """The same minimum, whose derivatives are now those of a minimum."""
        return self.moved(solvers.stationary(self.gradient, self.zero))

    @property
    def _freedoms(self) -> int:
        return min(self.coordinates.shape[1], 6)

    def _split(self, unknowns: jax.Array) -> tuple[jax.Array, jax.Array]:
        moves, strains = jnp.split(unknowns, [len(self.coordinates) * self._freedoms])
        return moves.reshape(-1, self._freedoms), strains

    def _deformation(self, strains: jax.Array) -> jax.Array:
        """Scaled so that the cell is about as stiff as a particle."""
        same = jnp.eye(self.cell.dimension, dtype=strains.dtype)
        if self.pressure is None:
            return same
        found = strains.reshape(self.cell.box.shape) / (self.length * len(self.coordinates) ** 0.5)
        return same + ((found + found.T) / 2 if self.cell.is_slanted else jnp.diag(found))

    def _moved(self, moves: jax.Array, deformation: jax.Array) -> Self:
        d = self.cell.dimension
        position, turns = self.coordinates[:, :d] + moves[:, :d], self.coordinates[:, d:]
        turns = jax.vmap(rotation.turned)(turns, moves[:, d:] * (2 / self.length))
        there = replace(self, coordinates=jnp.concatenate([position, turns], 1))
        return there if self.pressure is None else there._strained(deformation)

    def _strained(self, deformation: jax.Array) -> Self:
        """With each vector v at v F."""
        d = self.cell.dimension
        times = lambda vectors: (vectors[..., None] * deformation).sum(-2)
        return replace(
            self,
            coordinates=self.coordinates.at[:, :d].set(times(self.coordinates[:, :d])),
            cell=self.cell.with_vectors(times(self.cell.vectors)),
        )


def _spacing(position: jax.Array, cell: Cell, cutoff: float) -> jax.Array:
    """The usual distance to the nearest particle, within the cutoff or else the box."""
    some = np.arange(0, len(position), -(-len(position) // _SAMPLE))[:, None]
    squares = jnp.sum(cell.nearest(position - position[some]) ** 2, -1)
    is_other = (some != np.arange(len(position))) & (squares > 0)
    nearest = jnp.sqrt(jnp.where(is_other, squares, jnp.inf).min(1))
    return jnp.median(jnp.minimum(nearest, cutoff or cell.heights.min()))
