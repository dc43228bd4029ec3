# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from . import analysis, cg, goals, md, optim, plot
from .designing import design, landscape
from .errors import GradientWarning
from .estimators import (
    ensemble_loss,
    equilibrium_bptt,
    full_bptt,
    match,
    relative_entropy,
    state_points,
    truncated_bptt,
)
from .estimators.evolution import evolution
from .estimators.reweighting import reweighting
from .exchange import export, read_curve, read_frames
from .md.force_matching import force_matching
from .pipeline import (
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
from .runs import Experiment, diagnose, train
from .store import Run
from .store.folder import load
from .sweeps.searching import search
from .sweeps.sweeping import sweep
from .types import Dynamics

__version__: str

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
