"""Evolution strategies: a gradient from values alone."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from bptt_fit import trees
from bptt_fit.estimators import rollout
from bptt_fit.estimators.base import Estimator, check_division
from bptt_fit.estimators.ensemble import Ensemble
from bptt_fit.estimators.keys import keys_of
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.replicas import over_replicas, pooled
from bptt_fit.estimators.stored import Stored
from bptt_fit.estimators.widths import Widths
from bptt_fit.parts import Composed
from bptt_fit.pipeline.constraints import Constraints
from bptt_fit.types import Dynamics, Flags, Params, PyTree, Results, State


def evolution(
    dynamics: Dynamics,
    loss: Any,
    *,
    steps: int,
    sigma: PyTree = "auto",
    windows: int = 1,
    burn_in: int = 0,
) -> "Evolution":
    """A simulation for a loss or a system that cannot be differentiated.

    Each replica runs twice under its own noise, at θ ± σε for a random ε, and takes the difference.
    The result is unbiased for the loss averaged over a Gaussian of width σ in the parameters
    (Salimans et al. 2017, arXiv:1703.03864). Its variance grows with their number. No run
    leaves the bounds of `fit_bptt`: a perturbation stops at them.

    Args:
        dynamics: the system.
        loss: `(params, state) -> number` for one replica, such as a count, or an `ensemble_loss`.
        steps: how long each run is.
        sigma: how far to perturb, in the parameters' units: one number, or a tree like the
            parameters. An entry of 0 is left alone. `"auto"` starts at a tenth of the range between
            the bounds, or of the parameter's size, and adapts. It keeps its widths in `aux`, and
            a run records them as `metrics/sigma`.
        windows: take the loss at the ends of this many equal parts of `steps`.
        burn_in: steps that come first, at the perturbed parameters too.

    Returns:
        A simulation like `truncated_bptt`'s. With `"auto"` each replica runs a third time, at θ,
        for the loss and the state. Otherwise the loss is (L₊ + L₋) / 2, and the state that at +.
    """
    return Evolution(
        dynamics=dynamics, loss=loss, steps=steps, sigma=sigma, windows=windows, burn_in=burn_in
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Evolution(Estimator, Composed):
    """The simulation that `evolution` returns."""

    steps: int
    sigma: PyTree
    constraints: Constraints = field(default_factory=Constraints)
    perturbs: bool = True
    tame: ClassVar[bool] = True
    differentiates: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_division(self.steps, self.windows)
        widths = jax.tree.leaves(self.sigma)
        if not (self._adapts or trees.is_traced(*widths)):
            flat = np.concatenate([np.zeros(0), *map(np.ravel, widths)])
            if flat.dtype.kind != "f" or not (flat.any() and np.all((flat >= 0) & (flat < np.inf))):
                raise ValueError(
                    'sigma must be "auto" or finite numbers, with none negative and not all zero; '
                    f"got {self.sigma!r}."
                )

    def parts(self) -> dict[str, Any]:
        """Its arguments."""
        return self._arguments(evolution)

    def within(self, constraints: Constraints) -> Self:
        """The same, with no run outside these bounds."""
        return self.replace(constraints=constraints)

    def unsmoothed(self) -> Self:
        """The same, with the loss taken at the parameters themselves."""
        return self if self._adapts else self.replace(perturbs=False)

    @property
    def _adapts(self) -> bool:
        return isinstance(self.sigma, str) and self.sigma == "auto"

    @property
    def _keeps_something(self) -> bool:
        return self._adapts or super()._keeps_something

    def _estimate_with(
        self, params: Params, md_state: State, stored: Stored
    ) -> tuple[Results, Stored]:
        target = Target.of(self.loss, params, md_state, smooth=False)
        bounds = self.constraints.bounds(params)
        widths = Widths.at(params, *bounds, stored.widths)
        sigma = widths.sigma if self._adapts else self._given_widths(params)
        shifts, slopes = jax.vmap(partial(_perturbation, sigma))(keys_of(params, md_state))

        def run(sign: jax.Array, shift: Params, state: State) -> tuple[State, jax.Array, Flags]:
            moved = jax.tree.map(lambda p, x: p + (sign * x).astype(p.dtype), params, shift)
            moved = jax.tree.map(
                lambda x, *ends: jnp.clip(x, *ends).astype(x.dtype), moved, *bounds
            )
            origin = self.burn(moved, state)
            observe = partial(target.observe, moved, origin=origin)
            length = self.steps // self.windows
            return rollout.visit(self.dynamics, observe, moved, origin, self.windows, length)

        runs = over_replicas(jax.vmap(run, (0, None, None)), (None, 0, 0), 1)
        signs = jnp.array([0, 1, -1] if self._adapts else [1, -1]) * self.perturbs
        states, *observed = runs(signs, shifts, md_state)
        (values, faults), slopes, shifts = pooled((observed, slopes, shifts))
        above, below = values[-2:]
        # Wide perturbations would shift a mean, and an ensemble's optimum with it.
        centre = values[0] if self._adapts else (above + below) / 2
        pull = Partial(_pull, slopes, above - below)
        faults = {sentence: flags.any(0) for sentence, flags in faults.items()}
        centre = jnp.where(jnp.isfinite(above - below), centre, jnp.nan)
        ensemble = Ensemble(params, centre, faults, pull, target)
        results, stored = self._results(ensemble, jax.tree.map(lambda x: x[0], states), stored)
        if not self._adapts:
            return results, stored
        seen = lambda x: x.reshape(len(x), -1) if self.time_resolved else x.mean(1)
        usable = ensemble.weights().all(1)
        widths = widths.adapted(shifts, seen(above), seen(below), usable)
        metrics = {**results.metrics, "sigma": sigma}
        return replace(results, metrics=metrics), replace(stored, widths=widths)

    def _given_widths(self, params: Params) -> Params:
        """`sigma` with the parameters' shapes."""
        spread = lambda s, p: jnp.broadcast_to(jnp.asarray(s, trees.widen(p).dtype), jnp.shape(p))
        try:
            return jax.tree.map(
                lambda s, p: jax.tree.map(partial(spread, s), p), self.sigma, params
            )
        except ValueError:
            raise ValueError(
                f"sigma must be one number or a tree like the parameters, {trees.shapes(params)}; "
                f"got {self.sigma!r}."
            ) from None


def _pull(slopes: Params, differences: jax.Array, cotangent: jax.Array, _: jax.Array) -> Params:
    change = (differences * cotangent).sum(-1)
    return jax.tree.map(lambda s: (trees.expand(change, s.ndim + 1) * s[:, None])[None], slopes)


def _perturbation(sigma: Params, key: jax.Array) -> tuple[Params, Params]:
    """σε, and the factor that turns L₊ − L₋ into a gradient.

    The usual factor is ε / 2σ for a standard normal ε, which makes a sample grow as |ε|²: noisy,
    and too skewed for error bars. So the length of ε is drawn as if it had two more dimensions,
    and the factor is weighted by n / |ε|². The mean is the same, and the length cancels.
    """
    widths, unravel = ravel_pytree(sigma)
    varied = widths > 0
    normals = jax.random.normal(key, (len(widths) + 2,), widths.dtype)
    direction = jnp.where(varied, normals[2:], 0)
    square = direction @ direction
    length = jnp.sqrt(square + normals[:2] @ normals[:2])
    direction /= jnp.sqrt(square)
    factor = jnp.where(varied, varied.sum() * direction / (2 * widths * length), 0)
    return unravel(widths * length * direction), unravel(factor)
