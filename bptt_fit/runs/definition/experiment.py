"""What a user's `experiment` function returns."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import optax

from bptt_fit.checks import check_count
from bptt_fit.errors import InputError
from bptt_fit.pipeline import Step
from bptt_fit.pipeline.constraints import Constraints
from bptt_fit.pipeline.simulation import Simulation
from bptt_fit.store import Run
from bptt_fit.types import Params, PyTree, State

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The arguments that each function of an experiment is called with, and an example of one.
_CALLS = {
    "step": ("params, opt_state, md_state, aux", "bf.fit_bptt(simulation, optimizer.update)"),
    "params": ("key", 'lambda key: {"centre": jax.random.normal(key)}'),
    "opt_state": ("params", "optimizer.init"),
    "init": ("key, params", "dynamics.init"),
    "evaluate": ("params, key", "functools.partial(check, dynamics)"),
    "summary": ("run", "lambda run: str(run.params)"),
    "figure": ("run", "bf.plot.report"),
}


@dataclass(frozen=True, eq=False)
class Experiment:
    """Everything that `train` needs for one fit.

    If `evaluate` returns the frames of `md.sample`, the plots and exports find them. If it returns
    `target_r` and `target_g`, the plot of g(r) shows that target.

    Attributes:
        step: from `fit_bptt`.
        params: the starting parameters, or `key -> params` for a start that follows the seed.
        opt_state: the optimizer's starting state, or `params -> state`, such as `optimizer.init`.
        init: `(key, params) -> state` for one replica, usually `dynamics.init`.
        replicas: how many are simulated in each iteration.
        iterations: the default length of a run. With none, a run stops when it has converged.
        aux: a pytree of arrays, passed from each step to the next and saved.
        persistent: carry the replicas from one iteration to the next, instead of drawing fresh
            ones. A replica that is flagged, or not finite, is redrawn and counted.
        warm_up: undifferentiated steps that a persistent replica takes when it is drawn.
        evaluate: `(params, key) -> dict of arrays`, the final check. Its key is none that the fit
            used. It is not jitted, so it may hold any Python. An entry `passed` says how it went.
        summary: `run -> text`, printed at the end. By default, the check's single numbers.
        figure: `run -> matplotlib Figure`, saved beside the run as a PNG.
    """

    step: Callable[..., Any]
    params: Params | Callable[[jax.Array], Params]
    opt_state: PyTree | Callable[[Params], PyTree]
    init: Callable[[jax.Array, Params], State]
    _: KW_ONLY
    replicas: int
    iterations: int | None = None
    aux: PyTree = None
    persistent: bool = False
    warm_up: int = 0
    evaluate: Callable[[Params, jax.Array], Mapping[str, Any]] | None = None
    summary: Callable[[Run], str] | None = None
    figure: Callable[[Run], "Figure"] | None = None

    def __post_init__(self) -> None:
        check_count("replicas", self.replicas, least=1)
        if self.iterations is not None:
            check_count("iterations", self.iterations)
        check_count("warm_up", self.warm_up)
        for name in _CALLS:
            value = getattr(self, name)
            if name in ("params", "opt_state"):
                called = is_recipe(value) or isinstance(value, optax.GradientTransformation)
            else:
                called = value is not None or name in ("step", "init")
            if called:
                _check_call(name, value)
        if self.warm_up and not self.persistent:
            raise InputError(
                "warm_up is for persistent replicas: pass persistent=True, or give fresh "
                "replicas the estimator's burn_in"
            )
        if self.warm_up and simulation_of(self).dynamics is None:
            raise InputError(
                "warm_up needs a simulation with a `.dynamics`, such as truncated_bptt's: "
                "warm a hand-written simulation up in `init`"
            )


def is_recipe(given: Any) -> bool:
    """Whether to call `given` for the value. A callable pytree, such as a network, is the value."""
    return callable(given) and jax.tree_util.all_leaves([given])


def _check_call(name: str, function: Any) -> None:
    """Refuse now what could not be called: some are first needed when the fit is over."""
    arguments, example = _CALLS[name]
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments.split())
    except ValueError:  # a compiled function may show no signature
        pass
    except TypeError as error:
        cause = error if callable(function) else f"got {type(function).__name__}"
        raise TypeError(
            f"{name} must be a function of ({arguments}), such as {example}: {cause}. The order "
            "is Experiment(step, params, opt_state, init)."
        ) from None


def simulation_of(experiment: Experiment) -> Simulation:
    """What the simulation under the step declares. A hand-written step may show none."""
    return Simulation.of(getattr(experiment.step, "simulation", None))


def constraints_of(experiment: Experiment) -> Constraints:
    """Those of the step. A hand-written one may show bounds, as attributes."""
    step = experiment.step
    if isinstance(step, Step):
        return step.constraints
    return Constraints(getattr(step, "lower_bounds", None), getattr(step, "upper_bounds", None))


def with_simulation(experiment: Experiment, simulation: Any) -> Experiment:
    """`experiment` with another simulation under its step."""
    step: Any = experiment.step
    return replace(experiment, step=replace(step, simulation=simulation))
