"""A design's step: one of `fit_bptt`, by the method whose turn it is, and then the selection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import parts, trees
from bptt_fit.designing.iteration import Inputs, Iteration, Outputs
from bptt_fit.designing.methods import Method
from bptt_fit.designing.population import Baseline, Population
from bptt_fit.designing.problem import Problem
from bptt_fit.designing.reporting import TRIALS, Reporter
from bptt_fit.designing.selection import Batch, Phase, Selection, Status, are_equal
from bptt_fit.designing.tally import GOAL, GUIDE
from bptt_fit.optim.auto import AutoState, LeafState, auto
from bptt_fit.pipeline import Step, StepResults, fit_bptt
from bptt_fit.pipeline.packing import pack
from bptt_fit.pipeline.simulation import Simulation
from bptt_fit.types import Flags, Params, PyTree, Results, State

_WORST = "{} The design counts such a run as its worst, and leaves it out of a gradient."
_UNFIT = "A point that the design tried cannot win. {}"
_MISGUIDED = (
    "The guide was NaN or infinite, so it helps less; the goal of such a run still counts. Look "
    "for a division by zero in it."
)
_RULE = auto()
_FIRST_STEP = 0.03  # of a leaf's range


class RuleState(NamedTuple):
    """The update rule's state: that of `auto`, and whether to take the plain step instead."""

    auto: PyTree
    is_plain: jax.Array


class DesignState(NamedTuple):
    """A design's `opt_state`. `cautions` are the flags that the start raised."""

    status: Status
    population: Population
    rule: PyTree
    cautions: jax.Array

    def evaluation_params(self, params: Params) -> Params:
        """The best point so far."""
        return self.status.best


