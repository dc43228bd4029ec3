"""Lists that follow from a molecule's bonds."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from bptt_fit.checks import check_count
from bptt_fit.md import arguments


def exclusions(bonds: arguments.Indices, depth: int) -> np.ndarray:
    """The pairs `[m, 2]` that are at most `depth` bonds apart, each once, for `exclude=`.

    >>> exclusions([(0, 1), (1, 2), (2, 3)], depth=2).tolist()
    [[0, 1], [0, 2], [1, 2], [1, 3], [2, 3]]
    """
    check_count("depth", depth)
    graph = _graph(bonds)
    reached = sparse.eye_array(graph.shape[0], dtype=bool, format="csr")
    newest = reached
    for _ in range(depth):
        _check_size(
            "exclusions", reached.nnz + (newest @ np.diff(graph.indptr).astype(float)).sum()
        )
        newest = (newest @ graph) > reached
        if not newest.nnz:
            break
        reached += newest
    pairs = np.column_stack(sparse.triu(reached, 1).nonzero())
    return np.unique(pairs, axis=0).astype(int)


def paths(bonds: arguments.Indices, particles: int) -> np.ndarray:
    """Each way to walk through so many different `particles` along `bonds`, in one direction.

    Paths of 3 are a molecule's angles, and paths of 4 its dihedrals.

    >>> paths([(0, 1), (1, 2), (1, 3)], 3).tolist()
    [[0, 1, 2], [0, 1, 3], [2, 1, 3]]
    """
    check_count("particles", particles, 2, arguments.MAX_MEMBERS)
    graph = _graph(bonds)
    found = np.arange(graph.shape[0])[:, None]
    for _ in range(particles - 1):
        _check_size("paths", np.diff(graph.indptr)[found[:, -1]].sum())
        path, following = graph[found[:, -1]].nonzero()
        is_new = (found[path] != following[:, None]).all(1)
        found = np.column_stack([found[path], following])[is_new]
    return np.unique(found[found[:, 0] < found[:, -1]], axis=0)


def _graph(bonds: arguments.Indices) -> sparse.csr_array:
    pairs = arguments.indices("bonds", bonds, "bond", 2)
    arguments.within("bond", pairs, arguments.MAX_PARTICLES)
    first, second = np.concatenate([pairs, pairs[:, ::-1]]).T
    return sparse.csr_array((np.ones(len(first), bool), (first, second)))


def _check_size(what: str, candidates: float) -> None:
    """Each item comes up at least twice, and a step back doubles that."""
    if candidates > 4 * arguments.MAX_ITEMS:
        raise ValueError(
            f"These bonds give more {what} than the limit of {arguments.MAX_ITEMS:,}. Go fewer "
            "bonds deep, or look for a particle that is bonded to very many."
        )
