"""Update rules: ordinary optax transformations, and what the step offers them.

For `auto`, `kfac` and `lbfgs`, a hook must be differentiable, and change nothing when it is applied
a second time. The rules work with optax's wrappers as follows.

- Inside `multi_transform` or `masked`, a rule sees only its own leaves. A line search there holds
  the others fixed, so use one only if they are frozen.
- Inside `flatten`, a rule sees one vector, so `auto` has one rate and `kfac` one block.
- `MultiSteps` averages the gradients, and `kfac` takes the last iteration's curvature.
- Under `lookahead` and the schedule-free rules, `run.params` is the rule's result, while
  `run["params"]` holds the points that were simulated. Bounds and hooks apply to both. Put
  `lookahead` outside the other wrappers, and run for a multiple of its `sync_period`. It passes on
  no loss, so `kfac` and a line search are refused inside it.
- Under `inject_hyperparams`, name `max_dense`, `memory_size` and `max_trials` in `static_args`.
"""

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
