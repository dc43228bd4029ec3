"""Constant pressure, by stochastic cell rescaling (Bernetti and Bussi 2020).

Between stretches of steps, some axes grow by exp(λ). λ takes one step of overdamped Langevin
dynamics in U + PV − (M + 1) kT ln V, for M molecules, whose Boltzmann distribution is the
isothermal-isobaric ensemble. The momenta are left alone.

The step is scaled by that energy's own stiffness, so there is no compressibility or coupling time
to give. With a mobility that does not depend on λ, the mean pressure is exact for any step; the
noise is chosen to make the variance exact too where the energy is quadratic.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import coo_array, csgraph

from bptt_fit.cell import Cell
from bptt_fit.checks import check_number
from bptt_fit.kernels import noise
from bptt_fit.kernels.neighbors import largest_of_replicas
from bptt_fit.md import arguments, interactions, moves, planning, strain
from bptt_fit.md.coordinates import Packed
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.state import Particles, cell_of
from bptt_fit.md.terms.base import System
from bptt_fit.md.terms.bonds import Bonds
from bptt_fit.types import Params

Coupling = Literal["isotropic", "lateral", "axes"]

PERIOD = 50  # steps; a move costs as much as 10 to 15 of them

_RELAXED = 0.6  # of the way to equilibrium in one move, if the particles held still
_MEMORY = 50  # moves, over which the stiffness is averaged so that it forgets λ
_TRUSTED = 2.5  # the mean stiffness stays within this factor of the present one
_MOST_NOISE, _MOST_DRIFT = 0.025, 0.01  # in λ. The drift may also be three times the noise
_LARGEST_MOLECULE = 32  # particles; a larger one is stretched with the box
_OWN_NOISE = np.array([0, 0x9E3779B9], np.uint32)

_SHRUNK = (
    "The box has shrunk to less than twice the cutoff, so pairs are missed. Use more particles or "
    "a shorter cutoff. In a liquid, axes that are coupled apart wander, so couple them together."
)
_BOILED = (
    "The box has grown a million times over: nothing holds the particles together at this "
    "pressure. Raise it, or lower kT."
)


@dataclass(frozen=True, eq=False)
class Barostat:
    """Holds `n` particles under `interaction` at `pressure(params, time)`."""

    interaction: Interaction
    n: int
    pressure: Callable[[Params, jax.Array], Any]
    axes: np.ndarray
    """`[move, d]`: those that grow together. The moves take turns."""

    @classmethod
    def checked(
        cls, interaction: Interaction, n: int, cell: Cell, pressure: Any, coupling: Coupling
    ) -> "Barostat | None":
        """From the arguments of `md.langevin`; None at constant volume."""
        each = np.eye(cell.dimension)
        axes = {"isotropic": [each.sum(0)], "lateral": [each[:-1].sum(0), each[-1]], "axes": each}
        if coupling not in list(axes):
            raise ValueError(f"coupling must be one of {list(axes)}; got {coupling!r}.")
        if pressure is None:
            if coupling != "isotropic":
                raise ValueError("coupling is for a barostat. Give pressure= too, or leave it out.")
            return None
        arguments.all_periodic("A barostat", cell)
        if name := interactions.term_without_energy(interaction):
            raise ValueError(
                f"A barostat needs an equilibrium, and with an md.{name} term there is none. "
                "Leave pressure= out."
            )
        if not callable(pressure):
            check_number("pressure", pressure)
        at = pressure if callable(pressure) else lambda params, time: pressure
        return cls(interaction, n, at, np.array(axes[coupling]))

    def pressure_at(self, params: Params, time: jax.Array) -> jax.Array:
        if jnp.ndim(pressure := self.pressure(params, time)):
            raise ValueError(
                f"pressure(params, time) must return one number; got shape {jnp.shape(pressure)}."
            )
        return jnp.asarray(pressure, time.dtype)

    def faults(self, cell: Cell, start: Cell) -> dict[str, Any]:
        return {
            _SHRUNK: interactions.too_small(self.interaction, cell),
            _BOILED: cell.volume > 1e6 * start.volume,
        }

    def advance(
        self,
        run: Callable[[Particles, int, jax.Array], Particles],
        move: Callable[[Particles], Particles],
        state: Particles,
        steps: int,
    ) -> Particles:
        """`run(state, room, length)`, with a `move` whenever the clock has gone round a period."""

        def stretch(room: int, state: Particles, length: jax.Array) -> Particles:
            state = run(state, room, length)
            # A box that is too small stays so, and the fault with it.
            is_due = (length > 0) & (state.clock % PERIOD == 0)
            return _where(
                is_due & ~interactions.too_small(self.interaction, cell_of(state)), move, state
            )

        def period(carry: Any, _: None) -> Any:
            state, left = carry
            length = jnp.minimum(left, PERIOD)
            return (stretch(PERIOD, state, length), left - length), None

        # Up to the first move. It is run again in reverse, so that it takes no room on the tape.
        first = jnp.minimum(steps, -state.clock.astype(jnp.int32) % PERIOD)
        opening = jax.checkpoint(partial(stretch, min(steps, PERIOD - 1), length=first))
        state, left = _where(first > 0, opening, state), steps - first
        periods, rest = divmod(steps, PERIOD)
        if periods:
            state, left = lax.scan(period, (state, left), length=periods)[0]
        return run(state, rest, left) if rest else state

    def moved(self, at_time: Params, state: Particles, kT: Any, pressure: Any) -> Particles:
        """After one move. `at_time` is what the interaction gets as its parameters."""
        assert state._stiffness is not None
        dtype, cell = state.position.dtype, cell_of(state)
        turn = state.clock // PERIOD % len(self.axes)
        axes, offsets = jnp.asarray(self.axes, dtype)[turn], self._offsets(state.position)
        path = strain.Path(axes, None if offsets is None else -offsets * axes)
        (slope, stiffness), overflowed = self._derivatives(at_time, state, path)

        count, ideal = axes.sum(), (self._molecules.max() + 2) * kT
        stiffness += slope  # the path is in exp(λ) − 1
        slope += count * (pressure * cell.volume - ideal)
        stiffness += count**2 * pressure * cell.volume
        # Under tension, or far from equilibrium, the stiffness may be negative.
        stiffness = jnp.maximum(stiffness, count**2 * ideal / 2 + 1e-3 * abs(slope))
        old = state._stiffness[turn]
        mean = jnp.where(
            old > 0, jnp.clip(old, stiffness / _TRUSTED, stiffness * _TRUSTED), stiffness
        )

        mobility = _RELAXED / jnp.maximum(mean, 2 * _RELAXED * kT / _MOST_NOISE**2)
        spread = moves.root(kT * mobility * (2 - mobility * mean))
        limit = _MOST_DRIFT + 3 * spread
        normal = noise.normal(state.key ^ _OWN_NOISE, state.clock, 1, 1, dtype)[0, 0]
        amount = jnp.clip(-mobility * slope, -limit, limit) + spread * normal
        position, cell = path.of_system(System(state.position, cell), jnp.expm1(amount))
        return replace(
            state,
            position=position,
            box=cell.box,
            overflowed=state.overflowed | overflowed,
            _stiffness=state._stiffness.at[turn].set(mean + (stiffness - mean) / _MEMORY),
        )

    def _derivatives(self, at_time: Params, state: Particles, path: strain.Path) -> Any:
        packed = Packed.of(state)
        now = planning.Situation(
            lambda _: at_time,
            packed.coordinates,
            cell_of(state),
            [] if path.moves is None else [path.moves],
            packed.shift[:, : len(state.box)],
        )
        return interactions.strained(path).of(self.interaction, now)

    def _offsets(self, position: jax.Array) -> jax.Array | None:
        """From each molecule's centre. Were bonds stretched, their stiffness would slow the box."""
        sizes = np.bincount(self._molecules)
        if len(sizes) == self.n:
            return None
        centres = jax.ops.segment_sum(position, self._molecules, len(sizes))
        return position - (centres / sizes[:, None].astype(position.dtype))[self._molecules]

    @cached_property
    def _molecules(self) -> np.ndarray:
        """`[n]`, numbered from 0. Any grouping samples the same ensemble."""
        bonds = [x.indices for x in interactions.terms_of(self.interaction) if isinstance(x, Bonds)]
        pairs = np.concatenate([np.zeros((0, 2), int), *bonds])
        graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (self.n, self.n))
        labels = csgraph.connected_components(graph)[1]
        is_large = np.bincount(labels)[labels] > _LARGEST_MOLECULE
        alone = self.n + np.arange(self.n)
        return np.asarray(np.unique(np.where(is_large, alone, labels), return_inverse=True)[1])


def _where(
    flag: jax.Array, change: Callable[[Particles], Particles], state: Particles
) -> Particles:
    """The state, changed if `flag`. It costs nothing unless some replica's is raised."""
    changed = lambda old: jax.tree.map(partial(jnp.where, flag), change(old), old)
    found: Particles = lax.cond(largest_of_replicas(flag), changed, lambda same: same, state)
    return found
