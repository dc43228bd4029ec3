"""How well a finished fit has determined its parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bptt_fit.diagnostics.uncertainty import uncertainty
from bptt_fit.diagnostics.vectors import flatten, unflatten
from bptt_fit.pipeline.bounds import resolve
from bptt_fit.store import Run
from bptt_fit.store.tree import leaves
from bptt_fit.types import Params

_MOST_LISTED = 8  # entries of one leaf


def uncertainties(step: Any, history: Mapping[str, Any], params: Params) -> Params:
    """Like `params`: infinite where the run cannot tell, and NaN for an entry at a bound."""
    taken = ~history["rejected"]
    path, grads = (flatten(history[name], 1)[taken] for name in ("params", "free_grad"))
    final = flatten(jax.device_get(params))
    bounds = (getattr(step, side, None) for side in ("lower_bounds", "upper_bounds"))
    free = np.all([final != flatten(side) for side in resolve(params, *bounds)], 0)
    errors = np.full(len(final), np.nan)
    tied = bool(getattr(step, "hooks", ()))
    errors[free] = uncertainty(path[:, free], grads[:, free], final[free], tied)
    return unflatten(errors, params)


def describe(run: Run) -> str:
    """A line for each entry of a small parameter, and one for each large parameter."""
    lines = []
    pairs = zip(leaves(run.params), leaves(run["uncertainty"]), strict=True)
    for (path, values), (_, errors) in pairs:
        name, known = path or "params", np.isfinite(errors)
        if values.size <= _MOST_LISTED:
            for index in np.ndindex(values.shape):
                place = str(list(index)) * bool(index)
                lines.append(
                    f"{name}{place} = {_entry(float(values[index]), float(errors[index]))}"
                )
        else:
            typical = f", typically to ± {np.median(errors[known]):.2g}" if known.any() else ""
            lines.append(f"{name}: {known.sum()} of {values.size} entries are determined{typical}")
    return "\n".join(f"  {line}" for line in lines)


def _entry(value: float, error: float) -> str:
    if np.isfinite(error):
        return f"{value:.5g} ± {error:.2g}"
    return f"{value:.5g}, {'held at a bound' if np.isnan(error) else 'not determined by this run'}"
