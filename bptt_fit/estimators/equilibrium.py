"""Backpropagation from states in equilibrium, with the term for how those move."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bptt_fit import trees
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators import boltzmann, rollout
from bptt_fit.estimators.backprop import Backpropagation, Replica
from bptt_fit.estimators.ensemble import Ensemble, weighted_mean
from bptt_fit.estimators.full import through_trajectory
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.stored import Stored
from bptt_fit.parts import Composed
from bptt_fit.types import Dynamics, Params, Results, State


def equilibrium_bptt(
    dynamics: Dynamics, loss: Any, *, windows: int, steps_per_window: int, burn_in: int = 0
) -> "EquilibriumBPTT":
    """A simulation for what a system in equilibrium does in time, such as its diffusion.

    Backpropagation treats a window's first state as a constant, but in equilibrium its distribution
    depends on the parameters too. With φ = ∂(H/kT)/∂θ at that state,

        d⟨O⟩/dθ = ⟨∂O/∂θ through the window⟩ − cov(O, φ).

    This is unbiased for a window of any length. As with any backpropagation, its noise grows
    exponentially once the window is long enough for chaos.

    For a single particle its samples are skewed, so use many windows, or its error bars are too
    small.

    Args:
        dynamics: a system with an `energy` and a `kT`, which is not driven in time.
        loss: `(params, state, origin) -> scalar` for one replica, or an `ensemble_loss` whose
            observable takes those three. `state` ends a window and `origin` begins it. If the loss
            is resolved in time, `origin` begins the first window, and the gradient runs back to it.
        windows: how many windows follow one another.
        steps_per_window: the steps in each, which is the lag between `origin` and `state`.
        burn_in: steps before the first window, to reach equilibrium.

    Returns:
        A simulation like `truncated_bptt`'s.
    """
    return EquilibriumBPTT(
        dynamics=dynamics,
        loss=loss,
        windows=windows,
        steps_per_window=steps_per_window,
        burn_in=burn_in,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class EquilibriumBPTT(Backpropagation, Composed):
    """The simulation that `equilibrium_bptt` returns."""

    steps_per_window: int
    equilibrium: ClassVar[bool] = True
    gives_origin: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps_per_window", self.steps_per_window, 1, MAX_STEPS)
        boltzmann.check_equilibrium(self.dynamics, name="equilibrium_bptt")

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return self._arguments(equilibrium_bptt)

    def _estimate_with(
        self, params: Params, md_state: State, stored: Stored
    ) -> tuple[Results, Stored]:
        boltzmann.check_equilibrium(self.dynamics, params, name="equilibrium_bptt")
        boltzmann.check_kinetic_energy(self.dynamics, params, md_state)
        return super()._estimate_with(params, md_state, stored)

    def _replica(
        self, target: Target, params: Params, cotangents: jax.Array, state: State
    ) -> Replica:
        # Each origin is followed by a trajectory of this many windows.
        span = self.windows if target.time_resolved else 1
        origins, steps = self.windows // span, span * self.steps_per_window

        def from_origin(origin: State, cotangents: jax.Array) -> tuple[State, Replica]:
            run = through_trajectory(
                self.dynamics, target, params, cotangents, origin, steps=steps, windows=span
            )
            phi = boltzmann.phase_space_score(self.dynamics, params, origin)
            phi = jax.tree.map(lambda x: jnp.broadcast_to(x, (span, *x.shape)), phi)
            return run.state, run._replace(state=None, score=phi)

        passes, _, size = cotangents.shape
        by_origin = jnp.moveaxis(cotangents.reshape(passes, origins, span, size), 1, 0)
        state, runs = jax.lax.scan(from_origin, state, by_origin)
        values, faults, phi = _in_a_row((runs.values, runs.faults, runs.score), 0)
        return Replica(state, values, _in_a_row(runs.samples, 2), rollout.lasting(faults), phi)

    def _completed(self, ensemble: Ensemble, score: Params) -> Ensemble:
        # A mean for each window, if they differ; else one for all, which has less noise.
        term = partial(_with_origins, 0 if self.time_resolved else (0, 1))
        pull = Partial(term, ensemble.pull, ensemble.values, score)
        finite = jnp.isfinite(trees.tree_norm(score, keep=2))
        return replace(ensemble, pull=pull, log_weights=jnp.where(finite, 0, jnp.nan), centred=True)


def _in_a_row(tree: Any, axis: int) -> Any:
    """Merge a leading axis of origins with `axis`, which holds each one's windows."""

    def merged(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, axis)
        return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])

    return jax.tree.map(merged, tree)


def _with_origins(
    axes: Any,
    through: Any,
    values: jax.Array,
    score: Params,
    cotangent: jax.Array,
    weights: jax.Array,
) -> Params:
    """The samples of `through`, less (O − Ō)(φ − φ̄)."""
    observed = (values * cotangent).sum(-1)
    excess = observed - weighted_mean(observed, weights, axes)

    def completed(samples: jax.Array, phi: jax.Array) -> jax.Array:
        return samples - trees.expand(excess, phi.ndim) * (phi - _mean_of_others(phi, weights))

    return jax.tree.map(completed, through(cotangent, weights), score)


def _mean_of_others(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`[replica, 1, ...]`: the mean over the other replicas, or over all if there is but one.

    About a mean that includes the replica itself, the covariance would fall short by up to one
    part in the number of replicas.
    """
    weights = trees.expand(weights.astype(x.dtype), x.ndim)
    mean = weighted_mean(x, weights, (0, 1))
    own = jnp.where(weights > 0, weights * (x - mean), 0).sum(1, keepdims=True)
    others = weights.sum() - weights.sum(1, keepdims=True)
    return mean - own / jnp.maximum(others, 1)  # alone, `own` is zero
