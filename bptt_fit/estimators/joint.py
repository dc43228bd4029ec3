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
from bptt_fit.parts import Composed, Shapes, Within, called
from bptt_fit.pipeline.constraints import Constraints
from bptt_fit.pipeline.simulation import Simulation
from bptt_fit.pipeline.step import reset
from bptt_fit.types import Dynamics, Flags, Params, PyTree, Results, State


def state_points(
    simulations: Mapping[str, Estimator], weights: Mapping[str, float] | None = None
) -> "StatePoints":
    """A simulation whose loss is the weighted sum of several simulations' losses.

    Each may have its own system, size, loss and estimator. A replica of the whole is a dict with
    a replica of each, which `simulation.dynamics.init` makes. A fault in one drops that sample of
    all. Each one's loss is recorded as the metric `<name>/loss`.

    Simulations with an automatic window all get the same length. Clipping acts on the sum, so
    `clipping="auto"` does nothing unless all are `truncated_bptt`.

    Args:
        simulations: by name. They need the same number of windows, or a single one.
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
    windows = {name: simulation.windows for name, simulation in simulations.items()}
    if len({*windows.values()} - {1}) > 1:
        raise ValueError(
            f"The state points must have the same number of windows, or one; got {windows}."
        )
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
        return _Apart({name: reset(aux) for name, aux in self.each.items()})


@dataclass(frozen=True, eq=False)
class StatePoints(Composed):
    """The simulation that `state_points` returns."""

    simulations: dict[str, Any]
    weights: dict[str, float]

    @property
    def windows(self) -> int:
        """The number that the simulations have, but for those with a single one."""
        return int(max(simulation.windows for simulation in self.simulations.values()))

    @property
    def exact(self) -> bool:
        """Whether every simulation is."""
        return all(point.exact for point in self._points.values())

    @property
    def tame(self) -> bool:
        """Whether any simulation is: clipping the sum would bias that one's share."""
        return not all(point.clips_outliers for point in self._points.values())

    @property
    def equilibrium(self) -> bool:
        """Whether every simulation is."""
        return all(point.equilibrium for point in self._points.values())

    @property
    def differentiates(self) -> bool:
        """Whether every simulation does."""
        return all(point.differentiates for point in self._points.values())

    @property
    def loss_is_known(self) -> bool:
        """Whether every simulation's is."""
        return all(point.loss_is_known for point in self._points.values())

    @property
    def time_resolved(self) -> bool:
        """Whether any simulation's loss is."""
        return any(point.time_resolved for point in self._points.values())

    @property
    def truncates(self) -> bool:
        """Whether any simulation does."""
        return bool(self._windowed)

    @property
    def halvings(self) -> int:
        """As in `TruncatedBPTT`, if any simulation is one."""
        return int(self._shared("halvings"))

    @property
    def steps_per_window(self) -> Any:
        """That of the truncated simulations, or of those among them whose window is automatic."""
        return self._shared("steps_per_window")

    def parts(self) -> dict[str, Any]:
        """Its arguments."""

        def point(name: str) -> Within:
            def own(shapes: Shapes) -> Shapes:
                return shapes._replace(state=shapes.state[name], replicas=shapes.replicas[name])

            whole = lambda shapes: (shapes.params, shapes.replicas, shapes.aux)
            return Within(own, called(self.simulations[name], whole))

        return {"simulations": {k: point(k) for k in self.simulations}, "weights": self.weights}

    def replace(self, **changes: Any) -> Self:
        """The same, with some arguments changed. A window goes where `steps_per_window` is from."""
        general = {k: x for k, x in changes.items() if k not in ("steps_per_window", "halvings")}
        changed = {
            name: simulation.replace(**(changes if name in self._windowed else general))
            for name, simulation in self.simulations.items()
        }
        return dataclasses.replace(self, simulations=changed)

    def within(self, constraints: Constraints) -> Self:
        """The same, with no run outside these bounds."""
        return self._each(lambda point: point.bounded(constraints))

    def unsmoothed(self) -> Self:
        """The same, with every loss taken at the parameters themselves."""
        return self._each(lambda point: point.unsmoothed() if point.unsmoothed else point.run)

    def _each(self, change: Callable[[Simulation], Any]) -> Self:
        changed = {name: change(point) for name, point in self._points.items()}
        same = all(changed[name] is run for name, run in self.simulations.items())
        return self if same else dataclasses.replace(self, simulations=changed)

    @cached_property
    def _points(self) -> dict[str, Simulation]:
        return {name: Simulation.of(run) for name, run in self.simulations.items()}

    @property
    def _windowed(self) -> list[str]:
        truncated = {name: point for name, point in self._points.items() if point.truncates}
        return [k for k, s in truncated.items() if s.steps_per_window == "auto"] or list(truncated)

    def _shared(self, name: str) -> Any:
        values = {getattr(self.simulations[point], name) for point in self._windowed}
        if len(values) != 1:
            raise AttributeError(f"These state points have no {name} in common.")
        return values.pop()

    @cached_property
    def dynamics(self) -> Dynamics:
        """All the systems side by side."""
        systems = {name: simulation.dynamics for name, simulation in self.simulations.items()}

        def advance(params: Params, state: State, steps: int) -> State:
            return {k: rollout.advance(s, params, state[k], steps) for k, s in systems.items()}

        def refresh(params: Params, state: State) -> State:
            return {k: rollout.refresh(s, params, state[k]) for k, s in systems.items()}

        def cautions(params: Params) -> Flags:
            return _named({k: s.cautions(params) for k, s in systems.items() if s.cautions})

        step = lambda params, state: advance(params, state, 1)
        describe = next(iter(systems.values())).describe
        return Dynamics(
            self._init, step, advance=advance, refresh=refresh, cautions=cautions, describe=describe
        )

    def _init(self, key: jax.Array, params: Params) -> State:
        keys = zip(self.simulations.items(), jax.random.split(key, len(self.weights)), strict=True)
        return {name: point.dynamics.init(its_key, params) for (name, point), its_key in keys}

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
        if len({len(part.loss) for part in parts.values()}) > 1:
            shapes = trees.shapes({name: part.loss for name, part in parts.items()})
            raise ValueError(f"The state points must have as many replicas each; got {shapes}.")
        return _combined(parts, self.weights), _Apart(each) if apart else aux


