"""The values that pass between a system, an estimator and the step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeAlias

import jax

PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
State: TypeAlias = PyTree

Flags: TypeAlias = Mapping[str, jax.Array]
"""Booleans keyed by a sentence that gives a problem's cause and its cure."""


@dataclass(frozen=True)
class Dynamics:
    """One replica of a differentiable system.

    Attributes:
        init: `(key, params) -> state`. The state carries its own noise key.
        step: `(params, state) -> state`.
        advance: `(params, state, steps) -> state`, a faster equal of `steps` calls of `step`.
            `steps` is a Python integer.
        refresh: `(params, state) -> state`, which recomputes what the state caches, such as
            forces. Estimators call it at a window's start, inside the derivative.
        faults: `(params, state) -> flags`. A raised flag spoils the replica: its samples are
            dropped and counted. Estimators look for NaN and infinity themselves.
        cautions: `(params) -> flags`. A raised flag says that the parameters lie outside what the
            model represents well. `train` warns of one that is raised from the start, and stops
            if the fit raises one.
        energy: `(params, state) -> U`, the potential energy whose Boltzmann distribution the
            steps sample. Only `reweighting` and `equilibrium_bptt` need this and the next two.
        kT: the thermostat's temperature, or `params -> kT`.
        driven: whether the energy or the temperature changes with time, so that there is no
            equilibrium; or `params -> bool`; or words for another reason why there is none.
        kinetic_energy: `(params, state) -> K`. `equilibrium_bptt` needs it to learn `kT` or a mass.
        describe: `(params) -> dict of arrays`, such as a table of the potential. `train` stores
            those of the final parameters under `model/`.
        protocol: `(params, steps) -> dict of arrays`: what changes with time in a run of so many
            steps. `train` stores it under `model/protocol`.
    """

    init: Callable[[jax.Array, Params], State]
    step: Callable[[Params, State], State]
    advance: Callable[[Params, State, int], State] | None = field(default=None, kw_only=True)
    refresh: Callable[[Params, State], State] | None = field(default=None, kw_only=True)
    faults: Callable[[Params, State], Flags] | None = field(default=None, kw_only=True)
    cautions: Callable[[Params], Flags] | None = field(default=None, kw_only=True)
    energy: Callable[[Params, State], jax.Array] | None = field(default=None, kw_only=True)
    kT: float | Callable[[Params], jax.Array] | None = field(default=None, kw_only=True)
    driven: bool | str | Callable[[Params], bool] = field(default=False, kw_only=True)
    kinetic_energy: Callable[[Params, State], jax.Array] | None = field(default=None, kw_only=True)
    describe: Callable[[Params], Mapping[str, PyTree]] | None = field(default=None, kw_only=True)
    protocol: Callable[[Params, int], Mapping[str, Any]] | None = field(default=None, kw_only=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jackknife:
    """How to recompute samples that share a quantity, such as an ensemble's mean.

    Attributes:
        samples: `keep [replica] -> results.grad` as it would be if only the replicas to keep had
            gone into what is shared.
        groups: the most calls that are worth their cost. Beyond that many replicas, they are left
            out in groups.
        at_once: whether the calls share work under `vmap`, which is then worth its memory.
    """

    samples: Callable[[jax.Array], Params]
    groups: int = field(metadata={"static": True})
    at_once: bool = field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Results:
    """What an estimator returns.

    Attributes:
        grad: the parameters' tree, with leaves `[replica, window, *shape]`.
        loss: `[replica, window]`.
        state: the final replicas.
        faults: flags `[replica, window]`; the step drops a sample that has one raised.
        cautions: scalar flags, from `Dynamics.cautions`.
        metrics: further named arrays to record.
        shorter: the gradients that shorter windows with the same ends would give, with leaves
            `[length, replica, window, *shape]`. Each length is half of the next, and the last is
            half of the window.
        jackknife: for the error bars, where the replicas' samples are not independent.
        curvature: by source, `() -> rows`: the parameters' tree with a leading axis, whose outer
            products sum to the curvature. Nothing is computed until one is called.
    """

    grad: Params
    loss: jax.Array
    state: State
    faults: Flags = field(default_factory=dict)
    cautions: Flags = field(default_factory=dict)
    metrics: Mapping[str, PyTree] = field(default_factory=dict)
    shorter: Params | None = None
    jackknife: Jackknife | None = None
    curvature: Mapping[str, Callable[[], Params]] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Any) -> Self:
        """From any object with some of these attributes. One that has no default becomes None."""
        required: dict[str, Any] = dict.fromkeys(("grad", "loss", "state"))
        names = (field.name for field in fields(cls))
        return cls(**required | {k: getattr(given, k) for k in names if hasattr(given, k)})
