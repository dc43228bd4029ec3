"""Ewald's sum over waves, directly or on a mesh, and the settings that meet a tolerance.

The mesh is Essmann et al.'s (J. Chem. Phys. 103, 8577), with B-splines of an even order.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import fft, optimize, special

from bptt_fit.cell import Cell

_ORDERS = (4, 6, 8, 10, 12)
_MARGIN = 10  # for a crystal, in which the errors of a whole shell add up
_SLACK = 1.05  # by which a box may outgrow its waves
_MOST_POINTS = 2**28
# In nanoseconds: for a charge and a wave, a charge and a point of its stencil, and a mesh point.
_WAVE_COST, _SPREAD_COST, _POINT_COST = 0.5, 4.0, 25.0


def sharpness(tolerance: float) -> float:
    """α times the cutoff."""
    return math.sqrt(math.log(_MARGIN / tolerance))


def screened(x: jax.Array, tolerance: float) -> jax.Array:
    """erfc(x), for x ≥ 0, from one exponential and a polynomial. `lax.erfc` is not vectorised."""
    t = 1 / (1 + x / 3)
    u, later, last = 4 * t - 2, 0.0, 0.0
    first, *rest = _series(max(tolerance / 1000, float(jnp.finfo(x.dtype).eps)))
    for coefficient in reversed(rest):  # Clenshaw's recurrence
        later, last = coefficient + u * later - last, later  # type: ignore[assignment]
    return (first + u * later / 2 - last) * t * jnp.exp(-x * x)


@cache
def _series(error: float) -> list[float]:
    """Chebyshev's, of exp(x²) erfc(x) / t, for t from 0 to 1."""
    scaled = lambda t: special.erfcx(3 / t - 3) / t
    terms: Any = np.polynomial.Chebyshev.interpolate(scaled, 26, domain=[0, 1]).coef
    return [float(x) for x in terms[: np.flatnonzero(abs(terms) > error)[-1] + 1]]


