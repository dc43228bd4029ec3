"""What an integrator is, and the motions from which its move is made.

Both back ends run these very functions: the fused one translates them along with the energy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.md import rotation


class Body(NamedTuple):
    """One particle's translation, or its rotation. In 3D, a rotation's `place` is a quaternion."""

    place: jax.Array
    momentum: jax.Array
    noise: jax.Array
    inertia: jax.Array
    """The mass, one moment of inertia, or three."""
    friction: jax.Array


Move = Callable[[Body, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""`(body, dt, kT) ->` its new place and momentum."""


@dataclass(frozen=True)
class Integrator:
    """A scheme that takes turns at adding the force to the momenta, and moving each particle.

    Attributes:
        name: that of the call, in `md`.
        kicks: `dt -> [3]`: the multiples of the force at a run's start, between its steps, and at
            its end.
        move: `(body, dt, kT) -> (place, momentum)`, between two kicks. A body is a translation or a
            rotation, with its `place`, `momentum`, `inertia`, `friction` and normal `noise`.
        has_momenta: whether they are part of the state. If not, they start each run at zero.
        has_friction: whether `move` gets a friction and noise.
    """

    name: str
    kicks: Callable[[jax.Array], jax.Array]
    move: Move
    has_momenta: bool
    has_friction: bool

    def advance(self, centre: Body, turning: Body | None, dt: jax.Array, kT: jax.Array) -> Any:
        """One particle's new rows of coordinates and momenta."""
        place, momentum = self.move(centre, dt, kT)
        if turning is None:
            return place, momentum
        if rotation.is_quaternion(turning.place):
            spin = rotation.to_angular_momentum(turning.place, turning.momentum)
            turn, spin = self.move(turning._replace(momentum=spin), dt, kT)
            turn = rotation.normalized(turn)
            spin = rotation.to_conjugate_momentum(turn, spin)
        else:
            turn, spin = self.move(turning, dt, kT)
        return jnp.concatenate([place, turn]), jnp.concatenate([momentum, spin])


def half_kicks(dt: jax.Array) -> jax.Array:
    """Velocity Verlet's. Between two steps, the halves are taken as one."""
    return jnp.stack([dt / 2, dt, dt / 2])


def thermal(noise: jax.Array, inertia: jax.Array, kT: jax.Array) -> jax.Array:
    """Momenta from the Maxwell distribution, given standard normal numbers."""
    return jnp.sqrt(inertia) * root(kT) * noise


def root(x: jax.Array) -> jax.Array:
    """√x, flat at 0, where a schedule that has cooled to kT = 0 would else give 0 × ∞."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def shifted(place: jax.Array, shift: jax.Array) -> jax.Array:
    """A position or an angle plus `shift`; or a quaternion, turned by that rotation vector."""
    if rotation.is_quaternion(place):
        return rotation.product(place, rotation.turn(shift))
    return place + shift


def coast(
    place: jax.Array, momentum: jax.Array, inertia: jax.Array, time: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Free motion.

    A top's energy is that of a sphere with the middle moment, plus one term for each other axis.
    The first commutes with the others and each alone is a plain rotation, so their composition is
    symplectic. With two equal moments one term vanishes, and the motion is exact.
    """
    if inertia.size == 1:
        return shifted(place, time / inertia * momentum), momentum
    least, middle, greatest = axes_by_moment(inertia)
    sphere = jnp.sum(middle / inertia)
    place = rotation.product(place, rotation.exact_turn(time * sphere * momentum))
    for axis, share in ((greatest, 0.5), (least, 1.0), (greatest, 0.5)):
        rate = share * time * (jnp.sum(axis / inertia) - sphere)
        turn = rotation.about(axis, rate * jnp.sum(axis * momentum))
        place, momentum = rotation.product(place, turn), rotation.in_body(turn, momentum)
    return place, momentum


def axes_by_moment(inertia: jax.Array) -> jax.Array:
    """The body's axes as rows, from the least moment to the greatest. The kernel cannot sort."""
    earlier = np.tri(3, k=-1, dtype=bool)
    before = jnp.where(earlier, inertia <= inertia[:, None], inertia < inertia[:, None])
    return (before.sum(1) == np.arange(3)[:, None]).astype(inertia.dtype)
