"""A target's curve, as a histogram in even bins, in the right units and normalised."""

import math
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bptt_fit as bf
from bptt_fit.cg.kinds import KINDS, Key
from bptt_fit.errors import InputError

_LEAST_POINTS, _MOST_POINTS = 8, 20_000
_UNEVEN = 0.1  # of a bin, which a file's digits may round away
_OFF_ONE, _RIPPLE = 0.05, 0.2  # for the far end of a g(r); and the most that its ripples excuse
_MARGIN = 3  # empty bins on each side
_TRAJECTORIES = (".dump", ".lammpstrj", ".xtc", ".trr", ".dcd", ".gsd", ".h5md", ".xyz")


class Curve(NamedTuple):
    """The height `y` of each bin, around the even points `x`."""

    x: np.ndarray
    y: np.ndarray

    @property
    def spacing(self) -> float:
        return float(self.x[-1] - self.x[0]) / (len(self.x) - 1)

    @property
    def edges(self) -> np.ndarray:
        return np.append(self.x, self.x[-1] + self.spacing) - self.spacing / 2

    def where(self, chosen: Any) -> "Curve":
        return Curve(self.x[chosen], self.y[chosen])


def scale(key: Key, curve: Curve) -> float:
    """What a miss is measured against: 1 for a g(r), and else the peak."""
    return 1.0 if key.kind == "pair" else float(curve.y.max())


def checked(key: Key, source: Any, columns: Any, length: float, cutoff: float | None) -> Curve:
    """From `(x, y)` or a file's `columns`, whose unit of `length` is given in nm."""
    is_file = isinstance(source, str | os.PathLike)
    name = f"The curve of the {key}" + (f", in {source}," if is_file else "")
    if is_file and Path(source).suffix.lower() in _TRAJECTORIES:
        raise InputError(f"{name} is a trajectory. Pass bf.read_frames(path) in its place.")
    x, y = bf.read_curve(source, columns) if is_file else _columns(name, source)
    if len(x) < _LEAST_POINTS or not y.max() > 0 or y.min() < -0.2 * y.max():
        raise InputError(
            f"{name} must be a distribution: {_LEAST_POINTS} or more points, at or above zero. It "
            f"has {len(x)}, from {y.min():g} to {y.max():g}."
        )
    if key.kind in ("pair", "bond"):
        x = length * x
    elif abs(x).max() > 2.1 * math.pi:
        x = np.radians(x)
    curve = _even(name, x, np.maximum(y, 0))
    if cutoff is not None:
        _check_rdf(name, curve, cutoff)
        return trimmed(key, curve, cutoff)
    kind, present = KINDS[key.kind], curve.x[curve.y > 0.01 * curve.y.max()]
    if key.kind != "dihedral" and min(y[0], y[-1]) > y.min() + np.ptp(y) / 4:
        raise InputError(f"{name} rises at both ends, like a potential. It must be a distribution.")
    if key.kind == "dihedral":
        curve = _round_the_circle(curve)
    elif present[0] < kind.low - curve.spacing or present[-1] > kind.high + curve.spacing:
        raise InputError(
            f"{name} runs from {present[0]:g} to {present[-1]:g}, but a value lies between "
            f"{kind.low:g} and {kind.high:g}."
        )
    return trimmed(key, Curve(curve.x, curve.y / (curve.y.sum() * curve.spacing)), None)


def trimmed(key: Key, curve: Curve, cutoff: float | None) -> Curve:
    """Without the bins that stick out of the coordinate's range, or lie far out in the zeros."""
    if key.kind == "dihedral":
        return curve
    kind, edges, slack = KINDS[key.kind], curve.edges, _UNEVEN * curve.spacing
    inside = (edges[:-1] > kind.low - slack) & (edges[1:] < (cutoff or kind.high) + slack)
    (filled,) = np.nonzero(inside & (curve.y > 0))
    if len(filled) < _LEAST_POINTS // 2:
        raise InputError(
            f"The curve of the {key} is above zero in only {len(filled)} bins. Use finer bins or a "
            "longer cutoff. For a rigid bond, give a stiff cg.term."
        )
    places = np.arange(len(inside))
    return curve.where(inside & (places >= filled[0] - _MARGIN) & (places <= filled[-1] + _MARGIN))


def scatter(values: np.ndarray, weights: Any = 1.0) -> float:
    """The noise in a smooth curve, times the `weights`, from its fourth differences."""
    if len(values) <= _LEAST_POINTS:
        return 0.0
    differences = np.diff(values, 4) * np.broadcast_to(weights, values.shape)[2:-2]
    return float(1.48 * np.median(abs(differences)) / math.sqrt(70))


def _columns(name: str, source: Any) -> tuple[np.ndarray, np.ndarray]:
    shapes = [np.shape(column) for column in source]
    if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 1:
        raise InputError(f"{name} must be a path, or (x, y) as two vectors of one length.")
    x, y = np.asarray(source, float)
    if not np.isfinite([x, y]).all() or len(np.unique(x)) < len(x):
        raise InputError(f"{name} holds NaN or infinity, or has two points at one x.")
    return np.sort(x), y[np.argsort(x)]


def _even(name: str, x: np.ndarray, y: np.ndarray) -> Curve:
    even = np.linspace(x[0], x[-1], len(x))
    is_even = abs(even - x).max() <= _UNEVEN * (even[1] - even[0])
    count = len(x) if is_even else round((x[-1] - x[0]) / np.median(np.diff(x))) + 1
    if count > _MOST_POINTS:
        raise InputError(
            f"{name} has {count:,} bins, and the limit is {_MOST_POINTS:,}. Merge some."
        )
    grid = np.linspace(x[0], x[-1], count)
    return Curve(grid, y if is_even else np.interp(grid, x, y))


def _check_rdf(name: str, curve: Curve, cutoff: float) -> None:
    x, g = curve
    far = g[x >= x[0] + 2 / 3 * (x[-1] - x[0])]
    if abs(far.mean() - 1) > _OFF_ONE + min(np.ptp(far) / 3, _RIPPLE):
        raise InputError(
            f"{name} is not normalised: a g(r) must tend to 1, but this ends near "
            f"{far.mean():.3g}. Divide it by that of an ideal gas, and extend it until it is level."
        )
    if (onset := x[np.argmax(g > 0.5)]) > cutoff:
        raise InputError(
            f"{name} stays near zero out to {onset:g}, beyond the cutoff of {cutoff:g} nm. If "
            'LAMMPS wrote it, pass units="real" or "metal". Convert any other curve in Å yourself: '
            "`r, g = bf.read_curve(path)` and then `(r / 10, g)`."
        )
    if x[-1] + 1.5 * curve.spacing < cutoff:
        warnings.warn(
            f"{name} ends at {x[-1]:g} nm, so its potential ends there, and not at the cutoff of "
            f"{cutoff:g} nm.",
            stacklevel=5,
        )


def _round_the_circle(curve: Curve) -> Curve:
    """On bins that fill 2π. Ends that meet may hold a whole bin or half, so neither counts."""
    count = round(math.tau / curve.spacing)
    grid = curve.x[0] + np.arange(count) * (math.tau / count)
    if len(curve.x) > count:
        curve = curve.where(slice(1, count))
    elif len(curve.x) < count - 1:
        beyond = curve.x[[0, -1]] + (-curve.spacing, curve.spacing)
        curve = Curve(np.append(curve.x, beyond), np.append(curve.y, (0, 0)))
    grid = np.sort((grid + math.pi) % math.tau - math.pi)
    return Curve(grid, np.interp(grid, *curve, period=math.tau))
