"""Map a function over the replicas, with each device running its own."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
from jax.sharding import PartitionSpec

from bptt_fit.types import PyTree

AXIS = "replicas"
"""The mesh axis that the replicas are split over."""

_MOST_POOLED = 2**20  # numbers


@runtime_checkable
class HoldsReplicas(Protocol):
    """A part of a fit's state that has a field with the replicas on its leading axis."""

    @property
    def replica_field(self) -> str:
        """That field's name. It is split over the devices, and the others are copied to each."""


def over_replicas(
    function: Callable[..., Any],
    in_axes: int | tuple[int | None, ...] = 0,
    out_axes: int | tuple[int, ...] = 0,
) -> Callable[..., Any]:
    """`jax.vmap`, split over the current mesh if that has an Auto axis named "replicas".

    `train` sets such a mesh. Under a plain `jax.vmap` the compiler decides what to split, and it
    gives every device all the replicas at a call that it cannot see into, such as the fused kernel.

    The compiler cannot split the fused kernel, so under a plain `vmap` every device would run every
    replica.
    """
    batched = jax.vmap(function, in_axes, out_axes)

    def mapped(*args: Any) -> Any:
        if not _is_split():
            return batched(*args)
        # The check would have every loop in a user's dynamics declare which of its values vary.
        return jax.shard_map(
            batched,
            in_specs=_specs(in_axes),
            out_specs=_specs(out_axes),
            axis_names={AXIS},
            check_vma=False,
        )(*args)

    return mapped


def pooled(observations: PyTree) -> PyTree:
    """What the replicas observed, whole on every device unless it is large.

    Each mean over split replicas is a collective, and a jackknife takes hundreds of them.
    """
    if not _is_split() or sum(x.size for x in jax.tree.leaves(observations)) > _MOST_POOLED:
        return observations
    return jax.lax.with_sharding_constraint(observations, PartitionSpec())


def _is_split() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().auto_axes


def _specs(axes: int | tuple[int | None, ...] | None) -> Any:
    if isinstance(axes, tuple):
        return tuple(map(_specs, axes))
    return PartitionSpec() if axes is None else PartitionSpec(*[None] * axes, AXIS)
