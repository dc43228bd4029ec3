"""The stages from a simulation's samples to their mean: screen, clip, weight and average."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.pipeline.clipping import Clipping, adaptive_grad_clip
from bptt_fit.pipeline.samples import canonicalize_grad_results, standard_error, weigh
from bptt_fit.pipeline.screening import Screened, screen
from bptt_fit.pipeline.time_weights import TIME_WEIGHT_FN, Schedule, time_weights
from bptt_fit.types import Jackknife, Params, PyTree, Results


class Estimate(NamedTuple):
    """The mean gradient, and what it was made of."""

    screened: Screened
    clipped: Params
    samples: Params  # clipped, and zero where frozen
    weights: jax.Array
    grad: Params
    loss: jax.Array | None


class Mean(NamedTuple):
    """A mean gradient and its standard error."""

    grad: Params
    error: Params


@dataclass(frozen=True)
class Averaging:
    """The stages' settings, at one value of the parameters."""

    params: Params
    frozen: Params
    clipping: Clipping
    eps: float
    schedule: Schedule
    time_axis: int

    @property
    def is_plain(self) -> bool:
        """Whether the result is the samples' ordinary mean."""
        return self.clipping is None and self._is_unweighted

    def estimate(self, results: Results) -> Estimate:
        """Take a simulation's results through the stages."""
        screened = screen(results, self.params, self.frozen)
        clipped = self._clip(screened.grad)
        samples = self.unfrozen(clipped)
        weights = screened.kept.astype(jnp.result_type(*jax.tree.leaves(samples)))
        # Under the defaults nothing depends on time, so a gradient need not have that axis.
        if not (self._is_unweighted and self.time_axis == 1):
            by_time = time_weights(self.schedule, weights.shape, self.time_axis, results.grad)
            weights *= by_time.astype(weights.dtype)
        weights = _normalized(weights)
        loss = screened.loss
        if loss is not None:
            loss = jnp.where(weights.any(), (weights * loss).mean(), jnp.nan)
        return Estimate(screened, clipped, samples, weights, self._mean(samples, weights), loss)

    def with_errors(self, results: Results, estimate: Estimate) -> tuple[Mean, Mean, jax.Array]:
        """The mean after clipping and before it, and how many independent units gave the errors."""
        weights, raw = estimate.weights, self.unfrozen(estimate.screened.grad)
        means = estimate.grad, self._mean(raw, weights)
        extra = weights.ndim
        axis = next((a for a in range(extra) if self.time_axis not in (a, a - extra)), None)
        if results.jackknife is not None and axis == 0:
            errors, units = self._jackknife(results.jackknife, estimate)
        else:
            errors, units = standard_error((estimate.samples, raw), means, weights, axis)
        return Mean(means[0], errors[0]), Mean(means[1], errors[1]), units

    def unfrozen(self, grad: Params) -> Params:
        """`grad`, with zeros for the frozen entries."""
        return jax.tree.map(lambda g, held: jnp.where(held, 0, g), grad, self.frozen)

    def _jackknife(self, jackknife: Jackknife, estimate: Estimate) -> tuple[PyTree, jax.Array]:
        """Errors from the means that remain when each replica, or group of them, is left out.

        What the replicas share is recomputed each time. Without that, the noise in an ensemble's
        mean would read as signal, since it pulls every sample the same way.
        """
        weights, kept = estimate.weights, estimate.screened.kept
        groups = min(len(weights), jackknife.groups)
        members = jnp.arange(groups)[:, None] == jnp.arange(len(weights)) % groups

        def without(member: jax.Array) -> tuple[Params, Params]:
            used = kept & trees.expand(~member, kept.ndim)
            usable = lambda g: jnp.where(trees.expand(used, g.ndim) & jnp.isfinite(g), g, 0)
            raw = jax.tree.map(usable, jackknife.samples(~member))
            rest = _normalized(weights * used)
            clipped, unclipped = (
                self._mean(self.unfrozen(g), rest) for g in (self._clip(raw), raw)
            )
            return clipped, unclipped

        means = jax.lax.map(without, members, batch_size=groups if jackknife.at_once else None)
        present = (members & weights.reshape(len(weights), -1).any(1)).any(1).astype(weights.dtype)
        centre = jax.tree.map(lambda x: x.mean(0), weigh(means, _normalized(present)))
        spread, units = standard_error(means, centre, present, 0)
        return jax.tree.map(lambda error: (units - 1) * error, spread), units

    def _clip(self, grad: Params) -> Params:
        return adaptive_grad_clip(grad, self.params, self.clipping, self.eps)

    def _mean(self, samples: Params, weights: jax.Array) -> Params:
        return canonicalize_grad_results(weigh(samples, weights), self.params)

    @property
    def _is_unweighted(self) -> bool:
        return self.schedule is TIME_WEIGHT_FN["constant"]


def _normalized(weights: jax.Array) -> jax.Array:
    return weights / jnp.where(weights.any(), weights.mean(), 1)
