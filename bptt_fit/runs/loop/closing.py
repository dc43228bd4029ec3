"""What is added to a run when its iterations are done."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bptt_fit.diagnostics.trend import Trend
from bptt_fit.diagnostics.uncertainty import uncertainty
from bptt_fit.diagnostics.vectors import flatten, unflatten
from bptt_fit.errors import InputError
from bptt_fit.runs.definition.experiment import Experiment, constraints_of, simulation_of
from bptt_fit.runs.loop.iteration import Stream, stream_key
from bptt_fit.runs.loop.monitoring import DEAD_ENDS
from bptt_fit.runs.loop.trajectories import trajectory_program
from bptt_fit.runs.saving.plain import to_plain
from bptt_fit.store import Run
from bptt_fit.types import Params, PyTree

_MOST_REGRESSED = 2**22  # numbers; a longer history is thinned
_LEAST_REGRESSED = 64  # iterations


def bounds(experiment: Experiment, params: Params) -> dict[str, Params]:
    """The step's bounds, with the parameters' shapes."""
    lower, upper = constraints_of(experiment).bounds(params)
    return {"lower": lower, "upper": upper}


def closing(
    experiment: Experiment, run: Run, params: Params, stride: int | None, window: int | None
) -> PyTree:
    """The trees that only a finished run has, by name; None for those that this one lacks."""
    path = None
    if stride:
        key = stream_key(run.seed, Stream.TRAJECTORY)
        path = trajectory_program(experiment, params, key, stride, window)(params)
    return {
        "uncertainty": _uncertainties(experiment, run, params),
        "model": _model(experiment, params, window),
        "trajectory": path,
        "evaluation": _evaluate(experiment, params, run.seed),
    }


def best(run: Run, trend: Trend) -> PyTree:
    """The best iteration with its loss and parameters, if the fit has ended clearly above it."""
    if not (trend.recent and trend.risen):
        return None
    index = trend.best.iteration
    found = {"iteration": np.int64(index), "loss": run.read("mean_loss", index)}
    return found | {"params": run.read("params", index)}


def _model(experiment: Experiment, params: Params, window: int | None) -> PyTree:
    simulation = simulation_of(experiment)
    if (dynamics := simulation.dynamics) is None:
        return None
    found = dict(dynamics.describe(params)) if dynamics.describe else {}
    steps = experiment.warm_up + simulation.burn_in + simulation.length(window)
    if dynamics.protocol and (protocol := dynamics.protocol(params, steps)):
        found["protocol"] = protocol
    return found or None


def _uncertainties(experiment: Experiment, run: Run, params: Params) -> PyTree:
    """Like the stored parameters: infinite where the run cannot tell, and NaN at a bound."""
    final = flatten(like := to_plain(params))
    most = max(_LEAST_REGRESSED, _MOST_REGRESSED // max(1, len(final)))
    some = slice(None, None, max(1, math.ceil(run.iterations / most)))
    taken = ~run.read("rejected", some)
    for path in run.shapes:
        if path.startswith("metrics/") and path.endswith("/sampled"):
            taken &= run.read(path, some) > 0  # reused frames repeat their noise
    visited, grads = (flatten(run.read(name, some), 1)[taken] for name in ("params", "free_grad"))
    sides = to_plain(bounds(experiment, params)).values()
    free = np.all([final != flatten(side) for side in sides], 0)
    errors = np.full(len(final), np.nan)
    tied = constraints_of(experiment).rescale is not None
    errors[free] = uncertainty(visited[:, free], grads[:, free], final[free], tied)
    is_off = run.iterations and run.read("verdict", -1) in (*DEAD_ENDS, "slow", "rising")
    if is_off or simulation_of(experiment).verdict:
        errors[free] = np.inf  # where the gradient vanishes is not the optimum, or is far off
    return unflatten(errors, like)


def _evaluate(experiment: Experiment, params: Params, seed: int) -> Mapping[str, Any] | None:
    if experiment.evaluate is None:
        return None
    arrays = experiment.evaluate(params, stream_key(seed, Stream.EVALUATION))
    if not isinstance(arrays, Mapping):
        raise InputError(f"evaluate must return a dict of arrays, not {type(arrays).__name__}")
    return jax.tree.map(np.asarray, dict(arrays), is_leaf=lambda node: type(node) in (list, tuple))
