"""One set of parameters fitted to several simulations at once."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bptt_fit import trees
from bptt_fit.estimators import rollout
from bptt_fit.estimators.base import Estimator
from bptt_fit.types import Dynamics, Flags, Jackknife, Params, PyTree, Results, State


def state_points(
    simulations: Mapping[str, Estimator], weights: Mapping[str, float] | None = None
) -> "StatePoints":
    """A simulation whose loss is the weighted sum of several simulations' losses.

    Each may have its own system, size, loss and estimator. A replica of the whole is a dict with
    a replica of each, which `simulation.dynamics.init` makes. A fault in one drops that sample of
    all. Each one's loss is recorded as the metric `<name>/loss`.

    Args:
        simulations: by name. They need the same number of windows.
        weights: by name; 1 for a name that is left out.
    """
    if not (
        isinstance(simulations, Mapping)
        and simulations
        and all(isinstance(k, str) and isinstance(s, Estimator) for k, s in simulations.items())
    ):
        raise TypeError(
            'state_points takes estimators by name, as in {"cold": reweighting(...), "hot": ...}; '
            f"got {simulations!r}."
        )
    if len(set((windows := {name: s.windows for name, s in simulations.items()}).values())) > 1:
        raise ValueError(f"The state points must have the same number of windows; got {windows}.")
    given: dict[str, Any] = dict.fromkeys(simulations, 1.0) | dict(weights or {})
    if given.keys() != simulations.keys() or not all(
        isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in given.values()
    ):
        raise ValueError(
            f"weights must give numbers of zero or more to names in {list(simulations)}; "
            f"got {weights!r}."
        )
    return StatePoints(dict(simulations), {name: float(given[name]) for name in simulations})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Apart:
    """An `aux` for each state point, for those that keep something in it."""

    each: dict[str, Any]

    def reset_empty(self) -> "_Apart":
        reset = lambda aux: aux.reset_empty() if hasattr(aux, "reset_empty") else aux
        return _Apart({name: reset(aux) for name, aux in self.each.items()})


@dataclass(frozen=True, eq=False)
class StatePoints:
    """The simulation that `state_points` returns."""

    simulations: dict[str, Any]
    weights: dict[str, float]

    def __getattr__(self, name: str) -> Any:
        """What the simulations agree on, such as `windows` or `exact`."""
        if name not in (
            "windows",
            "steps_per_window",
            "halvings",
            "exact",
            "equilibrium",
            "smoothed",
        ):
            raise AttributeError(name)
        first, *others = (getattr(s, name) for s in self.simulations.values())
        if any(other != first for other in others):
            raise AttributeError(f"The state points differ in {name}.")
        return first

    def replace(self, **changes: Any) -> Self:
        """The same, with some arguments of every simulation changed."""
        changed = {name: s.replace(**changes) for name, s in self.simulations.items()}
        return dataclasses.replace(self, simulations=changed)

    @cached_property
    def dynamics(self) -> Dynamics:
        """All the systems side by side."""
        systems = {name: simulation.dynamics for name, simulation in self.simulations.items()}

        def init(key: jax.Array, params: Params) -> State:
            keys = zip(systems.items(), jax.random.split(key, len(systems)), strict=True)
            return {name: system.init(its_key, params) for (name, system), its_key in keys}

        def advance(params: Params, state: State, steps: int) -> State:
            return {k: rollout.advance(s, params, state[k], steps) for k, s in systems.items()}

        def refresh(params: Params, state: State) -> State:
            return {k: rollout.refresh(s, params, state[k]) for k, s in systems.items()}

        def cautions(params: Params) -> Flags:
            return _named({k: s.cautions(params) for k, s in systems.items() if s.cautions})

        step = lambda params, state: advance(params, state, 1)
        return Dynamics(init, step, advance=advance, refresh=refresh, cautions=cautions)

    def start(self, params: Params, md_state: State, aux: Any) -> Any:
        """`aux` with the shapes that a call returns, so that a loop compiles once."""
        if not isinstance(md_state, Mapping) or md_state.keys() != self.simulations.keys():
            raise ValueError(
                f"md_state must be a dict with the replicas of {list(self.simulations)}. Make it "
                "with the init of state_points(...).dynamics, which is also the Experiment's."
            )
        if isinstance(aux, _Apart):
            return aux
        each = {
            name: simulation.start(params, md_state[name], aux)
            for name, simulation in self.simulations.items()
        }
        return aux if all(own is aux for own in each.values()) else _Apart(each)

    def __call__(self, params: Params, md_state: State, aux: Any) -> tuple[Results, Any]:
        """Run each simulation on its own replicas."""
        aux = self.start(params, md_state, aux)
        apart, parts, each = isinstance(aux, _Apart), {}, {}
        for name, simulation in self.simulations.items():
            own = aux.each[name] if apart else aux
            parts[name], each[name] = simulation(params, md_state[name], own)
        if len({part.loss.shape for part in parts.values()}) > 1:
            shapes = trees.shapes({name: part.loss for name, part in parts.items()})
            raise ValueError(f"The state points must have as many replicas each; got {shapes}.")
        return _combined(parts, self.weights), _Apart(each) if apart else aux


def _combined(parts: dict[str, Results], weights: dict[str, float]) -> Results:
    total = lambda field: _sum(weights, {k: getattr(part, field) for k, part in parts.items()})
    lengths = [trees.shapes(part.shorter) for part in parts.values()]
    groups = [part.jackknife.groups for part in parts.values() if part.jackknife]
    sources = set.intersection(*(set(part.curvature) for part in parts.values()))
    return Results(
        total("grad"),
        total("loss"),
        {name: part.state for name, part in parts.items()},
        _named({name: part.faults for name, part in parts.items()}),
        _named({name: part.cautions for name, part in parts.items()}),
        {name: {**part.metrics, "loss": jnp.nanmean(part.loss)} for name, part in parts.items()},
        shorter=total("shorter") if all(each == lengths[0] for each in lengths) else None,
        jackknife=Jackknife(Partial(_resample, weights, parts), min(groups)) if groups else None,
        curvature={
            source: Partial(
                _rows, weights, {k: part.curvature[source] for k, part in parts.items()}
            )
            for source in sources
        },
    )


def _sum(weights: Mapping[str, float], terms: Mapping[str, PyTree]) -> PyTree:
    weighted = [jax.tree.map(lambda x, k=k: weights[k] * x, term) for k, term in terms.items()]
    return jax.tree.map(lambda *xs: sum(xs), *weighted)


def _resample(weights: dict[str, float], parts: dict[str, Results], keep: jax.Array) -> Params:
    samples = lambda part: part.jackknife.samples(keep) if part.jackknife else part.grad
    return _sum(weights, {name: samples(part) for name, part in parts.items()})


def _rows(weights: dict[str, float], sources: dict[str, Callable[[], Params]]) -> Params:
    rows = [jax.tree.map(lambda x, k=k: weights[k] ** 0.5 * x, f()) for k, f in sources.items()]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *rows)


def _named(flags: Mapping[str, Flags]) -> Flags:
    return {
        f"In {name!r}: {sentence}": flag
        for name, its_flags in flags.items()
        for sentence, flag in its_flags.items()
    }
