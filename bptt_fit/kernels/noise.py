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
    pairs = _two_each(key, clock, jnp.arange(n * draws, dtype=jnp.uint32), dtype)
    return jnp.stack(pairs, axis=-1).reshape(n, 2 * draws)[:, :size]


def columns(key: jax.Array, clock: jax.Array, n: int, size: int, dtype: Any) -> list[jax.Array]:
    """The columns of `normal`."""
    draws = (size + 1) // 2
    counters = (jnp.arange(n, dtype=jnp.uint32) * draws + draw for draw in range(draws))
    return [x for counter in counters for x in _two_each(key, clock, counter, dtype)][:size]


def _two_each(key: jax.Array, clock: jax.Array, counter: jax.Array, dtype: Any) -> list[jax.Array]:
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(key[0], key[1], clock, counter))
    radius = jnp.sqrt(-2 * jnp.log(((first >> 1).astype(dtype) + 0.5) * 2.0**-31))
    angle = lax.bitcast_convert_type(second, jnp.int32).astype(dtype) * (math.pi * 2.0**-31)
    return [radius * jnp.cos(angle), radius * jnp.sin(angle)]
