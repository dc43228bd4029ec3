"""An interaction at given parameters as plain arrays, so that plots and exports need no script."""

from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.execution import Program
from bptt_fit.md import curves, rotation, species
from bptt_fit.md.curves import MAX_KINDS
from bptt_fit.md.terms.base import Term
from bptt_fit.md.terms.neighbors import just_inside
from bptt_fit.md.terms.pairs import Pair
from bptt_fit.types import Params

_LATITUDES, _LONGITUDES, _TWISTS, _CONTACTS = 37, 73, 8, 40


def describe(terms: tuple[Term, ...], params: Params, n: int, dimension: int) -> dict[str, Any]:
    """The arrays under `model/` in docs/format.md that follow from the terms."""
    pairs = [term for term in terms if isinstance(term, Pair)]
    # A field's species split the kinds too, unless that makes too many for a table.
    for properties in (species.properties(terms), species.properties(pairs)):
        first, kind = species.kinds(properties, n)
        if pairs and len(first) <= MAX_KINDS:
            table: dict[str, Any] = _tabulate(pairs, params, first, dimension)
            return species.describe(properties, first, kind) | table
    # Without a table, a size or a charge of each particle's own need not split the species.
    labels = [one for one in species.properties(terms)[:1] if one.is_label]
    first, kind = species.kinds(labels, n)
    if not labels or len(first) == n > MAX_KINDS:
        return {}
    return species.describe(labels, first, kind)


def of_curves(
    terms: tuple[Term, ...], params: Params, conditions: curves.Conditions
) -> dict[str, Any]:
    """`model/curves`. A second term of one kind is `bonds_2`, and so on."""
    found, seen = {}, Counter[str]()
    for term in terms:
        for name, table in term.tables(params, conditions).items():
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name}_{seen[name]}"] = table
    return {"curves": found} if found else {}


def _tabulate(pairs: list[Pair], params: Params, first: np.ndarray, dimension: int) -> Any:
    data = [term.per_particle for term in pairs]
    kinds = jax.tree.map(lambda leaf: jnp.asarray(leaf)[first], data)
    table = _pattern if any(term.oriented for term in pairs) else _potential
    found = Program(partial(table, pairs, len(first), dimension), brief=True)(params, kinds)
    if "potential" in found and any(term.exclude is not None for term in pairs):
        found["potential"]["has_exclusions"] = np.True_
    return found


def _energy(pairs: list[Pair], params: Params, dr: jax.Array, frames: Any, sides: Any) -> jax.Array:
    """One pair's. `sides` holds each particle's data for every term."""
    square = dr @ dr
    terms = zip(pairs, *sides, strict=True)
    values = (
        jnp.where(square < term.cutoff**2, term.as_written(params, dr, frames, data), 0)
        for term, *data in terms
    )
    return jnp.asarray(sum(values), float)


def _of_kind(kinds: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], kinds)


def _reach(pairs: list[Pair]) -> float:
    """Just inside the longest cutoff."""
    return just_inside(max(term.cutoff for term in pairs), jnp.zeros(()).dtype)


def _potential(pairs: list[Pair], count: int, dimension: int, params: Params, kinds: Any) -> Any:
    def energy(r: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        sides = _of_kind(kinds, i), _of_kind(kinds, j)
        return _energy(pairs, params, r * jnp.eye(dimension)[0], [None, None], sides)

    cutoff, index = max(term.cutoff for term in pairs), jnp.arange(count)
    r = curves.up_to(cutoff)
    both = jnp.vectorize(jax.value_and_grad(energy))
    value, slope = both(jnp.minimum(r, _reach(pairs)), index[:, None, None], index[:, None])
    return {"potential": {"r": r, "energy": value, "force": -slope}}


def _pattern(pairs: list[Pair], count: int, dimension: int, params: Params, kinds: Any) -> Any:
    """The lowest energy of two like particles that turn the same spot towards each other."""
    longitude = np.linspace(-np.pi, np.pi, _LONGITUDES)
    latitude = np.linspace(-np.pi / 2, np.pi / 2, _LATITUDES) if dimension == 3 else np.zeros(1)
    twists = np.arange(_TWISTS if dimension == 3 else 1) * np.pi / _TWISTS
    distances = jnp.linspace(0.2, 1, _CONTACTS) * _reach(pairs)

    def energy(k: Any, up: Any, around: Any, twist: Any, r: Any) -> jax.Array:
        level = jnp.stack([jnp.cos(around), jnp.sin(around), 0])
        east, pole = jnp.stack([-level[1], level[0], 0]), jnp.eye(3)[2]
        direction = jnp.cos(up) * level + jnp.sin(up) * pole
        # Half a turn about any axis across the bond brings the same spot round to face it.
        north = jnp.cos(up) * pole - jnp.sin(up) * level
        axis = jnp.cos(twist) * north + jnp.sin(twist) * east
        turned = rotation.frame(jnp.concatenate([jnp.zeros(1), axis]))[:dimension, :dimension]
        frames, sides = [jnp.eye(dimension), turned], [_of_kind(kinds, k)] * 2
        return _energy(pairs, params, r * direction[:dimension], frames, sides)

    def ring(place: tuple[jax.Array, jax.Array]) -> jax.Array:
        grid = jnp.vectorize(partial(energy, *place))(
            longitude[:, None, None], twists[:, None], distances
        )
        return jnp.nanmin(grid, (1, 2))

    places = jnp.arange(count).repeat(len(latitude)), jnp.tile(latitude, count)
    lowest = jax.lax.map(ring, places).reshape(count, len(latitude), len(longitude))
    return {"pattern": {"latitude": latitude, "longitude": longitude, "energy": lowest}}
