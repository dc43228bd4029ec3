"""The step: screen, clip, weight and average the gradients, then update, rescale and bound."""

from bptt_fit.pipeline.bounds import bounds_params, map_into_bounds
from bptt_fit.pipeline.clipping import adaptive_grad_clip, unitwise_clip
from bptt_fit.pipeline.hooks import normalize_param
from bptt_fit.pipeline.objective import Objective
from bptt_fit.pipeline.report import Info, StepResults
from bptt_fit.pipeline.samples import canonicalize_grad_results
from bptt_fit.pipeline.step import Step, fit_bptt
from bptt_fit.pipeline.time_weights import TIME_WEIGHT_FN, get_grad_time_weights

__all__ = [
    "TIME_WEIGHT_FN",
    "Info",
    "Objective",
    "Step",
    "StepResults",
    "adaptive_grad_clip",
    "bounds_params",
    "canonicalize_grad_results",
    "fit_bptt",
    "get_grad_time_weights",
    "map_into_bounds",
    "normalize_param",
    "unitwise_clip",
]
