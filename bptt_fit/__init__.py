"""Fit a simulation's parameters by backpropagating through it."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Else one `jnp` constant at the top of a sweep's script takes 75% of a GPU from the workers.
if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & os.environ.keys():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
    "TIME_WEIGHT_FN",
    "Dynamics",
    "Experiment",
    "GradientWarning",
    "Run",
    "__version__",
    "adaptive_grad_clip",
    "analysis",
    "bounds_params",
    "canonicalize_grad_results",
    "cg",
    "design",
    "diagnose",
    "ensemble_loss",
    "equilibrium_bptt",
    "evolution",
    "export",
    "fit_bptt",
    "force_matching",
    "full_bptt",
    "get_grad_time_weights",
    "goals",
    "landscape",
    "load",
    "map_into_bounds",
    "match",
    "md",
    "normalize_param",
    "optim",
    "plot",
    "read_curve",
    "read_frames",
    "relative_entropy",
    "reweighting",
    "search",
    "state_points",
    "sweep",
    "train",
    "truncated_bptt",
    "unitwise_clip",
]

if TYPE_CHECKING:
    from bptt_fit import analysis, cg, goals, md, optim, plot
    from bptt_fit.designing import design, landscape
    from bptt_fit.errors import GradientWarning
    from bptt_fit.estimators import (
        ensemble_loss,
        equilibrium_bptt,
        full_bptt,
        match,
        relative_entropy,
        state_points,
        truncated_bptt,
    )
    from bptt_fit.estimators.evolution import evolution
    from bptt_fit.estimators.reweighting import reweighting
    from bptt_fit.exchange import export, read_curve, read_frames
    from bptt_fit.md.force_matching import force_matching
    from bptt_fit.pipeline import (
        TIME_WEIGHT_FN,
        adaptive_grad_clip,
        bounds_params,
        canonicalize_grad_results,
        fit_bptt,
        get_grad_time_weights,
        map_into_bounds,
        normalize_param,
        unitwise_clip,
    )
    from bptt_fit.runs import Experiment, diagnose, train
    from bptt_fit.store import Run
    from bptt_fit.store.folder import load
    from bptt_fit.sweeps.searching import search
    from bptt_fit.sweeps.sweeping import sweep
    from bptt_fit.types import Dynamics
else:
    # Names are imported on first use, so that reading a run does not wait for JAX.
    _SUBPACKAGES = ("analysis", "cg", "goals", "md", "optim", "plot")
    _HOMES = {
        "Dynamics": "types",
        "Run": "store",
        "Experiment": "runs",
        "GradientWarning": "errors",
        "TIME_WEIGHT_FN": "pipeline",
        "adaptive_grad_clip": "pipeline",
        "bounds_params": "pipeline",
        "canonicalize_grad_results": "pipeline",
        "design": "designing",
        "diagnose": "runs",
        "ensemble_loss": "estimators",
        "equilibrium_bptt": "estimators",
        "evolution": "estimators",
        "export": "exchange",
        "fit_bptt": "pipeline",
        "force_matching": "md.force_matching",
        "full_bptt": "estimators",
        "get_grad_time_weights": "pipeline",
        "landscape": "designing",
        "load": "store.folder",
        "map_into_bounds": "pipeline",
        "match": "estimators",
        "normalize_param": "pipeline",
        "read_curve": "exchange",
        "read_frames": "exchange",
        "relative_entropy": "estimators",
        "reweighting": "estimators",
        "search": "sweeps.searching",
        "state_points": "estimators",
        "sweep": "sweeps.sweeping",
        "train": "runs",
        "truncated_bptt": "estimators",
        "unitwise_clip": "pipeline",
    }

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
