"""One term of an interaction, and how its function is called on the kernel's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.md.rotation import frame
from bptt_fit.types import Params, PyTree


@dataclass(frozen=True, eq=False)
class Term:
    """A user's energy function, with the arguments of the call that made it."""

    kind: Literal["pair", "bonds", "field"]
    fn: Callable[..., Any]
    oriented: bool = False
    per_particle: PyTree = None
    cutoff: float | None = None
    max_neighbors: int = 0
    check_cutoff: bool = False
    pairs: np.ndarray[Any, Any] | None = None
    per_bond: PyTree = None

    @property
    def columns(self) -> int:
        """How many numbers each particle carries for this term."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.per_particle))

    def attributes(self, dtype: Any) -> list[jax.Array]:
        """The per-particle data, as arrays `[n, columns]`."""
        leaves = jax.tree.leaves(self.per_particle)
        return [jnp.reshape(leaf, (len(leaf), -1)).astype(dtype) for leaf in leaves]

    def data(self, columns: jax.Array) -> PyTree:
        """One particle's data, from its columns."""
        leaves, tree = jax.tree.flatten(self.per_particle)
        ends = np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves], dtype=int)
        return jax.tree.unflatten(
            tree,
            (
                piece.reshape(leaf.shape[1:]).astype(
                    piece.dtype if jnp.issubdtype(leaf.dtype, jnp.floating) else _canonical(leaf)
                )
                for leaf, piece in zip(leaves, jnp.split(columns, ends), strict=False)
            ),
        )

    def pair_energy(self, params: Params, dr: jax.Array, frames: Any, data: Any) -> jax.Array:
        """`fn` for a pair, as the user wrote it. `frames` and `data` are i's and j's."""
        geometry = (dr, *frames) if self.oriented else (jnp.sqrt(jnp.sum(dr * dr)),)
        return self._call(params, *geometry, *(() if self.per_particle is None else data))

    def energy(
        self, params: Params, dr: jax.Array, rows: Any, columns: Any, number: jax.Array
    ) -> jax.Array:
        """One pair's, bond's or particle's energy. `rows` holds two particles' coordinates."""
        dimension = len(dr)
        data = [self.data(x) for x in columns]
        turns = [row[dimension:] if dimension == 3 else row[-1] for row in rows]
        frames = [frame(x, dimension) if self.oriented else None for x in turns]
        if self.kind == "field":
            extras = (x for x in (frames[0], data[0]) if x is not None)
            return self._call(params, rows[0][:dimension], *extras)
        if self.kind == "bonds":
            index = number.astype(jnp.int32)
            own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self.per_bond)
            return self._call(params, jnp.sqrt(jnp.sum(dr * dr)), *(() if own is None else (own,)))
        energy = self.pair_energy(params, dr, frames, data)
        if self.per_particle is None:
            return energy
        # The mean over both orders keeps a table's gradient symmetric, whichever particle a list
        # names first. Where the formula is symmetric as written, the two halves merge.
        return 0.5 * (energy + self.pair_energy(params, -dr, frames[::-1], data[::-1]))

    def _call(self, *args: Any) -> jax.Array:
        energy = self.fn(*args)
        if jnp.shape(energy) != ():
            raise ValueError(
                f"The function given to md.{self.name} must return one number, but returned shape "
                f"{jnp.shape(energy)}. Write it for a single pair or particle, and sum its parts."
            )
        return jnp.asarray(energy)

    @property
    def name(self) -> str:
        return "oriented_pair" if self.kind == "pair" and self.oriented else self.kind


def _canonical(leaf: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(leaf.dtype)
