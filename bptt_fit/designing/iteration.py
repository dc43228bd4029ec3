"""A design's iteration as a simulation for `fit_bptt`: run the replicas, and let a method learn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees
from bptt_fit.designing.gradients import Gradients, Runs, tail
from bptt_fit.designing.methods import Method
from bptt_fit.designing.population import Baseline, Population
from bptt_fit.designing.problem import Outcome, Problem
from bptt_fit.estimators import rollout
from bptt_fit.estimators.keys import keys_of
from bptt_fit.estimators.replicas import over_replicas, pooled
from bptt_fit.pipeline.guard import cast_like
from bptt_fit.types import Flags, Params, Results, State


class Inputs(NamedTuple):
    """The simulation's `aux` on the way in. `method` is one past the last for a trial."""

    method: jax.Array
    population: Population
    baseline: Baseline


class Outputs(NamedTuple):
    """Its `aux` on the way out.

    Attributes:
        values: `[replica, 2]`, the goal and minus the guide. A lost run has the worst of each.
        lost: `[replica]`.
        reasons: why runs or samples were lost.
        misguided: whether a sound run's guide was not finite.
    """

    values: jax.Array
    lost: jax.Array
    reasons: Flags
    misguided: jax.Array
    population: Population


@dataclass(frozen=True, eq=False)
class Iteration:
    """All the methods share one run of the replicas, which is most of the cost.

    The search's "gradient" is minus its step, and a trial's is zero.
    """

    problem: Problem
    methods: Sequence[Method]
    tame: ClassVar[bool] = True
    truncates: ClassVar[bool] = True

    def __call__(self, params: Params, md_state: State, inputs: Inputs) -> tuple[Results, Outputs]:
        """The results of the method in `inputs`, with one window."""
        keys, population = keys_of(params, md_state), inputs.population
        searches = jnp.array([not x.estimator for x in self.methods] + [False])[inputs.method]
        normals = population.normals(keys)

        def member(normals: jax.Array) -> Params:
            moved = self.problem.constraints.project(population.member(params, normals))
            return optax.tree.where(searches, cast_like(moved, params), params)

        runs, outcome = over_replicas(self._run)(jax.vmap(member)(normals), keys, md_state)
        outcome = pooled(outcome)
        values = _with_worst(outcome, inputs.baseline.lowest)
        # A lost run must repel the search, even if all the others have the lowest goal too.
        repelled = values.at[:, 0].add(-1.0 * outcome.lost * (jnp.ptp(values[:, 0]) == 0))
        moves, learned = population.learned(params, normals, repelled, inputs.baseline)
        plain = Gradients(jax.tree.map(lambda x: -x * searches, moves), -values[:, 0], {})
        grad, loss, reasons = self._slope(inputs.method, params, runs, plain)

        for sentence, flags in outcome.faults.items():
            reasons[sentence] = reasons.get(sentence, False) | flags.any()
        grad, loss = jax.tree.map(lambda x: x[:, None], (grad, loss))  # one window
        population = optax.tree.where(searches, learned, population)
        misguided = jnp.any(~outcome.lost & ~jnp.isfinite(outcome.guide))
        found = Outputs(values, outcome.lost, reasons, misguided, population)
        return Results(grad, loss, runs.end), found

    def _run(self, params: Params, key: jax.Array, state: State) -> tuple[Runs, Outcome]:
        dynamics, steps = self.problem.dynamics, self.problem.steps
        if any(trees.reads_first(lambda p, key: dynamics.init(key, p), params, key)):
            state = dynamics.init(jax.random.fold_in(key, 1), params)  # a member's own start
        state = rollout.refresh(dynamics, params, state)
        earlier = rollout.advance(dynamics, params, state, steps - tail(steps))
        end = rollout.advance(dynamics, params, earlier, tail(steps))
        return Runs(earlier, end), self.problem.outcome(params, end)

    def _slope(self, method: jax.Array, params: Params, runs: Runs, plain: Gradients) -> Any:
        """That of the method's estimator, or `plain` if it has none. Only one is computed."""
        estimators = list(dict.fromkeys(x.estimator for x in self.methods if x.estimator))
        choices = [estimators.index(x.estimator) if x.estimator else -1 for x in self.methods]
        of_guide = jnp.array([x.of_guide for x in self.methods] + [False])[method]
        branches: list[Callable[[], Gradients]] = [
            lambda: plain,
            *(jax.jit(partial(estimator, params, runs, of_guide)) for estimator in estimators),
        ]
        sentences = {x for branch in branches for x in jax.eval_shape(branch).reasons}

        def alike(branch: Callable[[], Gradients]) -> Gradients:
            grad, loss, reasons = branch()
            flags = {x: reasons.get(x, jnp.array(False)) for x in sentences}
            return Gradients(cast_like(grad, plain.grad), loss, flags)

        chosen = 1 + jnp.array([*choices, -1])[method]
        return jax.lax.switch(chosen, [partial(alike, branch) for branch in branches])


def _with_worst(outcome: Outcome, lowest: jax.Array) -> jax.Array:
    """`[replica, 2]`. A lost run has the lowest goal so far; a lost guide, this batch's worst."""
    values = jnp.stack([outcome.goal, -outcome.guide], 1)
    lost = outcome.lost[:, None] | ~jnp.isfinite(values)
    worst = jnp.where(lost, jnp.inf, values).min(0).at[0].min(lowest)
    return jnp.where(lost, jnp.where(jnp.isfinite(worst), worst, 0), values)
