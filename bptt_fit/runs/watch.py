"""Telling the user what goes wrong in a fit, and seeing when it should stop."""

import warnings

import numpy as np

from bptt_fit.diagnostics.verdicts import Verdict
from bptt_fit.errors import FitError, GradientWarning
from bptt_fit.store import Run
from bptt_fit.types import Flags

MAX_REJECTED = 5
PATIENCE = 5  # verdicts of convergence in a row
MOST_ITERATIONS = 200  # of a fit that is given no count


def raised(flags: Flags) -> list[str]:
    """The sentences of the flags that are raised."""
    return [sentence for sentence, flag in flags.items() if np.any(flag)]


def _streak(run: Run | None, name: str, value: object) -> int:
    """How many of the last few rows in a row have this value."""
    rows = (
        run.read(name, slice(-max(MAX_REJECTED, PATIENCE), None)) if run and run.iterations else []
    )
    return int(np.cumprod([row == value for row in rows[::-1]]).sum())


class Watch:
    """Follows one call of `train`, which may go on with a `stored` run."""

    def __init__(self, stored: Run | None) -> None:
        self._said: set[str] = set()
        self._streak = _streak(stored, "rejected", True)
        self._calm = _streak(stored, "verdict", "converged")
        self._causes: list[str] = []

    @property
    def converged(self) -> bool:
        """Whether the last `PATIENCE` verdicts all say so."""
        return self._calm >= PATIENCE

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
        self._calm = self._calm + 1 if verdict.name == "converged" else 0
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
        if not self.converged:
            warnings.warn(
                f"The fit has not converged in {iterations} iterations. Follow its last verdict, "
                "or go on by asking for a number (--iterations).",
                GradientWarning,
                stacklevel=2,
            )

    def _warn(self, when: str, sentences: list[str]) -> None:
        for sentence in sentences:
            if sentence not in self._said:
                self._said.add(sentence)
                warnings.warn(f"{when}: {sentence}", stacklevel=2)
