"""Equilibrium gradients from covariances, with no reverse pass through the dynamics."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bptt_fit import trees
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators import boltzmann, rollout
from bptt_fit.estimators.base import Estimator
from bptt_fit.estimators.ensemble import Ensemble
from bptt_fit.estimators.entropy import RelativeEntropy
from bptt_fit.estimators.frames import MAX_USES, Configurations, effective_share
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.replicas import over_replicas, pooled
from bptt_fit.estimators.stored import Stored
from bptt_fit.parts import Composed
from bptt_fit.types import Dynamics, Flags, Params, Results, State

_Sampled: TypeAlias = tuple[State, Configurations, Flags]


def reweighting(
    dynamics: Dynamics,
    loss: Any,
    *,
    windows: int,
    steps_per_window: int,
    burn_in: int = 0,
    reuse: float | None = None,
) -> "Reweighting":
    """A simulation that gives the gradient of an equilibrium average.

    The frame at each window's end gives ∂O/∂θ − (O − Ō)(φ − φ̄), with φ = ∂(U/kT)/∂θ. Chaos does not
    matter and O need not be smooth in the state, but the frames must be in equilibrium.

    `md.langevin` and `md.brownian` give the energy with each pair's shifted to zero at the cutoff,
    since that is what the forces sample. An oriented energy must therefore vanish there. φ has no
    kinetic part, so if `kT` is learned, the loss must not read the momenta: give `md.pressure` its
    `kT`. As for any covariance, the mean of n independent frames falls short by 1/n.

    Args:
        dynamics: a system with an `energy` and a `kT`, which is not driven in time.
        loss: `(params, state) -> number` for one replica, an `ensemble_loss`, or a
            `relative_entropy`.
        windows: how many frames each replica gives.
        steps_per_window: the steps from one frame to the next.
        burn_in: steps before the first window, to reach equilibrium.
        reuse: keep the frames in `aux`, and weight them to each new set of parameters until their
            effective number falls below this share, such as 0.9, or they have served 20 updates
            (Thaler and Zavadlav 2021, Nat. Commun. 12, 6884). By default each update has its own.

    Returns:
        A simulation like `truncated_bptt`'s.
    """
    return Reweighting(
        dynamics=dynamics,
        loss=loss,
        windows=windows,
        steps_per_window=steps_per_window,
        burn_in=burn_in,
        reuse=reuse,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Reweighting(Estimator, Composed):
    """The simulation that `reweighting` returns."""

    steps_per_window: int
    reuse: float | None
    equilibrium: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps_per_window", self.steps_per_window, 1, MAX_STEPS)
        share: Any = self.reuse
        if share is not None and not (isinstance(share, Real) and 0 < float(share) < 1):
            raise ValueError(
                "reuse must be the least effective share of the frames, between 0 and 1, such as "
                f"0.9, or None; got {share!r}."
            )
        boltzmann.check_equilibrium(self.dynamics)

    @property
    def loss_is_known(self) -> bool:
        """A relative entropy's value needs a free energy."""
        return not isinstance(self.loss, RelativeEntropy)

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return self._arguments(reweighting)

    @property
    def _keeps_something(self) -> bool:
        return self.reuse is not None or super()._keeps_something

    def _check_loss(self) -> None:
        if self.time_resolved:
            raise ValueError(
                "reweighting sees equilibrium frames and not how one leads to the next, so it "
                "cannot fit a time-resolved target. Use equilibrium_bptt or evolution."
            )
        if not isinstance(self.loss, RelativeEntropy):
            super()._check_loss()

    def _estimate_with(
        self, params: Params, md_state: State, stored: Stored
    ) -> tuple[Results, Stored]:
        boltzmann.check_equilibrium(self.dynamics, params)
        if stored.frames is None:
            state, frames, faults = self._sample(params, md_state)
        else:
            state, frames, faults = self._reuse(params, md_state, stored.frames)
        score = partial(boltzmann.score, self.dynamics, params)
        energy, phi = boltzmann.over_frames(score, frames.states)
        log_weights = jnp.zeros_like(energy) if stored.frames is None else frames.energy - energy
        finite = jnp.isfinite(energy) & jnp.isfinite(trees.tree_norm(phi, keep=2))
        observed = partial(
            Ensemble,
            params,
            faults=faults,
            log_weights=jnp.where(finite, log_weights, jnp.nan),
            centred=True,
        )
        if isinstance(self.loss, RelativeEntropy):
            like = jax.tree.map(lambda x: x[0, 0], frames.states)
            level, slope = self.loss.reference(self.dynamics, params, like)
            pull = Partial(_weighted, jax.tree.map(jnp.subtract, slope, phi))
            ensemble = observed((level - energy)[..., None], pull=pull, target=Target.plain())
        else:
            target = Target.of(self.loss, params, md_state, smooth=False)
            values = boltzmann.over_frames(partial(target.observe, params), frames.states)
            pull = Partial(_covariance, values, phi, *_direct(target, params, frames.states))
            ensemble = observed(values, pull=pull, target=target)

        results, stored = self._results(ensemble, state, stored)
        fisher = Partial(boltzmann.fisher, phi, ensemble.weights())
        results = replace(results, curvature={**results.curvature, "fisher": fisher})
        if self.reuse is None:
            return results, stored
        fresh = frames.uses_left == MAX_USES
        metrics = {"effective_share": effective_share(log_weights), "sampled": fresh}
        spoilt = jnp.stack(list(faults.values())).any()
        frames = replace(frames, uses_left=jnp.where(spoilt, 0, frames.uses_left - 1))
        return replace(results, metrics={**results.metrics, **metrics}), replace(
            stored, frames=frames
        )

    def _sample(self, params: Params, md_state: State) -> _Sampled:
        def replica(state: State) -> Any:
            start, counts = self.burn(params, state), (self.windows, self.steps_per_window)
            return rollout.visit(self.dynamics, lambda frame: frame, params, start, *counts)

        state, states, faults = over_replicas(replica)(md_state)
        energy = self._energy(params, states)
        return state, Configurations(states, energy, jnp.int32(MAX_USES)), pooled(faults)

    def _reuse(self, params: Params, md_state: State, stored: Configurations) -> _Sampled:
        if stored.energy.shape != (wanted := (len(jax.tree.leaves(md_state)[0]), self.windows)):
            raise ValueError(
                f"aux holds frames for {stored.energy.shape} replicas and windows, but this call "
                f"has {wanted}. Pass aux=None to start afresh."
            )

        def serves() -> jax.Array:
            share = effective_share(stored.energy - self._energy(params, stored.states))
            return share >= (self.reuse or 1)

        # The placeholders of a first call are no valid states, so their energy is not taken.
        good = jax.lax.cond(stored.uses_left > 0, serves, lambda: jnp.array(False))
        sample = jax.jit(partial(self._sample, params, md_state))  # so that it is traced once
        no_faults = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample)[2])
        sampled: _Sampled = jax.lax.cond(good, lambda: (md_state, stored, no_faults), sample)
        return sampled

    def _energy(self, params: Params, states: State) -> jax.Array:
        energy = partial(boltzmann.reduced_energy, self.dynamics, params)
        return jnp.asarray(boltzmann.over_frames(energy, states))


