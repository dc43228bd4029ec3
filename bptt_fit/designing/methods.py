"""Which methods apply to a problem, and in which order they are first tried."""

from collections.abc import Callable
from typing import NamedTuple

from bptt_fit.designing.gradients import Estimators, Gradients
from bptt_fit.designing.problem import Problem
from bptt_fit.goals.goal import Goal
from bptt_fit.types import Params, State

SEARCH = "search"
FEW = 12
"""Entries. The search's noise grows with their number, so with more it is tried last."""


class Method(NamedTuple):
    """A way to improve the parameters. The search has no `estimator`."""

    name: str
    estimator: Callable[..., Gradients] | None = None
    of_guide: bool = False


def methods_for(
    problem: Problem, params: Params, state: State, entries: int
) -> tuple[list[Method], dict[str, str]]:
    """Those that apply; and why each other does not. `state` is one replica at the start."""
    goal = problem.goal
    reference = (
        goal.reference(state) if isinstance(goal, Goal) and problem.dynamics.energy else None
    )
    estimators = Estimators(problem, reference)
    obstacles = {
        "reweighting": estimators.why_not_reweighting(params),
        "backpropagation": estimators.why_not_backpropagation(params, state),
    }
    found = []
    if reference is not None:
        found.append(Method("relative entropy", estimators.relative_entropy))
    if problem.guide and not obstacles["reweighting"]:
        found.append(Method("reweighting the guide", estimators.reweighting, of_guide=True))
    if not obstacles["backpropagation"]:
        found.append(Method("backpropagation", estimators.backpropagation))
    if not obstacles["reweighting"]:
        found.append(Method("reweighting the goal", estimators.reweighting))
    found.insert(0 if entries <= FEW else len(found), Method(SEARCH))
    return found, {name: why for name, why in obstacles.items() if why}
