"""What the step reports."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit import trees
from bptt_fit.pipeline import quality
from bptt_fit.pipeline.averaging import Averaging, Estimate, Mean
from bptt_fit.pipeline.constraints import Constraints, only
from bptt_fit.pipeline.packing import unpack
from bptt_fit.types import Flags, Params, PyTree, Results


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Info:
    """The step's report. A field is a scalar unless a shape is given.

    The replicas are the independent units of the error, since one replica's windows are correlated.
    Where they share a mean, as under an `ensemble_loss`, the error comes from a jackknife that
    recomputes the mean and the clipping with each replica, or each of 64 or 8 groups, left out.

    Attributes:
        loss: the weighted mean over the kept samples; NaN if there are none, or there is no loss.
        grad: the mean gradient that the update rule got, like the parameters.
        grad_error: its standard error over replicas; NaN with fewer than two.
        units: how many independent replicas, or groups of them, that error comes from. An interval
            takes Student's t with one degree of freedom fewer.
        grad_norm: the gradient's L2 norm over all leaves.
        free_grad: the gradient, less what bounds and hooks would undo. It is 0 at an optimum.
        snr: the norm of `free_grad` over that of its error; about 1 for pure noise.
        unclipped_snr: the same, had nothing been clipped.
        clip_cosine: of the angle by which clipping turned `free_grad`.
        growth: the median ratio of a sample's norm to that from half of the window; NaN if the
            estimator has no such gradients.
        sample_norm: each sample's norm over all leaves, before clipping: `[replica, window]`.
        dropped: how many samples were not finite, or had a fault.
        dropped_share: their share of all samples.
        clipped: whether clipping changed a free parameter's entry: `[replica, window]`.
        clipped_share: the share of kept samples in which it did.
        rejected: whether the parameters and the optimizer's state were left as they were.
        reasons: why samples were dropped, the step was rejected or the update rule stalled.
    """

    loss: jax.Array
    grad: Params
    grad_error: Params
    units: jax.Array
    grad_norm: jax.Array
    free_grad: Params
    snr: jax.Array
    unclipped_snr: jax.Array
    clip_cosine: jax.Array
    growth: jax.Array
    sample_norm: jax.Array
    dropped: jax.Array
    dropped_share: jax.Array
    clipped: jax.Array
    clipped_share: jax.Array
    rejected: jax.Array
    reasons: Flags


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepResults:
    """The attributes of the simulation's own results, and the step's report as `info`."""

    info: Info
    _packed: PyTree

    def __getattr__(self, name: str) -> Any:
        """Read from the simulation's results."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(unpack(self._packed), name)


def report(
    results: Results,
    averaging: Averaging,
    estimate: Estimate,
    constraints: Constraints,
    rejections: Flags,
    complaints: Flags,
) -> Info:
    """Measure one step's gradient."""
    screened, _, samples, _, grad, loss = estimate
    kept, extra = screened.kept, screened.kept.ndim
    shrunk = jnp.zeros_like(kept)
    for raw, used in zip(*map(jax.tree.leaves, (screened.grad, samples)), strict=True):
        shrunk |= ((used != raw) & (used != 0)).any(range(extra, raw.ndim))

    mean, unclipped, units = averaging.with_errors(results, estimate)
    # What bounds and hooks would undo need not vanish at the optimum.
    movable = constraints.free(averaging.params, grad)
    free, free_unclipped = (
        Mean(constraints.allowed(averaging.params, movable, x.grad), only(movable, x.error))
        for x in (mean, unclipped)
    )
    growth = jnp.array(jnp.nan)
    if results.shorter is not None:
        # By replica, since the windows of a full trajectory are shares of one gradient.
        whole = jax.tree.map(lambda g: g.mean(1), results.grad)
        half = jax.tree.map(lambda g: g[-1].mean(1), results.shorter)
        growth = quality.growth(averaging.unfrozen(whole), averaging.unfrozen(half), kept.all(1))
    return Info(
        loss=jnp.array(jnp.nan) if loss is None else loss,
        grad=grad,
        grad_error=mean.error,
        units=units,
        grad_norm=trees.tree_norm(grad),
        free_grad=free.grad,
        snr=quality.signal_to_noise(free),
        unclipped_snr=quality.signal_to_noise(free_unclipped),
        clip_cosine=quality.cosine(free.grad, free_unclipped.grad),
        growth=growth,
        sample_norm=trees.tree_norm(results.grad, keep=extra),
        dropped=(~kept).sum(),
        dropped_share=(~kept).mean(),
        clipped=shrunk,
        clipped_share=shrunk.sum() / jnp.maximum(kept.sum(), 1),
        rejected=jnp.any(jnp.stack(list(rejections.values()))),
        reasons={**screened.reasons, **rejections, **complaints},
    )
