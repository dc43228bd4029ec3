"""A model's `Dynamics`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from bptt_fit import kernels
from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.estimators.rollout import ManySteps
from bptt_fit.md import (
    arguments,
    interactions,
    scales,
    schedules,
    spinning,
)
from bptt_fit.md.dynamics import describing, flags, starting, stepping
from bptt_fit.md.dynamics.model import Model
from bptt_fit.md.state import Particles, cell_of, check_state
from bptt_fit.parts import Composed
from bptt_fit.trees import is_traced, reads_first
from bptt_fit.types import Dynamics, Flags, Params

_ACTIVE = (
    "its md.{} term has no energy, so it samples no Boltzmann distribution. If that force is a "
    "gradient, write it as an energy"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulator(Model, Composed, ManySteps):
    """Its methods are the fields of a `Dynamics`, and it is itself the step."""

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
        return flags.faults(self, params, state)

    def cautions(self, params: Params) -> Flags:
        return flags.cautions(self, params)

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

    def driven(self, params: Params) -> bool:
        return any(reads_first(self.conditions, jnp.zeros(()), params))

    def describe(self, params: Params) -> dict[str, Any]:
        return describing.describe(self, params)

    def protocol(self, params: Params, steps: int) -> dict[str, Any]:
        return schedules.tabulate(partial(self.conditions, params=params), steps * self.numbers.dt)

    @property
    def _has_bath(self) -> bool:
        """Whether some freedom feels friction and noise."""
        _, gamma, rotational, kT = self.numbers
        zero = lambda x: x is not None and not is_traced(x) and x == 0
        return not (zero(kT) or (zero(gamma) and (self.inertia is None or zero(rotational))))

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
        return jax.jit(partial(starting.first_state, self))

    @cached_property
    def _compiled_advance(self) -> Callable[..., Any]:
        return jax.jit(partial(stepping.advance, self), static_argnums=3)

    @cached_property
    def _compiled_trajectory(self) -> Callable[..., Any]:
        return jax.jit(partial(stepping.trajectory, self), static_argnums=3)
