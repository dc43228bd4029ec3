"""`train`: find where a run stands, and take it from there."""

import os
import sys
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from bptt_fit.cache import compiled_code_kept
from bptt_fit.checks import check_count
from bptt_fit.runs.definition import naming, scripts
from bptt_fit.runs.definition.experiment import Experiment, simulation_of
from bptt_fit.runs.definition.settings import resolve
from bptt_fit.runs.identity import edits, provenance
from bptt_fit.runs.loop.fitting import fit
from bptt_fit.runs.loop.request import Request
from bptt_fit.runs.processes.devices import Devices
from bptt_fit.runs.saving import resuming
from bptt_fit.store import Run, load, summary
from bptt_fit.store.files import sole_writer
from bptt_fit.store.header import Header
from bptt_fit.store.picture import picture_path, save_picture
from bptt_fit.store.reader import part_path
from bptt_fit.store.writer import remove_parts


def train(
    experiment: Callable[..., Experiment],
    iterations: int | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    record: Collection[str] = (),
    trajectory: int | None = None,
    allow_edits: bool = False,
    quiet: bool = False,
    mesh: Mesh | None = None,
) -> Run:
    """Fit an experiment, check it, and store the run in one HDF5 file.

    If `out` holds this run already, it goes on from its last committed iteration; one that is
    finished and long enough is returned untouched. Any other file there is refused. Ctrl-C and
    SIGTERM commit, and then raise `KeyboardInterrupt` and `SystemExit`.

    A signal ends even a long iteration within about two seconds. JAX cannot cancel a program that
    does not use the fused kernel, so in a notebook that one runs on, until it ends or you restart.
    Five rejected steps in a row stop the fit.

    On a mesh, `evaluate` and the figure run on one device, and the run can go on with any other
    number of devices. The other processes wait for `evaluate` inside a collective, so a check that
    outlasts the collectives' timeout makes them fail.

    Args:
        experiment: a function that returns an `Experiment`. Its keyword arguments are the settings.
        iterations: where to stop; by default, at the experiment's own `iterations`. If it has
            none either, when the fit has converged, is found biased or stalled, or reaches 200. A
            `design` stops by itself, within its budget.
        out: the file; by default `runs/<experiment>_<settings chosen>_seed=<seed>.h5`.
        seed: the source of every random key.
        settings: JSON values for the settings that should not take their defaults.
        record: what else to keep of each iteration: `"gradients"`, each window's before and after
            clipping; `"snapshots"`, the first replica's particles.
        trajectory: a stride in steps, at which to record a new replica at the final parameters.
        allow_edits: go on with a stored run, though the experiment now computes something else.
        quiet: print no progress bar and no summary. Warnings are still raised.
        mesh: devices to split the replicas over, such as `jax.make_mesh((4,), ("replicas",))`. If
            they belong to several processes, each makes the same call, and the first writes.

    Raises:
        ValueError: a setting or an argument is wrong, or `out` holds another run, or this one
            from before an edit.
        OSError: `out` cannot be read or written, or another process is writing it.
        RuntimeError: the fit cannot go on. Its iterations so far are saved.
    """
    with compiled_code_kept(), Devices(mesh) as devices:
        team, seed = devices.team, check_count("seed", seed)
        values = resolve(scripts.checked(experiment), settings or {})
        if out is None:
            out = naming.run_path(Path("runs"), experiment, values, seed)
        built = scripts.build(experiment, values)
        devices.check_replicas(built.replicas)
        stop = built.iterations if iterations is None else iterations
        request = Request.checked(stop, record, trajectory, quiet or not team.leads)
        if simulation_of(built).verdict:  # a design, for which any count is only a budget
            request = request._replace(until_converged=True)
        asked = Header(
            path=Path(out).expanduser().absolute(),
            id=uuid.uuid4().hex,
            experiment=provenance.name(experiment),
            settings=values,
            seed=seed,
            provenance=[provenance.describe(experiment, built)],
        )
        call = _Call(built, experiment, asked, request, devices, allow_edits, shown_path=out)
        run, fitted = call.complete()
        call.present(run, fitted)
        return run


@dataclass(frozen=True)
class _Call:
    """One call of `train`, with its arguments checked."""

    experiment: Experiment
    function: Callable[..., Experiment]
    asked: Header
    request: Request
    devices: Devices
    allow_edits: bool
    shown_path: str | os.PathLike[str]

    def complete(self) -> tuple[Run, bool]:
        """The finished run, and whether it had to be fitted."""
        team, path = self.devices.team, self.asked.path
        # Looking needs no lock, so a finished run in a read-only folder is simply returned.
        run, done = self._look()
        idle = bool(run and done and not part_path(run.path, run.id, 0).exists())
        team.agree(self._facts() | {"whether the run is finished": idle})
        if run and idle:
            return run, False
        with sole_writer(path) if team.leads else nullcontext():
            team.see_alike(path)
            run, done = self._look()
            if not done:
                self._fit(run if run and run.iterations else None)
            team.agree({"the stage": "the finished run"})
            run = load(path)
            if team.leads:
                remove_parts(run)  # a writer may have been killed just before that
        return run, not done

    def present(self, run: Run, fitted: bool) -> None:
        """Say how the run ended, draw its picture, and print its summary."""
        out, figure = self.shown_path, self.experiment.figure
        if fitted:
            self._say(f"Saved {run.iterations} iterations in {out}")
        else:
            self._say(f"{out} is already finished, with {run.iterations} iterations")
        if run.iterations:
            advice = summary.advice(run)
            details = [*summary.misses(run), *summary.parameters(run), *summary.best(run)]
            self._say("\n  ".join([summary.printable(advice), *details]))
        try:
            if self.devices.team.leads and figure and (fitted or not picture_path(run).exists()):
                with sole_writer(run.path):
                    if save_picture(picture_path(run), f"run {run.id}", partial(figure, run)):
                        self._say(f"Saved the picture in {Path(out).with_suffix('.png')}")
        finally:
            if not self.request.quiet and (text := (self.experiment.summary or summary.check)(run)):
                print(text)

    def _look(self) -> tuple[Run | None, bool]:
        run = resuming.stored_run(self.function, self.asked, self.request)
        if run and not self.allow_edits:
            script, _ = scripts.origin(self.function)
            edits.require_unedited(run, self.asked.provenance[0], script)
        return run, bool(run and resuming.is_complete(run, self.request))

    def _fit(self, stored: Run | None) -> None:
        if stored:
            self._say(f"Going on from iteration {stored.iterations} of {self.shown_path}")
        header, request = resuming.going_on(self.asked, stored, self.request, self.devices)
        self._say("Compiling and preparing the fit, which can take a minute")
        fit(self.experiment, header, stored, request, self.devices)

    def _facts(self) -> dict[str, Any]:
        """What every process of a fit must have been asked for."""
        request = self.request
        return {
            "the seed": self.asked.seed,
            "the settings": self.asked.settings,
            "the iterations": None if request.until_converged else request.stop,
            "what they record": [sorted(request.record), request.stride],
        }

    def _say(self, text: str) -> None:
        if not self.request.quiet:
            print(text, file=sys.stderr)
