"""What the estimators that backpropagate share: how many reverse passes a loss needs."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bptt_fit.estimators.base import Estimator
from bptt_fit.estimators.ensemble import Ensemble
from bptt_fit.estimators.losses import Target
from bptt_fit.estimators.replicas import over_replicas, pooled
from bptt_fit.estimators.stored import Stored
from bptt_fit.types import Flags, Params, Results, State

# With no Jacobian at hand, each of the jackknife's groups costs a reverse pass.
_COSTLY_GROUPS = 8


class Replica(NamedTuple):
    """What one replica's run gives.

    Attributes:
        values: the observations, `[time, k]`.
        samples: leaves `[pass, length, window, *shape]`, with the meaning of `Ensemble.pull`.
        faults: flags `[window]`.
        score: leaves `[window, *shape]`, for an estimator that adds a term of its own.
    """

    state: State
    values: jax.Array
    samples: Params
    faults: Flags
    score: Params = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Backpropagation(Estimator):
    """An estimator with reverse passes. A subclass gives `_replica`."""

    def _replica(
        self, target: Target, params: Params, cotangents: jax.Array, state: State
    ) -> Replica:
        """Run one replica, with a reverse pass for each of `cotangents` `[pass, time, k]`."""
        raise NotImplementedError

    def _completed(self, ensemble: Ensemble, score: Params) -> Ensemble:
        """`ensemble`, with whatever the reverse passes leave out."""
        return ensemble

    def _times(self, target: Target) -> int:
        """How many observations a replica gives."""
        return self.windows

    def _estimate_with(
        self, params: Params, md_state: State, stored: Stored
    ) -> tuple[Results, Stored]:
        start = over_replicas(self.burn, (None, 0))(params, md_state)
        target = Target.of(self.loss, params, start, smooth=True, origin=self.gives_origin)
        size = sum(target.sizes)
        # The mean is not known until every window has run. A few observables each get a reverse
        # pass at once. For more, it is cheaper to find the mean first, and then run again.
        at_once = size <= _COSTLY_GROUPS + 1 and not target.time_resolved
        basis = jnp.eye(size if at_once else 0, size)[:, None].repeat(self._times(target), 1)
        run = self._replicas(target, params, basis, start)
        observed = partial(Ensemble, params, run.values, run.faults, target=target)
        if at_once:
            ensemble = observed(Partial(_contract, run.samples))
        else:
            rerun = Partial(partial(self._rerun, target), params, start)
            ensemble = observed(rerun, groups=_COSTLY_GROUPS)
        return self._results(self._completed(ensemble, run.score), run.state, stored)

    def _replicas(
        self, target: Target, params: Params, cotangents: jax.Array, md_state: State
    ) -> Replica:
        """Each field has an axis of replicas: the third of `samples`, and else the first."""
        replica = lambda *arguments: tuple(self._replica(target, *arguments))
        replicas = over_replicas(replica, (None, None, 0), (0, 0, 2, 0, 0))
        state, *observed = replicas(params, cotangents, md_state)
        return Replica(state, *pooled(observed))

    def _rerun(
        self, target: Target, params: Params, start: State, cotangent: jax.Array, _: jax.Array
    ) -> Params:
        """The samples for one cotangent. Under `vmap`, all of them share a forward pass."""

        @jax.custom_batching.custom_vmap
        def samples(params: Params, start: State, cotangent: jax.Array) -> Params:
            found = self._replicas(target, params, cotangent[None], start).samples
            return jax.tree.map(lambda g: g[0], found)

        @samples.def_vmap
        def at_once(size: int, batched: Any, params: Params, start: State, cotangents: Any) -> Any:
            if any(jax.tree.leaves(batched[:2])):  # the user maps over whole fits
                axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
                found = jax.vmap(samples.fun, axes)(params, start, cotangents)
            else:
                found = self._replicas(target, params, cotangents, start).samples
            return found, jax.tree.map(lambda _: True, found)

        return samples(params, start, cotangent)


def _contract(jacobian: Params, cotangent: jax.Array, _: jax.Array) -> Params:
    # Not a matrix product, which an accelerator may round to half precision.
    along = lambda g: (cotangent[0].astype(g.dtype) * jnp.moveaxis(g, 0, -1)).sum(-1)
    return jax.tree.map(along, jacobian)
