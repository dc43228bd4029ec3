"""Update rules: ordinary optax transformations, and what the step offers them."""

from bptt_fit.optim.auto import auto
from bptt_fit.optim.describing import describe
from bptt_fit.optim.gradient_kfac import gradient_kfac
from bptt_fit.optim.kfac import kfac
from bptt_fit.optim.lbfgs import lbfgs
from bptt_fit.optim.master import fp32_master
from bptt_fit.optim.routing import route
from bptt_fit.pipeline import Objective

__all__ = [
    "Objective",
    "auto",
    "describe",
    "fp32_master",
    "gradient_kfac",
    "kfac",
    "lbfgs",
    "route",
]
