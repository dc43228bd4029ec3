"""When a fit is audited, how long a finding stands, and the runs that an audit makes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np

from bptt_fit.diagnostics import advice
from bptt_fit.diagnostics.advice import Setup, Verdict
from bptt_fit.diagnostics.probing import Measured
from bptt_fit.diagnostics.trend import Trend
from bptt_fit.diagnostics.vectors import Layout, flatten, unflatten
from bptt_fit.estimators.stored import without_frames
from bptt_fit.runs.loop.carry import Carry
from bptt_fit.runs.loop.iteration import Report
from bptt_fit.runs.loop.monitoring import raised
from bptt_fit.types import Params, State

Finding: TypeAlias = dict[str, Any]
"""An audit as a run stores it. docs/format.md lists its keys."""

_SELF_EVIDENT = ("rejected", "too long", "clipped")  # an audit would only hide their advice
_LEAST_GAP = 10  # iterations
_NEARBY = 0.1  # of an entry's span
_STEADY, _STEADY_BY = 0.005, 80  # of a parameter; iterations, after which its scatter is accepted


class Auditor:
    """Turns the judge's verdicts into final ones, from the rows and the findings so far alone.

    Attributes:
        findings: all that there have been, stored ones first.
    """

    def __init__(
        self, trend: Trend, setup: Setup, layout: Layout, stored: Sequence[Finding]
    ) -> None:
        self._trend, self._setup, self._layout = trend, setup, layout
        self.findings = list(stored)
        self._standing: Verdict | None = None
        self._last = -_LEAST_GAP

    def is_due(self, index: int, judged: Verdict) -> bool:
        """Whether iteration `index` is to be audited before it gets its `verdict`."""
        if judged.name in _SELF_EVIDENT or index < self._last + _LEAST_GAP:
            return False
        # A finding that stands is checked ever more rarely, to remain a small share of the fit.
        standing = self._standing if self._standing and self._holds(judged) else None
        if standing and (standing.name == "converged" or index <= 2 * self._last + 1):
            return False
        if self._trend.risen:
            return self._trend.stagnant
        return (judged.name == "converged" or self._trend.stagnant) and self._is_steady(
            index, judged
        )

    def verdict(self, index: int, judged: Verdict) -> Verdict:
        """`judged`, unless a finding stands. No other can say that the fit has converged."""
        for finding in self.findings:
            if finding["iteration"] == index:
                return self._adopted(finding)
        if judged.name in _SELF_EVIDENT:
            return judged
        if self._standing and self._holds(judged):
            return self._standing
        self._standing = None
        return advice.SETTLING if judged.name == "converged" else judged

    def _adopted(self, finding: Finding) -> Verdict:
        trend, self._last = self._trend, finding["iteration"]
        self._standing = Verdict(*(finding[name] for name in Verdict._fields))
        self._params, self._level = trend.recent[-1].params, trend.level
        self._nearby = _NEARBY * self._layout.span(self._params, trend.travel)
        if self._standing.name == "converged":
            trend.forget_best()
        return self._standing

    def _holds(self, judged: Verdict) -> bool:
        """Whether the parameters and the loss are still much as they were at the finding."""
        assert self._standing is not None
        trend = self._trend
        # A table counts as a whole, since some of its entries hardly matter, and wander.
        squares, group = (
            ((trend.recent[-1].params - self._params) / self._nearby) ** 2,
            self._layout.group,
        )
        if np.any(np.bincount(group, squares) > np.bincount(group)):
            return False
        if self._standing.name == "converged" and trend.risen:
            return False
        gained = trend.falling and self._level - trend.level > 3 * trend.noise
        return judged.name == "converged" or not gained

    def _is_steady(self, index: int, judged: Verdict) -> bool:
        """Whether a fit to data has averaged its noise away, which its loss would not show."""
        if not self._setup.fits_averages or index >= _STEADY_BY or judged.alarm:
            return True
        # A table's entries never all steady, so something else must show that it has settled.
        exempt = self._layout.in_table & (self._trend.loss_is_known or judged.name == "converged")
        return bool(np.all((self._trend.scatter() <= _STEADY) | exempt))


@dataclass
class Reruns:
    """The iteration that began at `carry`, run at other parameters. It is an audit's `Runner`.

    Attributes:
        run: the iteration's program.
        own: `carry -> replicas`, with the noise of the audited iteration.
        other: `(carry, batch) -> replicas`, with other noise.
        project: onto the constraints.
        count: the runs so far.
    """

    carry: Carry
    run: Callable[[Carry, State], tuple[Carry, Report]]
    own: Callable[[Carry], State]
    other: Callable[[Carry, int], State]
    project: Callable[[Params], Params]
    loss_is_known: bool
    count: int = 0
    _tolerated: tuple[float, list[str]] = field(default=(0.0, []), init=False)

    def base(self, report: Report | None) -> Measured:
        """At the fit's own parameters, from the iteration's `report` if that came from `run`."""
        report = report or self._iterate(self.carry, self.own(self.carry))[1]
        self._tolerated = float(report.row["dropped_share"]), raised(report.cautions)
        return self._measured(report.row, report.cautions)

    def paired(self, params: np.ndarray) -> Measured:
        """With the replicas and the noise of the audited iteration."""
        carry = self._at(params)
        row, _, cautions = self._iterate(carry, self.own(carry))[1]
        return self._measured(row, cautions)

    def fresh(self, params: np.ndarray) -> Iterator[Measured]:
        """With new noise each time. Persistent replicas first get an iteration to settle."""
        carry = self._at(params)
        for batch in itertools.count():
            start = carry._replace(aux=without_frames(carry.aux))
            after, (row, _, cautions) = self._iterate(start, self.other(start, batch))
            carry = carry._replace(replicas=after.replicas, stale=after.stale)
            if batch or carry.replicas is None:
                yield self._measured(row, cautions)

    def _at(self, params: np.ndarray) -> Carry:
        like = self.carry.params
        typed = jax.tree.map(lambda x, old: x.astype(old.dtype), unflatten(params, like), like)
        return self.carry._replace(params=self.project(typed))

    def _iterate(self, carry: Carry, replicas: State) -> tuple[Carry, Report]:
        self.count += 1
        after, report = self.run(carry, replicas)
        return after, jax.device_get(report)

    def _measured(self, row: Mapping[str, Any], cautions: Mapping[str, Any]) -> Measured:
        """A run that drops more samples than the fit does may owe its low loss to that."""
        dropped, known = self._tolerated
        grad, loss = flatten(row["grad"]), float(row["mean_loss"] if self.loss_is_known else "nan")
        if row["dropped_share"] > 2 * dropped or set(raised(cautions)) - set(known):
            loss = math.inf
        return Measured(flatten(row["params"]), loss, grad)
