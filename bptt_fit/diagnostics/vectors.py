"""Trees of parameters as flat NumPy vectors."""

import jax
import numpy as np

from bptt_fit.types import PyTree


def flatten(tree: PyTree, keep: int = 0) -> np.ndarray:
    """The leaves side by side in float64, on one axis after their first `keep`."""
    leaves = (np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(tree))
    return np.concatenate(
        [x.reshape(*x.shape[:keep], np.prod(x.shape[keep:], dtype=int)) for x in leaves], -1
    )


def unflatten(vector: np.ndarray, like: PyTree) -> PyTree:
    """The inverse of `flatten`, for one vector."""
    leaves, structure = jax.tree.flatten(like)
    pieces = np.split(vector, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    shaped = (piece.reshape(np.shape(leaf)) for piece, leaf in zip(pieces, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)
