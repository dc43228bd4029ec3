"""Spheres or discs with angular patches, and a matrix of which patch binds which."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.checks import check_number
from bptt_fit.kernels import Backend
from bptt_fit.md import potentials
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.pairs import Pair
from bptt_fit.trees import is_traced
from bptt_fit.types import Params

Given: TypeAlias = Any | Callable[[Params], Any]
"""A constant, or a function of the parameters."""

_BONDED = 0.2  # of a bond's full depth


def angular_patches(
    directions: Given,
    binding: Given,
    *,
    width: Given = 0.25,
    cutoff: float = 1.5,
    species: ArrayLike | None = None,
    backend: Backend = "auto",
) -> Patchy:
    """Bodies of diameter 1, which bind where a patch of each faces the other.

    The energy is a WCA core, less Σ_ab binding_ab f_a f_b, which fades from r = 1 to the cutoff. A
    patch at an angle θ to the bond has f = exp((cos θ − 1) / width²), which is nearly a Gaussian.
    Each of the first three arguments is a constant, or a function of the parameters.

    Args:
        directions: the patches in the body's frame: vectors `[patch, d]` of any length, or in 2D
            angles `[patch]` in radians. With `species`, there is a leading axis for them.
        binding: the depth of a bond: one number, or a symmetric matrix `[patch, patch]`. With
            `species`, its rows are the first species' patches, then the second's, and so on.
        width: of a patch, in radians.
        cutoff: where the attraction ends.
        species: `[n]`, each particle's, from 0.
        backend: as in `pair`.

    Returns:
        An interaction. The goals of `bf.goals` take it as their `bonds`.
    """
    check_number("cutoff", cutoff, above=0)
    if not cutoff > 1:
        raise ValueError(f"cutoff must be above the particles' diameter, 1; got {cutoff!r}.")
    kinds = None if species is None else np.asarray(species)
    if kinds is not None and (kinds.ndim != 1 or kinds.dtype.kind not in "iu" or kinds.min() < 0):
        raise ValueError(f"species must give each particle an integer from 0 up; got {species!r}.")
    patches = Patches(directions, binding, width, float(cutoff), kinds)
    term = _PatchPair(
        name="oriented_pair",
        fn=patches.energy,
        oriented=True,
        cutoff=cutoff,
        per_particle=kinds,
        max_neighbors=Pair.usual_neighbors,
        check_cutoff=True,
        patches=patches,
    )
    return Patchy((term,), backend, patches)


@dataclass(frozen=True, eq=False)
class Patches:
    """The arguments of `angular_patches`."""

    directions: Given
    binding: Given
    width: Given
    cutoff: float
    species: np.ndarray | None

    def energy(self, params: Params, dr: jax.Array, *sides: Any) -> jax.Array:
        """One pair's. `sides` are the two frames, and then any species."""
        depth, i, j = self._facing(params, dr, *sides)
        r = jnp.linalg.norm(dr)
        well = (i @ depth @ j) * potentials.smooth_cutoff(r, 1.0, self.cutoff)
        return potentials.wca(r, sigma=2 ** (-1 / 6)) - well

    def are_bonded(self, params: Params, dr: jax.Array, *sides: Any) -> jax.Array:
        """Whether two patches that attract each other have a fifth of their full depth."""
        depth, i, j = self._facing(params, dr, *sides)
        share = jnp.outer(i, j) * potentials.smooth_cutoff(jnp.linalg.norm(dr), 1.0, self.cutoff)
        return jnp.any((depth > 0) & (share > _BONDED))

    def describe(self, params: Params, dimension: int) -> dict[str, Any]:
        """The arrays under `model/patches`."""
        directions = self._directions(params, dimension)
        count = directions.shape[0] * directions.shape[1]
        found = {"direction": directions, "binding": self._binding(params, count)}
        found["width"] = jnp.asarray(_at(self.width, params))
        return {"patches": found | ({} if self.species is None else {"species": self.species})}

    def _facing(
        self, params: Params, dr: jax.Array, frame_i: Any, frame_j: Any, a: Any = 0, b: Any = 0
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The depths between i's patches and j's, and each side's f."""
        directions, width = self._directions(params, len(dr)), _at(self.width, params)
        kinds, count = directions.shape[:2]
        blocks = self._binding(params, kinds * count).reshape(kinds, count, kinds, count)
        bond = dr / jnp.linalg.norm(dr)
        facing = lambda patches, seen: jnp.exp((patches @ seen - 1) / width**2)
        depth = blocks.swapaxes(1, 2)[a, b]
        return depth, facing(directions[a], frame_i @ bond), facing(directions[b], -frame_j @ bond)

    def _directions(self, params: Params, dimension: int) -> jax.Array:
        """Unit vectors `[species, patch, d]`."""
        given = _at(self.directions, params)
        vectors = jnp.asarray(given, float)
        shape = list(vectors.shape)
        vectors = vectors[None] if self.species is None else vectors
        if vectors.ndim == 2 and dimension == 2:
            vectors = jnp.stack([jnp.cos(vectors), jnp.sin(vectors)], -1)
        kinds = 1 if self.species is None else self.species.max() + 1
        if vectors.shape[2:] != (dimension,) or len(vectors) < kinds or not vectors.size:
            first = "" if self.species is None else f"{kinds} species, "
            angles = f", or angles [{first}patch]" if dimension == 2 else ""
            raise ValueError(
                f"directions must be vectors [{first}patch, {dimension}]{angles}; got {shape}."
            )
        is_known = shape[-1] == dimension and not is_traced(*jax.tree.leaves(given))
        if is_known and len(shape) == 2 + (kinds > 1) and not np.any(given, -1).all():
            raise ValueError("directions holds a vector of zeros, which points nowhere.")
        return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)

    def _binding(self, params: Params, count: int) -> jax.Array:
        given = _at(self.binding, params)
        depth = jnp.asarray(given, float)
        if depth.shape not in ((), (count, count)):
            raise ValueError(
                f"binding must be one number, or a matrix [{count}, {count}] with a row for each "
                f"patch; got shape {list(depth.shape)}."
            )
        if not is_traced(*jax.tree.leaves(given)) and not np.allclose(given, np.transpose(given)):
            raise ValueError("binding must be symmetric: if patch a binds b, then b binds a.")
        # So that a learned matrix stays symmetric.
        return jnp.broadcast_to((depth + depth.T) / 2, (count, count))


@dataclass(frozen=True, eq=False, kw_only=True)
class _PatchPair(Pair):
    patches: Patches

    def describe(self, params: Params, dimension: int) -> dict[str, Any]:
        return self.patches.describe(params, dimension)


@dataclass(frozen=True, eq=False)
class Patchy(Interaction):
    """What `angular_patches` returns."""

    patches: Patches


def _at(given: Given, params: Params) -> Any:
    return given(params) if callable(given) else given
