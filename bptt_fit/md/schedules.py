"""Quantities that change with time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit import trees
from bptt_fit.checks import check_number, check_numbers
from bptt_fit.types import Params

_TIMES = 201
_MOST_ENTRIES = 64  # of a scheduled parameter that is tabulated


def knots(values: Callable[[Params], Any], times: ArrayLike) -> Callable[[Params, Any], jax.Array]:
    """A schedule `(params, time) -> value`, in straight lines between knots that can be learned.

    Before the first knot and after the last, it stays at that knot's value. Use it as `kT`, or
    call it in a `schedule`.

    Args:
        values: `params -> [knot]`, or `[knot, ...]` for a schedule of arrays.
        times: the knots' times, ascending; or one duration, to spread them evenly from 0 to there.

    >>> kT = knots(lambda params: params["kT"], 10.0)
    >>> float(kT({"kT": jnp.array([3.0, 1.0, 1.0])}, 2.5))
    2.0
    """
    if not callable(values):
        raise TypeError(f'values must be a function, such as lambda p: p["kT"]; got {values!r}.')
    given = np.asarray(times)
    if given.ndim:
        check_numbers("times", given, least=0)
    else:
        check_number("times", given, above=0)
    if given.ndim > 1 or (given.ndim and np.any(np.diff(given) <= 0)):
        raise ValueError(f"times must be one duration, or times that ascend; got {times!r}.")

    def schedule(params: Params, time: Any) -> jax.Array:
        heights = jnp.asarray(values(params))
        if not heights.ndim or (given.ndim and len(heights) != len(given)):
            raise ValueError(
                f"values(params) must have a row for each {'time' if given.ndim else 'knot'}, but "
                f"has shape {list(heights.shape)} for the times {given.tolist()}."
            )
        places = given if given.ndim else np.linspace(0, given, len(heights))
        along = lambda column: jnp.interp(time, places, column)
        return jax.vmap(along, 1)(heights.reshape(len(heights), -1)).reshape(heights.shape[1:])

    return schedule


def tabulate(conditions: Callable[[jax.Array], Any], duration: Any) -> dict[str, Any]:
    """`time`, and under `values` each small leaf of `conditions(time)` that depends on it."""
    time = jnp.linspace(0, duration, _TIMES)
    depends = trees.reads_first(conditions, time[0])
    if not any(depends):
        return {}
    leaves = jax.tree.leaves_with_path(jax.vmap(conditions)(time))
    values = {
        trees.path_name(path[1:] or path): leaf
        for (path, leaf), varies in zip(leaves, depends, strict=True)
        if varies and leaf[0].size <= _MOST_ENTRIES
    }
    return {"time": time, "values": values} if values else {}
