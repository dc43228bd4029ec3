"""The audit of a fit that seems to have settled: where to look, and what the findings mean.

1. Entries that have never had a gradient are moved. If the loss falls, the gradient is biased.

2. The loss is measured on both sides along up to eight directions, and a parabola is put through
it. The two slowest come first, and suffice if the loss has lost nine tenths of its value.

3. The most promising points are compared with the fit's own in pairs of fresh runs.

4. With an unbiased gradient and few parameters, the optimum is also found from the last gradients
and the parabolas, which has less noise than new runs.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy import special

from bptt_fit.diagnostics import advice
from bptt_fit.diagnostics.advice import Setup, Verdict
from bptt_fit.diagnostics.probing import Gain, Line, Measured, Runner, confirm, search
from bptt_fit.diagnostics.trend import Trend
from bptt_fit.diagnostics.vectors import Layout

_MARGIN = 0.025  # of the loss's fall: a smaller gain is not worth another fit,
_SHARE_LEFT, _FAR = 0.1, 0.015  # unless it is this share of the loss, at this share of a parameter
_FLOOR = 0.1  # of the fall
_MOST_DIRECTIONS = 6
_RIDGE, _LEAST_RIDGE = 0.1, 1e-8  # of the median variance, and of an entry's
_FALSE_ALARM = 0.01
_OPENING = 15  # iterations, until which the loss's first fall may itself pass for noise
_STEADY_BY = 40  # iterations; an entry that still moves then is one that the loss hardly holds
_ON_ITS_WAY = 0.1  # of the distance, in ten iterations


@dataclass(frozen=True)
class Audit:
    """Of the last iteration in `trend`, which `base` measured."""

    trend: Trend
    setup: Setup
    layout: Layout
    runner: Runner
    base: Measured

    def verdict(self) -> Verdict:
        """`converged`, unless some run does better or the gradient is blind to an entry."""
        if blind := self._blind():
            seen = f"The gradient of {blind} is exactly zero, though the loss depends on it."
            return advice.blind(seen, self.setup)
        rise = max(4 * self._noise, 2 * self._margin)
        lines = [
            search(
                self.runner, self.base, d, self._span, rise, self._noise, widens=not self._is_short
            )
            for d in self._directions
        ]
        for point in self._candidates(lines):
            gain = confirm(self.runner, self.base.params, point, self._least_gain(point))
            if gain.is_sure:
                return self._explained(gain)
        for direction, line in zip(self._directions, lines, strict=True):
            if (gain := self._foreseen(direction, line)).is_sure:
                return self._explained(gain)
        has_shape = any(line.response > rise for line in lines)
        if has_shape or self.trend.has_fallen or not self.trend.loss_is_known or not lines:
            return advice.SHAKY if self._is_shaky else advice.CONVERGED
        if len(self.trend.losses) < _OPENING:
            return advice.SHAKY
        seen = "Neither its gradient nor runs at other parameters show a way down."
        return advice.stalled(seen, f"Start nearer to the target. {self._against_noise}")

    @cached_property
    def _span(self) -> np.ndarray:
        return self.layout.span(self.base.params, self.trend.travel)

    @cached_property
    def _active(self) -> np.ndarray:
        return np.asarray(self.trend.felt & ~self.layout.frozen)

    @cached_property
    def _history(self) -> tuple[np.ndarray, np.ndarray]:
        """The last parameters and gradients, `[iteration, entry]`."""
        last = list(self.trend.recent)[-max(10, len(self.trend.losses) // 2) :]
        return np.stack([each.params for each in last]), np.stack([each.grad for each in last])

    @property
    def _noise(self) -> float:
        """Of the loss. If that has not fallen, its earlier values show the noise too."""
        trend = self.trend
        if not trend.loss_is_known:
            return 0.0
        return trend.noise if trend.has_fallen else trend.lasting_noise

    @property
    def _margin(self) -> float:
        return _MARGIN * self.trend.fall

    @property
    def _is_short(self) -> bool:
        """Whether only the slow directions are in doubt.

        That is so if the loss has all but reached zero from above. If it has no values, runs in
        other directions would only repeat what the gradient says.
        """
        trend = self.trend
        at_floor = min(trend.losses) >= 0 and trend.level < _FLOOR * trend.fall
        return at_floor or not trend.loss_is_known

    @property
    def _is_shaky(self) -> bool:
        """Whether the next steps could undo the finding, with too much noise to show it."""
        is_early = len(self.trend.losses) < _STEADY_BY
        moves = (self.trend.scatter(10) > _FAR) & ~self.layout.in_table
        return bool(is_early and self._noise > 2 * self._margin and moves.any())

    def _least_gain(self, point: np.ndarray) -> float:
        """That matters. A misfit that began far off hides a wrong parameter in its margin."""
        size = np.maximum(abs(self.base.params), self.trend.travel)
        if not np.any(abs(point - self.base.params) > _FAR * size):
            return self._margin
        left = _SHARE_LEFT * abs(self.trend.level) if self.trend.loss_is_known else 0
        return min(self._margin, left)

    def _blind(self) -> str:
        """The names of entries that never had a gradient, if the loss may gain from moving them.

        `evolution` leaves an entry alone on purpose. In equilibrium, one of a table is a place that
        no particle visits.
        """
        unvisited = self.layout.in_table & self.setup.equilibrium
        (idle,) = np.nonzero(~self.trend.felt & ~self.layout.frozen & ~unvisited)
        if not (self.setup.differentiates and self.trend.loss_is_known):
            return ""

        @cache
        def changes(*entries: int) -> list[float]:
            """Of the loss on either side; empty if there is none."""
            move = np.bincount(entries, minlength=len(self._span)) * self._span / 4
            runs = [self.runner.paired(self.base.params + side * move) for side in (1, -1)]
            same = all(math.isclose(run.loss, self.base.loss, rel_tol=1e-5) for run in runs)
            return [] if same else [run.above(self.base) for run in runs]

        def is_optimal(up: float, down: float) -> bool:
            """Whether a parabola through the three has next to nothing to gain."""
            is_valley = min(up, down) > 4 * self._noise
            return is_valley and (up - down) ** 2 / (8 * (up + down)) <= self._margin / 4

        if not len(idle) or not changes(*idle):
            return ""
        if len(idle) <= _MOST_DIRECTIONS and (felt := [k for k in idle if changes(k)]):
            idle = np.array([k for k in felt if not is_optimal(*changes(k))], int)
        return self.layout.names(idle) if len(idle) else ""

    @cached_property
    def _directions(self) -> list[np.ndarray]:
        """The slow ones first. Any that lies close to an earlier one is left out."""
        params, grads = self._history
        found = [self._softest(grads), params[-1] - params[max(len(params) - 6, 0)]]
        (active,) = self._active.nonzero()
        if self._is_short or (self.setup.unbiased and self.setup.differentiates):
            found.append(params[-1] - self.trend.first.params)
        elif len(active) <= _MOST_DIRECTIONS:
            found += [np.arange(len(self._span)) == k for k in active]
        else:
            random = np.random.default_rng(len(self.trend.losses))
            signs = random.choice([-1, 1], (_MOST_DIRECTIONS, len(self._span)))
            found += [params[-1] - self.trend.first.params, params[-1], *(signs * self._span)]
        # Entries that their bounds hold. Either side of this direction moves some of them inwards.
        found.append(~grads[-3:].any(0) * self._span)
        kept: list[np.ndarray] = []
        for direction in found:
            scaled = np.where(self._active, direction / self._span, 0)
            if (length := np.linalg.norm(scaled)) and all(
                abs(scaled @ other) < 0.99 * length for other in kept
            ):
                kept.append(scaled / length)
        most = 2 if self._is_short else _MOST_DIRECTIONS + 2
        return [direction * self._span for direction in kept[:most]]

    def _softest(self, grads: np.ndarray) -> np.ndarray:
        """The mean gradient over the gradients' covariance, which stiff directions dominate."""
        group, excess = self.layout.group, grads - grads.mean(0)
        spread = np.sqrt(np.bincount(group, np.mean(excess**2, 0)) / np.bincount(group))[group]
        spread = np.where(spread > 0, spread, np.inf)
        _, sizes, axes = np.linalg.svd(excess / spread / math.sqrt(len(grads)), full_matrices=False)
        mean = grads.mean(0) / spread
        ridge = max(_RIDGE * sizes[len(sizes) // 2] ** 2, _LEAST_RIDGE)
        return np.asarray((mean - (sizes**2 / (sizes**2 + ridge) * (axes @ mean)) @ axes) / spread)

    def _foreseen(self, direction: np.ndarray, line: Line) -> Gain:
        """At the optimum along a `line`, by its stiffness and the gradients of the last iterations.

        Their mean has far less noise than a few new runs. The test is Hotelling's, since the same
        gradients chose the direction, and so it needs more iterations than entries.
        """
        params, grads = self._history
        count, entries = len(grads), int(self._active.sum())
        if not (self.setup.has_true_zero and line.stiffness > 0 and 2 * entries <= count):
            return Gain(self.base.params, 0.0, 0.0, False)
        places = (params - self.base.params) / self._span @ (direction / self._span)
        optima = places - grads @ direction / (2 * line.stiffness)
        distance, error = optima.mean(), optima.std(ddof=1) / math.sqrt(count)
        chance = special.fdtri(entries, count - entries, 1 - _FALSE_ALARM)
        clear = distance**2 > error**2 * chance * entries * (count - 1) / (count - entries)
        there, gain = self.base.params + distance * direction, line.stiffness * distance**2
        is_sure = clear and gain > self._least_gain(there)
        return Gain(there, gain, 2 * line.stiffness * abs(distance) * error, bool(is_sure))

    def _candidates(self, lines: list[Line]) -> list[np.ndarray]:
        """Worth more runs: an earlier best, the two best of the lines, and the lowest run."""
        doubt = self._noise * (3 if self._is_short else 0.5)
        hopeful = [x for x in lines if x.gain > max(self._least_gain(x.best), doubt)]
        points = [line.best for line in sorted(hopeful, key=lambda line: -line.gain)[:2]]
        # Where the loss is no parabola, as beside a plateau, the lines may miss what a run found.
        if lines:
            run = min((line.lowest for line in lines), key=lambda run: run.above(self.base))
            is_new = not any(np.allclose(run.params, point) for point in points)
            if is_new and -run.above(self.base) > max(self._margin, 2 * self._noise):
                points.append(run.params)
        best = self.trend.best
        if self.trend.level - best.loss > max(self._margin, 2 * self._noise):
            return [best.params, *points]
        return points

    def _explained(self, gain: Gain) -> Verdict:
        """Why the fit has not made a move that lowers the loss."""
        params, grads = self._history
        scaled = (move := gain.params - self.base.params) / self._span
        order = np.argsort(-abs(scaled))
        names = self.layout.names(order[abs(scaled[order]) > abs(scaled).max() / 3], gain.params)
        seen = f"The loss is lower by {gain.mean:.2g} ± {gain.error:.1g} at {names}."

        # How far along the move each of the last iterations lay, and what gain each one foresaw.
        along = (params - self.base.params) / self._span @ scaled / (scaled @ scaled)
        foreseen = -grads @ move
        error = foreseen.std() / math.sqrt(max(len(foreseen) - 1, 1))
        if not self.trend.risen and along[-5:].max() > 1 / 2:
            return advice.WANDERING
        if not self.trend.risen and along[-10:].mean() < -_ON_ITS_WAY / 2:
            return advice.slow(seen)
        if foreseen.mean() + 2 * error < gain.mean / 2:
            return advice.biased(f"{seen} The gradient does not lead there.", self.setup)
        if self.trend.risen:
            return advice.stalled(
                f"{seen} The fit has moved away from there.",
                "Lower the learning rate (for optim.auto, first_step), or use more replicas.",
            )
        if foreseen.mean() > 2 * error:
            return advice.stalled(
                f"{seen} The gradient leads there, but the steps are too short.",
                "Use optim.kfac() for a fit of averages and optim.auto() for any other, with no "
                "rate, damping or step limit. To hold a parameter fixed, give it equal bounds.",
            )
        return advice.stalled(f"{seen} The gradient is too noisy to show it.", self._against_noise)

    @property
    def _against_noise(self) -> str:
        return self.setup.against_noise or "Use more replicas."
