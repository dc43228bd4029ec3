"""The potentials of a coarse-grained model, as tables that are linear in the parameters.

Each potential, with its start, walls and fixed terms, is one fine and even spline. Those of a kind
lie end to end in one table, so that a model of many types costs as much as a model of one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.interpolate import BSpline

from bptt_fit import md
from bptt_fit.cg import geometry
from bptt_fit.cg.kinds import KINDS, Key
from bptt_fit.cg.splines import Spline
from bptt_fit.cg.system import System, bond_lengths, items, keys
from bptt_fit.cg.targets import FixedTerm

_INTERVALS = 400
_LENGTH = _INTERVALS + 4  # coefficients: one before the range, and two after it
_HIGHEST = 1e4  # kT, at which a fixed term levels off
_LISTED: dict[str, Any] = {"bond": md.bonds, "angle": md.angles, "dihedral": md.dihedrals}


@dataclass(frozen=True, eq=False)
class Potential:
    """From `low` to `high`, the spline whose coefficients are `constant + slopes @ parameters`."""

    low: float
    high: float
    constant: np.ndarray
    slopes: np.ndarray | None

    @classmethod
    def of(
        cls, low: float, high: float, spline: Spline | None, terms: Sequence[FixedTerm], kT: float
    ) -> Self:
        x = low + (high - low) / _INTERVALS * np.arange(-2, _LENGTH)
        constant = sum((_coefficients(term, x, kT) for term in terms), np.zeros(_LENGTH))
        if spline is None:
            return cls(low, high, constant, None)
        x = _folded(spline.kind, x[1:-1])
        return cls(low, high, constant + kT * spline.start(x), kT * spline.basis(x))

    @property
    def spacing(self) -> float:
        return (self.high - self.low) / _INTERVALS

    def coefficients(self, parameters: Any) -> Any:
        if self.slopes is None:
            return self.constant
        return self.constant + (parameters * self.slopes).sum(1)

    def table(self, parameters: Any, points: int) -> dict[str, np.ndarray]:
        """The `energy` and `force` at even points `x` over the range."""
        knots = self.low + self.spacing * np.arange(-3, _LENGTH + 1)
        spline = BSpline(knots, self.coefficients(np.asarray(parameters, float)), 3)
        x = np.linspace(self.low, self.high, points)
        return {"x": x, "energy": spline(x), "force": -spline(x, 1)}


@dataclass(frozen=True, eq=False)
class Model:
    """The parameters are a vector for each of the `splines`, by name, in units of `kT`."""

    splines: dict[Key, Spline]
    potentials: dict[Key, Potential]
    cutoff: float
    kT: float

    @classmethod
    def of(
        cls, splines: dict[Key, Spline], terms: Sequence[FixedTerm], systems: Sequence[System]
    ) -> Self:
        reaches = [float(x.knots[-1]) for x in splines.values() if x.kind == "pair"]
        cutoff = max([*reaches, *(term.cutoff or 0 for term in terms)], default=0)
        potentials, kT = {}, systems[0].kT
        for key in sorted({*splines, *(term.key for term in terms)}):
            low, high = KINDS[key.kind].low, cutoff if key.kind == "pair" else KINDS[key.kind].high
            if key.kind == "bond":
                low, high = _bond_range(key, splines.get(key), systems)
            own = [term for term in terms if term.key == key]
            potentials[key] = Potential.of(low, high, splines.get(key), own, kT)
        return cls(splines, potentials, cutoff, kT)

    @property
    def start(self) -> dict[str, jax.Array]:
        return {str(key): jnp.zeros(spline.size) for key, spline in self.splines.items()}

    def tables(self, params: Mapping[str, Any], points: int) -> dict[Key, dict[str, np.ndarray]]:
        return {key: x.table(params.get(str(key), 0), points) for key, x in self.potentials.items()}

    def listed(self, system: System, kind: str) -> dict[Key, np.ndarray]:
        """The system's bonds, angles or dihedrals that have a potential."""
        return {key: items(system, key) for key in keys(system, kind) if key in self.potentials}

    def interaction(self, system: System) -> md.Interaction:
        terms = [self._pairs(system)] if self.cutoff else []
        for kind, make in _LISTED.items():
            if listed := self.listed(system, kind):
                rows = np.arange(len(listed)).repeat([len(x) for x in listed.values()])
                data = {f"per_{kind}": rows}
                energy = partial(self._of_item, list(listed))
                terms.append(make(energy, np.concatenate(list(listed.values())), **data))
        return sum(terms[1:], terms[0])

    def _pairs(self, system: System) -> md.Interaction:
        names, kinds = np.unique(system.types, return_inverse=True)
        order = [Key.of("pair", a, b) for k, b in enumerate(names) for a in names[: k + 1]]

        def energy(params: Any, r: jax.Array, i: Any, j: Any) -> jax.Array:
            row = pair_row(i["type"], j["type"])
            return self._spline(order, params, row, r * (_INTERVALS / self.cutoff))

        return md.pair(
            energy,
            cutoff=self.cutoff,
            per_particle={"type": kinds},
            exclude=system.exclusions if len(system.exclusions) else None,
            max_neighbors=room(system, self.cutoff),
            check_cutoff=False,
        )

    def _of_item(self, order: list[Key], params: Any, value: jax.Array, row: Any) -> jax.Array:
        column = lambda of: jnp.array([of(self.potentials[key]) for key in order])[row]
        x = (value - column(lambda one: one.low)) * column(lambda one: 1 / one.spacing)
        inside = jnp.clip(x, 0, _INTERVALS)
        energy = self._spline(order, params, row, inside)
        if order[0].kind != "bond":
            return energy
        # A bond that starts outside its table is pulled into it.
        return energy + column(lambda one: abs(np.diff(one.constant)).max()) * abs(x - inside)

    def _spline(self, order: list[Key], params: Any, row: Any, x: jax.Array) -> jax.Array:
        rows = [
            self.potentials[key].coefficients(params.get(str(key)))
            if key in self.potentials
            else np.zeros(_LENGTH)
            for key in order
        ]
        return md.potentials.spline(x + _LENGTH * row, jnp.concatenate(rows), -1, 1)


