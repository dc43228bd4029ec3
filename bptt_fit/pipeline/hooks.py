"""Rescaling hooks: functions `params -> params` that run after each update."""

import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.types import Params


def normalize_param(params: Params, param_name: str, ord: float | None = None) -> Params:
    """Scale the field `param_name` to unit norm.

    `ord` is the order of the vector norm over all its entries, by default 2. A field of zeros has
    no direction: it becomes NaN, so that the step is rejected.

    >>> normalize_param({"c": jnp.array([0.0, 4.0])}, "c")["c"].tolist()
    [0.0, 1.0]
    """
    value = jnp.asarray(trees.get_field(params, param_name))
    size = trees.norm(value) if ord is None else jnp.linalg.norm(trees.widen(value).ravel(), ord)
    unit = (value / size).astype(jnp.result_type(value, 0.0))
    return trees.replace_fields(params, {param_name: unit})
