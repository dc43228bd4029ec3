"""The curvature of a sheet of particles."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bptt_fit.checks import check_number
from bptt_fit.md.neighborhood import WIDTH, Neighborhood, bond_weight, neighborhood
from bptt_fit.md.order import frames_of
from bptt_fit.types import State

_BOND = 1 / 1.35  # a typical bond, in cutoffs: the fit's unit of length
_REACH = 2.8  # cutoffs; three bonds end inside
_RIDGE = 0.01  # keeps the fit defined for a lone particle or a chain
_PARTICLES_AT_ONCE = 64


def curvature(state: State, cutoff: float, *, max_neighbors: int = 128) -> jax.Array:
    """The mean curvature, 1 / radius, of the sheet that bonded particles form in 3D.

    A sphere is fitted to the positions within three bonds of each particle, and the curvatures
    are averaged, each weighted by how well it is determined. A gas gives zero. The result is
    positive where the bodies' z axes point outwards. Bonds are as in `coordination`.

    The gradient passes through the fitted positions alone. The bonds, the weights and the bodies'
    axes, which only set each fit's frame, count as constants: a fit must bend the sheet, and
    cannot gain by breaking bonds or by tilting particles.
    """
    check_number("cutoff", cutoff, above=0)
    frames = lax.stop_gradient(frames_of(state, "md.curvature"))
    if frames.shape[-1] != 3:
        raise ValueError("md.curvature is for sheets in 3D, but the box has 2 sides.")
    near = neighborhood(state, _REACH * cutoff, max_neighbors)
    return jnp.asarray(_fitted(near, frames, cutoff))


@jax.jit
def _fitted(near: Neighborhood, frames: jax.Array, cutoff: jax.Array) -> jax.Array:
    unit = _BOND * cutoff
    # Slot 0 is the particle itself.
    dr = jnp.pad(near.dr, ((0, 0), (1, 0), (0, 0)))
    present = jnp.pad(near.present, ((0, 0), (1, 0)), constant_values=True)

    def membership(around: tuple[jax.Array, jax.Array]) -> Any:
        points, present = around
        r = jnp.sqrt(sum((x[:, None] - x) ** 2 for x in points.T))
        links = (present[:, None] & present) * bond_weight(r, cutoff, WIDTH * cutoff) ** 2
        return jnp.tanh(links @ (links @ links[0])) ** 2

    at_once = min(len(dr), _PARTICLES_AT_ONCE)
    weight = lax.map(membership, (lax.stop_gradient(dr), present), batch_size=at_once)

    # A sphere through the local points is −z = k' r²/2 + a x + b y + c, with k = k' / √(1+a²+b²).
    x, y, z = jnp.einsum("nab,nkb->ank", frames, dr / unit)
    design = jnp.stack([(x * x + y * y + z * z) / 2, x, y, jnp.ones_like(x)], -1)
    normal = jnp.einsum("nk,nka,nkb->nab", weight, design, design)
    inverse = jnp.linalg.inv(normal + _RIDGE * jnp.eye(4, dtype=dr.dtype))
    bend, a, b, _ = -jnp.einsum("nab,nk,nkb->an", inverse, weight * z, design)
    certainty = lax.stop_gradient(1 / inverse[:, 0, 0])
    mean = jnp.sum(certainty * bend * lax.rsqrt(1 + a * a + b * b)) / (certainty.sum() + 1)
    return near.sound * mean / unit
