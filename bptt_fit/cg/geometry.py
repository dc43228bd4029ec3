"""Periodic boxes and bonded graphs, in NumPy."""

import numpy as np
from scipy.sparse import coo_array, csgraph

from bptt_fit.cell import Cell


def cell(box: np.ndarray) -> Cell:
    """Periodic along all three axes."""
    return Cell(box, (True, True, True))


def molecules(bonds: np.ndarray, n: int) -> np.ndarray:
    """`[n]`, each particle's, numbered in the order of their first particles."""
    return np.asarray(csgraph.connected_components(_graph(bonds, n))[1])


def made_whole(position: np.ndarray, bonds: np.ndarray, box: np.ndarray) -> np.ndarray:
    """With each molecule in one piece, around its first particle."""
    n = len(position)
    roots = np.unique(molecules(bonds, n), return_index=True)[1]
    # One walk covers all molecules, from an extra node that is tied to each root.
    ties = np.column_stack([np.full_like(roots, n), roots])
    graph = _graph(np.concatenate([bonds, ties]), n + 1).tocsr()
    parent = csgraph.breadth_first_order(graph, n, directed=False)[1][:n]
    parent[roots] = roots
    offset = cell(box).nearest(position - position[parent])
    while (parent != parent[parent]).any():
        offset, parent = offset + offset[parent], parent[parent]
    return np.asarray(position[parent] + offset)


def _graph(bonds: np.ndarray, n: int) -> coo_array:
    return coo_array((np.ones(len(bonds)), tuple(bonds.T)), (n, n))
