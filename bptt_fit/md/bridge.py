"""Any jax-md simulator as a `Dynamics`. jax-md itself is never imported here."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit import parts, trees
from bptt_fit.types import Dynamics, Flags, Params, PyTree

Make: TypeAlias = Callable[[Params], tuple[Callable[..., Any], Callable[..., Any]]]

NAN_GRADIENT = (
    "The forces are finite but their gradient in the parameters is NaN. jax-md's Lennard-Jones "
    "and its like divide by r = 0 in masked pairs. Mask before the potential and after it: "
    "where(r > 0, u(where(r > 0, r, 1)), 0)."
)
LIST_OVERFLOW = (
    "The jax-md neighbour list overflowed or its cells became too small, so pairs were lost. "
    "Allocate it with a larger capacity_multiplier or extra_capacity, or with larger cells."
)
LIST_TOO_SHORT = (
    "The forces change when the jax-md neighbour list is rebuilt, so the potential reaches past "
    "the list's cutoff. Raise r_cutoff, or bound the parameter that sets the range."
)
MOVED_BY_INIT = (
    "The jax-md init_fn moved the particles it was given, so it cannot recompute their forces. "
    "For a random start, pass from_jax_md a function key -> positions instead."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JaxMDState:
    """One replica of a jax-md simulation. Other attributes, such as `momentum`, are `inner`'s.

    Attributes:
        inner: the simulator's own state.
        neighbors: its neighbour list, if it has one.
    """

    inner: Any
    neighbors: Any
    _box: jax.Array | None

    @property
    def position(self) -> jax.Array:
        """The particles' centres, `[n, d]`."""
        return _centres(self.inner.position)

    @property
    def orientation(self) -> jax.Array:
        """Of rigid bodies: quaternions (w, x, y, z) `[n, 4]` in 3D, and angles `[n]` in 2D."""
        orientation = self.inner.position.orientation
        return getattr(orientation, "vec", orientation)

    @property
    def box(self) -> jax.Array:
        """The sides of the box, `[d]`; under a barostat, the simulator's own box."""
        return self.inner.box if self._box is None else self._box

    @property
    def periodic(self) -> bool:
        """True, for the observables. They would misread a barostat's matrix, so it is refused."""
        if self.box.ndim > self.position.ndim - 1:
            raise ValueError(
                "jax-md keeps a cell's vectors in columns, and observables take them in rows. Give "
                "the barostat its box as sides, [d]."
            )
        return True

    def __getattr__(self, name: str) -> Any:
        """Read from the simulator's state."""
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        if name == "box":
            raise AttributeError("This jax-md state has no box. Pass box= to from_jax_md.")
        return getattr(self.inner, name)


def from_jax_md(
    make: Make, positions: Any, *, box: ArrayLike | None = None, neighbors: Any = None
) -> Dynamics:
    """A `Dynamics` from a jax-md simulator, or from the minimiser `fire_descent`.

    The state has the simulator's own fields, and `inner` is jax-md's state. The observables need
    `box`, and real rather than fractional coordinates. Beware of these:

    - A neighbour list keeps its capacity and cutoff, so allocate it for the densest state and the
      longest range that the fit can reach. An overflow is a fault, and so is a force from beyond
      the cutoff, if the simulator caches forces.
    - jax-md evaluates masked pairs at r = 0, which makes Lennard-Jones's gradient in σ NaN. Mask
      before the potential too: `jnp.where(r > 0, lennard_jones(jnp.where(r > 0, r, 1)), 0)`.
    - Its `nvt_langevin` leaves the rotation of 3D rigid bodies too cold; use `md.langevin`.
    - In float64 it still rounds Python floats to float32, such as `dt`. Pass constants as float64
      arrays, and choose a `dt` such as 2⁻⁸.
    - The simulator's state must have a `position`, which rules out `hybrid_swap_mc`.

    Args:
        make: `params -> (init_fn, apply_fn)`. Bind further keywords of `init_fn`, such as `mass`,
            with `functools.partial`. One that needs a `kT` and has none, as `nve`, starts at rest.
        positions: where each replica starts: `[n, d]`, a jax-md `RigidBody`, or a function of a
            key that returns either. Their precision is the state's.
        box: the side or sides of a fixed box, for observables to read as `state.box`.
        neighbors: an allocated jax-md neighbour list. It is updated after each step, and passed to
            the simulator as `neighbor=`.

    Returns:
        A `Dynamics` whose states are `JaxMDState`s.
    """
    if neighbors is not None and not hasattr(neighbors, "did_buffer_overflow"):
        raise TypeError(
            "neighbors must be an allocated list: pass neighbor_fn.allocate(positions)."
        )
    bridge = _Bridge(make, positions, box, neighbors)
    return Dynamics(
        bridge.init,
        bridge.step,
        refresh=bridge.refresh,
        faults=bridge.faults,
        cautions=bridge.cautions,
    )