@dataclass(frozen=True, eq=False)
class DesignStep(parts.Composed):
    """It is called as the step of `fit_bptt` is.

    Attributes:
        hooks: the user's. The problem's constraints have any for symmetry too.
    """

    problem: Problem
    hooks: Sequence[Callable[[Params], Params]]
    methods: Sequence[Method]
    selection: Selection
    reporter: Reporter

    @property
    def simulation(self) -> Simulation:
        """What the loop needs to know."""
        dynamics, steps = self.problem.dynamics, self.problem.steps
        return Simulation(
            dynamics=dynamics, steps=steps, differentiates=False, verdict=self.reporter.verdict
        )

    @property
    def lower_bounds(self) -> Params:
        """With the parameters' shapes."""
        return self.problem.constraints.lower

    @property
    def upper_bounds(self) -> Params:
        """The same."""
        return self.problem.constraints.upper

    def parts(self) -> dict[str, Any]:
        """The arguments of `design`, but for the budget, which may be raised."""
        problem = self.problem
        return {
            "dynamics": parts.of_dynamics(problem.dynamics),
            "goal": parts.called(problem.goal, parts.of_state),
            "guide": parts.called(problem.guide, parts.of_state),
            "steps": problem.steps,
            "bounds": {"low": self.lower_bounds, "high": self.upper_bounds},
            "param_rescalings": {
                str(k): parts.Call(hook, parts.of_params) for k, hook in enumerate(self.hooks)
            },
        }

    def start(self, params: Params) -> DesignState:
        """The state before the first iteration."""
        progress: DesignState = jax.jit(self._start)(params)
        return progress

    def __call__(
        self, params: Params, opt_state: DesignState, md_state: State, aux: Any
    ) -> tuple[Params, DesignState, StepResults, Any, Params]:
        """The parameters that come back are the next to be tried. The best are in the state."""
        params, opt_state, results, grad = self._compiled(params, opt_state, md_state)
        return params, opt_state, results, aux, grad

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return jax.jit(self._step)

    @cached_property
    def _inner(self) -> Step:
        limits = self.problem.constraints
        hooks = [limits.rescale] if limits.rescale else []
        simulation = Iteration(self.problem, self.methods)
        return fit_bptt(simulation, _update, None, None, hooks, limits.lower, limits.upper)

    def _start(self, params: Params) -> DesignState:
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), params)
        population = Population.start(params, self.lower_bounds, self.upper_bounds)
        cautions = jnp.array(list(self._cautions(params).values()), bool)
        return DesignState(
            self.selection.start(params), population, self._new_rule(params), cautions
        )

    def _step(self, params: Params, before: DesignState, md_state: State) -> tuple[Any, ...]:
        now = before.status
        works = now.phase == Phase.WORK
        searches = now.method == self.selection.search
        # The guide may be what has misled the search, so after a failure it goes without.
        heeds_guide = now.record.failures[self.selection.search] % 2 == 0
        baseline = Baseline(now.lowest, now.best_tally.mean[GOAL], now.is_faint, heeds_guide)
        inputs = Inputs(
            jnp.where(works, now.method, len(self.methods)), before.population, baseline
        )
        rule = RuleState(before.rule, searches | ~works)
        moved, rule, results, found, grad = self._inner(params, rule, md_state, inputs)

        cautions = self._cautions(params)
        known = dict(zip(cautions, before.cautions, strict=True))
        of_candidate = now.phase == Phase.TRY_CANDIDATE
        doubts = {_UNFIT.format(x): of_candidate & flag & ~known[x] for x, flag in cautions.items()}
        unfit = jnp.stack([of_candidate & (found.lost.mean() > 0.5), *doubts.values()]).any()
        stuck = ~searches & are_equal(moved, params)
        status = self.selection.after(now, Batch(found.values, moved, stuck, unfit))
        after = self._handed_over(before._replace(rule=rule.auto), status, found.population)

        # Nothing can be done if the start itself cannot be simulated.
        rejected = found.lost.all() & (now.iteration == 0)
        after = optax.tree.where(rejected, before, after)
        reasons = {_WORST.format(x): flag for x, flag in found.reasons.items()} | doubts
        reasons[_MISGUIDED] = found.misguided
        info = replace(results.info, **_lost(found), rejected=rejected, reasons=reasons)
        loss, metrics = -found.values[:, GOAL, None], self._metrics(after.status)
        shown = Results(results.grad, loss, results.state, cautions=known, metrics=metrics)
        return after.status.point, after, StepResults(info, pack(shown)), grad

    def _handed_over(self, old: DesignState, now: Status, population: Population) -> DesignState:
        """A method that takes over from another starts afresh, unless the best point is its own."""
        takes_over = (now.phase == Phase.WORK) & (now.work == 0) & (now.streak == 0)
        searches = now.method == self.selection.search
        is_new = takes_over & searches & ~are_equal(now.candidate, now.centre)
        return old._replace(
            status=now,
            population=optax.tree.where(is_new, population.moved_on(), population),
            rule=optax.tree.where(takes_over, self._new_rule(now.candidate), old.rule),
        )

    def _new_rule(self, params: Params) -> AutoState:
        """A leaf of zeros has no size by which to choose a first step, but its range has one."""

        def prepared(leaf: jax.Array, low: Any, high: Any, travel: LeafState) -> LeafState:
            span = trees.norm(jnp.where(jnp.isfinite(high - low), high - low, 0))
            reach = jnp.where(leaf.any(), 0, _FIRST_STEP * span)
            return travel._replace(reach=reach.astype(travel.reach.dtype))

        travels = _RULE.init(params).travels
        return AutoState(
            jax.tree.map(prepared, params, self.lower_bounds, self.upper_bounds, travels)
        )

    def _cautions(self, params: Params) -> Flags:
        cautions = self.problem.dynamics.cautions
        return cautions(params) if cautions else {}

    def _metrics(self, now: Status) -> dict[str, Any]:
        by_method = partial(zip, [method.name for method in self.methods], strict=True)
        worked = now.record.iterations
        return {
            "best": {
                "params": now.best,
                "goal": now.best_tally.mean[GOAL],
                "goal_error": now.best_tally.error[GOAL],
                "guide": -now.best_tally.mean[GUIDE],
            },
            "start": {"goal": now.start.mean[GOAL], "guide": -now.start.mean[GUIDE]},
            "iterations": dict(by_method(worked)) | {TRIALS: now.iteration - worked.sum()},
            "gain": dict(by_method(now.record.gain)),
            "lowest": now.lowest,
            "highest": now.highest,
            "faint": now.is_faint,
            "settled": now.settled,
        }


def _lost(found: Outputs) -> dict[str, jax.Array]:
    """The entries of a step's report that are about the goal's runs."""
    loss = jnp.where(found.lost.all(), jnp.nan, -found.values[:, GOAL].mean())
    return {"loss": loss, "dropped": found.lost.sum(), "dropped_share": found.lost.mean()}


def _update(
    grad: Params, state: RuleState, params: Params, **extras: Any
) -> tuple[Params, RuleState]:
    """`auto` for a gradient. The search has worked its step out itself."""
    by_auto = _RULE.update(grad, state.auto, params, **extras)
    plain = jax.tree.map(jnp.negative, grad), state.auto
    updates, inner = optax.tree.where(state.is_plain, plain, by_auto)
    return updates, state._replace(auto=inner)
