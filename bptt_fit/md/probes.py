"""Try an energy function on made-up particles, to find mistakes that a simulation would hide."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from bptt_fit.md.rotation import frame, normalized
from bptt_fit.md.terms import Term
from bptt_fit.trees import is_float, is_traced
from bptt_fit.types import Flags, Params

_PAIRS = 32
_INSIDE = 20  # of the distances, lie within the cutoff
_DISTANCES = np.arange(1, 31) / _INSIDE * 0.999  # in cutoffs
_ASYMMETRY = 1e-3  # of the energy, and far above rounding
_LOST_SHARE = 0.1  # of kT or the well's depth; Lennard-Jones cut at 2.5 σ loses 0.015

_ASYMMETRIC = (
    "The function given to md.{} is not symmetric under exchange{}. A table of species must be "
    "symmetric. For oriented particles the swap also turns dr into -dr, so the bond is "
    "frame_i @ dr for i but -frame_j @ dr for j."
)
_OUTGROWN = (
    "The pair energy reaches well beyond its cutoff of {:g}, where it is ignored. Raise the "
    "cutoff, bound the parameter that sets the range, or pass check_cutoff=False if it is meant."
)

# A probe runs once, on a few pairs, so optimising it would cost more than it saves.
_UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}

_passed: WeakKeyDictionary[Term, bool] = WeakKeyDictionary()
"""The terms that have passed, and whether with true values rather than stand-ins."""


def check(term: Term, params: Params, dimension: int) -> None:
    """Refuse a function that indexes past the end of a table, or that changes under exchange."""
    true_values = not is_traced(*jax.tree.leaves(params))
    if term in _passed and (_passed[term] or not true_values):
        return
    _check_indices(term, params, dimension)
    if _has_sides(term):
        _check_symmetry(term, params, dimension)
    _passed[term] = true_values


def cautions(term: Term, params: Params, dimension: int, kT: Any) -> Flags:
    """What these parameters break: the symmetry under exchange, or the cutoff."""
    if not (term.check_cutoff or _has_sides(term)):
        return {}
    one, other = _energies(term, dimension, jax.tree.map(jnp.asarray, params))
    flags = {}
    if _has_sides(term):
        flags[_ASYMMETRIC.format(term.name, "")] = _asymmetry(one, other).max() > 0
    if term.check_cutoff:
        shifted = one - one[_INSIDE - 1]
        depth, lost = -shifted[:_INSIDE].min(), jnp.abs(shifted[_INSIDE:]).max()
        flags[_OUTGROWN.format(term.cutoff)] = lost > _LOST_SHARE * jnp.maximum(kT, depth)
    return flags


def _has_sides(term: Term) -> bool:
    """Whether the function can tell one particle of a pair from the other."""
    return term.kind == "pair" and (term.oriented or term.columns > 0)


def _pairs(term: Term, dimension: int) -> Any:
    """Directions, orientations and per-particle data for some pairs, the same in every call."""
    random = np.random.default_rng(0)
    direction = random.normal(size=(_PAIRS, dimension))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    turns = 3 * random.normal(size=(_PAIRS, 2, 4) if dimension == 3 else (_PAIRS, 2))
    # Long bodies reach furthest tip to tip, which random pairs all but never are.
    direction[:dimension] = np.eye(dimension)
    turns[:dimension] = (1, 0, 0, 0) if dimension == 3 else 0
    data = [
        jax.tree.map(lambda leaf, pick=pick: leaf[pick % len(leaf)], term.per_particle)
        for pick in random.integers(2**30, size=(2, _PAIRS))
    ]
    return direction, turns, data


def _energies(term: Term, dimension: int, params: Params) -> jax.Array:
    """`[2, distance, pair]`: as given and exchanged. What is not finite counts as zero."""

    def one(distance: jax.Array, direction: jax.Array, turns: jax.Array, data: Any) -> jax.Array:
        frames = frame(normalized(turns)) if dimension == 3 else frame(turns, 2)
        return term.call(params, distance * direction, frames, data)

    direction, turns, data = given = _pairs(term, dimension)
    exchanged = -direction, turns[:, ::-1], data[::-1]
    pairs = jax.tree.map(lambda *orders: jnp.concatenate(orders), given, exchanged)
    over_pairs = jax.vmap(one, (None, 0, 0, 0))
    energies = jax.vmap(lambda r: over_pairs(r, *pairs))(_DISTANCES * (term.cutoff or 0))
    return jnp.nan_to_num(jnp.stack(jnp.split(energies, 2, 1)).astype(float), posinf=0, neginf=0)


def _asymmetry(one: Any, other: Any) -> Any:
    """Above zero where the two orders differ within the cutoff by more than rounding can."""
    one, other = one[:_INSIDE], other[:_INSIDE]
    size = abs(one).max(axis=1, keepdims=True)
    # Where the energy passes through zero, its rounding is still that of the energies nearby.
    return abs(one - other) - _ASYMMETRY * (size + _ASYMMETRY * size[_INSIDE // 2 :].max())


def _check_symmetry(term: Term, params: Params, dimension: int) -> None:
    energies = _run(partial(_energies, term, dimension), params)
    excess = _asymmetry(*energies)
    if excess.max() > 0:
        one, other = energies.reshape(2, -1)[:, excess.argmax()]
        example = f": a pair has the energy {one:.6g}, and {other:.6g} with i and j swapped"
        raise ValueError(_ASYMMETRIC.format(term.name, example))


def _check_indices(term: Term, params: Params, dimension: int) -> None:
    """JAX clamps an index that is too large, so species 1 and 2 would share a table's last row."""
    data = term.per_bond if term.kind == "bonds" else term.per_particle
    leaves = jax.tree.leaves(data)
    if is_traced(*leaves) or not any(leaf.dtype.kind in "iu" for leaf in leaves):
        return

    def past_the_end(params: Params, row: Any) -> Any:
        dr = jnp.full(dimension, (term.cutoff or 1) / 3)
        checked = checkify.checkify(term.call, checkify.index_checks)
        return checked(params, dr, [jnp.eye(dimension)] * 2, [row] * 2)[0]

    # The labels are to blame only if their smallest values pass.
    ends = [jax.tree.map(partial(end, axis=0), data) for end in (np.min, np.max)]
    low, high = (x.get() for x in _run(lambda p: [past_the_end(p, row) for row in ends], params))
    if high and not low:
        raise ValueError(
            f"The function given to md.{term.name} indexes past the end of an array, given the "
            f"label {ends[1]}. Number species from 0, and give each a row in every table."
        )


def _run(function: Any, params: Params) -> Any:
    """`function(params)` now, even under `jit`, where equal stand-ins replace traced values.

    Being equal, they keep every table symmetric. `cautions` sees the true values later.
    """

    def known(x: Any) -> Any:
        return np.full(x.shape, 0.75 if is_float(x) else 1, x.dtype) if is_traced(x) else x

    traced, result = jax.make_jaxpr(function, return_shape=True)(params)
    inputs = jax.tree.map(known, (traced.consts, *jax.tree.leaves(params)))
    lowered = jax.jit(partial(jax.core.eval_jaxpr, traced.jaxpr)).lower(*inputs)
    leaves = [np.asarray(x) for x in lowered.compile(_UNOPTIMISED)(*inputs)]
    return jax.tree.unflatten(jax.tree.structure(result), leaves)
