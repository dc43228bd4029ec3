"""A population search on the goal's values.

It is a separable natural evolution strategy (Wierstra et al. 2014, JMLR 15, 949): a Gaussian in
the parameters, whose centre and widths move towards the members that did well. The members are
weighted by their values and not their ranks, since a goal has many ties. All those below the mean
weigh alike, or the search would shy from a peak that has a cliff beside it.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bptt_fit import trees, units
from bptt_fit.types import Params

# Shares of an entry's range. The first width falls as the root of more than three entries.
_NARROWEST, _FIRST, _WIDEST = 1e-5, 0.25, 0.35
_MEMORY = 0.25  # the weight of the last step in the path
# How a width's logarithm answers its own members, those of all entries, and a steady path.
_OWN, _COMMON, _STRIDE = 0.6, 0.25, 0.12
_GROWTH = 0.05  # of that logarithm, so that noise cannot narrow a width until no slope shows
_SHRINK, _WIDEN = 0.75, 1.3
_FAR_BELOW = 0.2  # of the way from the worst run to the best point
_RARE, _TRAIL = 0.2, 7  # of the members; iterations


class Baseline(NamedTuple):
    """What the selection knows that a single generation does not.

    Attributes:
        lowest: the goal in the worst run so far.
        level: its mean at the best point.
        is_faint: whether that is hardly any better.
        heeds_guide: whether to follow the guide if the goal is the same for all.
    """

    lowest: jax.Array
    level: jax.Array
    is_faint: jax.Array
    heeds_guide: jax.Array


class Population(NamedTuple):
    """Vectors with an entry for each of the parameters'.

    Attributes:
        span: its range; zero if it is frozen.
        middle: of that range.
        low, high: its bounds.
        share: its width over its range.
        path: the last steps' average, scaled to a variance of 1 where they are all noise.
        trail: a number: the iterations for which to keep looking near the last lucky run.
    """

    span: jax.Array
    middle: jax.Array
    low: jax.Array
    high: jax.Array
    share: jax.Array
    path: jax.Array
    trail: jax.Array

    @classmethod
    def start(cls, params: Params, lower: Params, upper: Params) -> Self:
        """Where a bound is missing, the range is twice the parameter's size, or else 2."""
        sizes = jax.tree.map(lambda p: jnp.broadcast_to(units.largest(p), jnp.shape(p)), params)
        point, size, low, high = map(_flat, (params, sizes, lower, upper))
        bounded = jnp.isfinite(high - low)
        span = jnp.where(bounded, high - low, 2 * jnp.where(size > 0, size, 1))
        middle = jnp.where(bounded, (low + high) / 2, point)
        path, trail = jnp.zeros_like(span), jnp.zeros((), int)
        return cls(span, middle, low, high, _first_share(span), path, trail)

    def moved_on(self) -> Self:
        """For a centre that another method has found, where what was learned may not hold."""
        share = jnp.sqrt(self.share * jnp.maximum(self.share, _first_share(self.span)))
        return self._replace(share=share, path=jnp.zeros_like(self.path))

    def normals(self, keys: jax.Array) -> jax.Array:
        """`[member, entry]`, in widths from the centre."""
        draw = lambda key: jax.random.normal(key, self.span.shape, self.span.dtype)
        return jnp.where(self.span > 0, jax.vmap(draw)(keys), 0)

    def member(self, centre: Params, normals: jax.Array) -> Params:
        """Its parameters, before the bounds and the hooks."""
        shift = _shaped(self.span * self.share * normals, centre)
        return jax.tree.map(lambda p, x: (p + x).astype(p.dtype), centre, shift)

    def learned(
        self, centre: Params, normals: jax.Array, values: jax.Array, baseline: Baseline
    ) -> tuple[Params, Self]:
        """Each member's move of the centre, whose mean is the step; and the next population.

        `values` `[member, 2]` holds the goal and minus the guide.
        """
        goals, (by_goal, by_guide) = values[:, 0], map(_standardised, values.T)
        # While the goal is faint, a lucky run is all that there is. Go there, and look closely.
        is_lucky = baseline.is_faint & by_goal.any() & (jnp.mean(goals > goals.min()) < _RARE)
        trail = jnp.where(is_lucky, _TRAIL, jnp.maximum(self.trail - 1, 0))
        is_blind = baseline.is_faint & ~by_goal.any()
        is_adrift = is_blind & (trail == 0)
        weights = jnp.where(is_adrift & baseline.heeds_guide, by_guide, by_goal)
        weights = _standardised(jnp.maximum(weights, 0))
        pulls = weights[:, None] * normals / jnp.where(is_lucky, jnp.maximum(weights, 0).mean(), 1)
        share, path = self._adapted(_flat(centre), normals, weights)

        too_wide = goals.mean() - baseline.lowest < _FAR_BELOW * (baseline.level - baseline.lowest)
        shrinks = (too_wide & ~baseline.is_faint) | (is_blind & ~is_adrift)
        # With nothing to go by, spread out until the whole of the ranges is covered.
        explores = is_adrift & ~weights.any()
        share *= jnp.where(explores, _WIDEN, jnp.where(shrinks, _SHRINK, 1))
        drift = explores * (1 - 1 / _WIDEN) * (self.middle - _flat(centre))
        moves = jax.vmap(_shaped, (0, None))(self.span * self.share * pulls + drift, centre)
        share = jnp.clip(share, _NARROWEST, _WIDEST)
        return moves, self._replace(share=share, path=path, trail=trail)

    def _adapted(
        self, centre: jax.Array, normals: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The next `share` and `path`. A width grows if far members do well, or steps line up."""
        count, entries = len(normals), jnp.maximum((self.span > 0).sum(), 1)
        # A push against a bound is no step, and a member goes no further than the bound.
        width = jnp.where(self.span > 0, self.span * self.share, 1)
        within = lambda x: jnp.clip(x, (self.low - centre) / width, (self.high - centre) / width)
        step = within(jnp.mean(weights[:, None] * normals, 0))
        excess = jnp.mean(weights[:, None] * within(normals) ** 2, 0)
        path = (1 - _MEMORY) * self.path + math.sqrt(_MEMORY * (2 - _MEMORY) * count) * step
        # Many entries learn their common scale sooner than each learns its own.
        common = excess.sum() / jnp.sqrt(entries) * jnp.maximum(1 - 2 / entries, 0)
        stride = jnp.minimum(path**2 - 1, 4)
        rate = (3 + jnp.log(entries)) / (5 * jnp.sqrt(entries))
        change = rate * (_OWN * excess + _COMMON * common + _STRIDE * stride + _GROWTH)
        return self.share * jnp.exp(weights.any() * change), path


def free_entries(lower: Params, upper: Params) -> int:
    """How many are not frozen."""
    return int(sum(map(np.sum, jax.tree.leaves(jax.tree.map(np.less, lower, upper)))))


def _first_share(span: jax.Array) -> jax.Array:
    return jnp.full_like(span, _FIRST) * jnp.sqrt(3 / jnp.maximum((span > 0).sum(), 3))


def _standardised(values: jax.Array) -> jax.Array:
    """With a mean of 0 and a variance of 1, or all 0 if they are equal."""
    shifted = values - values[0]
    excess = shifted - shifted.mean()
    size = trees.norm(excess) / math.sqrt(len(values))
    return excess / jnp.where(size > 0, size, 1)


def _flat(tree: Params) -> jax.Array:
    return ravel_pytree(jax.tree.map(trees.widen, tree))[0]


def _shaped(vector: jax.Array, like: Params) -> Params:
    return ravel_pytree(jax.tree.map(trees.widen, like))[1](vector)
