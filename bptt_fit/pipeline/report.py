"""What the step reports."""

from dataclasses import dataclass
from typing import Any

import jax

from bptt_fit.pipeline.packing import unpack
from bptt_fit.types import Flags, Params, PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Info:
    """The step's report. A field is a scalar unless a shape is given.

    Attributes:
        loss: the weighted mean over the kept samples; NaN if there are none, or there is no loss.
        grad: the mean gradient that the update rule got, like the parameters.
        grad_error: its standard error over replicas; NaN with fewer than two.
        grad_norm: its L2 norm over all leaves.
        sample_norm: each sample's norm over all leaves, before clipping: `[replica, window]`.
        dropped: how many samples were not finite, or had a fault.
        dropped_share: their share of all samples.
        clipped_share: the share of kept samples in which clipping changed a free parameter's entry.
        rejected: whether the parameters and the optimizer's state were left as they were.
        reasons: why samples were dropped or the step rejected.
    """

    loss: jax.Array
    grad: Params
    grad_error: Params
    grad_norm: jax.Array
    sample_norm: jax.Array
    dropped: jax.Array
    dropped_share: jax.Array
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
