"""Plain trees (dicts, lists and tuples of arrays or `None`) as HDF5 groups."""

import json
import re
from collections.abc import Callable, Iterator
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


def write(
    parent: h5py.Group, name: str, tree: Tree, rows: int | None = None, depth: int = 0
) -> None:
    """Store `tree` as `parent[name]`. With `rows`, only make room for that many, for `fill`."""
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
            write(group, child_name, child, rows, depth + 1)
    elif tree.dtype.kind in "biufcU" or hasattr(ml_dtypes, tree.dtype.name):
        data = _storable(tree)
        if rows is None:
            dataset = parent.create_dataset(name, data=data)
        else:
            dataset = parent.create_dataset(name, (rows, *data.shape[1:]), data.dtype)
        if hasattr(ml_dtypes, tree.dtype.name):
            dataset.attrs["dtype"] = tree.dtype.name
    else:
        raise InputError(
            f"cannot store {parent.name.lstrip('/')}/{name}, of dtype {tree.dtype}: "
            "make it an array of numbers, booleans or text"
        )


def fill(group: h5py.Group, tree: Tree, first: int) -> None:
    """Write the rows in `tree` from row `first` on."""
    for path, rows in leaves(tree):
        group[path][first : first + len(rows)] = _storable(rows)


def read(node: h5py.Group | h5py.Dataset, index: Any = ..., depth: int = 0) -> Tree:
    """The inverse of `write`, for `index` of each array. A foreign group reads as a dict."""
    check_depth(depth)
    if isinstance(node, h5py.Group):
        child = lambda name: read(node[name], index, depth + 1)
        if "sequence" in node.attrs:
            items = [child(str(number)) for number in range(len(node))]
            return items if node.attrs["sequence"] == "list" else tuple(items)
        if "keys" in node.attrs:
            return {key: child(escape(key)) for key in json.loads(node.attrs["keys"])}
        return {name: child(name) for name in node}
    if node.shape is None:
        return None
    if h5py.check_string_dtype(node.dtype):
        return np.array(node.asstr()[index], dtype=str)
    dtype = getattr(ml_dtypes, node.attrs["dtype"]) if "dtype" in node.attrs else None
    return np.asarray(node[index], dtype)


def datasets(
    node: h5py.Group | h5py.Dataset, path: str, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """What `leaves` gives for the stored tree, with each array's shape in its place."""
    check_depth(depth)
    if isinstance(node, h5py.Group):
        for name, child in node.items():
            yield from datasets(child, f"{path}/{name}", depth + 1)
    elif node.shape is not None:
        yield path, node.shape


def combine(function: Callable[..., Any], *trees: Tree) -> Tree:
    """`function` of the corresponding arrays of trees that are alike."""
    first = trees[0]
    if isinstance(first, dict):
        return {key: combine(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(combine(function, *nodes) for nodes in zip(*trees, strict=True))
    return None if first is None else function(*trees)


def _storable(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "U":
        return array.astype(h5py.string_dtype())
    # HDF5 has no bfloat16. float32 holds it exactly, and any reader sees the right values.
    return array.astype(np.float32) if hasattr(ml_dtypes, array.dtype.name) else array
