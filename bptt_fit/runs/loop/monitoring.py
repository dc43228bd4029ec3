"""Telling the user what goes wrong in a fit, and seeing when it should stop."""

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bptt_fit.diagnostics.advice import Verdict
from bptt_fit.errors import FitError, GradientWarning
from bptt_fit.store import Run
from bptt_fit.trees import path_name
from bptt_fit.types import Flags, Params

MAX_REJECTED = 5
PATIENCE = 5  # verdicts of convergence in a row
_HOPELESS, _RECALLED = 20, 30  # so many verdicts of `too long`, among so many
MOST_ITERATIONS = 200  # of a fit that is given no count
DEAD_ENDS = ("biased", "stalled")  # verdicts after which more iterations would not help
_DESIGNED = ("settled", "not reached")  # the same of a design
_DESIGNING = ("designing", "out of budget")  # their advice says all there is to say
_IDLE_FOR = 3  # iterations; a layer behind one that starts at zero is idle in the first

_OUTSIDE = (
    "The parameter '{}' starts outside its bounds, so the first step moves it onto one. Start it "
    "inside them. One number bounds every parameter; bf.bounds_params gives each its own."
)
_IDLE = (
    "The gradient of {} is exactly zero, so far. If the energy and the loss do not use it, use "
    "it or remove it; to hold it fixed, give it equal bounds. If it acts only in the "
    "burn-in, or through a sharp step, use evolution."
)


def raised(flags: Flags) -> list[str]:
    """The sentences of the flags that are raised."""
    return [sentence for sentence, flag in flags.items() if np.any(flag)]


def _names(flags: Params) -> set[str]:
    """The leaves that have a nonzero entry."""
    return {path_name(path) for path, leaf in jax.tree.leaves_with_path(flags) if np.any(leaf)}


def _last(run: Run | None, name: str) -> deque[Any]:
    """The last rows of a column, in a queue that drops the older ones."""
    return deque(
        run.read(name, slice(-_RECALLED, None)) if run and run.iterations else [], _RECALLED
    )


def _streak(values: Sequence[Any], value: object) -> int:
    """How many of the last `values` in a row are this one."""
    return int(np.cumprod([each == value for each in reversed(values)]).sum())


class Monitor:
    """Follows one call of `train`, which may go on with a `stored` run."""

    def __init__(self, stored: Run | None) -> None:
        self._said: set[str] = set()
        self._streak = _streak(_last(stored, "rejected"), True)
        self._verdicts = _last(stored, "verdict")
        if stored and not stored.audits and stored.status != "finished":
            # The first release made no audits, so its claims do not count.
            self._verdicts = deque((x.replace("converged", "") for x in self._verdicts), _RECALLED)
        self._causes: list[str] = []
        self._idle: set[str] = set()  # parameters that are free, and have had no gradient
        self._with_signal = 0  # iterations

    @property
    def is_over(self) -> bool:
        """Whether the last `PATIENCE` verdicts say `converged`, or going on would be in vain."""
        last = self._verdicts
        ended = any(_streak(last, x) for x in (*DEAD_ENDS, *_DESIGNED))
        in_vain = ended or last.count("too long") >= _HOPELESS
        return in_vain or _streak(last, "converged") >= PATIENCE

    def bounds(self, params: Params, lower: Params, upper: Params) -> None:
        """Warn of parameters that start outside their bounds."""
        outside = jax.tree.map(lambda x, low, high: (x < low) | (x > high), params, lower, upper)
        self._warn("At the start", [_OUTSIDE.format(name) for name in sorted(_names(outside))])

    def expect_gradients(self, lower: Params, upper: Params) -> None:
        """Of every parameter that these bounds do not freeze."""
        self._idle = _names(jax.tree.map(np.less, lower, upper))

    def gradient(self, index: int, grad: Params) -> None:
        """Warn of parameters that have no gradient while others do; a verdict covers the rest."""
        if not self._idle or not (moved := _names(grad)):
            return
        self._idle -= moved
        self._with_signal += 1
        if self._idle and self._with_signal == _IDLE_FOR:
            self._warn(f"At iteration {index}", [_IDLE.format(repr(x)) for x in sorted(self._idle)])

    def cautions(self, index: int, sentences: list[str], tolerated: list[str]) -> None:
        """Warn of the cautions that the start raised too; stop at any other."""
        if new := [sentence for sentence in sentences if sentence not in tolerated]:
            raise FitError(f"the fit stopped after {index} iterations. {' '.join(new)}")
        self._warn("At the start", sentences)

    def step(self, index: int, rejected: bool, reasons: list[str]) -> None:
        """Warn of each reason the first time; stop if too many steps in a row are rejected."""
        self._streak = self._streak + 1 if rejected else 0
        self._causes = reasons
        self._warn(f"At iteration {index}", reasons)
        self.require_progress()

    def verdict(self, index: int, verdict: Verdict) -> None:
        """Warn of each kind of alarm the first time."""
        self._verdicts.append(verdict.name)
        if verdict.alarm and verdict.name not in self._said:
            self._said.add(verdict.name)
            warnings.warn(f"At iteration {index}: {verdict.advice}", GradientWarning, stacklevel=2)

    def require_progress(self) -> None:
        """Stop if the last `MAX_REJECTED` steps were all rejected."""
        if self._streak >= MAX_REJECTED:
            causes = " ".join(self._causes) or "Ask for more iterations to see the cause again."
            raise FitError(
                f"the fit stopped after {self._streak} rejected steps in a row. {causes}"
            )

    def expect_convergence(self, iterations: int) -> None:
        """Warn if a fit that was to converge has run out of iterations."""
        if self._verdicts and not (self.is_over or self._verdicts[-1] in _DESIGNING):
            warnings.warn(
                f"The fit has not converged in {iterations} iterations. Follow its last verdict, "
                "or go on by asking for a number (--iterations). If it is only slow, optim.kfac is "
                "quicker at fitting averages, and optim.lbfgs with an exact gradient.",
                GradientWarning,
                stacklevel=2,
            )

    def _warn(self, when: str, sentences: list[str]) -> None:
        for sentence in sentences:
            if sentence not in self._said:
                self._said.add(sentence)
                warnings.warn(f"{when}: {sentence}", stacklevel=2)
