"""The state of one replica of particles."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from bptt_fit.cell import Cell, periodic_axes
from bptt_fit.trees import is_key, shapes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Particles:
    """`n` particles in a box of dimension `d`. No force is cached.

    `state.replace(position=...)` changes fields. A copy of a state has the same future; for new
    noise, replace `key` by a key such as `jax.random.key(1)`.

    Attributes:
        position: `[n, d]`. Never wrapped into the box, so displacements add up.
        orientation: in 3D, `[n, 4]` unit quaternions (w, x, y, z) that rotate body to lab; in 2D,
            `[n]` angles; for points, None.
        momentum: `[n, d]`; None for Brownian dynamics.
        angular_momentum: `[n, 3]` in the body's frame, or `[n]` in 2D; None without orientation
            or momentum.
        mass: a scalar, or `[n]`.
        inertia: a scalar, `[3]` principal moments, `[n, 3]`, or in 2D `[n]`; None for points.
        box: the sides `[d]`, or a matrix `[d, d]` whose rows are the cell's vectors.
        time: a scalar.
        key: two 32-bit words. With `clock`, the count of steps, they fix the noise.
        clock: see `key`.
        overflowed: whether a neighbour list ever overflowed. The coordinates are NaN from then on.
        periodic: for each axis, or for all. It is no array, and is the same for all replicas.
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
    periodic: bool | tuple[bool, ...] = dataclasses.field(default=True, metadata={"static": True})
    # What rounding has dropped from `position`, from angles in 2D and from `time`, so that small
    # steps still add up far from zero. A state that lacks these does without.
    _position_error: jax.Array | None = dataclasses.field(default=None, repr=False)
    _orientation_error: jax.Array | None = dataclasses.field(default=None, repr=False)
    _time_error: jax.Array | None = dataclasses.field(default=None, repr=False)
    # For each term over a list, whether a link in it has ever stretched past half of the box.
    _overstretched: jax.Array | None = dataclasses.field(default=None, repr=False)
    # Under a barostat, the mean stiffness that each of its moves has met; zero before the first.
    _stiffness: jax.Array | None = dataclasses.field(default=None, repr=False)

    @property
    def has_barostat(self) -> bool:
        """Whether the box is one of the things that move."""
        return self._stiffness is not None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Each becomes an array of the type that it replaces.

        For new noise, give `key` a key such as `jax.random.key(1)`.
        """

        def like_old(name: str, value: Any) -> Any:
            dtype = getattr(getattr(self, name, None), "dtype", None)
            return None if value is None else jnp.asarray(value, dtype)

        if "periodic" in changes:
            raise ValueError("periodic is fixed when a system is made. Give it to md.langevin.")
        if "key" in changes:
            changes["key"] = key_words(changes["key"])
        arrays = {name: like_old(name, value) for name, value in changes.items()}
        for name in ("position", "orientation", "time"):
            if name in arrays and getattr(self, f"_{name}_error") is not None:
                arrays.setdefault(f"_{name}_error", jax.tree.map(jnp.zeros_like, arrays[name]))
        return dataclasses.replace(self, **arrays)


def cell_of(state: Particles) -> Cell:
    return Cell(state.box, periodic_axes(state.box, state.periodic))


def key_words(key: Any) -> jax.Array:
    """A key of any kind as the two 32-bit words that fix a state's noise."""
    words = jax.random.key_data(key) if is_key(key) else jnp.asarray(key, jnp.uint32)
    if words.ndim == 0 or words.shape[-1] < 2:
        raise ValueError(f"key must be a key, such as jax.random.key(1); got {key!r}.")
    return words[..., -2:]


def check_state(state: Particles, n: int, cell: Cell, *, oriented: bool, inertial: bool) -> None:
    """Refuse what is not one replica of `n` such particles in such a cell."""
    if not isinstance(state, Particles):
        raise TypeError(
            f"Expected the state from dynamics.init, but got {type(state).__name__}. The "
            "order is (params, state)."
        )
    d = cell.dimension
    turn, spin = ((n, 4), (n, 3)) if d == 3 else ((n,), (n,))
    found = shapes(state)
    expected = {
        "position": (n, d),
        "orientation": turn if oriented else None,
        "momentum": (n, d) if inertial else None,
        "angular_momentum": spin if oriented and inertial else None,
        "box": (d, d) if found.get("box") == (d, d) else (d,),
    }
    for name, shape in expected.items():
        if found.get(name) != shape:
            raise ValueError(
                f"The state's {name} has shape {found.get(name)}, but one replica of this "
                f"system has {shape}. Start from this system's init, copy other fields in "
                "with state.replace, and use jax.vmap for several replicas."
            )
    if (periodic := cell_of(state).periodic) != cell.periodic:
        raise ValueError(
            f"The state has periodic={periodic}, but this system has {cell.periodic}. "
            "Start from this system's init, and copy other fields in with state.replace."
        )