@dataclass(frozen=True, eq=False)
class _Bridge(parts.Composed):
    make: Make
    positions: Any
    box: ArrayLike | None
    neighbors: Any

    def parts(self) -> dict[str, Any]:
        """The simulator shows only in what it does."""
        return {
            "init": parts.Call(self.init, parts.of_key),
            "step": parts.Call(self.step, parts.of_state),
        }

    def init(self, key: jax.Array, params: Params) -> JaxMDState:
        place, key = jax.random.split(key)
        positions = self.positions(place) if callable(self.positions) else self.positions
        if not hasattr(positions, "center"):
            positions = jnp.asarray(positions)
        centres = jnp.asarray(_centres(positions))
        if centres.ndim != 2 or not trees.is_float(centres):
            raise ValueError(f"positions must be floats [n, d]; got {jax.typeof(centres)}.")

        neighbors = _update(self.neighbors, positions)
        inner = self._start(params, key, positions, neighbors)
        if not hasattr(inner, "position"):
            raise TypeError(
                f"init_fn must return a state with a .position, not a {type(inner).__name__}. "
                "To use a neighbour list, pass neighbors= to from_jax_md."
            )
        return _cast(JaxMDState(inner, neighbors, self._sides(inner, centres)), centres.dtype)

    def step(self, params: Params, state: JaxMDState) -> JaxMDState:
        _, apply_fn = self._simulator(params, state.position)
        keywords = {} if state.neighbors is None else {"neighbor": state.neighbors}
        inner = apply_fn(state.inner, **keywords)
        neighbors = _update(state.neighbors, inner.position)
        return _cast(replace(state, inner=inner, neighbors=neighbors), state.position.dtype)

    def refresh(self, params: Params, state: JaxMDState) -> JaxMDState:
        if not hasattr(state.inner, "force"):
            return state
        force = _cast(self._restart(params, state).force, state.position.dtype)
        return replace(state, inner=replace(state.inner, force=force))

    def faults(self, params: Params, state: JaxMDState) -> Flags:
        flags = {}
        if state.neighbors is not None:
            flags[LIST_OVERFLOW] = state.neighbors.error.code != 0
        if hasattr(state.inner, "force"):
            moved = _centres(self._restart(params, state).position) - state.position
            flags[MOVED_BY_INIT] = (jnp.abs(moved) > 0).any()
            if state.neighbors is not None:
                flags[LIST_TOO_SHORT] = self._misses_pairs(params, state) & ~flags[LIST_OVERFLOW]
        return flags

    def cautions(self, params: Params) -> Flags:
        state = self.init(jax.random.key(0), params)
        with_forces = self.refresh if hasattr(state.inner, "force") else self.step

        def total(params: Params) -> jax.Array:
            leaves = jax.tree.leaves(with_forces(params, state).inner)
            return jnp.stack([leaf.sum() for leaf in leaves if trees.is_float(leaf)]).sum()

        value, grad = jax.value_and_grad(total)(params)
        return {NAN_GRADIENT: jnp.isfinite(value) & ~trees.all_finite(grad)}

    def _simulator(self, params: Params, positions: Any) -> tuple[Callable[..., Any], ...]:
        # A Python float is weakly typed: jax-md's float32 constants would round it in float64.
        return self.make(_cast(params, _centres(positions).dtype))

    def _start(
        self, params: Params, key: jax.Array, positions: Any, neighbors: Any, **keywords: Any
    ) -> Any:
        init_fn, _ = self._simulator(params, positions)
        taken = inspect.signature(init_fn).parameters
        if "kT" in taken and taken["kT"].default is inspect.Parameter.empty:
            keywords["kT"] = 0.0
        open_ended = any(p.kind is p.VAR_KEYWORD for p in taken.values())
        if neighbors is not None and (open_ended or "neighbor" in taken):
            keywords["neighbor"] = neighbors
        needed = [p for p in taken.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        # A minimiser takes the positions alone.
        return init_fn(*(positions,) if len(needed) == 1 else (key, positions), **keywords)

    def _restart(self, params: Params, state: JaxMDState) -> Any:
        """A new state at the same positions. Only `init_fn` exposes a simulator's force."""
        inner = state.inner
        keywords = {"box": inner.box} if hasattr(inner, "box") else {}
        return self._start(params, jax.random.key(0), inner.position, state.neighbors, **keywords)

    def _misses_pairs(self, params: Params, state: JaxMDState) -> jax.Array:
        """Whether a list built now gives other forces than the one carried along.

        The two differ only in pairs beyond the cutoff, which should exert none.
        """
        # jax-md rebuilds a list once a particle is far from its reference position.
        shuffled = jnp.roll(state.neighbors.reference_position, 1, axis=0)
        rebuilt = _update(replace(state.neighbors, reference_position=shuffled), state.position)
        carried, fresh = (
            _centres(self._restart(params, replace(state, neighbors=neighbors)).force)
            for neighbors in (state.neighbors, rebuilt)
        )
        # Well above the rounding of a float32 sum taken in another order.
        return jnp.abs(carried - fresh).max() > 1e-4 * jnp.abs(fresh).max()

    def _sides(self, inner: Any, centres: jax.Array) -> jax.Array | None:
        if self.box is None:
            return None
        if hasattr(inner, "box"):
            raise ValueError(
                "This simulator moves its own box. Drop box=, and give the starting box to the "
                "simulator instead: functools.partial(init_fn, box=...)."
            )
        dimension = centres.shape[1]
        if np.shape(self.box) not in ((), (dimension,)):
            raise ValueError(f"box must be one side or {dimension} sides; got {self.box}.")
        return jnp.broadcast_to(jnp.asarray(self.box, centres.dtype), (dimension,))


def _centres(position: Any) -> Any:
    return getattr(position, "center", position)


def _update(neighbors: Any, position: Any) -> Any:
    if neighbors is None:
        return None
    return neighbors.update(jax.lax.stop_gradient(_centres(position)))


def _cast(tree: PyTree, dtype: Any) -> PyTree:
    """One precision throughout: jax-md starts some fields in float32, and a step promotes them."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if trees.is_float(x) else x, tree)