@dataclass(frozen=True)
class Waves:
    """Those that are summed: along each axis, `shape` of them, from a mesh if there is an `order`.

    Attributes:
        lengths: the longest that the cell's vectors may be, for the tolerance to hold.
    """

    alpha: float
    shape: tuple[int, ...]
    order: int | None
    lengths: tuple[float, ...]

    @classmethod
    def cheapest(cls, n: int, cell: Cell, cutoff: float, tolerance: float) -> Self:
        """For `n` charges in a NumPy `cell`."""
        alpha, lengths = sharpness(tolerance) / cutoff, np.linalg.norm(cell.vectors, axis=1)
        reach = 2 * alpha * sharpness(tolerance) / math.tau  # in waves for each length
        sizes = 2 * np.ceil(reach * lengths) + 1
        options: list[Any] = [
            (_WAVE_COST * n * sizes.prod() / 2, sizes, None, (sizes - 1) / 2 / reach)
        ]
        # Against the force between neighbours, the mesh's own errors grow as the charges thin out.
        allowed = tolerance / math.sqrt(max(1, alpha * (cell.volume / n) ** (1 / 3))) / _MARGIN**0.5
        for order in _ORDERS:
            spacing = min(_spacing(order, allowed) / alpha, 1 / (2 * reach))
            least = np.clip(np.ceil(lengths / spacing), order, _MOST_POINTS)
            sizes = np.array([fft.next_fast_len(int(x), real=True) for x in least], float)
            cost = _SPREAD_COST * n * order**3 + _POINT_COST * sizes.prod()
            options.append((cost, sizes, order, sizes * spacing))
        _, sizes, order, longest = min(options, key=lambda option: option[0])
        if sizes.prod() > _MOST_POINTS:
            raise ValueError(
                f"md.coulomb would need {sizes.prod():.2g} waves in this box, and the limit is "
                f"{_MOST_POINTS:.2g}. Raise its cutoff or its tolerance."
            )
        return cls(alpha, tuple(map(int, sizes)), order, tuple(_SLACK * longest))

    def are_too_few(self, cell: Cell) -> jax.Array:
        return jnp.any(jnp.linalg.norm(cell.vectors, axis=1) > np.array(self.lengths))

    def energy(self, charges: jax.Array, position: jax.Array, cell: Cell) -> jax.Array:
        """Of the Gaussian clouds, less each one's own, in a background that makes them neutral."""
        dtype, (*first, last) = position.dtype, self.shape
        numbers = [*(np.fft.fftfreq(x, 1 / x) for x in first), np.arange(last // 2 + 1.0)]
        turns = cell.fractions(position) % 1
        strengths = (self._on_mesh if self.order else self._direct)(charges, turns, numbers)
        grids = np.ix_(*(x.astype(dtype) for x in numbers))
        basis = math.tau * cell.fractions(jnp.eye(3, dtype=dtype))
        squares = sum(sum(m * x for m, x in zip(grids, row, strict=True)) ** 2 for row in basis)
        squares = jnp.asarray(squares).at[0, 0, 0].set(1)
        # Only half of the waves along the last axis are kept. A mesh's very shortest come once.
        counts = np.where((numbers[2] == 0) | (2 * numbers[2] == last), 1, 2).astype(dtype)
        weights = (counts * jnp.exp(-squares / (4 * self.alpha**2)) / squares).at[0, 0, 0].set(0)
        total = (
            math.tau * jnp.sum(weights * strengths)
            - math.pi / 2 * (charges.sum() / self.alpha) ** 2
        )
        return jnp.asarray(
            total / cell.volume - self.alpha / math.sqrt(math.pi) * jnp.sum(charges**2)
        )

    def _direct(self, charges: jax.Array, turns: jax.Array, numbers: list[np.ndarray]) -> jax.Array:
        """|Σ q exp(i k · x)|², which factorises by axis.

        The sum is over products of real cosines and sines, which opposite waves share. A complex
        product takes three times as long.
        """
        angles = (
            math.tau * turns[:, k, None] * m[m >= 0].astype(turns.dtype)
            for k, m in enumerate(numbers)
        )
        x, y, z = (jnp.hstack([jnp.cos(angle), jnp.sin(angle)]) for angle in angles)
        planes = (y[:, :, None] * z[:, None]).reshape(len(turns), -1)
        sums = jnp.matmul((charges[:, None] * x).T, planes, precision="highest")
        sums = lax.complex(*jnp.split(sums.reshape(-1, y.shape[1], z.shape[1]), 2, axis=2))
        for axis in (0, 1):
            cos, sin = jnp.split(sums, 2, axis)
            negative = lax.slice_in_dim(cos - 1j * sin, 1, None, axis=axis)
            sums = jnp.concatenate([cos + 1j * sin, jnp.flip(negative, axis)], axis)
        return sums.real**2 + sums.imag**2

    def _on_mesh(
        self, charges: jax.Array, turns: jax.Array, numbers: list[np.ndarray]
    ) -> jax.Array:
        """The same, from the charges spread by splines."""
        assert self.order is not None
        order, place = self.order, turns * np.array(self.shape, turns.dtype)
        corners = jnp.floor(place)
        x, y, z = jnp.unstack(_spline(place - corners, order), axis=1)
        stencils = (charges[:, None] * x)[:, :, None, None] * y[:, None, :, None] * z[:, None, None]
        windows = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1, 2))
        mesh = jnp.zeros([size + order for size in self.shape], turns.dtype)
        mesh = lax.scatter_add(mesh, corners.astype(jnp.int32), stencils, windows, mode="clip")
        for axis, size in enumerate(self.shape):
            inside, beyond = jnp.split(mesh, [size], axis)
            mesh = inside.at[(slice(None),) * axis + (slice(order),)].add(beyond)
        sums = jnp.fft.rfftn(mesh)
        found = sums.real**2 + sums.imag**2
        knots = _spline(np.zeros(()), order, np)
        for m, size in zip(np.ix_(*numbers), self.shape, strict=True):
            blur = abs(np.exp(1j * math.tau / size * m[..., None] * np.arange(order)) @ knots)
            found *= (blur**-2).astype(turns.dtype)
        return jnp.asarray(found)


def _spline(share: Any, order: int, xp: Any = jnp) -> Any:
    """`[..., order]`: the weights of consecutive points, for a charge `share` of the way along."""
    weights = [xp.ones_like(share)]
    for k in range(1, order):
        padded = [0, *weights, 0]
        weights = [
            ((share + k - j) * padded[j] + (1 + j - share) * padded[j + 1]) / k
            for j in range(k + 1)
        ]
    return xp.stack(weights, -1)


@cache
def _spacing(order: int, error: float) -> float:
    """α times the mesh's spacing, at which aliasing gives the forces this relative error."""
    share = (np.arange(400) + 0.5) / 400  # of the shortest wave's number

    def excess(log_spacing: float) -> float:
        k = np.pi * share / math.exp(log_spacing)
        aliases = (share / (2 - share)) ** (2 * order - 2)
        return float(
            np.log(4 * np.sum(np.exp(-(k**2) / 2) * aliases) * (k[1] - k[0])) / 2 - math.log(error)
        )

    low, high = math.log(0.005), math.log(2.0)
    if excess(low) * excess(high) > 0:
        return math.exp(low if excess(low) > 0 else high)
    return math.exp(optimize.brentq(excess, low, high))
