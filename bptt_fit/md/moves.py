"""What each integrator does to one particle between two kicks of the force.

Both back ends run these very functions: the fused one translates them along with the energy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.md import rotation


class Body(NamedTuple):
    """One particle's translation, or its rotation. In 3D, a rotation's `place` is a quaternion."""

    place: jax.Array
    momentum: jax.Array
    inertia: jax.Array
    """The mass, one moment of inertia, or three."""
    friction: jax.Array
    noise: jax.Array


def inertial(body: Body, dt: jax.Array, kT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The middle of BAOAB (Leimkuhler and Matthews 2013): drift, thermostat, drift."""
    place, momentum = _coast(body.place, body.momentum, body.inertia, dt / 2)
    if body.noise.size:
        spread = _root(-jnp.expm1(-2 * body.friction * dt)) * _root(kT)
        momentum = jnp.exp(-body.friction * dt) * momentum
        momentum += spread * jnp.sqrt(body.inertia) * body.noise
    return _coast(place, momentum, body.inertia, dt / 2)


def overdamped(body: Body, dt: jax.Array, kT: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An Euler-Maruyama step. The momentum holds the force, and is cleared for the next."""
    mobility = dt / body.friction / body.inertia
    shift = mobility * body.momentum + _root(2 * kT) * jnp.sqrt(mobility) * body.noise
    return _shifted(body.place, shift), jnp.zeros_like(body.momentum)


def thermal(noise: jax.Array, inertia: jax.Array, kT: jax.Array) -> jax.Array:
    """Momenta from the Maxwell distribution, given standard normal numbers."""
    return jnp.sqrt(inertia) * _root(kT) * noise


def _root(x: jax.Array) -> jax.Array:
    """√x, flat at 0, where a schedule that has cooled to kT = 0 would else give 0 × ∞."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _shifted(place: jax.Array, shift: jax.Array) -> jax.Array:
    return rotation.product(place, rotation.turn(shift)) if len(place) == 4 else place + shift


def _coast(
    place: jax.Array, momentum: jax.Array, inertia: jax.Array, time: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Free motion.

    A top's energy is a sphere's, L²/2I_y, plus one term each in L_x² and L_z². The first commutes
    with the others and each alone is a plain rotation, so their composition is symplectic.
    """
    if inertia.size == 1:
        return _shifted(place, time / inertia * momentum), momentum
    place = _shifted(place, time / inertia[1] * momentum)
    for axis, share in ((0, 0.5), (2, 1.0), (0, 0.5)):
        angle = share * time * (1 / inertia[axis] - 1 / inertia[1]) * momentum[axis]
        turn = rotation.turn(angle * np.eye(3, dtype=angle.dtype)[axis])
        place, momentum = rotation.product(place, turn), rotation.frame(turn) @ momentum
    return place, momentum
