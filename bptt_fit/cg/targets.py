"""What a fit can be asked to match, and the terms that it leaves as they are."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from bptt_fit.cg import curves
from bptt_fit.cg import units as known
from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import Key
from bptt_fit.checks import check_number
from bptt_fit.errors import InputError

_HIGHEST_PRESSURE = 100_000  # which is 1 bar in pascals

Source: TypeAlias = str | os.PathLike[str] | tuple[Any, Any] | Any
"""A curve's file, its `(x, y)`, or frames of the beads in which to measure it."""
Columns: TypeAlias = Sequence[int | str] | None


@dataclass(frozen=True, eq=False)
class Distribution:
    """It has a `curve`, in nm, or else the `frames` to measure one in, which are in `units`."""

    key: Key
    curve: Curve | None
    frames: Mapping[str, Any] | None
    cutoff: float | None
    units: str


@dataclass(frozen=True)
class Pressure:
    """With a `density`, the system is first scaled to that."""

    bar: float
    density: float | None = None


@dataclass(frozen=True, eq=False)
class Forces:
    frames: Mapping[str, Any]
    weight: float


@dataclass(frozen=True, eq=False)
class FixedTerm:
    key: Key
    energy: Callable[[np.ndarray], Any]
    cutoff: float | None

    def at(self, x: np.ndarray) -> np.ndarray:
        """The energies, which are infinite in a core or past a bond's full stretch."""
        wrong = f"The energy of the fixed {self.key} must take an array, and give a number for each"
        try:
            with np.errstate(all="ignore"):
                energy = np.broadcast_to(np.asarray(self.energy(x), float), x.shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"{wrong}. Use NumPy's functions, not math's: {error}") from error
        if not np.isfinite(energy).any():
            raise InputError(f"{wrong}; it gives none that is finite.")
        return np.where(np.isfinite(energy), energy, np.inf)


Target: TypeAlias = Distribution | Pressure | Forces


def rdf(
    a: str, b: str, curve: Source, *, cutoff: float, columns: Columns = None, units: str = "gromacs"
) -> Distribution:
    """The g(r) between two types of bead, which brings their pair potential, out to `cutoff`.

    It counts the pairs that are not excluded, and must tend to 1. Each point stands for a bin. As
    in GROMACS and VOTCA, the pairs among N beads of one type are normalised by N².

    Args:
        a: a type of bead.
        b: the same type, or another.
        curve: a file; `(r, g)`; or frames of the beads in which to measure it, from `map_frames`
            or `bf.read_frames`.
        cutoff: in nm.
        columns: those of r and g in a file that has more, as in `bf.read_curve`.
        units: `"gromacs"` for nm; or `"real"` or `"metal"` for what LAMMPS wrote in those units.
            Its lengths are in Å, and its g(r) is normalised by N(N − 1). So the system, before
            any resizing, must be the one in which LAMMPS measured it.
    """
    return _distribution(Key.of("pair", a, b), curve, columns, units, _number("cutoff", cutoff))


def bond(
    a: str, b: str, curve: Source, *, columns: Columns = None, units: str = "gromacs"
) -> Distribution:
    """The distribution of a bond's length, which brings its potential.

    The arguments are as in `rdf`. The curve is a plain histogram, of any height, with no Jacobian
    divided out.
    """
    return _distribution(Key.of("bond", a, b), curve, columns, units)


def angle(
    a: str, b: str, c: str, curve: Source, *, columns: Columns = None, units: str = "gromacs"
) -> Distribution:
    """The same as `bond`, for the angle at `b`. A curve that runs past 2π is in degrees."""
    return _distribution(Key.of("angle", a, b, c), curve, columns, units)


def dihedral(
    a: str,
    b: str,
    c: str,
    d: str,
    curve: Source,
    *,
    columns: Columns = None,
    units: str = "gromacs",
) -> Distribution:
    """The same as `angle`, for a dihedral. It has IUPAC's sign, and trans is π."""
    return _distribution(Key.of("dihedral", a, b, c, d), curve, columns, units)


def pressure(bar: float) -> Pressure:
    """The pressure at the system's density. The pair potentials give way to meet it."""
    return Pressure(_bar(bar))


def density(kg_per_m3: float, *, pressure: float = 1.0) -> Pressure:
    """The density at a `pressure` in bar.

    The fit holds the box at this density and matches the pressure, which is safe from any start.
    The check and the exported script then run at constant pressure.
    """
    return Pressure(_bar(pressure), _number("The density", kg_per_m3))


def forces(frames: Any, *, weight: float = 1.0, units: str = "gromacs") -> Forces:
    """The forces in `frames` of the beads, such as `map_frames` gives.

    At a `weight` of 1, an error of a tenth of their RMS counts as much as one of 0.01 in a g(r).
    `units` are as in `rdf`.
    """
    return Forces(converted(as_frames(frames), units), _number("weight", weight))


def term(
    *beads: str, energy: Callable[[np.ndarray], Any], cutoff: float | None = None
) -> FixedTerm:
    """A potential that is not fitted, for `fit`'s `fixed`. It is exported.

    A pair's adds to any potential that is fitted for the same types.

    Args:
        beads: two types for a bond, three for an angle, or four for a dihedral.
        energy: from an array of lengths or angles to their energies. Angles are in radians.
        cutoff: with it, two types mean a pair potential, which is shifted to end at zero.
    """
    kinds = {2: "bond", 3: "angle", 4: "dihedral"} if cutoff is None else {2: "pair"}
    if len(beads) not in kinds or not callable(energy):
        raise InputError(
            "cg.term takes 2, 3 or 4 types of bead, or with a cutoff 2, and a function energy(x)."
        )
    reach = None if cutoff is None else _number("cutoff", cutoff)
    return FixedTerm(Key.of(kinds[len(beads)], *beads), energy, reach)


def as_frames(given: Any) -> Mapping[str, Any]:
    """A dict, from one or from what `read_frames` returns."""
    frames = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    if np.shape(frames.get("position", ()))[2:] != (3,) or frames.get("box") is None:
        raise InputError(
            "Expected frames with position [frame, n, 3] and box, such as cg.map_frames and "
            f"bf.read_frames return; got a {type(given).__name__} without."
        )
    return frames


def converted(frames: Mapping[str, Any], units: str) -> Mapping[str, Any]:
    """In nm and kJ/mol."""
    length, energy = known.of_files(units)
    scales = {"position": length, "box": length, "force": energy / length}
    return dict(frames) | {
        name: scale * np.asarray(frames[name])
        for name, scale in scales.items()
        if scale != 1 and frames.get(name) is not None
    }


def _distribution(
    key: Key, source: Source, columns: Columns, units: str, cutoff: float | None = None
) -> Distribution:
    length, _ = known.of_files(units)
    if columns is not None and not isinstance(source, str | os.PathLike):
        raise InputError(f"The curve of the {key} is not a file, so leave out columns=.")
    if isinstance(source, str | os.PathLike | tuple | list | np.ndarray):
        return Distribution(
            key, curves.checked(key, source, columns, length, cutoff), None, cutoff, units
        )
    return Distribution(key, None, as_frames(source), cutoff, units)


def _bar(pressure: Any) -> float:
    if (bar := _number("The pressure", pressure, above=-math.inf)) >= _HIGHEST_PRESSURE:
        raise InputError(f"A pressure is in bar, and below {_HIGHEST_PRESSURE:,}; got {bar:g}.")
    return bar


def _number(name: str, value: Any, above: float = 0) -> float:
    check_number(name, value, above=above)
    return float(value)