def pair_row(i: Any, j: Any) -> Any:
    """The place of two types' pair in the order 00, 01, 11, 02 and so on, as a real."""
    total, apart = 1.0 * (i + j), abs(1.0 * (i - j))
    larger = (total + apart) / 2
    return larger * (larger - 1) / 2 + total


def room(system: System, cutoff: float) -> int:
    """Neighbours of a bead for the XLA back end to hold: twice those in a uniform liquid."""
    usual = 4 / 3 * math.pi * cutoff**3 * len(system) / geometry.cell(system.box).volume
    return math.ceil(2 * usual) + 32


def _bond_range(key: Key, spline: Spline | None, systems: Sequence[System]) -> tuple[float, float]:
    if spline is None:
        return 0, 3 * max(bond_lengths(system, key).max(initial=0) for system in systems)
    low, high = spline.knots[[0, -1]]
    return max(2 * low - high, 0), 2 * high - low


def _folded(kind: str, x: np.ndarray) -> np.ndarray:
    """Points past an end of the coordinate's range, brought back in."""
    if kind == "dihedral":
        return np.asarray((x + math.pi) % math.tau - math.pi)
    return np.asarray(np.arccos(np.cos(x)) if kind == "angle" else abs(x))


def _coefficients(term: FixedTerm, x: np.ndarray, kT: float) -> np.ndarray:
    """Of the spline that follows a fixed term to third order, at all but the ends of `x`."""
    x = _folded(term.key.kind, x).clip(max=term.cutoff or math.inf)
    energy = term.at(x)
    energy = np.where(abs(energy) < _HIGHEST * kT, energy, _HIGHEST * kT)
    return np.convolve(
        energy - (energy[-1] if term.cutoff else 0), np.array([-1, 8, -1]) / 6, "valid"
    )