def _combined(parts: dict[str, Results], weights: dict[str, float]) -> Results:
    total = lambda field: _sum(weights, {k: getattr(part, field) for k, part in parts.items()})
    jackknives = [part.jackknife for part in parts.values() if part.jackknife]
    costliest = min(jackknives, key=lambda x: x.groups, default=None)
    sources = set.intersection(*(set(part.curvature) for part in parts.values()))
    return Results(
        total("grad"),
        total("loss"),
        {name: part.state for name, part in parts.items()},
        _named({name: part.faults for name, part in parts.items()}),
        _named({name: part.cautions for name, part in parts.items()}),
        {name: {**part.metrics, "loss": jnp.nanmean(part.loss)} for name, part in parts.items()},
        shorter=_shorter(parts, weights),
        jackknife=costliest
        and dataclasses.replace(costliest, samples=Partial(_resample, weights, parts)),
        curvature={
            source: Partial(
                _rows, weights, {k: part.curvature[source] for k, part in parts.items()}
            )
            for source in sources
        },
    )


def _shorter(parts: dict[str, Results], weights: dict[str, float]) -> Params:
    """A simulation whose window is not the one being halved adds its whole gradient to each."""
    counts = {
        k: len(jax.tree.leaves(x.shorter)[0]) for k, x in parts.items() if x.shorter is not None
    }
    halved = lambda name: name in counts and counts[name] == max(counts.values())
    terms = {name: part.shorter if halved(name) else part.grad for name, part in parts.items()}
    return _sum(weights, terms) if counts else None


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
