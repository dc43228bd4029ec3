"""Forces that need have no energy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit.kernels import Backend, Gives
from bptt_fit.md import arguments, rotation
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum
from bptt_fit.md.terms.fields import Field, each_particle
from bptt_fit.md.terms.functions import FRAME, VECTOR, Function
from bptt_fit.md.terms.neighbors import NeighborTerm
from bptt_fit.types import Params, PyTree


def force(
    fn: Callable[..., Any],
    oriented: bool = False,
    *,
    per_particle: PyTree = None,
    backend: Backend = "auto",
) -> Interaction:
    """A force on each particle, such as a swimmer's: `fn(params, x) -> force`.

    If `oriented`, it is `fn(params, x, frame) -> (force, torque)`, both in the lab's frame. In 2D a
    torque is one number. `x` is unwrapped, and a row of `per_particle` comes last.
    """
    data = arguments.table("per_particle", per_particle)
    return Interaction((Force(name="force", fn=fn, oriented=oriented, per_particle=data),), backend)


def pair_force(
    fn: Callable[..., Any],
    *,
    cutoff: float,
    oriented: bool = False,
    per_particle: PyTree = None,
    exclude: arguments.Indices | None = None,
    backend: Backend = "auto",
    max_neighbors: int = 256,
) -> Interaction:
    """The force on i from each neighbour j: `fn(params, dr) -> force`, where `dr = x_j - x_i`.

    It need not be reciprocal. If `oriented`, it is `fn(params, dr, frame_i, frame_j) -> (force,
    torque)`. With `per_particle`, `a_i, a_j` come last. The other options are as in `pair`.
    """
    term = PairForce(
        name="pair_force",
        fn=fn,
        oriented=oriented,
        cutoff=cutoff,
        per_particle=arguments.table("per_particle", per_particle),
        exclude=arguments.exclusions(exclude),
        max_neighbors=max_neighbors,
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Force(Field):
    has_energy = False

    def sums(self, n: int) -> list[Sum]:
        def forces(params: Params, item: Item) -> Any:
            return [_on_first(self.function, params, self.geometry(item), item)]

        return [Sum(each_particle(n), forces, Gives.FORCES)]


@dataclass(frozen=True, eq=False, kw_only=True)
class PairForce(NeighborTerm):
    has_energy = False

    @property
    def function(self) -> Function:
        frames = {"frame_i": FRAME, "frame_j": FRAME} if self.oriented else {}
        geometry = {"dr": VECTOR, **frames}
        return Function(self.fn, self.name, geometry, self.per_particle, ["a_i", "a_j"])

    def sums(self, n: int) -> list[Sum]:
        def on_first(params: Params, item: Item) -> Any:
            geometry = [*item.links, *(item.frames if self.oriented else ())]
            return _on_first(self.function, params, geometry, item)

        both = lambda params, item: [on_first(params, x) for x in (item, item.reversed)]
        return [Sum(self.pairs(n), both, Gives.FORCES)]


def _on_first(function: Function, params: Params, geometry: list[Any], item: Item) -> jax.Array:
    """The function's result, as a force on each coordinate of the item's first member."""
    result, vector, turn = function(params, geometry, item.data), geometry[0], item.turns[0]
    if len(geometry) == 1:
        return jnp.concatenate([_checked(function, "force", result, vector), jnp.zeros_like(turn)])
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(
            f"With oriented=True, the function given to md.{function.term} must return (force, "
            f"torque), but returned {result!r}. Either may be 0."
        )
    force = _checked(function, "force", result[0], vector)
    if not rotation.is_quaternion(turn):
        return jnp.append(force, _checked(function, "torque", result[1], turn[0]))
    torque = rotation.in_body(turn, _checked(function, "torque", result[1], vector))
    return jnp.concatenate([force, rotation.to_conjugate_momentum(turn, torque)])


def _checked(function: Function, what: str, value: Any, like: jax.Array) -> jax.Array:
    if isinstance(value, Real) and value == 0:
        return jnp.zeros_like(like)
    shapes = [jnp.shape(x) for x in jax.tree.leaves(value)]
    # One array, or a list of numbers.
    if shapes not in ([like.shape], [()] * like.size):
        wanted = f"a vector of {len(like)} numbers" if like.ndim else "one number"
        raise ValueError(
            f"The {what} from the function given to md.{function.term} must be {wanted}, but is "
            f"{value!r}. Write it for one particle; a torque needs oriented=True."
        )
    return jnp.asarray(value, like.dtype).reshape(like.shape)
