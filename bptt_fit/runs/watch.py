"""Telling the user what goes wrong in a fit, and stopping one that cannot recover."""

import warnings
from collections.abc import Iterable

import numpy as np

from bptt_fit.diagnostics.verdicts import Verdict
from bptt_fit.errors import FitError, GradientWarning
from bptt_fit.types import Flags

MAX_REJECTED = 5


def raised(flags: Flags) -> list[str]:
    """The sentences of the flags that are raised."""
    return [sentence for sentence, flag in flags.items() if np.any(flag)]


class Watch:
    """Follows one call of `train`.

    Args:
        rejected: for each stored iteration, whether its step was rejected.
    """

    def __init__(self, rejected: Iterable[bool]) -> None:
        self._said: set[str] = set()
        self._streak = 0
        self._causes: list[str] = []
        for flag in rejected:
            self._streak = self._streak + 1 if flag else 0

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

    def _warn(self, when: str, sentences: list[str]) -> None:
        for sentence in sentences:
            if sentence not in self._said:
                self._said.add(sentence)
                warnings.warn(f"{when}: {sentence}", stacklevel=2)
