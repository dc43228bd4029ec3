"""Searching near a fit's parameters for a lower loss, by whole iterations with paired noise.

The values of the loss share no bias with a gradient, and no damping with an update rule. Where the
values are not known, their differences are integrals of the gradient.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

_FIRST_REACH = 0.1  # of the entries' spans
_REACH_FACTOR, _TRIES = 3.0, 3
_BEYOND = 4.0  # times the reach
_STEEP = 16.0  # times the wanted rise; past that a parabola no longer serves
_LEAST_PAIRS, _MOST_PAIRS = 3, 16
_FALSE_ALARM = 0.01


class Measured(NamedTuple):
    """One iteration. Its loss is infinite if it went wrong, and NaN if it has none."""

    params: np.ndarray
    loss: float
    grad: np.ndarray

    def above(self, base: "Measured") -> float:
        """How much higher the loss is than at `base`."""
        if math.isnan(self.loss):
            return float((self.grad + base.grad) @ (self.params - base.params) / 2)
        return self.loss - base.loss


class Runner(Protocol):
    """Runs a fit's iteration at other parameters, which it first takes within the constraints."""

    def paired(self, params: np.ndarray) -> Measured:
        """With the replicas and the noise of the iteration that is being audited."""

    def fresh(self, params: np.ndarray) -> Iterator[Measured]:
        """With new noise each time, which is the same for any `params`."""


class Line(NamedTuple):
    """What the runs along one direction found.

    Attributes:
        best: the most promising point.
        gain: how much lower the loss seems to be there.
        lowest: the run with the lowest loss.
        response: the largest change in the loss that was seen.
        stiffness: the parabola's, for distances in units of the spans; 0 if there was none.
    """

    best: np.ndarray
    gain: float
    lowest: Measured
    response: float
    stiffness: float = 0.0


class Gain(NamedTuple):
    """How much lower the loss is at `params`, on fresh noise."""

    params: np.ndarray
    mean: float
    error: float
    is_sure: bool


def search(
    runner: Runner,
    base: Measured,
    direction: np.ndarray,
    span: np.ndarray,
    rise: float,
    noise: float,
    *,
    widens: bool,
) -> Line:
    """Run on both sides of `base`, and put a parabola through the three.

    The reach shrinks, or if it `widens` grows, until the loss changes by about `rise`: by more
    than its noise, but not so much that the parabola fails.
    """
    direction = direction / np.max(abs(direction) / span)
    reach, lines, widened = _FIRST_REACH, [], None
    for _ in range(_TRIES):
        sides = [runner.paired(base.params + side * reach * direction) for side in (1, -1)]
        changes = [side.above(base) for side in sides]
        lines.append(_parabola(base, sides, changes, span, noise))
        size = max(map(abs, changes))
        widen = size < rise
        if widened == (not widen) or not (widens if widen else size > _STEEP * rise):
            break
        shrink = _REACH_FACTOR if math.isinf(size) or not rise else math.sqrt(size / rise / 4)
        factor = _REACH_FACTOR if widen else 1 / min(shrink, 10)
        reach, widened = reach * factor, widen
    nearest = min(lines, key=lambda line: line.response if line.response >= rise else math.inf)
    chosen = nearest if nearest.response >= rise else lines[-1]
    lowest = min((line.lowest for line in lines), key=lambda run: run.above(base))
    return chosen._replace(lowest=lowest, response=max(line.response for line in lines))


def _parabola(
    base: Measured, sides: list[Measured], changes: list[float], span: np.ndarray, noise: float
) -> Line:
    """Its lowest point. That may lie beyond the `sides` only if the slope is clearly no noise."""
    moves = [side.params - base.params for side in sides]
    ahead, behind = (float(np.linalg.norm(move / span)) for move in moves)
    response, lower = max(map(abs, changes)), int(changes[1] < changes[0])
    line = Line(sides[lower].params, -changes[lower], sides[lower], response)
    if math.isinf(response) or min(ahead, behind) < max(ahead, behind) / 4 or not ahead:
        return line  # a side has failed, or a bound has cut it short
    stiffness = (changes[0] / ahead + changes[1] / behind) / (ahead + behind)
    slope = changes[0] / ahead - stiffness * ahead
    vertex = -slope / (2 * stiffness) if stiffness > 0 else -math.copysign(math.inf, slope)
    beyond = _BEYOND if abs(changes[0] - changes[1]) > 6 * noise else 1
    vertex = min(max(vertex, -beyond * behind), beyond * ahead)
    move = vertex / ahead * moves[0] if vertex > 0 else -vertex / behind * moves[1]
    gain = -(slope + max(stiffness, 0) * vertex) * vertex
    return line._replace(best=base.params + move, gain=gain, stiffness=stiffness)


def confirm(runner: Runner, base: np.ndarray, other: np.ndarray, least: float) -> Gain:
    """Pair fresh runs at two points, until the gain is surely above zero or below `least`."""
    gains = []
    for here, there in zip(runner.fresh(base), runner.fresh(other), strict=False):
        gains.append(-there.above(here))
        if not math.isfinite(gains[-1]):
            return Gain(there.params, -math.inf, 0.0, False)
        if (count := len(gains)) < _LEAST_PAIRS:
            continue
        mean, error = float(np.mean(gains)), float(np.std(gains, ddof=1)) / math.sqrt(count)
        is_sure = mean > max(least, special.stdtrit(count - 1, 1 - _FALSE_ALARM) * error)
        if is_sure or mean + error <= least or count == _MOST_PAIRS:
            break
    return Gain(there.params, mean, error, bool(is_sure or mean > max(least, 2 * error)))
