"""The spline that a distribution brings: its range, its knots, and its start.

The start is Boltzmann's inversion, U = −kT ln(P / Jacobian), with walls beyond the range of the
data. The fit adds B-splines that are level at both ends of the range, so it cannot undo a wall.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.interpolate import BSpline, splrep

from bptt_fit.cg import curves
from bptt_fit.cg.curves import Curve
from bptt_fit.cg.kinds import KINDS, Key

_ACCURACY = 0.003  # of a curve's scale, to which the knots must be able to follow it
_RARE = 1e-3, 2e-2  # of the scale: a curve counts from a few times its least value, within these
_INTERVALS, _MOST_KNOTS = 20, 48  # the least, over the range; and those that the data may ask for
_GAP, _BARRIER = 5, 3.0  # bins without data; the kT by which they lie above the rarest with data
_STRIDES = 2  # between knots, at least. Finer ripples resonate with the steps, and heat the beads
_RISE = 3.0  # kT, the most from one knot to the next, so that the fit can shape a steep core
_TAPER = 0.15  # of a pair's range, over which its start fades out


@dataclass(frozen=True, eq=False)
class Spline:
    """In kT. `inverted` holds from `first` to `last`, and the `knots` reach a little further.

    Attributes:
        walls: whether there is one below the range, and above it.
    """

    kind: str
    inverted: BSpline
    first: float
    last: float
    knots: np.ndarray
    walls: tuple[bool, bool]

    @classmethod
    def of(cls, key: Key, curve: Curve, kT: float = 1.0, stride: float = 0.0) -> Self:
        """For a `curve` that was measured at `kT`, in the model's units.

        `stride` is how far the coordinate moves in a time step.
        """
        kind, spacing = KINDS[key.kind], curve.spacing
        x, energy, weights = _inversion(key, curve)
        inverted = _smoothed(x, kT * energy, weights / kT, periodic=key.kind == "dihedral")
        finest = max(_STRIDES * stride, spacing)
        if key.kind == "dihedral":
            knots = _knots(inverted, x[0], x[-1], finest)
            return cls(key.kind, inverted, x[0], x[-1], knots, (False, False))
        near = 3 * spacing
        walls = x[0] > kind.low + near, key.kind != "pair" and x[-1] < kind.high - near
        low = x[0] - spacing if walls[0] else kind.low
        high = curve.edges[-1] if key.kind == "pair" else x[-1] + spacing if walls[1] else kind.high
        return cls(key.kind, inverted, x[0], x[-1], _knots(inverted, low, high, finest), walls)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return int(self.basis(self.knots[:1]).shape[1])

    def start(self, x: np.ndarray) -> np.ndarray:
        """The energy at `x` before the fit."""
        if self.kind == "dihedral":
            return np.asarray(self.inverted(self._wrapped(x)))
        energy = self.inverted(np.clip(x, self.first, self.last))
        if self.kind == "pair":
            energy = self._softened(x, energy)
        for has_wall, end, outwards in zip(
            self.walls, (self.first, self.last), (-1, 1), strict=True
        ):
            slope = max(outwards * self.inverted(end, 1), _INTERVALS / np.ptp(self.knots))
            # Beyond its slope, a wall bends upwards as a Gaussian's tail does.
            rise = has_wall * slope * np.maximum(outwards * (x - end), 0)
            energy = energy + rise + rise**2 / 20
        return np.asarray(energy)

    def basis(self, x: np.ndarray) -> np.ndarray:
        """`[len(x), size]`: what each parameter adds to the energy. A pair's ends at zero."""
        return self.bumps(x)[:, : -1 if self.kind == "pair" else None]

    def bumps(self, x: np.ndarray) -> np.ndarray:
        """`[len(x), k]`: B-splines that add up to 1, and are level at the range's ends."""
        knots = self.knots
        if self.kind == "dihedral":
            around = np.concatenate([knots[-4:-1] - math.tau, knots, knots[1:4] + math.tau])
            found = BSpline(around, np.eye(len(knots) + 2), 3)(self._wrapped(x))
            found[:, :3] += found[:, -3:]
            return np.asarray(found[:, :-3])
        found = BSpline(np.pad(knots, 3, "edge"), np.eye(len(knots) + 2), 3)(
            x.clip(*knots[[0, -1]])
        )
        found[:, 1] += found[:, 0]
        found[:, -2] += found[:, -1]
        return np.asarray(found[:, 1:-1])

    def _wrapped(self, x: np.ndarray) -> np.ndarray:
        return np.asarray((x - self.first) % math.tau + self.first)

    def _softened(self, r: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """Halved beyond the first peak, since the neighbours make much of a liquid's structure."""
        grid = np.linspace(self.first, self.last, 1000)
        peak = grid[self.inverted(grid).argmin()]
        energy = np.where(r < peak, energy - self.inverted(peak) / 2, energy / 2)
        t = np.clip((self.knots[-1] - r) / (_TAPER * np.ptp(self.knots)), 0, 1)
        return np.asarray(energy * t * t * (3 - 2 * t))


def _inversion(key: Key, curve: Curve) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Points, their energy, and the inverse of the error that is allowed in it."""
    x, share = curve.x, curve.y / curves.scale(key, curve)
    rare = np.clip(3 * share[share > 0].min(), *_RARE)
    is_seen = share > rare
    if key.kind == "pair":  # a measured curve has ripples inside the core
        is_seen &= x > x[~is_seen & (x < x[np.argmax(share > 0.5)])].max(initial=-np.inf)
    jacobian = (
        np.diff(KINDS[key.kind].volume(curve.edges)) if key.kind != "pair" else np.ones_like(x)
    )
    energy = -np.log(np.maximum(share, rare) * jacobian.mean() / jacobian)
    # The inverse of a count's relative noise, up to a factor.
    weights = np.sqrt(share) * (x / x.mean() if key.kind == "pair" else 1)
    noise = curves.scatter(energy[is_seen], weights[is_seen])
    weights = 1 / np.hypot(
        1.2 * noise / weights.clip(1e-9), _ACCURACY / np.fmax(share, share**0.5).clip(rare)
    )

    (seen,) = np.nonzero(is_seen)
    is_gap = np.convolve(np.pad(is_seen, _GAP, "wrap"), np.ones(2 * _GAP + 1), "valid") == 0
    if key.kind != "dihedral":
        is_gap[: seen[0]] = is_gap[seen[-1] :] = False
    found = np.stack([x, energy + _BARRIER * is_gap, np.where(is_gap, 1, weights)])
    found = found[:, is_seen | is_gap]
    if key.kind == "dihedral":
        found = np.column_stack([found, found[:, 0] + (math.tau, 0, 0)])
    return found[0], found[1], found[2]


def _smoothed(x: np.ndarray, energy: np.ndarray, weights: np.ndarray, periodic: bool) -> BSpline:
    """Dierckx's spline, which takes only as many knots as it needs to come within the errors."""
    allowed = float(len(x))
    while True:
        degree = min(3, len(x) - 1)
        found, *_ = splrep(x, energy, weights, k=degree, s=allowed, per=periodic, full_output=True)
        if len(found[0]) <= _MOST_KNOTS:
            return BSpline(*found)
        allowed *= 1.5


def _knots(inverted: BSpline, low: float, high: float, finest: float) -> np.ndarray:
    """Those that the data asked for, and enough between them for a smooth correction."""
    order = inverted.k + 1
    asked = [low, *inverted.t[order:-order], high]
    counts = np.ceil(np.diff(asked) * _INTERVALS / (high - low) - 0.25)
    counts = np.maximum(counts, np.ceil(abs(np.diff(inverted(asked))) / _RISE))
    counts = np.minimum(counts, np.floor(np.diff(asked) / finest + 0.25)).clip(1).astype(int)
    parts = (np.linspace(a, b, k, False) for (a, b), k in zip(pairwise(asked), counts, strict=True))
    return np.concatenate([*parts, [high]])
