"""The state of one replica of particles."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Particles:
    """`n` particles in a periodic box of dimension `d`. No force is cached.

    Attributes:
        position: `[n, d]`. Never wrapped into the box, so displacements add up.
        orientation: in 3D, `[n, 4]` unit quaternions (w, x, y, z) that rotate body to lab; in 2D,
            `[n]` angles; for points, None.
        momentum: `[n, d]`; None for Brownian dynamics.
        angular_momentum: `[n, 3]` in the body's frame, or `[n]` in 2D; None without orientation
            or momentum.
        mass: a scalar, or `[n]`.
        inertia: a scalar, `[3]` principal moments, `[n, 3]`, or in 2D `[n]`; None for points.
        box: `[d]`, the side lengths.
        time: a scalar.
        key: two 32-bit words. With `clock`, the count of steps, they fix the noise.
        clock: see `key`.
        overflowed: whether a neighbour list ever overflowed. The coordinates are NaN from then on.
    """

    position: jax.Array
    orientation: jax.Array | None
    momentum: jax.Array | None
    angular_momentum: jax.Array | None
    mass: jax.Array
    inertia: jax.Array | None
    box: jax.Array
    time: jax.Array
    key: jax.Array
    clock: jax.Array
    overflowed: jax.Array

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Each becomes an array of the type that it replaces."""

        def like_old(name: str, value: Any) -> Any:
            dtype = getattr(getattr(self, name, None), "dtype", None)
            return None if value is None else jnp.asarray(value, dtype)

        return dataclasses.replace(self, **{k: like_old(k, value) for k, value in changes.items()})
