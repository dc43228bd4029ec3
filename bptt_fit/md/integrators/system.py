"""Check the arguments that all integrators take, and make a `Dynamics` of them."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from bptt_fit import parts
from bptt_fit.cell import Box, Cell, Periodic
from bptt_fit.checks import check_number, check_numbers
from bptt_fit.md import arguments, interactions, long_bonds, placement
from bptt_fit.md.barostat import Barostat, Coupling
from bptt_fit.md.dynamics.model import Numbers
from bptt_fit.md.dynamics.simulator import Simulator
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.moves import Integrator
from bptt_fit.trees import is_traced
from bptt_fit.types import Dynamics, Params

Condition: TypeAlias = float | Callable[[Params, jax.Array], ArrayLike]
Schedule: TypeAlias = Callable[[Params, jax.Array], Params]
Start: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike] | None
Inertia: TypeAlias = ArrayLike | Sequence[float]


def dynamics(
    integrator: Integrator,
    interaction: Interaction,
    *,
    n: int,
    box: Box,
    kT: Condition,
    dt: float,
    gamma: float = 1.0,
    positions: Start = None,
    orientations: Start = None,
    mass: Inertia = 1.0,
    inertia: Inertia = 1.0,
    rotational_gamma: float | None = None,
    schedule: Schedule | None = None,
    periodic: Periodic = True,
    pressure: Condition | None = None,
    coupling: Coupling = "isotropic",
) -> Dynamics:
    """Particles that `integrator` moves. The other arguments are those of `md.langevin`."""
    rotational = gamma if rotational_gamma is None else rotational_gamma
    limit = {"least": 0.0} if integrator.has_momenta else {"above": 0.0}
    check_number("gamma", gamma, **limit)
    check_number("rotational_gamma", rotational, **limit)
    friction = (gamma, rotational) if integrator.has_friction else (0.0, 0.0)
    arguments.known("box", box, "To vary it, use state.replace(box=...).")
    cell = Cell.checked(box, periodic)
    interactions.check_sizes(interaction, n, box, periodic)
    if schedule is not None and not callable(schedule):
        raise TypeError(f"schedule must be a function (params, time) -> params; got {schedule!r}.")
    check_number("dt", dt, above=0)
    if not callable(kT):
        check_number("kT", kT, least=0)
    dimension, oriented = cell.dimension, interactions.is_oriented(interaction)
    if orientations is not None and not oriented:
        raise ValueError(
            "orientations were given, but the interaction has no oriented term, so its particles "
            "are points. Use md.oriented_pair, or leave them out."
        )
    if positions is None and long_bonds.linked(interactions.terms_of(interaction)):
        warnings.warn(
            "The default start scatters bonded partners over the box. Pass positions= that keep "
            "each bond near its length, as from md.place_chains or md.place_molecules.",
            stacklevel=3,
        )
    turns = (n, 4) if dimension == 3 else (n,)
    if isinstance(positions, tuple) and any(np.ndim(x) == 2 for x in positions):
        raise TypeError("positions is a tuple of arrays. md.place_chains gives (positions, bonds).")
    of_time = lambda shapes: (shapes.params, parts.real())
    scheduled = lambda x: x._replace(params=jax.eval_shape(cast(Any, schedule), *of_time(x)))
    given = parts.given(
        dynamics,
        integrator=integrator.name,
        interaction=parts.Within(scheduled, interaction) if schedule else interaction,
        n=n,
        box=cell.box,
        periodic=all(cell.periodic) or np.array(cell.periodic),
        kT=parts.called(kT, of_time),
        dt=dt,
        gamma=gamma if integrator.has_friction else None,
        rotational_gamma=rotational if oriented and rotational != gamma else None,
        positions=_as_part(positions),
        orientations=_as_part(orientations),
        mass=_as_part(mass),
        inertia=_as_part(inertia),
        schedule=parts.called(schedule, of_time),
        pressure=parts.called(pressure, of_time),
        coupling=coupling,
    )
    sized = interactions.sized(interaction, n, box, periodic, moves=pressure is not None)
    spread_out = partial(placement.spread_out, n=n, cell=cell)
    random_turns = partial(_random_turns, shape=turns)
    return Simulator(
        integrator=integrator,
        interaction=sized,
        barostat=Barostat.checked(sized, n, cell, pressure, coupling),
        n=n,
        cell=cell,
        numbers=Numbers(dt, *friction, None if callable(kT) else kT),
        temperature=kT if callable(kT) else None,
        schedule=schedule or (lambda params, _: params),
        mass=_shaped("mass", mass, [(), (n,)]),
        inertia=_moments(inertia, n, dimension) if oriented else None,
        positions=_start("positions", positions, (n, dimension), spread_out),
        orientations=_start("orientations", orientations, turns, random_turns),
        length=interactions.longest_cutoff(interaction) or _extent(positions) or cell.heights.min(),
        given=given,
    ).dynamics()


def _as_part(value: Any) -> Any:
    """A number, an array, or a function of a key."""
    if isinstance(value, list | tuple) and not is_traced(*jax.tree.leaves(value)):
        return np.asarray(value, float)
    return parts.called(value, lambda _: (parts.key(),))


def _extent(positions: Start) -> float:
    """How far apart given positions lie. With no cutoff, the box may be a mere formality."""
    if positions is None or callable(positions) or is_traced(positions):
        return 0.0
    return float(np.ptp(np.asarray(positions), axis=0).max())


def _shaped(name: str, value: Any, shapes: list[tuple[int, ...]]) -> Any:
    check_numbers(name, value, above=0)
    if np.shape(value) not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in shapes[1:])
        raise ValueError(
            f"{name} must be one number or have shape {allowed}; got {list(np.shape(value))}."
        )
    return value if is_traced(value) else np.asarray(value, float)


def _moments(inertia: Any, n: int, dimension: int) -> Any:
    """In 3D, a rank of 2 marks moments that differ between particles. `[3]` means the axes."""
    if dimension == 2:
        return _shaped("inertia", inertia, [(), (n,)])
    moments = _shaped("inertia", inertia, [(), (3,), (n,), (n, 3)])
    return moments[:, None] if moments.shape == (n,) and n != 3 else moments


def _start(name: str, given: Start, shape: tuple[int, ...], default: Any) -> Any:
    if given is None or callable(given):
        return given or default
    if np.shape(given) != shape:
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(np.shape(given))}.")
    if not is_traced(given) and not np.isfinite(given).all():
        raise ValueError(f"{name} holds NaN or infinity. Give every particle a finite value.")
    return lambda _: given


def _random_turns(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if len(shape) == 2:
        return jax.random.normal(key, shape)
    return jax.random.uniform(key, shape, maxval=2 * math.pi)
