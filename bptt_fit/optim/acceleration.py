"""How `auto` keeps going on a long, gentle slope, after the steep start has lowered its rate."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

_MEMORY, _LOSS_MEMORY = 0.85, 0.3  # from one step to the next
_PERSISTENT = 2.1  # standard errors
_FALLING = 3.5  # which takes five falls in a row
_GAIN, _DECAY = 1.6, 0.85
_SLOW, _FASTEST = 0.05, 0.15  # of a leaf's norm: a step that may need acceleration, and one with it


class Acceleration(NamedTuple):
    """A factor on one leaf's steps. It starts as zeros.

    Near an optimum, a step is mostly undone by the next. So gradients that agree, however noisy
    they are, mean that the rate is too low. A biased gradient agrees with itself too, so if it
    is truncated, the loss must be seen to fall as well.

    Attributes:
        extra: the factor, less 1.
        heading: a fading sum of the gradients' directions.
        agreement: one of each direction's product with the heading before it.
        scatter: one of those products' squares.
        level: the loss's moving average.
        falls: a fading sum of 1 for each loss below that, and −1 for each other.
    """

    extra: jax.Array
    heading: jax.Array
    agreement: jax.Array
    scatter: jax.Array
    level: jax.Array
    falls: jax.Array

    @classmethod
    def start(cls, leaf: jax.Array) -> Self:
        """Before the first gradient."""
        zero = jnp.zeros((), leaf.dtype)
        return cls(zero, jnp.zeros_like(leaf), zero, zero, zero, zero)

    @property
    def factor(self) -> jax.Array:
        """1 or more."""
        return 1 + self.extra

    def after(
        self, direction: jax.Array, relative: jax.Array, loss: Any, truncated: bool
    ) -> "Acceleration":
        """With the next gradient's `direction`, and its plain step `relative` to the leaf."""
        along, begun = jnp.vdot(direction, self.heading), self.heading.any()
        memory = jnp.where(relative < _SLOW, _MEMORY, 0)
        agreement, scatter = memory * self.agreement + along, memory**2 * self.scatter + along**2
        level = jnp.where(begun, loss + _LOSS_MEMORY * (self.level - loss), loss)
        falls = memory * self.falls + jnp.where(loss < self.level, 1, -1)
        rises, stays = (along > 0) & (agreement > _PERSISTENT * jnp.sqrt(scatter)), agreement > 0
        if truncated:
            rises, stays = rises & (falls > _FALLING), stays & (falls > 0)
        factor = self.factor * jnp.select([rises, stays], [_GAIN, 1], _DECAY)
        extra = jnp.maximum(jnp.fmin(factor, _FASTEST / relative), 1) - 1
        return Acceleration(
            extra, _MEMORY * self.heading + direction, agreement, scatter, level, falls
        )
