"""From what an estimator observed to its results: the mean, the chain rule and the jackknife.

An estimator only says how its observations answer a change in the parameters. What follows from
there is the same for all, and is done here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from bptt_fit import trees
from bptt_fit.estimators.losses import Target, Tolerances
from bptt_fit.types import Flags, Jackknife, Params, PyTree, Results, State

CHEAP_GROUPS = 64
"""The jackknife's groups, where recomputing the samples needs no simulation."""

_MOST_PENALISED = 2048  # parameters, whose dense Hessian is quick to factorise


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ensemble:
    """One iteration's observations. It is a pytree, so that its methods can leave `jax.jit`.

    Attributes:
        values: `[replica, time, k]`. There is a time for each window, or one for them all.
        faults: flags `[replica, window]`.
        pull: `(c [time, k], weights [replica, time]) -> samples` whose mean is the gradient of the
            mean of c · values. Their leaves are `[length, replica, window, *shape]`, where the
            last length is the estimate and any others are `Results.shorter`.
        log_weights: `[replica, time]`, for observations that were made at other parameters.
        groups: as in `Jackknife`.
        centred: whether `pull` applies the weights and subtracts a mean, which ties the replicas.
        tolerances: for a loss that measures its noise, from `compared`.
    """

    params: Params
    values: jax.Array
    faults: Flags
    pull: Callable[[jax.Array, jax.Array], Params]
    target: Target = field(metadata={"static": True})
    log_weights: jax.Array | float = 0.0
    groups: int = field(default=CHEAP_GROUPS, metadata={"static": True})
    centred: bool = field(default=False, metadata={"static": True})
    tolerances: Tolerances = None

    def compared(self, tolerances: Tolerances) -> tuple["Ensemble", dict[str, PyTree]]:
        """With the loss's tolerances, from those so far; and the loss's own metrics."""
        if self.target.is_plain:
            return self, {}
        weights = self.weights()
        mean, error = map(self.target.as_observed, (self._mean(weights), self._error(weights)))
        tolerances, metrics = self.target.source.compared(mean, error, tolerances)
        return replace(self, tolerances=tolerances), metrics

    def results(self, state: State) -> Results:
        """The estimate, with the replicas' final `state`."""
        weights, samples = self.weights(), self._samples()
        grad = jax.tree.map(lambda g: g[-1], samples)
        first = jax.tree.leaves(samples)[0]
        if self.target.is_plain:
            loss = self.values[..., 0] * (weights if self.centred else 1)
        else:
            value = self._value(self.params, self._mean(weights))
            loss = jnp.where(jnp.isfinite(self.values).all(-1), value, jnp.nan)
        shared = self.centred or not self.target.is_plain
        jackknife = Jackknife(Partial(Ensemble._grad, self), self.groups, self._is_costly)
        return Results(
            grad,
            jnp.broadcast_to(loss, first.shape[1:3]),
            state,
            self.faults,
            shorter=jax.tree.map(lambda g: g[:-1], samples) if len(first) > 1 else None,
            jackknife=jackknife if shared else None,
            curvature={}
            if self.target.is_plain
            else {"gauss_newton": Partial(Ensemble._gauss_newton, self)},
        )

    def weights(self, keep: jax.Array | None = None) -> jax.Array:
        """`[replica, time]`: 0 for what is spoilt or not to `keep`; the rest average 1."""
        faulty = jnp.any(jnp.stack(list(self.faults.values())), 0)[:, : self.values.shape[1]]
        usable = ~faulty & jnp.isfinite(self.values).all(-1) & jnp.isfinite(self.log_weights)
        if keep is not None:
            usable &= keep[:, None]
        logs = jnp.where(usable, self.log_weights, -jnp.inf).astype(self.values.dtype)
        return jnp.where(usable, usable.sum() * jax.nn.softmax(logs, axis=(0, 1)), 0)

    @property
    def _is_costly(self) -> bool:
        """Whether `pull` runs a simulation, which calls under `vmap` then share."""
        return self.groups < CHEAP_GROUPS

    def _mean(self, weights: jax.Array) -> jax.Array:
        return weighted_mean(self.values, weights, 0 if self.target.time_resolved else (0, 1))

    def _error(self, weights: jax.Array) -> jax.Array:
        """The standard error of the mean over replicas and times.

        A few replicas may agree by chance, so it is at least that of independent frames.
        """
        excess = self.values - weighted_mean(self.values, weights, (0, 1))
        shares = jnp.where(weights[..., None] > 0, weights[..., None] * excess, 0) / weights.sum()

        def spread(terms: jax.Array, count: jax.Array) -> jax.Array:
            return trees.norm(terms.T, keep=1) * jnp.sqrt(count / jnp.maximum(count - 1, 1))

        by_frame = spread(shares.reshape(-1, shares.shape[-1]), (weights > 0).sum())
        return jnp.maximum(spread(shares.sum(1), weights.any(1).sum()), by_frame)

    def _value(self, params: Params, mean: jax.Array) -> jax.Array:
        return self.target.value(params, mean, self.tolerances)

    def _grad(self, keep: jax.Array) -> Params:
        return jax.tree.map(lambda g: g[-1], self._samples(keep))

    def _samples(self, keep: jax.Array | None = None) -> Params:
        weights = self.weights(keep)
        direct, slope = jax.grad(self._value, (0, 1))(self.params, self._mean(weights))
        return jax.tree.map(jnp.add, self._pull(slope, weights), direct)

    def _pull(self, slope: jax.Array, weights: jax.Array) -> Params:
        """Samples whose mean is the gradient of `slope` · mean."""
        shape = self.values.shape[1:]
        scale = shape[0] if self.target.time_resolved else 1
        return self.pull(jnp.broadcast_to(scale * slope, shape), weights)

    def _gauss_newton(self) -> Params:
        """The rows of √H J, for the loss's Hessian H in the mean, and the mean's Jacobian J.

        A loss with a penalty on the parameters adds the rows of that penalty's own Hessian.
        """
        weights = self.weights()
        mean = self._mean(weights)
        hessian = jax.hessian(self._value, 1)(self.params, mean).reshape(mean.size, -1)

        def row(root: jax.Array) -> Params:
            samples = jax.tree.map(lambda g: g[-1], self._pull(root.reshape(mean.shape), weights))
            # Entry by entry, since a frozen one may be NaN in every sample.
            kept = lambda g: trees.expand(weights > 0, g.ndim) & jnp.isfinite(g)
            return jax.tree.map(lambda g: weighted_mean(g, kept(g), (0, 1)), samples)

        rows = jax.lax.map(
            row, _roots(hessian), batch_size=self.groups if self._is_costly else None
        )
        flat, unravel = ravel_pytree(jax.tree.map(trees.widen, self.params))
        if len(flat) > _MOST_PENALISED or not any(
            trees.reads_first(self._value, self.params, mean)
        ):
            return rows
        penalty = jax.hessian(lambda x: self._value(unravel(x), mean))(flat)
        more = jax.vmap(unravel)(_roots(jnp.nan_to_num(penalty, posinf=0, neginf=0)))
        return jax.tree.map(lambda *both: jnp.concatenate(both), rows, more)


def _roots(hessian: jax.Array) -> jax.Array:
    """Rows whose outer products sum to `hessian`, less where it bends downwards."""
    stiffness, directions = jnp.linalg.eigh(hessian)
    return jnp.sqrt(jnp.maximum(stiffness, 0))[:, None] * directions.T


def weighted_mean(x: jax.Array, weights: jax.Array, axes: int | tuple[int, ...]) -> jax.Array:
    """The mean over leading `axes`. What has no weight may be NaN. With no weight, it is 0."""
    weights = trees.expand(weights.astype(x.dtype), x.ndim)
    total = weights.sum(axes)
    return jnp.where(weights > 0, weights * x, 0).sum(axes) / jnp.where(total > 0, total, 1)
