"""The estimators that a design can use, set up from its length alone.

Each starts from the runs that measure the goal, and so adds only a little to their cost.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.designing.problem import Problem
from bptt_fit.estimators import relative_entropy, reweighting, rollout, truncated_bptt
from bptt_fit.estimators.boltzmann import check_equilibrium
from bptt_fit.pipeline.clipping import adaptive_grad_clip
from bptt_fit.pipeline.screening import screen
from bptt_fit.types import Flags, Params, Results, State

_FRAMES, _FRAMES_IN_A_RUN, _LEAST_GAP = 16, 128, 10
_WINDOWS, _LONGEST_WINDOW, _HALVINGS = 4, 256, 5
_FLAT = 1.15  # a doubling of the window that raises the norm by less than this is on the plateau
_CHAOTIC = 1.5  # a rise beyond the plateau's by this factor is the onset of chaos


class Runs(NamedTuple):
    """The replicas at the `end` of their runs, and `earlier`, where backpropagation starts."""

    earlier: State
    end: State


class Gradients(NamedTuple):
    """Each replica's `grad` and `loss`, which are NaN if it has no sample; and why any was lost."""

    grad: Params
    loss: jax.Array
    reasons: Flags


def tail(steps: int) -> int:
    """The steps at the end of a run through which it is differentiated."""
    return min(steps, _WINDOWS * _LONGEST_WINDOW)


@dataclass(frozen=True, eq=False)
class Estimators:
    """Methods `(params, runs, of_guide) -> Gradients`, of the guide or of minus the goal."""

    problem: Problem
    reference: Any

    def reweighting(self, params: Params, runs: Runs, of_guide: jax.Array) -> Gradients:
        """From frames that follow the end, where the system is nearest to equilibrium."""
        goal, guide = self.problem.goal_of, self.problem.guide_of
        loss = lambda *both: jax.lax.cond(of_guide, guide, lambda *both: -goal(*both), *both)
        gap = max(self.problem.steps // _FRAMES_IN_A_RUN, _LEAST_GAP)
        simulation = reweighting(self.problem.dynamics, loss, windows=_FRAMES, steps_per_window=gap)
        return self._by_replica(params, simulation(params, runs.end, None)[0])

    def relative_entropy(self, params: Params, runs: Runs, _: jax.Array) -> Gradients:
        """Lower the reference's energy against that of what has formed, in equilibrium or not."""
        # A constant kT only scales this gradient, and a learned one must get none.
        held = replace(self.problem.dynamics, driven=False, kT=1.0)
        loss = relative_entropy(self.reference)
        simulation = reweighting(held, loss, windows=_WINDOWS, steps_per_window=_LEAST_GAP)
        slope = self._by_replica(params, simulation(params, runs.end, None)[0])
        return slope._replace(loss=0 * slope.loss)  # its value has no zero, so it limits no step

    def backpropagation(self, params: Params, runs: Runs, _: jax.Array) -> Gradients:
        """Through the run's last steps, in windows that stop short of chaos."""
        steps = self.problem.steps
        windows = _WINDOWS if steps > tail(steps) else 1
        simulation = truncated_bptt(
            self.problem.dynamics,
            self._smooth_loss,
            windows=windows,
            steps_per_window=tail(steps) // windows,
        )
        results, _ = simulation.replace(halvings=_HALVINGS)(params, runs.earlier, None)
        return self._by_replica(params, replace(results, grad=_before_chaos(results)), clipped=True)

    def why_not_reweighting(self, params: Params) -> str:
        """Empty if it applies."""
        try:
            check_equilibrium(self.problem.dynamics, params)
        except ValueError:
            if isinstance(self.problem.dynamics.driven, str):
                return self.problem.dynamics.driven
            if self.problem.dynamics.energy is None:
                return "the Dynamics has no energy. If it has an equilibrium, add energy= and kT="
            return "the system has no thermostat, or changes with time"
        return ""

    def why_not_backpropagation(self, params: Params, state: State) -> str:
        """Empty if it applies. `state` is one replica."""

        def slope(cotangent: jax.Array, params: Params, state: State) -> Params:
            step = lambda params: rollout.advance(self.problem.dynamics, params, state, 1)
            return jax.vjp(lambda p: self._smooth_loss(p, step(p)), params)[1](cotangent)

        try:
            has_slope = any(trees.reads_first(slope, jnp.ones(()), params, state))
        except (ValueError, TypeError, NotImplementedError) as error:
            return f"JAX cannot differentiate it ({str(error).splitlines()[0]})"
        which = "the guide" if self.problem.guide else "there is no guide, and the goal"
        return "" if has_slope else f"{which} has no derivative"

    def _smooth_loss(self, params: Params, state: State) -> Any:
        problem = self.problem
        return problem.guide_of(params, state) if problem.guide else -problem.goal_of(params, state)

    def _by_replica(self, params: Params, results: Results, clipped: bool = False) -> Gradients:
        frozen = self.problem.constraints.frozen(params)
        grad, loss, kept, reasons = screen(replace(results, cautions={}), params, frozen)
        grad = adaptive_grad_clip(grad, params, "auto" if clipped else None)
        mean = lambda x: x.sum(1) / trees.expand(kept.sum(1), x.ndim - 1)
        return Gradients(jax.tree.map(mean, grad), mean(loss).astype(float), reasons)


def _before_chaos(results: Results) -> Params:
    """The samples of the window at the start of the plateau, as `diagnostics/scan.py` finds it.

    Without any chaos they are those of the longest window, which has the least bias.
    """
    if results.shorter is None or trees.batch_size(results.shorter) < 2:
        return results.grad
    ladder = jax.tree.map(lambda s, g: jnp.concatenate([s, g[None]]), results.shorter, results.grad)
    sizes = trees.tree_norm(jax.tree.map(lambda g: g[1:] - g[0], ladder), keep=3)
    ratios = jnp.where(jnp.isfinite(sizes[1:]), sizes[1:] / sizes[:-1], jnp.inf)
    growth = jnp.nan_to_num(jnp.nanmedian(ratios.reshape(len(ratios), -1), 1), nan=jnp.inf)
    rung = jnp.argmax(growth <= jnp.maximum(growth.min(), _FLAT))
    chaotic = jnp.any((jnp.arange(len(growth)) > rung) & (growth > _CHAOTIC * growth[rung]))
    return jax.tree.map(lambda g: g[jnp.where(chaotic, rung + 2, len(g) - 1)], ladder)
