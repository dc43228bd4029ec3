"""Try a pair function on made-up pairs, to find mistakes that a simulation would hide."""

from functools import partial
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.md.rotation import frame, normalized
from bptt_fit.md.terms import Term
from bptt_fit.trees import is_float, is_traced
from bptt_fit.types import Params

_PAIRS = 32
_ASYMMETRY = 1e-3  # of the energy, and far above rounding
_LOST_SHARE = 0.1  # of kT or the well's depth; Lennard-Jones cut at 2.5 σ loses 0.015

_symmetric: WeakSet[Term] = WeakSet()


def _pairs(term: Term, dimension: int, *, alike: bool = False) -> Any:
    """Directions, orientations and per-particle data for some pairs, the same in every call."""
    random = np.random.default_rng(0)
    direction = random.normal(size=(_PAIRS, dimension))
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    turns = 3 * random.normal(size=(_PAIRS, 2, 4) if dimension == 3 else (_PAIRS, 2))
    picks = random.integers(2**30, size=(2, _PAIRS))
    data = [
        jax.tree.map(lambda leaf, pick=pick: leaf[pick % len(leaf)], term.per_particle)
        for pick in (picks[0], picks[0 if alike else 1])
    ]
    return direction, turns, data


def _energies(term: Term, params: Params, pairs: Any, cutoffs: Any, order: int = 1) -> jax.Array:
    """`[distance, pair]`, at distances given in cutoffs. `order=-1` exchanges the particles."""

    def one(distance: jax.Array, direction: jax.Array, turns: jax.Array, data: Any) -> jax.Array:
        frames = frame(normalized(turns)) if len(direction) == 3 else frame(turns, 2)
        return term.pair_energy(
            params, order * distance * direction, frames[::order], data[::order]
        )

    distances = jnp.asarray(cutoffs * term.cutoff)
    return jax.vmap(jax.vmap(one, (None, 0, 0, 0)), (0, None, None, None))(distances, *pairs)


def check_symmetry(term: Term, params: Params, dimension: int) -> None:
    """Refuse a pair function that changes when the two particles are exchanged."""
    if term.kind != "pair" or term in _symmetric or not (term.oriented or term.columns):
        return
    # Traced parameters have no values yet. Stand-ins serve, though not in a table of species.
    unknown = is_traced(*jax.tree.leaves(params))
    random = np.random.default_rng(0)

    def known(leaf: Any) -> Any:
        if not is_traced(leaf):
            return leaf
        low, high = (0.5, 1.0) if is_float(leaf) else (0, 1)
        return random.uniform(low, high, leaf.shape).astype(leaf.dtype)

    def both_orders(params: Params, pairs: Any) -> list[jax.Array]:
        energies = partial(_energies, term, params, pairs, np.linspace(0.15, 0.99, 15))
        return [energies(order) for order in (1, -1)]

    with jax.ensure_compile_time_eval():
        pairs = _pairs(term, dimension, alike=unknown)
        energies = jax.jit(both_orders)(jax.tree.map(known, params), pairs)
    if is_traced(*energies):
        return
    one, other = np.nan_to_num(np.asarray(energies, float), posinf=0, neginf=0)
    size = np.abs(one).max(axis=1, keepdims=True)
    excess = np.abs(one - other) - _ASYMMETRY * (size + _ASYMMETRY * np.median(size))
    if excess.max() > 0:
        worst = np.unravel_index(excess.argmax(), excess.shape)
        raise ValueError(
            f"The function given to md.{term.name} is not symmetric under exchange: a pair has the "
            f"energy {one[worst]:.6g}, and {other[worst]:.6g} with i and j swapped. The swap turns "
            "dr into -dr, so the bond is frame_i @ dr for i but -frame_j @ dr for j; and a table "
            "of species must be symmetric."
        )
    if not unknown:
        _symmetric.add(term)


def outgrows_cutoff(term: Term, params: Params, dimension: int, kT: Any) -> jax.Array:
    """Whether the energy still changes beyond the cutoff, by much of kT or the well's depth."""
    inside = 20
    energies = _energies(term, params, _pairs(term, dimension), np.arange(1, 31) / inside)
    energies = jnp.nan_to_num(energies - energies[inside - 1], posinf=0, neginf=0)
    depth, lost = -energies[:inside].min(), jnp.abs(energies[inside:]).max()
    return lost > _LOST_SHARE * jnp.maximum(kT, depth)
