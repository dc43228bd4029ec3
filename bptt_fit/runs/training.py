"""The training loop."""

import os
import re
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from bptt_fit.checks import check_count
from bptt_fit.diagnostics.verdicts import Verdict
from bptt_fit.errors import InputError, StorageError
from bptt_fit.runs import provenance, scripts
from bptt_fit.runs.course import Course
from bptt_fit.runs.determined import describe, uncertainties
from bptt_fit.runs.experiment import Experiment, dynamics_of
from bptt_fit.runs.iteration import Stream, start, stream_key
from bptt_fit.runs.picture import picture_path, save_picture
from bptt_fit.runs.recorder import Recorder
from bptt_fit.runs.settings import chosen, label, resolve
from bptt_fit.runs.watch import Watch, raised
from bptt_fit.store import Run, load
from bptt_fit.store.files import sole_writer
from bptt_fit.types import Params


def train(
    experiment: Callable[..., Experiment],
    iterations: int | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Fit an experiment, check it, and store the run in one HDF5 file.

    If `out` holds this run already, it goes on from its last stored iteration; one that is
    finished and long enough is returned untouched. Any other file there is refused.

    Args:
        experiment: a function that returns an `Experiment`. Its keyword arguments are the settings.
        iterations: where to stop; by default, at the experiment's own `iterations`.
        out: the file; by default `runs/<experiment>_<settings chosen>_seed=<seed>.h5`.
        seed: the source of every random key.
        settings: JSON values for the settings that should not take their defaults.
        quiet: print no progress bar and no summary. Warnings are still raised.

    Raises:
        ValueError: a setting or an argument is wrong, or `out` holds another run.
        OSError: `out` cannot be read or written, or another process is writing it.
        RuntimeError: the fit cannot go on. Its iterations so far are saved.
    """
    if not callable(experiment):
        raise TypeError(
            f"train takes the function that returns an Experiment, not {type(experiment).__name__}"
        )
    seed = check_count("seed", seed)
    values = resolve(experiment, settings or {})
    name = provenance.name(experiment)
    if out is None:
        out = Path("runs", f"{default_stem(experiment, values)}_seed={seed}.h5")
    built = scripts.build(experiment, values)
    stop = check_count("iterations", built.iterations if iterations is None else iterations)
    asked = Run(
        path=Path(out).expanduser(),
        id=uuid.uuid4().hex,
        experiment=name,
        settings=values,
        seed=seed,
        provenance=[provenance.describe(experiment)],
    )
    say = (lambda text: None) if quiet else partial(print, file=sys.stderr)

    # Looking needs no lock, so a finished run in a read-only folder is simply returned.
    run = _stored(asked)
    provenance.warn_if_edited(run, asked)
    fitted = False
    if not _complete(run, stop):
        with sole_writer(asked.path):
            run = _stored(asked)
            if fitted := not _complete(run, stop):
                if run.iterations:
                    say(f"Going on from iteration {run.iterations} of {run.path}")
                _fit(built, _signed(run, asked), stop, quiet)
                run = load(asked.path)
    if fitted:
        say(f"Saved {run.iterations} iterations in {run.path}")
    else:
        say(f"{run.path} is already finished, with {run.iterations} iterations")
    if run.iterations:
        say(f"{run.advice[run['verdict'][-1]]}\n{describe(run)}")

    try:
        if built.figure and (fitted or not picture_path(run).exists()):
            with sole_writer(run.path):
                if save_picture(picture_path(run), f"run {run.id}", partial(built.figure, run)):
                    say(f"Saved the picture in {picture_path(run)}")
    finally:
        if built.summary and not quiet:
            print(built.summary(run))
    return run


def default_stem(experiment: Callable[..., Experiment], values: Mapping[str, Any]) -> str:
    """A file's name, from the experiment's and from the settings that are not at their defaults."""
    return re.sub(r"[^\w.-]", "", provenance.name(experiment)) + label(chosen(experiment, values))


def _stored(asked: Run) -> Run:
    """The run at `asked.path`, or `asked` if that path is free."""
    if not os.path.exists(asked.path):  # noqa: PTH110 (Path.exists raises on a name too long)
        return asked
    stored = load(asked.path)
    provenance.require_same(stored, asked)
    return stored


def _complete(run: Run, stop: int) -> bool:
    return run.status == "finished" and run.iterations >= stop


def _signed(run: Run, asked: Run) -> Run:
    """`run`, with this process added to its provenance."""
    earlier = [] if run is asked else run.provenance
    entry = asked.provenance[0] | {"first_iteration": run.iterations}
    return replace(run, provenance=[*earlier, entry])


def _fit(experiment: Experiment, run: Run, stop: int, quiet: bool) -> None:
    """Take `run` to `stop` iterations and check it. Whatever happens, save what was done."""
    course, carry = Course(experiment, run.seed), start(experiment, run.seed)
    window = run["steps_per_window"][-1] if run.iterations and "scanned" in run else None
    recorder = Recorder(run, carry, *course.shapes(carry, window))
    course.replay(recorder.rows())
    watch = Watch(run["rejected"] if run.iterations else [])
    done, carry = recorder.position
    try:
        with _progress_bar(run, stop, quiet) as bar:
            for index in range(done, stop):
                carry, (row, verdict, reasons, cautions) = course.advance(carry, index)
                if index == 0:
                    recorder.run = replace(recorder.run, cautions=cautions)
                watch.cautions(index, cautions, recorder.run.cautions)
                recorder.run.advice[verdict.name] = verdict.advice
                recorder.append(carry, row)
                watch.step(index, row["rejected"], reasons)
                watch.verdict(index, verdict)
                if index == done:
                    bar.unpause()  # compiling says nothing about the time left
                bar.set_postfix_str(_status(row, verdict), refresh=False)
                bar.update()
        watch.require_progress()
        dynamics = dynamics_of(experiment)
        if dynamics and dynamics.cautions and stop:  # no step has seen the last update
            final = raised(dynamics.cautions(carry.params))
            watch.cautions(max(stop, done), final, recorder.run.cautions)
        if experiment.evaluate and stop > done:
            recorder.save("running")  # the check may be long, and may be killed
        recorder.save(
            "finished",
            uncertainty=uncertainties(experiment.step, recorder.history(), carry.params),
            evaluation=_evaluate(experiment, carry.params, run.seed),
        )
    except StorageError:
        raise
    except BaseException as error:
        # With nothing new there is nothing to keep, and a finished run stays finished.
        if recorder.position[0] > done:
            if isinstance(error, Exception):
                recorder.save("failed", f"{type(error).__name__}: {error}")
            else:
                recorder.save("interrupted")
            error.add_note(f"{recorder.run.iterations} iterations are saved in {run.path}")
        raise


def _evaluate(experiment: Experiment, params: Params, seed: int) -> Mapping[str, Any] | None:
    if experiment.evaluate is None:
        return None
    arrays = experiment.evaluate(params, stream_key(seed, Stream.EVALUATION))
    if not isinstance(arrays, Mapping):
        raise InputError(f"evaluate must return a dict of arrays, not {type(arrays).__name__}")
    return jax.tree.map(np.asarray, dict(arrays), is_leaf=lambda node: type(node) in (list, tuple))


def _status(row: Mapping[str, Any], verdict: Verdict) -> str:
    parts = [f"loss {row['mean_loss']:.4g}"] if "loss" in row else []
    parts += [f"window {row['steps_per_window']}"] if "scanned" in row else []
    return ", ".join([*parts, verdict.brief])


def _progress_bar(run: Run, stop: int, quiet: bool) -> tqdm:
    return tqdm(
        desc=run.experiment,
        initial=run.iterations,
        total=stop,
        disable=quiet or run.iterations >= stop,
        mininterval=0.1 if sys.stderr.isatty() else 2.0,  # a log keeps every update
        dynamic_ncols=True,
    )
