"""The checked arguments of a call such as `md.langevin`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bptt_fit.cell import Cell
from bptt_fit.md import (
    interactions,
    long_bonds,
    moves,
)
from bptt_fit.md.barostat import Barostat
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.lists import ListTerm
from bptt_fit.types import Params


class Numbers(NamedTuple):
    """An integrator's constants. They reach the kernel as data, so a sweep compiles it once."""

    dt: Any
    gamma: Any
    rotational_gamma: Any
    kT: Any
    """None if the temperature is a function."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """Particles under an interaction and an integrator."""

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

    @property
    def linked(self) -> list[ListTerm]:
        return long_bonds.linked(interactions.terms_of(self.interaction))

    def kT_at(self, numbers: Numbers, params: Params, time: jax.Array) -> jax.Array:
        kT = numbers.kT if self.temperature is None else self.temperature(params, time)
        if jnp.ndim(kT):
            raise ValueError(f"kT(params, time) must return one number; got shape {jnp.shape(kT)}.")
        return jnp.asarray(kT, time.dtype)

    def bath(self, params: Params) -> jax.Array:
        return self.kT_at(self.numbers, params, jnp.zeros(()))

    def conditions(self, time: jax.Array, params: Params) -> dict[str, Any]:
        """All that may change with time."""
        found = {
            "kT": self.kT_at(self.numbers, params, time),
            "params": self.schedule(params, time),
        }
        return found | (
            {"pressure": self.barostat.pressure_at(params, time)} if self.barostat else {}
        )

    def no_stiffness(self, dtype: Any) -> jax.Array | None:
        return jnp.zeros(len(self.barostat.axes), dtype) if self.barostat else None
