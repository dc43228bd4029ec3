"""One iteration of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.pipeline import guard
from bptt_fit.pipeline.averaging import Averaging, Estimate
from bptt_fit.pipeline.bounds import check_order
from bptt_fit.pipeline.clipping import Clipping, check_clipping
from bptt_fit.pipeline.constraints import Constraints
from bptt_fit.pipeline.hooks import Hook, chained, checked_hooks
from bptt_fit.pipeline.iterates import evaluation_params, with_slow_params
from bptt_fit.pipeline.objective import Objective, with_gradient
from bptt_fit.pipeline.packing import pack, unpack
from bptt_fit.pipeline.report import StepResults, report
from bptt_fit.pipeline.simulation import Simulation
from bptt_fit.pipeline.time_weights import Schedule, as_schedule
from bptt_fit.pipeline.updating import call_update
from bptt_fit.types import Params, PyTree, Results, State

SimulationFn: TypeAlias = Callable[[Params, State, Any], tuple[Any, Any]]


def fit_bptt(
    simulation_fn: SimulationFn,
    optimizer_update: Callable[..., Any],
    clipping: Clipping = "auto",
    grad_time_weights: str | Schedule | None = None,
    param_rescalings: Sequence[Hook] | None = None,
    lower_bounds: PyTree = None,
    upper_bounds: PyTree = None,
    time_axis: int = 1,
    *,
    eps: float = 1e-3,
) -> "Step":
    """Build the step: simulate, clip, weight, average, update, rescale and bound.

    A sample that is not finite, or has a fault, is dropped. A step that has no samples, or would
    give NaN or infinity, changes nothing. `results.info` reports both.

    The step is pure, so it works under `jax.jit` and `jax.vmap`. It calls `aux.reset_empty()`
    first, if there is one. It passes the update function whichever of optax's `value`, `grad` and
    `value_fn` it takes; the last is an `optim.Objective`. `grad_clipped` holds the samples after
    clipping, with zeros for those that were dropped.

    The simulation may be your own function. Its results may be any object with `grad`, and
    optionally with `loss`, `faults` and `cautions` as in `extending.Results`. Give the function a
    true attribute `exact` if its mean gradient is its mean loss's derivative, which a line search
    needs. To split it over devices, map over the replicas with `over_replicas`.

    Args:
        simulation_fn: `(params, md_state, aux) -> (results, aux)`. `results.grad` is the
            parameters' tree with extra leading axes, usually `[replica, window]`.
        optimizer_update: an optax update function.
        clipping: as in `adaptive_grad_clip`. `"auto"` clips outliers among the samples. If your
            simulation's large samples are real, and clipping would bias the gradient, give it an
            attribute `tame = True`. `exact` and `equilibrium` turn the clipping off too.
        grad_time_weights: a name in `TIME_WEIGHT_FN` or a function of t; by default constant.
        param_rescalings: hooks `params -> params`, applied in order after the update.
        lower_bounds: a tree like the parameters, with `None` for no bound. Bounds are applied last.
        upper_bounds: the same. Equal bounds freeze a parameter.
        time_axis: the windows' axis among the extra axes. The first other one holds the replicas.
        eps: the least norm that a parameter counts as having, when `clipping` is a number.

    Returns:
        `step(params, opt_state, md_state, aux) -> (params, opt_state, results, aux, grad_clipped)`.
    """
    if not callable(simulation_fn):
        raise TypeError(
            "simulation_fn must be a function (params, md_state, aux) -> (results, aux), such as "
            f"truncated_bptt(dynamics, loss, ...); got a {type(simulation_fn).__name__}."
        )
    if not callable(optimizer_update):
        raise TypeError("optimizer_update must be a function. Pass optimizer.update.")
    hooks = checked_hooks(param_rescalings)
    check_clipping(clipping, eps)
    check_order(lower_bounds, upper_bounds)
    return Step(
        simulation=simulation_fn,
        optimizer_update=optimizer_update,
        clipping=clipping,
        eps=eps,
        schedule=as_schedule(grad_time_weights),
        time_axis=time_axis,
        hooks=hooks,
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
    )


def reset(aux: Any) -> Any:
    """`aux` as a step starts with it: after its `reset_empty`, if it has one."""
    return aux.reset_empty() if hasattr(aux, "reset_empty") else aux


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """The pure function that `fit_bptt` returns, with its parts as attributes."""

    simulation: SimulationFn
    optimizer_update: Callable[..., Any]
    clipping: Clipping
    eps: float
    schedule: Schedule
    time_axis: int
    hooks: tuple[Hook, ...]
    lower_bounds: PyTree
    upper_bounds: PyTree

    def __call__(
        self, params: Params, opt_state: PyTree, md_state: State, aux: Any
    ) -> tuple[Params, PyTree, StepResults, Any, Params]:
        """Return `(params, opt_state, results, aux, grad_clipped)`; the last is per sample."""
        trees.check_params(params)
        fast, state = with_slow_params(params, opt_state)
        moved, state, results, aux, clipped = self._compiled(fast, state, pack((md_state, aux)))
        if fast is not params:  # they came as optax's pair, so they go back as one
            moved, state = optax.LookaheadParams(moved, state.slow), state.inner
        return moved, state, results, unpack(aux), clipped

    @cached_property
    def constraints(self) -> Constraints:
        """The bounds and the hooks."""
        return Constraints(self.lower_bounds, self.upper_bounds, chained(self.hooks))

    @cached_property
    def _declared(self) -> Simulation:
        return Simulation.of(self.simulation)

    @cached_property
    def _simulate(self) -> SimulationFn:
        simulate: SimulationFn = self._declared.bounded(self.constraints)
        return simulate

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return jax.jit(self._step)

    def _step(self, params: Params, opt_state: PyTree, packed: PyTree) -> tuple[Any, ...]:
        md_state, aux = unpack(packed)
        aux = reset(aux)
        start = pack((md_state, aux))  # a copy, in case the simulation changes aux in place
        given, aux = self._simulate(params, md_state, aux)
        results, averaging, constraints = _checked(given), self._averaging(params), self.constraints
        estimate = averaging.estimate(results)
        objective = Objective(
            self._loss(estimate, start),
            samples=estimate.samples,
            weights=estimate.weights,
            project=constraints.project,
            constraints=constraints,
            exact=self._declared.exact and averaging.is_plain,
            truncated=self._declared.truncates,
            loss_is_known=self._declared.loss_is_known,
            curvature=results.curvature,
            free=constraints.free(params, estimate.grad),
            params=params,
        )

        grad = guard.cast_like(estimate.grad, params)
        extras = {"grad": grad, "value_fn": objective}
        if estimate.loss is not None:
            extras["value"] = estimate.loss
        updates, state = call_update(self.optimizer_update, grad, opt_state, params, **extras)
        moved, state = guard.cast_like(
            (jax.tree.map(jnp.add, params, updates), state), (params, opt_state)
        )
        projected = guard.cast_like(constraints.project(moved), params)

        # Each test includes those before it, so that only the first cause is reported.
        sampled = estimate.weights.any()
        updated = sampled & trees.all_finite((grad, moved)) & guard.stayed_finite(state, opt_state)
        accepted = updated & trees.all_finite(projected)
        rejections = {
            guard.NO_SAMPLES: ~sampled,
            guard.BAD_UPDATE: sampled & ~updated,
            guard.BAD_PROJECTION: updated & ~accepted,
        }
        info = report(
            results, averaging, estimate, constraints, rejections, guard.complaints(state)
        )
        params, opt_state = guard.commit(accepted, (projected, state), (params, opt_state))
        return params, opt_state, StepResults(info, pack(given)), pack(aux), estimate.clipped

    def _averaging(self, params: Params) -> Averaging:
        spared = not self._declared.clips_outliers and isinstance(self.clipping, str)
        clipping = None if spared else self.clipping
        frozen = self.constraints.frozen(params)
        return Averaging(params, frozen, clipping, self.eps, self.schedule, self.time_axis)

    def _loss(self, estimate: Estimate, start: PyTree) -> Callable[[Params], jax.Array]:
        def value_and_grad(params: Params) -> tuple[jax.Array, Params]:
            results, _ = self._simulate(params, *unpack(start))
            trial = self._averaging(params).estimate(_checked(results))
            if trial.loss is None:
                raise TypeError("This update rule needs the loss. Give the results a .loss.")
            # Otherwise a line search could lower the mean by blowing up the worst replicas.
            lost = ((estimate.weights > 0) & (trial.weights == 0)).any()
            return jnp.where(lost, jnp.inf, trial.loss), trial.grad

        return with_gradient(value_and_grad)


def _checked(given: Any) -> Results:
    results = Results.of(given)
    if results.grad is None:
        raise TypeError(
            "The simulation must return (results, aux), where results has a .grad, "
            f"but its results are a {type(given).__name__} without one."
        )
    return results


def final_params(step: Callable[..., Any], params: Params, opt_state: PyTree) -> Params:
    """The result of a fit that has come to `params`. For most rules, that object itself."""
    result = evaluation_params(opt_state, params)
    if result is params or not isinstance(step, Step):
        return result
    # A mean of points that a hook allows need not be allowed itself.
    return guard.cast_like(step.constraints.project(result), params)
