"""Carry plain Python objects through `jax.jit`, which takes only pytrees of arrays.

A hand-written simulation may return a `SimpleNamespace` or an instance of its own class, and may
put a label beside its arrays.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import jax
import numpy as np

from bptt_fit.types import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Constant:
    value: Any = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Instance:
    cls: Any = field(metadata={"static": True})
    attributes: dict[str, PyTree]


def pack(tree: Any) -> PyTree:
    """A pytree of arrays from which `unpack` rebuilds `tree`."""
    return jax.tree.map(_pack_leaf, tree)


def unpack(tree: PyTree) -> Any:
    """The inverse of `pack`."""
    return jax.tree.map(_unpack_leaf, tree, is_leaf=lambda x: isinstance(x, _Constant | _Instance))


def _pack_leaf(leaf: Any) -> PyTree:
    if isinstance(leaf, Enum | str) or callable(leaf):
        return _Constant(leaf)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        return leaf
    # The default pickling state: None, the instance's dict, or that and a dict of its slots.
    state: Any = object.__getstate__(leaf)
    parts = state if isinstance(state, tuple) else (state,)
    attributes = pack({name: value for part in parts if part for name, value in part.items()})
    return _Instance(type(leaf), attributes) if jax.tree.leaves(attributes) else _Constant(leaf)


def _unpack_leaf(leaf: Any) -> Any:
    if isinstance(leaf, _Constant):
        return leaf.value
    if not isinstance(leaf, _Instance):
        return leaf
    instance = leaf.cls.__new__(leaf.cls)
    for name, value in unpack(leaf.attributes).items():
        object.__setattr__(instance, name, value)
    return instance
