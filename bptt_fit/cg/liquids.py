"""A state point under a model: its dynamics, and what is observed of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.cg import histograms, units
from bptt_fit.cg.model import Model
from bptt_fit.cg.points import StatePoint

_FRICTION = 1.0  # 1/ps: quick to take heat away, and too weak to slow diffusion much
_INTERVAL, _LEAST_STEPS = 0.1, 10  # ps, in which a bead crosses from one knot to the next


@dataclass(frozen=True, eq=False)
class Liquid:
    """`others` are the user's own interactions, which `interaction` includes."""

    point: StatePoint
    model: Model
    others: Sequence[Any]
    dt: float
    interaction: md.Interaction
    curves: histograms.Observable

    @classmethod
    def of(cls, point: StatePoint, model: Model, others: Sequence[Any], dt: float) -> Self:
        interaction = sum(others, model.interaction(point.system))
        curves = histograms.observable(point.system, point.curves)
        return cls(point, model, others, float(dt), interaction, curves)

    @property
    def interval(self) -> int:
        """The steps from one frame to the next."""
        return max(_LEAST_STEPS, round(_INTERVAL / self.dt))

    def dynamics(self, *, barostat: bool = False) -> bf.Dynamics:
        system, pressure = self.point.system, self.point.pressure
        return md.langevin(
            self.interaction,
            n=len(system),
            box=system.box,
            kT=system.kT,
            dt=self.dt,
            gamma=_FRICTION,
            mass=system.mass,
            positions=system.position,
            pressure=pressure.bar * units.BAR if barostat and pressure else None,
        )

    def observe(self, params: Any, state: Any) -> dict[str, jax.Array]:
        """Each curve by its key's name, and the `pressure` if that is a target."""
        found = self.curves(state)
        if self.point.pressure:
            found["pressure"] = md.pressure(self.interaction, params, state, self.point.system.kT)
        return found
