"""A record of the leaves that a state was made for. It is made of arrays, so it is saved too."""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.types import PyTree

Signature: TypeAlias = dict[str, jax.Array]
"""By each leaf's name, an empty array `[0, *shape]` of its type."""


def signature(tree: PyTree) -> Signature:
    """The names, shapes and types of the leaves."""
    return {
        trees.path_name(path): jnp.zeros((0, *jnp.shape(leaf)), jnp.result_type(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def require_same(stored: Signature, expected: Signature, problem: str) -> None:
    """Raise `problem`, with the first leaf on which the two differ."""
    unstacked = lambda empty: jax.ShapeDtypeStruct(empty.shape[1:], empty.dtype)
    sides = ({name: unstacked(x) for name, x in side.items()} for side in (expected, stored))
    if mismatch := trees.first_mismatch(*sides):
        name, here, there = mismatch
        raise ValueError(
            f"{problem}: '{name}' is {there} in the state and {here} here. Start from this rule's "
            "init(params), or restore the state with the parameters and the rule that it was "
            "saved with."
        )


def listing(leaves: Signature) -> str:
    """Such as `bias [8], weight [8, 3]`."""
    return ", ".join(f"{name} {list(empty.shape[1:])}" for name, empty in sorted(leaves.items()))
