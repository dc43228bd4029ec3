"""Particles under an interaction and an integrator, as a `Dynamics`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bptt_fit import kernels
from bptt_fit.cell import Cell
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators.rollout import ManySteps
from bptt_fit.kernels.neighbors import largest_of_replicas
from bptt_fit.md import (
    arguments,
    curves,
    ellipsoids,
    interactions,
    long_bonds,
    moves,
    planning,
    rotation,
    rounding,
    scales,
    schedules,
    spinning,
    tables,
)
from bptt_fit.md.barostat import Barostat
from bptt_fit.md.coordinates import Packed
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.state import Particles, cell_of, check_state, key_words
from bptt_fit.md.terms.lists import ListTerm
from bptt_fit.parts import Composed
from bptt_fit.trees import is_traced, reads_first, shapes
from bptt_fit.types import Dynamics, Flags, Params

# A kernel call tabulates the schedule for each of its steps, so long runs are cut into pieces.
_LONGEST_CALL = 1000

_RUNAWAY = (
    "Particles are flying apart: one crosses half of the box in a step, or is 10,000 boxes away. "
    "Lower dt, or start from a state without overlaps."
)
_ACTIVE = (
    "its md.{} term has no energy, so it samples no Boltzmann distribution. If that force is a "
    "gradient, write it as an energy"
)
_NEGATIVE_KT = "kT(params, time) is below zero. Bound the parameter that sets it, or learn log kT."


class Numbers(NamedTuple):
    """An integrator's constants. They reach the kernel as data, so a sweep compiles it once."""

    dt: Any
    gamma: Any
    rotational_gamma: Any
    kT: Any
    """None if the temperature is a function."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulator(Composed, ManySteps):
    """The checked arguments of a call such as `md.langevin`."""

    integrator: moves.Integrator
    interaction: Interaction
    barostat: Barostat | None
    n: int
    cell: Cell
    """At the start, in NumPy."""
    numbers: Numbers
    temperature: Callable[[Params, jax.Array], Any] | None
    schedule: Callable[[Params, jax.Array], Params]
    mass: Any
    inertia: Any
    """None for points."""
    positions: Callable[[jax.Array], Any]
    orientations: Callable[[jax.Array], Any]
    length: float
    """The scale of the distances that matter."""
    given: Mapping[str, Any]
    """The arguments as the user gave them."""

    def parts(self) -> Mapping[str, Any]:
        return self.given

    def dynamics(self) -> Dynamics:
        active = interactions.term_without_energy(self.interaction)
        return Dynamics(
            self.init,
            self,
            advance=self.advance,
            faults=self.faults,
            cautions=self.cautions,
            energy=None if active else self.energy,
            kT=self.bath if self._has_bath else None,
            driven=_ACTIVE.format(active) if active else self.driven,
            kinetic_energy=self.kinetic_energy if self.integrator.has_momenta else None,
            describe=self.describe,
            protocol=self.protocol,
        )

    def init(self, key: jax.Array, params: Params) -> Particles:
        self._check_scales(jnp.result_type(float))
        kernels.prepare(self.interaction.backend, jnp.result_type(float))
        with jax.ensure_compile_time_eval():
            at_start = self.schedule(params, jnp.zeros(()))
        interactions.probe(self.interaction, at_start, self.cell.dimension)
        state: Particles = self._compiled_init(key, params)
        return state

    def __call__(self, params: Params, state: Particles) -> Particles:
        """One step."""
        return self.advance(params, state, 1)

    def advance(self, params: Params, state: Particles, steps: int) -> Particles:
        self._check(state)
        check_count("steps", steps, 0, MAX_STEPS)
        moved: Particles = self._compiled_advance(self.numbers, params, state, steps)
        return moved

    def trajectory(self, params: Params, state: Particles, steps: int) -> Particles:
        self._check(state)
        states: Particles = self._compiled_trajectory(self.numbers, params, state, steps)
        return states

    def faults(self, params: Params, state: Particles) -> Flags:
        cell = cell_of(state)
        # Along an open axis, the box may be a mere formality.
        sizes = cell.where_periodic(cell.heights, jnp.maximum(cell.heights, 2 * self.length))
        runaway = jnp.any(jnp.abs(cell.above_faces(state.position)) > 1e4 * sizes)
        if state.momentum is not None:
            stride = state.momentum * self.numbers.dt / state.mass[..., None]
            runaway |= jnp.any(jnp.abs(cell.above_faces(stride)) > sizes / 2)
        kT = self._kT(self.numbers, params, state.time - self.numbers.dt / 2)
        of_box = {interactions.SMALL_BOX: interactions.too_small(self.interaction, cell)}
        flags = {
            interactions.OVERFLOW: state.overflowed,
            _RUNAWAY: runaway,
            **(self.barostat.faults(cell, self.cell) if self.barostat else of_box),
            **interactions.term_faults(self.interaction, self.schedule(params, state.time), cell),
            _NEGATIVE_KT: kT < 0,
        }
        if self._linked:
            flags[long_bonds.TOO_LONG] = self._has_long_bonds(params, state, kT)
        if spinning.is_top(self.inertia, self.cell.dimension) and self.integrator.has_momenta:
            flags[spinning.TOO_FAST] = spinning.loses_energy(state, self.numbers.dt)
        return flags

    def cautions(self, params: Params) -> Flags:
        start = jnp.zeros(())
        at_start = jax.tree.map(jnp.asarray, self.schedule(params, start))
        kT = self._kT(self.numbers, params, start)
        dimension = self.cell.dimension
        spacing = float(self.cell.volume / self.n) ** (1 / dimension)
        flags = interactions.of_any_term(
            self.interaction, lambda term: term.cautions(at_start, dimension, kT, spacing)
        )
        if self.inertia is not None and not self.integrator.has_momenta:
            flags[spinning.TOO_FAR] = spinning.turns_too_far(
                self.inertia,
                self.cell.dimension,
                kT,
                self.numbers.dt,
                self.numbers.rotational_gamma,
            )
        return flags

    def energy(self, params: Params, state: Particles) -> jax.Array:
        place = state.position, state.orientation, state.box, state.periodic
        at_time = self.schedule(params, state.time)
        energy = interactions.total(interactions.SAMPLED_ENERGY, self.interaction, at_time, *place)
        if self.barostat:
            energy += self.barostat.pressure_at(params, state.time) * cell_of(state).volume
        return jnp.asarray(energy)

    def kinetic_energy(self, params: Params, state: Particles) -> jax.Array:
        energy = lambda momentum, inertia: jnp.sum(momentum * (momentum / inertia)) / 2
        turning = 0 if state.inertia is None else energy(state.angular_momentum, state.inertia)
        return energy(state.momentum, state.mass[..., None]) + turning

    def bath(self, params: Params) -> jax.Array:
        return self._kT(self.numbers, params, jnp.zeros(()))

    def driven(self, params: Params) -> bool:
        return any(reads_first(self._conditions, jnp.zeros(()), params))

    def describe(self, params: Params) -> dict[str, Any]:
        at_start = self.schedule(params, jnp.zeros(()))
        terms = interactions.terms_of(self.interaction)
        found = tables.describe(terms, at_start, self.n, self.cell.dimension)
        found |= ellipsoids.describe(at_start, self.cell.dimension)
        for term in terms:
            found |= term.describe(at_start, self.cell.dimension)
        conditions = curves.Conditions(self.cell, float(self.bath(params)), self._some_start)
        found |= tables.of_curves(terms, at_start, conditions)
        constants = {
            "box": self.cell.box,
            **({} if all(self.cell.periodic) else {"periodic": self.cell.periodic}),
            "kT": self.bath(params),
            "mass": self.mass,
            "dt": self.numbers.dt,
        }
        if self.barostat:
            constants["pressure"] = self.barostat.pressure_at(params, jnp.zeros(()))
        return found | {name: np.asarray(value) for name, value in constants.items()}

    def protocol(self, params: Params, steps: int) -> dict[str, Any]:
        return schedules.tabulate(partial(self._conditions, params=params), steps * self.numbers.dt)

    @property
    def _has_bath(self) -> bool:
        """Whether some freedom feels friction and noise."""
        _, gamma, rotational, kT = self.numbers
        zero = lambda x: x is not None and not is_traced(x) and x == 0
        return not (zero(kT) or (zero(gamma) and (self.inertia is None or zero(rotational))))

    @property
    def _linked(self) -> list[ListTerm]:
        return long_bonds.linked(interactions.terms_of(self.interaction))

    def _conditions(self, time: jax.Array, params: Params) -> dict[str, Any]:
        """All that may change with time."""
        found = {"kT": self._kT(self.numbers, params, time), "params": self.schedule(params, time)}
        return found | (
            {"pressure": self.barostat.pressure_at(params, time)} if self.barostat else {}
        )

    def _some_start(self) -> np.ndarray:
        return np.asarray(self.positions(jax.random.key(0)))

    def _has_long_bonds(self, params: Params, state: Particles, kT: jax.Array) -> jax.Array:
        now, cell = self.schedule(params, state.time), cell_of(state)
        rows = jnp.column_stack([x for x in (state.position, state.orientation) if x is not None])
        found = jnp.array(False)
        for index, term in enumerate(self._linked):
            found |= long_bonds.rests_beyond(term, now, state.position, cell)
            if state._overstretched is not None:
                pulls = partial(long_bonds.pulls_beyond, term, now, rows, cell, kT)
                stretched = state._overstretched[index]
                found |= stretched & lax.cond(largest_of_replicas(stretched), pulls, lambda: False)
        return found

    def _check_scales(self, dtype: Any) -> None:
        friction = None if self.integrator.has_momenta else self.numbers.gamma
        scales.check_motion(self.length, self.mass, self.numbers.dt, friction, dtype)
        if spinning.is_top(self.inertia, self.cell.dimension):
            scales.check_moments(self.inertia, dtype)

    def _check(self, state: Particles) -> None:
        """Refuse a state that `init` could not have made."""
        oriented, inertial = self.inertia is not None, self.integrator.has_momenta
        check_state(state, self.n, self.cell, oriented=oriented, inertial=inertial)
        if not self.barostat:  # under one, it is a fault
            cutoff = interactions.longest_cutoff(self.interaction)
            arguments.fits_box("The cutoff", cutoff, state.box, self.cell.periodic)
        self._check_scales(jnp.result_type(state.position, jnp.float32))

    @cached_property
    def _compiled_init(self) -> Callable[..., Any]:
        return jax.jit(self._init)

    @cached_property
    def _compiled_advance(self) -> Callable[..., Any]:
        return jax.jit(self._advance, static_argnums=3)

    @cached_property
    def _compiled_trajectory(self) -> Callable[..., Any]:
        return jax.jit(self._trajectory, static_argnums=3)

    def _kT(self, numbers: Numbers, params: Params, time: jax.Array) -> jax.Array:
        kT = numbers.kT if self.temperature is None else self.temperature(params, time)
        if jnp.ndim(kT):
            raise ValueError(f"kT(params, time) must return one number; got shape {jnp.shape(kT)}.")
        return jnp.asarray(kT, time.dtype)

    def _init(self, key: jax.Array, params: Params) -> Particles:
        place, turn, push, noise = jax.random.split(key, 4)
        shape, time = (self.n, self.cell.dimension), jnp.zeros((), float)
        position = jnp.asarray(self.positions(place), float)
        if position.shape != shape:
            raise ValueError(
                f"positions must have shape {list(shape)}; got {list(position.shape)}."
            )
        mass, kT = jnp.asarray(self.mass, float), self._kT(self.numbers, params, time)

        pushes, spins = jax.random.normal(push, (2, *shape))

        def thermal(normals: jax.Array, inertia: jax.Array) -> Any:
            return moves.thermal(normals, inertia, kT) if self.integrator.has_momenta else None

        orientation = inertia = angular_momentum = None
        if self.inertia is not None:
            given = self.orientations(turn)
            orientation = interactions.checked_orientation("orientations", given, position)
            inertia = jnp.asarray(self.inertia, float)
            angular_momentum = thermal(spins if shape[1] == 3 else spins[:, 0], inertia)
        return Particles(
            position,
            orientation,
            thermal(pushes, mass[..., None]),
            angular_momentum,
            mass,
            inertia,
            jnp.asarray(self.cell.box, float),
            time,
            key_words(noise),
            jnp.zeros((), jnp.uint32),
            jnp.zeros((), bool),
            self.cell.periodic,
            _position_error=jnp.zeros_like(position),
            _orientation_error=jax.tree.map(jnp.zeros_like, orientation) if shape[1] == 2 else None,
            _time_error=jnp.zeros_like(time),
            _overstretched=jnp.zeros(len(self._linked), bool) if self._linked else None,
            _stiffness=self._no_stiffness(position.dtype),
        )

    def _advance(self, numbers: Numbers, params: Params, state: Particles, steps: int) -> Particles:
        numbers, state = self._settled(numbers, state)
        run = partial(self._run, numbers, params)
        if self.barostat and steps:
            return self.barostat.advance(
                run, partial(self._rescaled, numbers, params), state, steps
            )
        pieces, rest = divmod(steps, _LONGEST_CALL)
        if pieces:
            piece = lambda state, _: (run(state, _LONGEST_CALL, _LONGEST_CALL), None)
            state, _ = lax.scan(piece, state, length=pieces)
        return run(state, rest, rest) if rest else state

    def _trajectory(self, numbers: Numbers, params: Params, state: Particles, steps: int) -> Any:
        """All of its states are kept, so a schedule's table is no reason to cut it up."""
        numbers, state = self._settled(numbers, state)
        if not self.barostat:
            return self._run(numbers, params, state, steps, steps, every_step=True)
        step = jax.checkpoint(partial(self._advance, numbers, params, steps=1), prevent_cse=False)
        return lax.scan(lambda state, _: (step(state),) * 2, state, length=steps)[1]

    def _settled(self, numbers: Numbers, state: Particles) -> tuple[Numbers, Particles]:
        """With the types that a run returns, since a scan's must hold still."""
        dtype = jnp.result_type(state.position, jnp.float32)
        if shapes(state._stiffness) != shapes(fresh := self._no_stiffness(dtype)):
            state = replace(state, _stiffness=fresh)  # it comes from a system with another barostat
        state = jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, state)
        if state.orientation is not None and self.cell.dimension == 3:
            state = state.replace(orientation=rotation.normalized(state.orientation))
        return jax.tree.map(lambda x: jnp.asarray(x, dtype), numbers), state

    def _no_stiffness(self, dtype: Any) -> jax.Array | None:
        return jnp.zeros(len(self.barostat.axes), dtype) if self.barostat else None

    def _rescaled(self, numbers: Numbers, params: Params, state: Particles) -> Particles:
        assert self.barostat is not None
        kT = self._kT(numbers, params, state.time)
        pressure = self.barostat.pressure_at(params, state.time)
        return self.barostat.moved(self.schedule(params, state.time), state, kT, pressure)

    def _run(
        self,
        numbers: Numbers,
        params: Params,
        state: Particles,
        room: int,
        steps: Any,
        *,
        every_step: bool = False,
    ) -> Particles:
        """One call of a kernel. `steps` may be traced, and is at most `room`."""
        dimension, dt = self.cell.dimension, numbers.dt
        packed = Packed.of(state)
        coordinates, momenta = packed.coordinates, packed.momenta
        time_at = lambda stage: state.time + rounding.with_error(stage * dt, state._time_error)
        turning = coordinates.shape[1] - dimension
        noise_size = dimension + min(turning, 3) if self.integrator.has_friction else 0
        # What differs between particles travels with them; the rest is the same in every lane.
        inertias: dict[str, Any] = {
            "mass": (state.mass, 0),
            "inertia": (state.inertia, int(dimension == 3)),
        }
        own = {
            name: value.reshape(self.n, -1)
            for name, (value, rank) in inertias.items()
            if value is not None and value.ndim > rank
        }

        def move(stage: Any, q: Any, p: Any, attributes: Any, noise: Any) -> Any:
            starts = np.cumsum([0, *(columns.shape[1] for columns in own.values())])
            pieces = jnp.split(attributes, starts[:-1] + len(attributes) - starts[-1])
            found = dict(zip(own, pieces[1:], strict=True))
            mass, inertia = (found.get(name, value) for name, (value, _) in inertias.items())
            kT = self._kT(numbers, params, time_at(stage.astype(dt.dtype) + 0.5))
            body = lambda part, *rest: moves.Body(q[part], p[part], noise[part], *rest)
            centre = body(np.s_[:dimension], mass, numbers.gamma)
            turn = body(np.s_[dimension:], inertia, numbers.rotational_gamma) if turning else None
            return self.integrator.advance(centre, turn, dt, kT)

        now = planning.Situation(
            lambda stage: self.schedule(params, time_at(stage.astype(dt.dtype))),
            coordinates,
            cell_of(state),
            list(own.values()),
            packed.shift[:, :dimension],
        )
        plan = interactions.plan(self.interaction, now)
        sizes = coordinates.shape[1], coordinates.shape[1], plan.attributes.shape[1], noise_size
        rows = (jax.ShapeDtypeStruct((size,), dt.dtype) for size in sizes)
        run = kernels.Integration(
            plan=plan,
            momenta=momenta,
            move=kernels.Traced.of(move, np.int32(0), *rows),
            kicks=self.integrator.kicks(dt) * (steps > 0),
            key=state.key,
            clock=state.clock,
            length=jnp.asarray(steps, jnp.int32),
            steps=room,
            noise_size=noise_size,
            every_step=every_step,
        )
        moved, momenta, overflowed = kernels.integrate(run)

        def after(steps: Any, moved: jax.Array, momenta: jax.Array) -> Particles:
            elapsed = rounding.with_error(steps * dt, state._time_error)
            time, time_error = rounding.add(state.time, elapsed, state._time_error)
            return packed.unpack(moved, momenta).replace(
                time=time,
                _time_error=time_error,
                clock=state.clock + jnp.asarray(steps, jnp.uint32),
                overflowed=state.overflowed | overflowed,
                _overstretched=self._overstretched(state, coordinates, moved),
            )

        if every_step:
            return jax.vmap(after)(jnp.arange(1, room + 1), moved, momenta)
        return after(steps, moved, momenta)

    def _overstretched(self, state: Particles, before: jax.Array, after: jax.Array) -> Any:
        if state._overstretched is None:
            return None
        old, new = (x[:, : self.cell.dimension] for x in (before, after))
        changed = [long_bonds.changed_images(x, old, new, cell_of(state)) for x in self._linked]
        return state._overstretched | jnp.stack(changed)
