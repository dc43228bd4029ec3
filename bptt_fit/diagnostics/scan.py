"""How the gradient depends on the window, and which window to take.

As a window grows, a sample's norm first rises, while the system answers the parameters. It levels
off when the system has forgotten the window's start, and rises again if chaos takes over. The
window to take lies on that plateau. The norm shows it with few samples, and at the optimum too,
where the mean is zero for every window.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bptt_fit.diagnostics.vectors import flatten
from bptt_fit.pipeline.clipping import MEDIANS
from bptt_fit.types import Params, Results

# Each scan covers eight lengths, each twice the last, up to one of these.
SHORT, USUAL, LONG = 32, 512, 8192
_HALVINGS = 7
_LEAST_SAMPLES = 64

_FLAT = 1.1  # a doubling that raises the norm by less than this is on the plateau
_CHAOTIC = 1.5  # times the least growth
_TOLERATED_BIAS = 0.15
_SIGNIFICANT = 4.0  # standard errors


def has_windows(simulation: Any) -> bool:
    """Whether `simulation` truncates its gradient, and so can be scanned."""
    return hasattr(simulation, "halvings")


def scanning(simulation: Any, longest: int, replicas: int) -> Any:
    """`simulation`, changed to give the gradients of eight windows from one reverse pass."""
    windows = math.ceil(_LEAST_SAMPLES / replicas)
    return simulation.replace(steps_per_window=longest, windows=windows, halvings=_HALVINGS)


@dataclass(frozen=True)
class Scan:
    """Gradients for a ladder of windows that end at the same states.

    Attributes:
        steps: `[length]`, ascending.
        samples: `[length, sample, entry]`; infinite where they overflowed.
    """

    steps: np.ndarray
    samples: np.ndarray

    @classmethod
    def of(cls, batches: list[Results], longest: int, frozen: Params) -> Self:
        """From calls of a `scanning` simulation. Frozen entries and faulty samples are left out."""

        def usable(results: Results) -> np.ndarray:
            samples = np.concatenate([flatten(results.shorter, 3), flatten(results.grad, 2)[None]])
            samples = np.where(flatten(frozen) > 0, 0, samples)
            faulty = np.any(list(results.faults.values()), 0)
            return samples[:, ~faulty & np.isfinite(samples[0]).all(-1)]

        samples = np.concatenate([usable(results) for results in batches], 1)
        steps = longest // 2 ** np.arange(len(samples))[::-1]
        return cls(steps, np.where(np.isfinite(samples), samples, np.inf))

    @cached_property
    def norms(self) -> np.ndarray:
        """`[length, sample]`."""
        with np.errstate(over="ignore"):
            return np.asarray(np.linalg.norm(self.samples, axis=-1))

    @cached_property
    def clipped(self) -> np.ndarray:
        """The samples as `clipping="auto"` leaves them; NaN for a length where most overflowed."""
        limits = [MEDIANS * np.median(row[row > 0]) if row.any() else 0 for row in self.norms]
        with np.errstate(all="ignore"):
            scale = np.array(limits)[:, None] / self.norms
            clipped = np.where(
                (scale < 1)[..., None], self.samples * scale[..., None], self.samples
            )
        return np.where(np.isinf(limits)[:, None, None], np.nan, np.nan_to_num(clipped))

    @cached_property
    def growth(self) -> np.ndarray:
        """The factor by which each doubling raises the mean norm."""
        if not self.norms.size:
            return np.full(len(self.steps) - 1, np.inf)
        with np.errstate(all="ignore"):
            size = np.linalg.norm(self.clipped, axis=-1).mean(1)
            return np.nan_to_num(size[1:] / size[:-1], nan=np.inf, posinf=np.inf)

    @cached_property
    def _rung(self) -> int:
        """The first doubling on the plateau, unless the mean still changes after it."""
        if self.norms.size and not self.norms.any():
            return len(self.growth) // 2  # no window gives a signal, and the verdict will say so
        growth = self.growth
        flattest = int(np.flatnonzero(growth <= _FLAT * growth.min())[-1])
        if growth.min() <= _FLAT:
            rung = int(np.argmax(growth <= _FLAT))
        elif np.isinf(growth).all():
            rung = 0
        elif growth[flattest:].max() >= _CHAOTIC * growth[flattest]:
            rung = flattest  # chaos sets in before the norm has quite levelled off
        else:
            rung = len(growth) - 1
        while any(self._differs(rung + 1, later) for later in range(rung + 2, len(self.steps))):
            rung += 1
        return rung

    @property
    def window(self) -> int:
        """The middle of that doubling."""
        return round(1.5 * int(self.steps[self._rung]))

    @property
    def too_short(self) -> bool:
        """Whether the gradient still builds up at the longest window."""
        return self._rung == len(self.growth) - 1 and self.growth[-1] > _FLAT

    @property
    def too_long(self) -> bool:
        """Whether chaos has begun by the shortest window."""
        return self._rung == 0 and self.growth[0] > _FLAT

    def _differs(self, one: int, other: int) -> bool:
        change = self.clipped[other] - self.clipped[one]
        if len(change) < 2:
            return False
        with np.errstate(all="ignore"):
            error = np.linalg.norm(change.std(0, ddof=1)) / math.sqrt(len(change))
            bias = _TOLERATED_BIAS * np.linalg.norm(self.clipped[one].mean(0))
            return bool(np.linalg.norm(change.mean(0)) > bias + _SIGNIFICANT * error)


def search(scan: Callable[[int], Scan]) -> Scan:
    """The scan that holds the plateau, or comes nearest. `scan(longest)` makes one."""
    found = scan(USUAL)
    if found.too_short:
        return scan(LONG)
    return scan(SHORT) if found.too_long else found
