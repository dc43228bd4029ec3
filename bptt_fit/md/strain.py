"""The derivatives of any term's energy as the cell, and all that is in it, is strained.

They are sums like the energy's own, so they and their gradients run on either back end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit.kernels import Gives
from bptt_fit.md import rotation
from bptt_fit.md.terms.base import Item, Sum, System, Term
from bptt_fit.types import Params


class Strain(ABC):
    """A deformation by some `amount`, and which derivatives in it are wanted at zero."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of derivatives."""

    @abstractmethod
    def derivatives(self, function: Callable[[jax.Array], Any], dtype: Any) -> Any:
        """Of each array in `function(amount)`, on a new first axis."""

    @abstractmethod
    def monomials(self, amount: jax.Array) -> jax.Array:
        """What multiplies each derivative in a Taylor series."""

    @abstractmethod
    def of_item(self, item: Item, amount: jax.Array) -> Item: ...

    @abstractmethod
    def of_system(self, system: System, amount: jax.Array) -> System: ...

    def sums(self, term: Term, n: int) -> list[Sum]:
        """Those whose energy is the term's derivatives. Each density comes with its own."""
        return [
            Sum(one.over, partial(self._of_work, one))
            if one.gives is Gives.FORCES
            else Sum(
                one.over, partial(self._of_sum, one), one.gives, (1 + self.size) * one.densities
            )
            for one in term.stress_sums(n)
        ]

    def _of_sum(self, one: Sum, params: Params, item: Any) -> Any:
        def strained(amount: jax.Array) -> Any:
            if one.over is None:
                return 1.0 * one.function(params, self.of_system(item, amount))
            series = jnp.concatenate([jnp.ones(1, dtype), self.monomials(amount)])[:, None]
            densities = [(series * x.reshape(len(series), -1)).sum(0) for x in item.densities]
            found = one.function(params, self.of_item(item, amount)._replace(densities=densities))
            return jax.tree.map(lambda x: x.astype(dtype), found)

        dtype = (item.position if one.over is None else item.turns[0]).dtype
        found = self.derivatives(strained, dtype)
        if one.gives is Gives.ENERGY:
            return found
        values = one.function(params, item)
        return [jnp.append(x, rates) for x, rates in zip(values, found, strict=True)]

    def _of_work(self, one: Sum, params: Params, item: Item) -> Any:
        """Against the forces, about the item's middle, so that a push on all of it is none."""
        if not item.links:
            return jnp.zeros(self.size)
        forces = jnp.stack(one.function(params, item))[:, : len(item.links[0])]

        def work(amount: jax.Array) -> jax.Array:
            links = self.of_item(item, amount).links
            places = jnp.cumsum(jnp.stack([0 * links[0], *links]), 0)
            return -jnp.sum((places - places.mean(0)) * forces)

        return self.derivatives(work, item.links[0].dtype)


@dataclass(frozen=True)
class UniformStrain(Strain):
    """Each vector v becomes v (1 + ε).

    Attributes:
        dimension: to have each entry of the matrix ε; else ε is one number.
        external: whether fields feel it, as they do not in the pressure.
    """

    dimension: int | None = None
    external: bool = False

    @property
    def size(self) -> int:
        return (self.dimension or 1) ** 2

    def derivatives(self, function: Callable[[jax.Array], Any], dtype: Any) -> Any:
        found = jax.jacrev(function)(jnp.zeros(self.size, dtype))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), found)

    def monomials(self, amount: jax.Array) -> jax.Array:
        return amount

    def of_item(self, item: Item, amount: jax.Array) -> Item:
        origin = (lambda: self._of(item.origin(), amount)) if self.external else item.origin
        return item._replace(links=[self._of(link, amount) for link in item.links], origin=origin)

    def of_system(self, system: System, amount: jax.Array) -> System:
        position, cell = system
        return System(self._of(position, amount), cell.with_vectors(self._of(cell.vectors, amount)))

    def _of(self, vectors: jax.Array, amount: jax.Array) -> jax.Array:
        if self.dimension is None:
            return vectors + vectors * amount
        return vectors + (vectors[..., None] * amount.reshape(self.dimension, -1)).sum(-2)


@dataclass(frozen=True)
class Path(Strain):
    """Each position x goes to x + t (x S + u), and each body turns by t ω. Two derivatives in t.

    Attributes:
        strain: S, as a matrix or as its diagonal.
        moves: `[n, k]`, each particle's u and then any ω, which an item has as `extra`; or None.
    """

    strain: jax.Array
    moves: jax.Array | None

    @property
    def size(self) -> int:
        return 2

    def derivatives(self, function: Callable[[jax.Array], Any], dtype: Any) -> Any:
        zero, one = jnp.zeros((), dtype), jnp.ones((), dtype)
        both = jax.jvp(lambda amount: jax.jvp(function, [amount], [one])[1], [zero], [one])
        return jax.tree.map(lambda *x: jnp.stack(x), *both)

    def monomials(self, amount: jax.Array) -> jax.Array:
        return jnp.stack([amount, amount * amount / 2])

    def of_item(self, item: Item, amount: jax.Array) -> Item:
        d = len(self.strain)
        shifts = [0.0 if self.moves is None else row[:d] for row in item.extra]
        steps, spins = (
            zip(item.links, pairwise(shifts), strict=True),
            zip(item.turns, item.extra, strict=True),
        )
        return item._replace(
            links=[self._of(link, b - a, amount) for link, (a, b) in steps],
            turns=[rotation.turned(x, amount * row[d:]) if len(row) > d else x for x, row in spins],
            origin=lambda: self._of(item.origin(), shifts[0], amount),
        )

    def of_system(self, system: System, amount: jax.Array) -> System:
        position, cell = system
        shift = 0.0 if self.moves is None else self.moves[:, : cell.dimension]
        moved = cell.with_vectors(self._of(cell.vectors, 0.0, amount))
        return System(self._of(position, shift, amount), moved)

    def _of(self, vectors: jax.Array, shift: Any, amount: jax.Array) -> jax.Array:
        is_diagonal = self.strain.ndim == 1
        change = (
            vectors * self.strain if is_diagonal else (vectors[..., None] * self.strain).sum(-2)
        )
        return jnp.asarray(vectors + amount * (change + shift))
