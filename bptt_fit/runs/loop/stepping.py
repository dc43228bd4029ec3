"""A fit's iterations as the host sees them: pick the window, run the program, judge the result."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bptt_fit.diagnostics.advice import Verdict
from bptt_fit.diagnostics.audit import Audit
from bptt_fit.diagnostics.verdicts import Judge
from bptt_fit.execution import Program
from bptt_fit.kernels.loading import TARGET
from bptt_fit.pipeline.guard import cast_like
from bptt_fit.runs.definition.experiment import (
    Experiment,
    constraints_of,
    simulation_of,
    with_simulation,
)
from bptt_fit.runs.definition.setup import layout_of, setup_of
from bptt_fit.runs.loop.auditing import Auditor, Finding, Reruns
from bptt_fit.runs.loop.carry import Carry
from bptt_fit.runs.loop.iteration import (
    Report,
    Stream,
    iterate,
    replica_shapes,
    stream_key,
    supplier,
)
from bptt_fit.runs.loop.monitoring import raised
from bptt_fit.runs.loop.windows import window_of
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.types import Params, PyTree

_TEXT = np.dtype("U16")

_SPLIT_BY_HAND = "manual_computation"  # what `shard_map` lowers to
_NOT_SPLIT = (
    "Every device runs all the replicas, since the compiler cannot split the fused kernel. In a "
    "hand-written simulation, map over them with bptt_fit.estimators.over_replicas, not jax.vmap."
)

REPLAYED = (
    *(
        "params",
        "grad",
        "free_grad",
        "mean_loss",
        "sample_norm",
        "snr",
        "unclipped_snr",
        "clip_cosine",
    ),
    *("grad_error", "growth", "units", "rejected", "steps_per_window", "scanned", "verdict"),
    "metrics",
)
"""What `Stepper.replay` needs of each row."""


class Completed(NamedTuple):
    """One iteration: its row, and what the user should hear of."""

    row: dict[str, Any]
    verdict: Verdict
    reasons: list[str]
    cautions: list[str]


class Stepper:
    """Runs the iterations in order. It compiles one program for each window that it uses.

    Attributes:
        setup: what the advice rests on.
        trend: of the iterations so far.
        audits: their findings, which begin with those that are given.
    """

    def __init__(
        self,
        experiment: Experiment,
        start: Carry,
        seed: int,
        record: frozenset[str],
        devices: Devices,
        audits: Sequence[Finding],
    ) -> None:
        self._experiment, self._record, self._devices = experiment, record, devices
        self._key = stream_key(seed, Stream.REPLICAS)
        self._audit_key = stream_key(seed, Stream.AUDIT)
        self.setup = setup_of(experiment, start.params)
        self._judge = Judge(experiment.replicas, self.setup.loss_is_known, self.setup)
        self._own_verdict = simulation_of(experiment).verdict
        self._layout = layout_of(experiment, start.params)
        self._auditor = Auditor(self._judge.trend, self.setup, self._layout, audits)
        self.trend, self.audits = self._judge.trend, self._auditor.findings
        self._supply = supplier(experiment, devices)
        self._window = window_of(experiment, seed, self._supply, devices)
        self._programs: dict[int | None, Program] = {}
        self._fitting: set[int | None] = set()

    @property
    def window(self) -> int | None:
        """That of the last iteration, or before any, of the first."""
        return self._window.steps

    def shapes(self, start: Carry) -> tuple[Carry, PyTree]:
        """The shapes and dtypes of the carry after an iteration, and of its row."""
        if self.window is None:  # a resumed run has its window, and is no longer at `start`
            self._window.choose(start)
        replicas = replica_shapes(self._experiment, start.params)
        carry, report = self._program().trace(start, replicas).out_info
        return carry, report.row | self._window.entries() | {"verdict": np.zeros((), _TEXT)}

    def backend(self, start: Carry) -> str:
        """Whether the iteration calls the fused kernel. That is settled when it is lowered."""
        program = self._program().text(start, replica_shapes(self._experiment, start.params))
        fused = f"@{TARGET}" in program
        if fused and self._devices.count > 1 and _SPLIT_BY_HAND not in program:
            warnings.warn(_NOT_SPLIT, stacklevel=1)
        return "fused" if fused else "xla"

    def replay(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Catch up with the iterations of a stored run."""
        for index, row in enumerate(rows):
            self._verdict(index, row, audit=None)
            self._window.note(row)

    def advance(self, carry: Carry, index: int) -> tuple[Carry, Completed]:
        """Iteration `index`."""
        self._window.choose(carry)
        following, report = self._ready(carry)(carry, self._supply(carry, self._key, index))
        row, flags, cautions = report = jax.device_get(report)
        row = row | self._window.entries()
        verdict = self._verdict(index, row, partial(self._audit, carry, index, report))
        row["verdict"] = verdict.name
        self._window.note(row)
        reasons = [*raised(flags), *self._window.doubts]
        return following, Completed(row, verdict, reasons, raised(cautions))

    def _verdict(
        self, index: int, row: Mapping[str, Any], audit: Callable[[], Finding] | None
    ) -> Verdict:
        """After the `audit`, if one is due. A stored row has had it."""
        if self._own_verdict:
            verdict: Verdict = self._own_verdict(row)
            return verdict
        judged = self._judge(row)
        if audit and self._auditor.is_due(index, judged):
            self.audits.append(audit())
        return self._auditor.verdict(index, judged)

    def _audit(self, carry: Carry, index: int, report: Report) -> Finding:
        """Of iteration `index`, which began at `carry` and gave `report`."""
        key = jax.random.fold_in(self._audit_key, index)
        runs = Reruns(
            carry,
            self._unsmoothed or self._program(),
            own=lambda carry: self._supply(carry, self._key, index),
            other=lambda carry, batch: self._supply(carry, key, batch),
            project=lambda params: jax.device_get(self._project(params)),
            loss_is_known=self.trend.loss_is_known,
        )
        base = runs.base(None if self._unsmoothed else report)
        verdict = Audit(self.trend, self.setup, self._layout, runs, base).verdict()
        unbiased = self.setup.has_true_zero and not self._unsmoothed
        facts = {"iteration": index, "runs": runs.count, "unbiased": unbiased}
        return facts | verdict._asdict()

    @cached_property
    def _project(self) -> Callable[[Params], Params]:
        project = constraints_of(self._experiment).project
        return jax.jit(lambda params: cast_like(project(params), params))

    @cached_property
    def _unsmoothed(self) -> Program | None:
        """The iteration with the loss at the parameters themselves, if the fit's is smoothed."""
        simulation = simulation_of(self._experiment)
        if not simulation.unsmoothed or (sharp := simulation.unsmoothed()) is simulation.run:
            return None
        experiment = self._window.applied(with_simulation(self._experiment, sharp))
        return self._devices.jit(partial(iterate, experiment, self._record), replicas_at=1)

    def _ready(self, carry: Carry) -> Program:
        """The program, which is found to fit in memory before the replicas take their time."""
        if self.window not in self._fitting:
            self._program().compiled(carry, replica_shapes(self._experiment, carry.params))
            self._fitting.add(self.window)
        return self._program()

    def _program(self) -> Program:
        if self.window not in self._programs:
            iteration = partial(iterate, self._window.applied(self._experiment), self._record)
            self._programs[self.window] = self._devices.jit(iteration, replicas_at=1)
        return self._programs[self.window]
