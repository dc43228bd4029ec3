"""Judge an update, and keep or undo it."""

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.types import Flags, PyTree

NO_SAMPLES = (
    "The step was rejected because every sample that carries weight was dropped. "
    "Mend what dropped them, or use more replicas."
)
BAD_UPDATE = (
    "The step was rejected because the update rule gave NaN or infinity, in the parameters or its "
    "own state. Clip the gradient, shorten the window or lower the learning rate."
)
BAD_PROJECTION = (
    "The step was rejected because a rescaling hook or crossed bounds gave NaN or infinity. "
    "Check that no hook divides by zero, as normalize_param does on a zero vector."
)


def stayed_finite(new: PyTree, old: PyTree) -> jax.Array:
    """Whether no NaN or infinity appeared. Some rules start with one, as their best loss yet."""

    def changes(n: jax.Array, o: jax.Array) -> jax.Array | None:
        if not trees.is_float(n):
            return None
        return jnp.where((n == o) | (jnp.isnan(n) & jnp.isnan(o)), 0, n)

    return trees.all_finite(jax.tree.map(changes, new, old))


def complaints(opt_state: PyTree) -> Flags:
    """The flags of every part of an update rule's state that has a method `complaints`."""
    complains = lambda node: hasattr(node, "complaints")
    flags: dict[str, jax.Array] = {}
    for part in filter(complains, jax.tree.leaves(opt_state, is_leaf=complains)):
        flags |= {text: flag | flags.get(text, False) for text, flag in part.complaints().items()}
    return flags


def cast_like(new: PyTree, old: PyTree) -> PyTree:
    """Round floating-point leaves to the precision that they had."""

    def cast(n: jax.Array, o: jax.Array) -> jax.Array:
        return jnp.asarray(n, jnp.result_type(o)) if trees.is_float(o) else n

    return jax.tree.map(cast, new, old)


def commit(accept: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `accept`, else `old`, with the types of `old`.

    A Python float is weakly typed. Were it returned as an ordinary array, the next call would have
    another signature and compile again. Writing into the old array keeps its weak type.
    """

    def choose(n: jax.Array, o: jax.Array) -> jax.Array:
        chosen = jnp.where(accept, n, o)
        same_type = (chosen.shape, chosen.dtype) == (o.shape, o.dtype)
        return o.at[...].set(chosen) if same_type else chosen

    return jax.tree.map(choose, new, old)
