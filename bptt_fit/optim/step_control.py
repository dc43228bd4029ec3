"""How `kfac` sets its rate and its step limit from its own last steps, in any units."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from bptt_fit import trees, units
from bptt_fit.types import Params

_SHARE = 0.25  # of a parameter's size: a stiffness or a length must not be thrown across zero
_STIFFENED = 1.5
_BLIND = 2.0  # the limit on a parameter that has neither a size nor a curvature
_ALIGNED = 0.5  # a cosine


class StepControl(NamedTuple):
    """What `kfac` remembers of its steps. The trees are shaped as by `units.mean`.

    Attributes:
        turns: how many steps have not made way, as noise near an optimum does not.
        aligned: whether the last step went on in the direction of the one before.
        radius: how far an entry may move in one step; zero until its first.
        reached: whether the last step used over half of that.
        stiffness: the curvature's diagonal at the last step.
    """

    turns: jax.Array
    aligned: jax.Array
    radius: Params
    reached: Params
    stiffness: Params

    @classmethod
    def start(cls, params: Params, dtype: Any) -> Self:
        """Before the first step."""
        zeros = jax.tree.map(lambda p: jnp.zeros_like(units.largest(p), dtype), params)
        reached = optax.tree.zeros_like(zeros, bool)
        return cls(jnp.zeros((), jnp.int32), jnp.ones((), bool), zeros, reached, zeros)

    def counted(self, aligned: jax.Array) -> Self:
        """With the next step. It makes way if it keeps a direction twice; once is often chance."""
        return self._replace(turns=self.turns + ~(aligned & self.aligned), aligned=aligned)

    @property
    def rate(self) -> jax.Array:
        """Nearly the full step while the fit makes way, and then ever less, to average noise."""
        return jnp.minimum(0.8, 2.5 / jnp.maximum(self.turns, 1))

    def radii(
        self, params: Params, stiffness: Params, direction: Params, last: Params, gain: jax.Array
    ) -> Params:
        """The limits on a step along `direction`, after the step `last`.

        A limit starts at a quarter of the parameter's size. One that was reached doubles if the
        fit goes on the same way, halves if it turns back, and returns to a quarter if the
        curvature has risen. A parameter that is zero has no size. It may first move as far as it
        would have to, to bring the step's whole `gain` alone.
        """

        def radius(p: Any, now: Any, d: Any, v: Any, old: Any, reached: Any, before: Any) -> Any:
            size = trees.norm(p) if units.is_table(p) else jnp.abs(p)
            changed = jnp.where(units.mean(d * v) > 0, 2 * old, old / 2)
            changed = jnp.where(now > _STIFFENED * before, jnp.fmin(old, _SHARE * size), changed)
            alone = gain / jnp.sqrt(now)
            first = jnp.where(size > 0, _SHARE * size, jnp.where(jnp.isfinite(alone), alone, 0))
            new = jnp.where(reached, changed, old)
            return jnp.where(new > 0, new, first).astype(old.dtype)

        remembered = self.radius, self.reached, self.stiffness
        return jax.tree.map(radius, params, stiffness, direction, last, *remembered)


def room(radii: Params, direction: Params) -> Params:
    """How many times `direction` fits in each radius."""
    fits = lambda radius, d: jnp.where(radius > 0, radius, _BLIND) / units.largest(d)
    return jax.tree.map(fits, radii, direction)


def is_aligned(one: Params, other: Params, stiffness: Params) -> jax.Array:
    """Whether two moves point the same way, with each entry weighted by how much it matters."""
    one, other = (jax.tree.map(lambda x, s: x * jnp.sqrt(s), x, stiffness) for x in (one, other))
    one, other = (optax.tree.scale(1 / trees.tree_norm(x), x) for x in (one, other))
    return jnp.asarray(optax.tree.vdot(one, other) > _ALIGNED)
