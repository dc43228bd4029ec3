"""One iteration of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.pipeline import guard
from bptt_fit.pipeline.bounds import check_order, frozen_entries, map_into_bounds
from bptt_fit.pipeline.clipping import Clipping, adaptive_grad_clip, check_clipping
from bptt_fit.pipeline.objective import Objective, call_update, with_gradient
from bptt_fit.pipeline.packing import pack, unpack
from bptt_fit.pipeline.report import Info, StepResults
from bptt_fit.pipeline.samples import canonicalize_grad_results, standard_error, weigh
from bptt_fit.pipeline.screening import Screened, screen
from bptt_fit.pipeline.time_weights import TIME_WEIGHT_FN, Schedule, as_schedule, time_weights
from bptt_fit.types import Flags, Params, PyTree, State

Simulation: TypeAlias = Callable[[Params, State, Any], tuple[Any, Any]]
Hook: TypeAlias = Callable[[Params], Params]


def fit_bptt(
    simulation_fn: Simulation,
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

    Args:
        simulation_fn: `(params, md_state, aux) -> (results, aux)`. `results.grad` is the
            parameters' tree with extra leading axes, usually `[replica, window]`.
        optimizer_update: an optax update function.
        clipping: as in `adaptive_grad_clip`. `"auto"` does nothing if the simulation has a true
            attribute `exact` or `equilibrium`: such gradients do not explode.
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
    hooks = () if param_rescalings is None else param_rescalings
    if not isinstance(hooks, Sequence) or not all(map(callable, hooks)):
        raise TypeError(
            f"param_rescalings must be a list of functions params -> params; got {hooks!r}."
        )
    check_clipping(clipping, eps)
    check_order(lower_bounds, upper_bounds)
    return Step(
        simulation=simulation_fn,
        optimizer_update=optimizer_update,
        clipping=clipping,
        eps=eps,
        schedule=as_schedule(grad_time_weights),
        time_axis=time_axis,
        hooks=tuple(hooks),
        lower_bounds=lower_bounds,
        upper_bounds=upper_bounds,
    )


class _Estimate(NamedTuple):
    """The stages from a simulation's results to their mean."""

    screened: Screened
    clipped: Params
    samples: Params  # clipped, and zero where frozen
    weights: jax.Array
    grad: Params
    loss: jax.Array | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """The pure function that `fit_bptt` returns, with its parts as attributes."""

    simulation: Simulation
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
        params, opt_state, results, aux, clipped = self._compiled(
            params, opt_state, pack((md_state, aux))
        )
        return params, opt_state, results, unpack(aux), clipped

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return jax.jit(self._step)

    def _step(self, params: Params, opt_state: PyTree, packed: PyTree) -> tuple[Any, ...]:
        md_state, aux = unpack(packed)
        if hasattr(aux, "reset_empty"):
            aux = aux.reset_empty()
        start = pack((md_state, aux))  # a copy, in case the simulation changes aux in place
        results, aux = self.simulation(params, md_state, aux)
        estimate = self._estimate(params, results)

        grad = guard.cast_like(estimate.grad, params)
        extras = {"grad": grad, "value_fn": self._objective(estimate, start)}
        if estimate.loss is not None:
            extras["value"] = estimate.loss
        updates, state = call_update(self.optimizer_update, grad, opt_state, params, **extras)
        moved, state = guard.cast_like(
            (jax.tree.map(jnp.add, params, updates), state), (params, opt_state)
        )
        projected = guard.cast_like(self._project(moved), params)

        # Each test includes those before it, so that only the first cause is reported.
        sampled = estimate.weights.any()
        updated = sampled & trees.all_finite((grad, moved)) & guard.stayed_finite(state, opt_state)
        accepted = updated & trees.all_finite(projected)
        rejections = {
            guard.NO_SAMPLES: ~sampled,
            guard.BAD_UPDATE: sampled & ~updated,
            guard.BAD_PROJECTION: updated & ~accepted,
        }
        info = self._report(results, estimate, rejections)
        params, opt_state = guard.commit(accepted, (projected, state), (params, opt_state))
        return params, opt_state, StepResults(info, pack(results)), pack(aux), estimate.clipped

    def _estimate(self, params: Params, results: Any) -> _Estimate:
        frozen = frozen_entries(params, self.lower_bounds, self.upper_bounds)
        screened = screen(results, params, frozen)
        clipped = adaptive_grad_clip(screened.grad, params, self._clipping, self.eps)
        samples = jax.tree.map(lambda g, held: jnp.where(held, 0, g), clipped, frozen)

        weights = screened.kept.astype(jnp.result_type(*jax.tree.leaves(samples)))
        # Under the defaults nothing depends on time, so a gradient need not have that axis.
        if not (self._is_unweighted and self.time_axis == 1):
            by_time = time_weights(self.schedule, weights.shape, self.time_axis, results.grad)
            weights *= by_time.astype(weights.dtype)
        weights /= jnp.where(weights.any(), weights.mean(), 1)

        grad = canonicalize_grad_results(weigh(samples, weights), params)
        loss = screened.loss
        if loss is not None:
            loss = jnp.where(weights.any(), (weights * loss).mean(), jnp.nan)
        return _Estimate(screened, clipped, samples, weights, grad, loss)

    def _objective(self, estimate: _Estimate, start: PyTree) -> Objective:
        def value_and_grad(params: Params) -> tuple[jax.Array, Params]:
            trial = self._estimate(params, self.simulation(params, *unpack(start))[0])
            if trial.loss is None:
                raise TypeError("This update rule needs the loss. Give the results a .loss.")
            # Otherwise a line search could lower the mean by blowing up the worst replicas.
            lost = ((estimate.weights > 0) & (trial.weights == 0)).any()
            return jnp.where(lost, jnp.inf, trial.loss), trial.grad

        exact = getattr(self.simulation, "exact", False)
        return Objective(
            with_gradient(value_and_grad),
            samples=estimate.samples,
            weights=estimate.weights,
            project=self._project,
            exact=exact and self._clipping is None and self._is_unweighted,
        )

    def _project(self, params: Params) -> Params:
        expected = jax.tree.structure(params), trees.shapes(params)
        for hook in self.hooks:
            params = hook(params)
            if (jax.tree.structure(params), trees.shapes(params)) != expected:
                raise ValueError(
                    f"Each of param_rescalings must return parameters like those it got, "
                    f"{expected[1]}, but {hook!r} returned {trees.shapes(params)}."
                )
        return map_into_bounds(params, self.lower_bounds, self.upper_bounds)

    def _report(self, results: Any, estimate: _Estimate, rejections: Flags) -> Info:
        screened, _, samples, weights, grad, loss = estimate
        kept, extra = screened.kept, screened.kept.ndim
        replica_axis = next((a for a in range(extra) if self.time_axis not in (a, a - extra)), None)

        shrunk = jnp.zeros_like(kept)
        for raw, used in zip(*map(jax.tree.leaves, (screened.grad, samples)), strict=True):
            shrunk |= ((used != raw) & (used != 0)).any(range(extra, raw.ndim))

        return Info(
            loss=jnp.array(jnp.nan) if loss is None else loss,
            grad=grad,
            grad_error=standard_error(samples, grad, weights, replica_axis),
            grad_norm=trees.tree_norm(grad),
            sample_norm=trees.tree_norm(results.grad, keep=extra),
            dropped=(~kept).sum(),
            dropped_share=(~kept).mean(),
            clipped_share=shrunk.sum() / jnp.maximum(kept.sum(), 1),
            rejected=jnp.any(jnp.stack(list(rejections.values()))),
            reasons={**screened.reasons, **rejections},
        )

    @property
    def _clipping(self) -> Clipping:
        tame = any(getattr(self.simulation, kind, False) for kind in ("exact", "equilibrium"))
        return None if tame and isinstance(self.clipping, str) else self.clipping

    @property
    def _is_unweighted(self) -> bool:
        return self.schedule is TIME_WEIGHT_FN["constant"]
