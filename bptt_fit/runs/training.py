"""`train`: find where a run stands, and take it from there."""

import os
import re
import sys
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from bptt_fit.checks import MAX_STEPS, check_count
from bptt_fit.errors import InputError
from bptt_fit.runs import provenance, scripts
from bptt_fit.runs.devices import Devices
from bptt_fit.runs.experiment import Experiment
from bptt_fit.runs.fitting import Request, fit
from bptt_fit.runs.iteration import EXTRAS
from bptt_fit.runs.settings import chosen, label, resolve
from bptt_fit.runs.watch import MOST_ITERATIONS, Watch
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

    Args:
        experiment: a function that returns an `Experiment`. Its keyword arguments are the settings.
        iterations: where to stop; by default, at the experiment's own `iterations`. If it has
            none either, when five verdicts in a row say that the fit has converged, or at 200.
        out: the file; by default `runs/<experiment>_<settings chosen>_seed=<seed>.h5`.
        seed: the source of every random key.
        settings: JSON values for the settings that should not take their defaults.
        record: what else to keep of each iteration: `"gradients"`, each window's before and after
            clipping; `"snapshots"`, the first replica's particles.
        trajectory: a stride in steps, at which to record a new replica at the final parameters.
        allow_edits: go on with a stored run even though the experiment's code has changed.
        quiet: print no progress bar and no summary. Warnings are still raised.
        mesh: devices to split the replicas over, such as `jax.make_mesh((4,), ("replicas",))`. If
            they belong to several processes, each makes the same call, and the first writes.

    Raises:
        ValueError: a setting or an argument is wrong, or `out` holds another run.
        OSError: `out` cannot be read or written, or another process is writing it.
        RuntimeError: the fit cannot go on. Its iterations so far are saved.
    """
    with Devices(mesh) as devices:
        team, seed = devices.team, check_count("seed", seed)
        values = resolve(scripts.checked(experiment), settings or {})
        if out is None:
            out = Path("runs", f"{default_stem(experiment, values)}_seed={seed}.h5")
        built = scripts.build(experiment, values)
        devices.check_replicas(built.replicas)
        stop = built.iterations if iterations is None else iterations
        request = Request(
            MOST_ITERATIONS if stop is None else check_count("iterations", stop),
            _extras(record),
            None if trajectory is None else check_count("trajectory", trajectory, 1, MAX_STEPS),
            quiet or not team.leads,
            until_converged=stop is None,
        )
        asked = Header(
            path=Path(out).expanduser().absolute(),
            id=uuid.uuid4().hex,
            experiment=provenance.name(experiment),
            settings=values,
            seed=seed,
            provenance=[provenance.describe(experiment)],
        )
        say = (lambda text: None) if request.quiet else partial(print, file=sys.stderr)

        # Looking needs no lock, so a finished run in a read-only folder is simply returned.
        run, fitted = _stored(asked, request, allow_edits), False
        idle = bool(run and _complete(run, request) and not part_path(run.path, run.id, 0).exists())
        team.agree(_facts(asked, request) | {"whether the run is finished": idle})
        if not (run and idle):
            with sole_writer(asked.path) if team.leads else nullcontext():
                team.see_alike(asked.path)
                run = _stored(asked, request, allow_edits)
                if fitted := not (run and _complete(run, request)):
                    if run and run.iterations:
                        say(f"Going on from iteration {run.iterations} of {out}")
                    _go_on(built, asked, run if run and run.iterations else None, request, devices)
                team.agree({"the stage": "the finished run"})
                run = load(asked.path)
                if team.leads:
                    remove_parts(run)  # a writer may have been killed just before that
        if fitted:
            say(f"Saved {run.iterations} iterations in {out}")
        else:
            say(f"{out} is already finished, with {run.iterations} iterations")
        if run.iterations:
            say("\n  ".join([run.advice[str(run.read("verdict", -1))], *summary.parameters(run)]))

        try:
            if team.leads and built.figure and (fitted or not picture_path(run).exists()):
                with sole_writer(run.path):
                    draw = partial(built.figure, run)
                    if save_picture(picture_path(run), f"run {run.id}", draw):
                        say(f"Saved the picture in {Path(out).with_suffix('.png')}")
        finally:
            if not request.quiet and (text := (built.summary or summary.check)(run)):
                print(text)
        return run


def default_stem(experiment: Callable[..., Experiment], values: Mapping[str, Any]) -> str:
    """A file's name, from the experiment's and from the settings that are not at their defaults."""
    return re.sub(r"[^\w.-]", "", provenance.name(experiment)) + label(chosen(experiment, values))


def _extras(record: Collection[str]) -> frozenset[str]:
    names = frozenset([record] if isinstance(record, str) else record)
    if not names <= EXTRAS.keys():
        raise InputError(f"record takes any of {list(EXTRAS)}; got {record!r}")
    return names


def _facts(asked: Header, request: Request) -> dict[str, Any]:
    """What every process of a fit must have been asked for."""
    return {
        "the seed": asked.seed,
        "the settings": asked.settings,
        "the iterations": None if request.until_converged else request.stop,
        "what they record": [sorted(request.record), request.stride],
    }


def _stored(asked: Header, request: Request, allow_edits: bool) -> Run | None:
    """The run at `asked.path`, if it holds anything to keep."""
    if not os.path.exists(asked.path):  # noqa: PTH110 (Path.exists raises on a name too long)
        return None
    stored = load(asked.path)
    if not stored.iterations and stored.status != "finished":
        return None
    provenance.require_same(stored, asked)
    if not allow_edits:
        provenance.require_unedited(stored, asked)
    if lacking := sorted(request.record - _recorded(stored)):
        raise InputError(
            f"{stored.path} was made without its {' and '.join(lacking)}, and they cannot be added "
            "to past iterations. Leave them out, or choose another path (--out)"
        )
    return stored


def _recorded(run: Run) -> frozenset[str]:
    return frozenset(extra for extra, name in EXTRAS.items() if name in run.history)


def _stride(run: Run) -> int | None:
    stride: int | None = run.provenance[-1]["trajectory"]
    return stride


def _complete(run: Run, request: Request) -> bool:
    reached = run.iterations >= request.stop or (request.until_converged and Watch(run).converged)
    return run.status == "finished" and reached and request.stride in (None, _stride(run))


def _go_on(
    experiment: Experiment, asked: Header, stored: Run | None, request: Request, devices: Devices
) -> None:
    """Fit, with this process added to the provenance. A run keeps recording what it did."""
    header = replace(asked, provenance=[])
    if stored:
        header = Header(**{field.name: getattr(stored, field.name) for field in fields(Header)})
        request = request._replace(
            record=_recorded(stored), stride=request.stride or _stride(stored)
        )
    entry = asked.provenance[0] | {
        "first_iteration": header.iterations,
        "trajectory": request.stride,
        "devices": devices.count,
        "processes": devices.team.size,
    }
    header = replace(header, provenance=[*header.provenance, entry])
    fit(experiment, header, stored, request, devices)