def _direct(target: Target, params: Params, frames: State) -> tuple[jax.Array, Params]:
    """Which observations read the parameters, and their Jacobian `[replica, window, k, *shape]`."""
    one = jax.tree.map(lambda x: x[0, 0], frames)
    reads = trees.reads_first(target.pieces, params, one)
    (indices,) = np.repeat(reads, target.sizes).nonzero()
    if not len(indices):
        return jnp.asarray(indices), None

    def those(params: Params, state: State) -> jax.Array:
        pieces = zip(target.pieces(params, state), reads, strict=True)
        return jnp.concatenate([piece for piece, read in pieces if read])

    def jacobian(state: State) -> Params:
        value, pull = jax.vjp(partial(those, state=state), params)
        return jax.lax.map(pull, jnp.eye(len(indices), dtype=value.dtype))[0]

    return jnp.asarray(indices), boltzmann.over_frames(jacobian, frames)


def _covariance(
    values: jax.Array,
    phi: Params,
    indices: jax.Array,
    jacobian: Params,
    cotangent: jax.Array,
    weights: jax.Array,
) -> Params:
    slope = cotangent[0]
    excess = (boltzmann.centred(values, weights) * slope).sum(-1)
    terms = jax.tree.map(
        lambda x: -trees.expand(excess, x.ndim) * boltzmann.centred(x, weights), phi
    )
    if jacobian is not None:
        add = lambda term, j: term + (slope[indices] * jnp.moveaxis(j, 2, -1)).sum(-1)
        terms = jax.tree.map(add, terms, jacobian)
    return _weighted(terms, cotangent, weights)


def _weighted(terms: Params, _: jax.Array, weights: jax.Array) -> Params:
    return jax.tree.map(lambda term: (trees.expand(weights, term.ndim) * term)[None], terms)
