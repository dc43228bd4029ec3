"""Plain trees (dicts, lists and tuples of arrays or `None`) as HDF5 groups."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import quote

import h5py
import ml_dtypes
import numpy as np

from bptt_fit.errors import InputError

Tree: TypeAlias = Any

MAX_DEPTH = 32


def escape(key: str | int) -> str:
    """The HDF5 name of a key: the key itself, with what HDF5 would misread percent-encoded."""
    name = re.sub(
        "[%/\0\ud800-\udfff]", lambda m: quote(m[0], safe="", errors="surrogatepass"), str(key)
    )
    return {"": "%", ".": "%2E"}.get(name, name)


def children(tree: Tree) -> dict[str, Tree]:
    """A node's children by HDF5 name, in order. A leaf has none."""
    if isinstance(tree, dict):
        return {escape(key): child for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return {str(index): child for index, child in enumerate(tree)}
    return {}


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each array with its HDF5 path, in order."""
    if isinstance(tree, np.ndarray):
        yield path, tree
    for name, child in children(tree).items():
        yield from leaves(child, f"{path}/{name}" if path else name)


def check_depth(depth: int) -> None:
    """Refuse a tree that is nested past the format's limit."""
    if depth > MAX_DEPTH:
        raise InputError(f"a run holds trees at most {MAX_DEPTH} levels deep: flatten this one")


def write(parent: h5py.Group, name: str, tree: Tree, depth: int = 0) -> None:
    """Store `tree` as `parent[name]`."""
    check_depth(depth)
    if tree is None:
        parent[name] = h5py.Empty("f4")
    elif isinstance(tree, dict | list | tuple):
        group = parent.create_group(name, track_order=True)
        if isinstance(tree, dict):
            group.attrs["keys"] = json.dumps(list(tree))
        else:
            group.attrs["sequence"] = "list" if isinstance(tree, list) else "tuple"
        for child_name, child in children(tree).items():
            write(group, child_name, child, depth + 1)
    elif hasattr(ml_dtypes, tree.dtype.name):
        # HDF5 has no bfloat16. float32 holds it exactly, and any reader sees the right values.
        parent[name] = tree.astype(np.float32)
        parent[name].attrs["dtype"] = tree.dtype.name
    elif tree.dtype.kind == "U":
        parent.create_dataset(name, data=tree.astype(object), dtype=h5py.string_dtype())
    elif tree.dtype.kind in "biufc":
        parent[name] = tree
    else:
        raise InputError(
            f"cannot store {parent.name.lstrip('/')}/{name}, of dtype {tree.dtype}: "
            "make it an array of numbers, booleans or text"
        )


def read(node: h5py.Group | h5py.Dataset, depth: int = 0) -> Tree:
    """The inverse of `write`. A group that `write` did not make reads as a dict."""
    check_depth(depth)
    if isinstance(node, h5py.Group):
        if "sequence" in node.attrs:
            items = [read(node[str(index)], depth + 1) for index in range(len(node))]
            return items if node.attrs["sequence"] == "list" else tuple(items)
        if "keys" in node.attrs:
            keys = json.loads(node.attrs["keys"])
            return {key: read(node[escape(key)], depth + 1) for key in keys}
        return {name: read(child, depth + 1) for name, child in node.items()}
    if node.shape is None:
        return None
    if h5py.check_string_dtype(node.dtype):
        return np.array(node.asstr()[()], dtype=str)
    if "dtype" in node.attrs:
        return node[...].astype(getattr(ml_dtypes, node.attrs["dtype"]))
    return node[...]
