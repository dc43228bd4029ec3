"""`design`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.checks import check_count
from bptt_fit.designing import checking, reporting
from bptt_fit.designing.methods import SEARCH, methods_for
from bptt_fit.designing.population import free_entries
from bptt_fit.designing.problem import (
    Measure,
    Problem,
    split_bounds,
    symmetric_tables,
    symmetry_hooks,
    warn_if_outside,
)
from bptt_fit.designing.selection import Selection
from bptt_fit.designing.step import DesignStep
from bptt_fit.errors import InputError
from bptt_fit.goals.goal import Goal
from bptt_fit.pipeline.constraints import Constraints
from bptt_fit.pipeline.guard import cast_like
from bptt_fit.pipeline.hooks import chained, checked_hooks
from bptt_fit.plot.page import design_page
from bptt_fit.runs import Experiment
from bptt_fit.runs.definition.experiment import is_recipe
from bptt_fit.types import Dynamics, Params, PyTree

_BUDGET = 300


def design(
    dynamics: Dynamics,
    goal: Measure,
    params: Params,
    *,
    steps: int,
    bounds: PyTree,
    guide: Measure | None = None,
    param_rescalings: Sequence[Callable[[Params], Params]] = (),
    iterations: int | None = None,
) -> Experiment:
    """An experiment that maximises the mean of `goal` after `steps` steps, with nothing to tune.

    A population search and each gradient that applies take turns. The goal judges them on fresh
    seeds, and the best point passes from one to the next. It stops when none can improve on it.

    Args:
        dynamics: the system. Every run starts from its `init`.
        goal: `(params, state) -> number` for one replica, in JAX. It may be a count, or one of
            `bf.goals`.
        params: where to start.
        steps: how long a run is.
        bounds: a tree like `params` with a pair `(low, high)` for each leaf or branch. The ends
            broadcast, and equal ones freeze. A table stays symmetric if it and its bounds start so.
        guide: a smooth loss of the same form, which may help. One of `bf.goals` brings its own.
        param_rescalings: hooks, as in `fit_bptt`.
        iterations: the budget, by default 300. An iteration is 16 runs.

    Returns:
        An experiment for `train`. Its check stores `goal` and `goal_error`, the same of the
        `start_goal`, the frames, and any `by_products`, all from seeds that have chosen nothing.
    """
    if is_recipe(params):
        raise TypeError("design takes the starting parameters themselves, and not a function.")
    trees.check_params(params)
    budget = _BUDGET if iterations is None else check_count("iterations", iterations)
    own_guide = goal.guide if isinstance(goal, Goal) else None
    problem = Problem(dynamics, goal, own_guide if guide is None else guide, steps)

    lower, upper = split_bounds(params, bounds)
    if not (entries := free_entries(lower, upper)):
        raise InputError("The bounds freeze every parameter. Give at least one a range.")
    warn_if_outside(params, lower, upper)
    hooks, tables = checked_hooks(param_rescalings), symmetric_tables(params, lower, upper)
    constraints = Constraints(lower, upper, chained([*symmetry_hooks(tables), *hooks]))
    problem = replace(problem, constraints=constraints, symmetric=tables)
    start = _start(constraints, params)

    state = dynamics.init(jax.random.key(0), start)
    jax.eval_shape(problem.outcome, start, state)  # a mistake in the goal is no method's obstacle
    methods, obstacles = methods_for(problem, start, state, entries)
    selection = Selection(len(methods), [x.name for x in methods].index(SEARCH), budget)
    words = reporting.Reporter(
        obstacles=obstacles, entries=entries, has_guide=bool(problem.guide), budget=budget
    )
    step = DesignStep(problem, hooks, methods, selection, words)
    return Experiment(
        step,
        start,
        step.start,
        dynamics.init,
        replicas=reporting.RUNS,
        iterations=budget,
        evaluate=partial(checking.check, problem, start),
        figure=design_page,
    )


def _start(constraints: Constraints, params: Params) -> Any:
    start = jax.jit(lambda params: cast_like(constraints.project(params), params))(params)
    if not trees.all_finite(start):
        raise InputError(
            "The starting parameters are NaN or infinite, or a hook makes them so, as "
            "normalize_param does to a vector of zeros."
        )
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), start)
