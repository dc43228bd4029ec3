"""A fit's iterations as the host sees them: pick the window, run the program, judge the result."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bptt_fit.diagnostics.scan import has_windows
from bptt_fit.diagnostics.verdicts import Judge, Verdict
from bptt_fit.runs.experiment import Experiment, simulation_of
from bptt_fit.runs.iteration import Carry, Stream, iterate, stream_key, supplier
from bptt_fit.runs.watch import raised
from bptt_fit.runs.windows import AutomaticWindow, with_window
from bptt_fit.types import PyTree

_TEXT = np.dtype("U16")


class Outcome(NamedTuple):
    """One iteration: its row, and what the user should hear of."""

    row: dict[str, Any]
    verdict: Verdict
    reasons: list[str]
    cautions: list[str]


class Course:
    """Runs the iterations in order. It compiles one program for each window that it uses."""

    def __init__(self, experiment: Experiment, seed: int) -> None:
        simulation = simulation_of(experiment)
        steps = getattr(simulation, "steps_per_window", None) if has_windows(simulation) else None
        self._key, self._judge = stream_key(seed, Stream.REPLICAS), Judge(experiment.replicas)
        self._supply = supplier(experiment)
        self._window, self._fixed = None, {}
        if steps == "auto":
            self._window = AutomaticWindow(experiment, self._supply, stream_key(seed, Stream.SCAN))
        elif steps is not None:
            self._fixed = {"steps_per_window": np.int64(steps)}
        self._choice: dict[str, Any] | None = None

        def program(steps: int | None) -> Any:
            chosen = with_window(experiment, int(steps)) if self._window and steps else experiment
            return jax.jit(partial(iterate, chosen))

        self._program = cache(program)

    def shapes(self, start: Carry, stored_window: int | None) -> tuple[Carry, PyTree]:
        """The shapes and dtypes of the carry after an iteration, and of its row."""
        choice = {"steps_per_window": np.int64(stored_window or 0), "scanned": np.bool_(False)}
        if not (self._window and stored_window):
            choice = self._choose(start)
        program = self._program(choice.get("steps_per_window"))
        carry, report = program.eval_shape(
            start, jax.eval_shape(lambda: self._supply(start, self._key, 0))
        )
        return carry, report.row | choice | {"verdict": np.zeros((), _TEXT)}

    def replay(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Catch up with the iterations of a stored run."""
        for row in rows:
            self._judge(row)
            if self._window:
                self._window.note(row)

    def advance(self, carry: Carry, index: int) -> tuple[Carry, Outcome]:
        """Iteration `index`."""
        choice, self._choice = self._choose(carry), None
        program = self._program(choice.get("steps_per_window"))
        carry, report = program(carry, self._supply(carry, self._key, index))
        row, flags, cautions = jax.device_get(report)
        verdict, reasons = self._judge(row := row | choice), raised(flags)
        row["verdict"] = verdict.name
        if self._window:
            self._window.note(row)
            reasons += self._window.doubts
        return carry, Outcome(row, verdict, reasons, raised(cautions))

    def _choose(self, carry: Carry) -> dict[str, Any]:
        """The next iteration's window. It is kept, since `shapes` needs the first one early."""
        if self._choice is None:
            self._choice = self._window.choose(carry) if self._window else self._fixed
        return self._choice
