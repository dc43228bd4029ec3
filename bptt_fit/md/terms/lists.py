"""What the terms over a list of particles share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.kernels import Listed
from bptt_fit.md import arguments
from bptt_fit.md.terms.base import Item, Sum, Term
from bptt_fit.types import Params, PyTree


class Stretch(NamedTuple):
    """How all of a term's items stand, for telling whether one is too long for the box.

    Attributes:
        links: `[m, k − 1, d]`, by nearest images.
        crossed: `[m, k − 1]`, where those are not the unwrapped positions' own.
        turns: `[m, k, ...]`.
        origins: `[m, d]`.
        half: of the box's least width.
    """

    links: jax.Array
    crossed: jax.Array
    turns: jax.Array
    origins: jax.Array
    half: jax.Array
    kT: jax.Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ListTerm(Term):
    """An energy for each row of `indices` `[m, k]`, with that row of `per_item`."""

    indices: np.ndarray
    per_item: PyTree = None

    words: ClassVar[tuple[str, str, str]]
    """What the call names an item, the list and the data."""

    def __post_init__(self) -> None:
        noun, _, data = self.words
        arguments.rows(data, self.per_item, len(self.indices), f"{noun}s")
        super().__post_init__()

    @abstractmethod
    def energy(self, params: Params, item: Item, row: PyTree) -> jax.Array:
        """One item's. `item.links` are the vectors from each member to the next."""

    def sums(self, n: int) -> list[Sum]:
        def energy(params: Params, item: Item) -> jax.Array:
            row = jax.tree.map(lambda leaf: jnp.asarray(leaf)[item.number], self.per_item)
            return self.energy(params, item, row)

        return [Sum(Listed(self.indices.astype(np.int32)), energy)]

    def parts(self) -> dict[str, Any]:
        _, indices, data = self.words
        given = {data: self.per_item, indices: self.indices}
        return super().parts() | {name: x for name, x in given.items() if x is not None}

    def check_size(self, n: int) -> None:
        arguments.within(self.words[0], self.indices, n)

    def rests_beyond(
        self, params: Params, links: jax.Array, nearest: jax.Array, origins: Any
    ) -> Any:
        """`[m]`: whether an item is at rest with the `links` `[m, k − 1, d]` that it was given."""
        return False

    def pulls_beyond(self, params: Params, now: Stretch) -> Any:
        """Whether an energy depends on which image a link takes at half of the box."""
        return True
