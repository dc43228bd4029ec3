"""A fit's iterations as the host sees them: pick the window, run the program, judge the result."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bptt_fit.diagnostics.scan import has_windows
from bptt_fit.diagnostics.verdicts import Judge, Verdict
from bptt_fit.kernels.fused import TARGET
from bptt_fit.runs.carry import Carry
from bptt_fit.runs.devices import Devices
from bptt_fit.runs.experiment import Experiment, loss_is_known, simulation_of
from bptt_fit.runs.iteration import Stream, iterate, replica_shapes, stream_key, supplier
from bptt_fit.runs.watch import raised
from bptt_fit.runs.windows import AutomaticWindow, Scanner, with_window
from bptt_fit.types import PyTree

_TEXT = np.dtype("U16")

_SPLIT_BY_HAND = "manual_computation"  # what `shard_map` lowers to
_NOT_SPLIT = (
    "Every device runs all the replicas, since the compiler cannot split the fused kernel. In a "
    "hand-written simulation, map over them with bptt_fit.estimators.over_replicas, not jax.vmap."
)

REPLAYED = (
    *("params", "free_grad", "mean_loss", "sample_norm", "snr", "unclipped_snr", "clip_cosine"),
    *("grad_error", "growth", "units", "rejected", "steps_per_window", "scanned", "verdict"),
)
"""What `Course.replay` needs of each row."""


class Outcome(NamedTuple):
    """One iteration: its row, and what the user should hear of."""

    row: dict[str, Any]
    verdict: Verdict
    reasons: list[str]
    cautions: list[str]


class Course:
    """Runs the iterations in order. It compiles one program for each window that it uses."""

    def __init__(
        self, experiment: Experiment, seed: int, record: frozenset[str], devices: Devices
    ) -> None:
        simulation = simulation_of(experiment)
        steps = getattr(simulation, "steps_per_window", None) if has_windows(simulation) else None
        self._key = stream_key(seed, Stream.REPLICAS)
        self._judge = Judge(experiment.replicas, loss_is_known(experiment))
        self._experiment, self._devices = experiment, devices
        self._supply = supplier(experiment, devices)
        self._window, self._fixed = None, {}
        if steps == "auto":
            scanner = Scanner(experiment, devices)
            self._window = AutomaticWindow(scanner, self._supply, stream_key(seed, Stream.SCAN))
        elif steps is not None:
            self._fixed = {"steps_per_window": np.int64(steps)}
        self._choice: dict[str, Any] | None = None

        def program(steps: int | None) -> Any:
            chosen = with_window(experiment, steps) if self._window and steps else experiment
            return devices.jit(partial(iterate, chosen, record), replicas_at=1)

        self._program = cache(program)

    @property
    def window(self) -> int | None:
        """That of the last iteration, or before any, of the first."""
        known = self._window.steps if self._window else None
        steps = known or (self._choice or self._fixed).get("steps_per_window")
        return None if steps is None else int(steps)

    def shapes(self, start: Carry) -> tuple[Carry, PyTree]:
        """The shapes and dtypes of the carry after an iteration, and of its row."""
        choice = {"steps_per_window": np.int64(0), "scanned": np.bool_(False)}
        if not (self._window and self._window.steps):
            choice = self._choose(start)
        carry, report = self._traced(start).out_info
        return carry, report.row | choice | {"verdict": np.zeros((), _TEXT)}

    def backend(self, start: Carry) -> str:
        """Whether the iteration calls the fused kernel. That is settled when it is lowered."""
        program = self._traced(start).lower().as_text()
        fused = f"@{TARGET}" in program
        if fused and self._devices.count > 1 and _SPLIT_BY_HAND not in program:
            warnings.warn(_NOT_SPLIT, stacklevel=1)
        return "fused" if fused else "xla"

    def _traced(self, start: Carry) -> Any:
        replicas = replica_shapes(self._experiment, start.params)
        return self._program(self.window).trace(start, replicas)

    def replay(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Catch up with the iterations of a stored run."""
        for row in rows:
            self._judge(row)
            if self._window:
                self._window.note(row)

    def advance(self, carry: Carry, index: int) -> tuple[Carry, Outcome]:
        """Iteration `index`."""
        choice, self._choice = self._choose(carry), None
        program = self._program(int(choice["steps_per_window"]) if choice else None)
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
