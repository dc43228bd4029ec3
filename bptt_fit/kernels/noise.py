"""The noise of a run. `cpp/noise.h` draws the same numbers, so the back ends can be compared."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p


def normal(key: jax.Array, clock: jax.Array, n: int, size: int, dtype: Any) -> jax.Array:
    """Standard normal numbers `[n, size]`, by Threefry-2x32 and the Box-Muller transform.

    They depend only on the key, the clock and their place, so a run can be cut anywhere, shared
    among threads, and replayed backwards without storing them.
    """
    draws = (size + 1) // 2
    counter = jnp.arange(n * draws, dtype=jnp.uint32)
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(key[0], key[1], clock, counter))
    radius = jnp.sqrt(-2 * jnp.log(((first >> 1).astype(dtype) + 0.5) * 2.0**-31))
    angle = lax.bitcast_convert_type(second, jnp.int32).astype(dtype) * (math.pi * 2.0**-31)
    pairs = jnp.stack([radius * jnp.cos(angle), radius * jnp.sin(angle)], axis=-1)
    return pairs.reshape(n, 2 * draws)[:, :size]
