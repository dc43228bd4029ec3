"""From a system and its targets to an experiment."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.cg import checking, curves, describing, mistakes, picture, units
from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import Key
from bptt_fit.cg.liquids import Liquid
from bptt_fit.cg.model import Model
from bptt_fit.cg.points import StatePoint, check_cutoff, owner
from bptt_fit.cg.splines import Spline
from bptt_fit.cg.system import System, check_key, keys, thermal_speed
from bptt_fit.cg.targets import FixedTerm, Target, as_frames
from bptt_fit.errors import InputError

_MOST_PARAMETERS, _MOST_TYPES = 2048, 32
_LONGEST_DT = 0.2  # ps
_REPLICAS = 8
_ITERATIONS, _WITH_PRESSURE = 12, 16
_FRAMES, _FRAMES_EACH = 1024, 8  # in an iteration, at least; and for each parameter
_WARM_UP, _BURN_IN = 50, 10  # in intervals between frames
_LONGEST_STEP = 1.5  # kT
_MATCHING_STEPS = 6

# What counts as much as a miss of 1% of a curve's scale.
_CURVE, _PRESSURE, _FORCE = 0.01, 50 * units.BAR, 0.1


def fit(
    system: System | Mapping[str, System],
    targets: Sequence[Target] | Mapping[str, Sequence[Target]],
    *,
    dt: float,
    fixed: Sequence[FixedTerm | md.Interaction] = (),
    start: Any = None,
) -> bf.Experiment:
    """An experiment that fits a potential for each target's curve, and checks them all.

    In the loss, an error of 0.01 in a g(r) counts as much as 1% of another curve's peak, or 50 bar.
    LAMMPS can exclude beads up to three bonds apart, or whole molecules, so only those can be
    exported.

    Args:
        system: a `System`; or several state points, as a dict by name.
        targets: a list of `rdf`, `bond` and so on; or a dict of lists, with the same names. State
            points share the potentials of beads that have the same types.
        dt: the time step, in ps.
        fixed: terms that are not fitted: each a `term`, or any interaction of `md`. Only the first
            kind is exported.
        start: frames of the beads with their forces. The potentials then start from force
            matching, and not from Boltzmann's inversion.
    """
    points = _points(system, targets, dt)
    if not (
        isinstance(fixed, Sequence)
        and all(isinstance(x, FixedTerm | md.Interaction) for x in fixed)
    ):
        raise InputError("fixed must be a list of cg.term and of interactions such as md.coulomb.")
    terms = [x for x in fixed if isinstance(x, FixedTerm)]
    others = [x for x in fixed if isinstance(x, md.Interaction)]
    model = _model(list(points.values()), terms, float(dt), is_whole=not others)
    liquids = {name: Liquid.of(point, model, others, dt) for name, point in points.items()}
    first = next(iter(liquids.values()))
    mistakes.check_exclusions(first.point.system)

    size = sum(spline.size for spline in model.splines.values())
    is_noisy = any(point.pressure for point in points.values())
    windows = math.ceil(max(_FRAMES * (2 if is_noisy else 1), _FRAMES_EACH * size) / _REPLICAS)
    simulations: dict[str, Any] = {}
    weights = {}
    for name, liquid in liquids.items():
        describe = partial(describing.describe, liquid)
        simulations[name] = bf.reweighting(
            dataclasses.replace(liquid.dynamics(), describe=describe),
            _loss(liquid),
            windows=windows,
            steps_per_window=liquid.interval,
            burn_in=_BURN_IN * liquid.interval,
        )
        if forces := liquid.point.forces:
            label = f"{name} forces".strip()
            simulations[label] = _force_matching(liquid, forces.frames)
            weights[label] = forces.weight / (_FORCE**2 * np.nanmean(forces.frames["force"] ** 2))
    named = {name or "structure": simulation for name, simulation in simulations.items()}
    simulation = bf.state_points(named, weights) if len(named) > 1 else next(iter(named.values()))

    rule = bf.optim.kfac(_rate, max_step=_LONGEST_STEP, max_dense=_MOST_PARAMETERS)
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update),
        model.start if start is None else _matched(first, as_frames(start)),
        rule.init,
        simulation.dynamics.init,
        replicas=_REPLICAS,
        iterations=_WITH_PRESSURE if is_noisy else _ITERATIONS,
        persistent=True,
        warm_up=_WARM_UP * first.interval,
        evaluate=partial(checking.check, liquids),
        summary=checking.table,
        figure=picture.page,
    )


def _rate(iteration: jax.Array) -> jax.Array:
    """Gauss-Newton reaches the noise in about six steps. The rest average that away."""
    return jnp.minimum(0.8, 2 / jnp.maximum(iteration - 3, 1))


def _points(system: Any, targets: Any, dt: Any) -> dict[str, StatePoint]:
    """By name. A single one has none."""
    if not (isinstance(dt, Real) and 0 < float(dt) <= _LONGEST_DT):
        raise InputError(f"dt must be a time step in ps, such as 0.004 for 4 fs; got {dt!r}.")
    systems, lists = (x if isinstance(x, Mapping) else {"": x} for x in (system, targets))
    if not systems or systems.keys() != lists.keys():
        raise InputError("For state points, system and targets must be dicts with the same names.")
    return {str(name): StatePoint.of(systems[name], lists[name], float(dt)) for name in systems}


def _model(points: list[StatePoint], terms: list[FixedTerm], dt: float, is_whole: bool) -> Model:
    """If it `is_whole`, no other interaction can hold the beads apart or together."""
    systems, splines = [point.system for point in points], {}
    for key in sorted({key for point in points for key in point.curves}):
        having = [point for point in points if key in point.curves]
        kT = np.mean([point.system.kT for point in having]) / systems[0].kT
        stride = dt * max(thermal_speed(point.system, key) for point in having)
        splines[key] = Spline.of(key, _mean([point.curves[key] for point in having]), kT, stride)
    if not all(point.curves or point.pressure for point in points) or not splines:
        raise InputError("Each system needs a target, and some target must be a curve.")
    if (size := sum(spline.size for spline in splines.values())) > _MOST_PARAMETERS:
        raise InputError(
            f"These {len(splines)} curves need {size:,} parameters, and the limit is "
            f"{_MOST_PARAMETERS:,}. Fit some in a simpler system first, and pass them in fixed=."
        )
    for term in terms:
        check_key(term.key, systems)
        mistakes.check_term(term, systems, dt, is_fitted=term.key in splines)
    model = Model.of(splines, terms, systems)
    for point in points:
        _check_complete(point, model, is_whole)
    return model


def _check_complete(point: StatePoint, model: Model, is_whole: bool) -> None:
    system = point.system
    if (count := len(np.unique(system.types))) > _MOST_TYPES:
        raise InputError(f"The system has {count} types of bead, and the limit is {_MOST_TYPES}.")
    check_cutoff(system, Key("longest pair potential", ()), model.cutoff)
    for kind, target in (("pair", "rdf"), ("bond", "bond")):
        if is_whole and (
            bare := [key for key in keys(system, kind) if key not in model.potentials]
        ):
            raise InputError(
                f"The {bare[0]} has no potential. Add a cg.{target} to the targets, or a cg.term "
                "to fixed. If it is to have none, give that term an energy of 0."
            )
    if point.pressure and not any(key in model.splines for key in keys(system, "pair")):
        raise InputError("A pressure or a density is met by a pair potential. Add a cg.rdf.")


def _mean(given: list[Curve]) -> Curve:
    """Over state points, on the finest of their bins."""
    if len(given) == 1:
        return given[0]
    spacing = min(curve.spacing for curve in given)
    low, high = min(curve.x[0] for curve in given), max(curve.x[-1] for curve in given)
    x = np.linspace(low, high, round((high - low) / spacing) + 1)
    slack = lambda curve: (x >= curve.edges[0]) & (x <= curve.edges[-1])
    return Curve(
        x,
        np.average([np.interp(x, *one) for one in given], 0, [slack(one) + 1e-9 for one in given]),
    )


def _loss(liquid: Liquid) -> Any:
    """Each curve is smoothed by its B-splines, to about as many numbers as it has parameters."""
    smoothing, wanted, tolerances = {}, {}, {}
    for key, curve in liquid.point.curves.items():
        basis, name = liquid.model.splines[key].bumps(curve.x), str(key)
        basis = basis[:, basis.sum(0) > 0.1]
        smoothing[name] = (basis / basis.sum(0)).T
        wanted[name], tolerances[name] = (
            smoothing[name] @ curve.y,
            _CURVE * curves.scale(key, curve),
        )
    if pressure := liquid.point.pressure:
        smoothing["pressure"] = np.ones((1, 1))
        wanted["pressure"], tolerances["pressure"] = pressure.bar * units.BAR, _PRESSURE

    def smoothed(params: Any, state: Any) -> dict[str, jax.Array]:
        found = liquid.observe(params, state)
        return {name: (found[name] * rows).sum(1) for name, rows in smoothing.items()}

    def misfit(params: Any, mean: dict[str, jax.Array]) -> Any:
        return sum(jnp.mean(((mean[k] - wanted[k]) / tolerances[k]) ** 2) for k in mean)

    return bf.ensemble_loss(smoothed, misfit)


def _force_matching(liquid: Liquid, frames: Mapping[str, Any]) -> Any:
    system = owner(liquid.point.system, frames)
    return bf.force_matching(sum(liquid.others, liquid.model.interaction(system)), frames)


def _matched(liquid: Liquid, frames: Mapping[str, Any]) -> Any:
    """The parameters after a few steps of force matching."""
    simulation, params = _force_matching(liquid, frames), liquid.model.start
    rule = bf.optim.kfac(decay=0.7, max_step=2 * _LONGEST_STEP, max_dense=_MOST_PARAMETERS)
    step, state = bf.fit_bptt(simulation, rule.update), rule.init(params)
    keys = jax.random.split(jax.random.key(0), _REPLICAS)
    replicas = jax.vmap(simulation.dynamics.init, (0, None))(keys, params)
    for _ in range(_MATCHING_STEPS):
        params, state, results, *_ = step(params, state, replicas, None)
        replicas = results.state
        if results.info.rejected:
            raise InputError("The start's forces cannot be matched: some beads lie in one place.")
    return params
