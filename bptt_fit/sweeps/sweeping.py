"""`sweep`: many runs of one experiment, in one folder."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bptt_fit.errors import BusyError, InputError
from bptt_fit.runs import Experiment
from bptt_fit.runs.definition import naming, scripts
from bptt_fit.runs.definition.scripts import Packed
from bptt_fit.runs.identity import provenance
from bptt_fit.runs.loop.request import Request
from bptt_fit.store.files import sole_writer
from bptt_fit.store.folder import Sweep, listing, tally
from bptt_fit.store.notes import plan_path, write_plan
from bptt_fit.store.rows import read_row
from bptt_fit.sweeps import dispatch, members, progress, stale
from bptt_fit.sweeps.jobs import Order


def sweep(
    experiment: Callable[..., Experiment],
    iterations: int | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    grid: members.Grid | None = None,
    seeds: Iterable[int] = (0,),
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    executor: Any = None,
    time_limit: float | None = None,
    record: Collection[str] = (),
    trajectory: int | None = None,
    allow_edits: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> Sweep:
    """Train an experiment at each point of a grid, with each seed, into one run's file each.

    Only what is missing from `out` is done. A member that fails is recorded with its cause, and
    the others go on; a warning at the end lists those. Ctrl-C and SIGTERM commit every member.

    A member equals the lone run of `train` bit for bit. One that crashes is resumed in a new
    worker, and fails the third time. One that another process is making is waited for. To make one
    afresh, delete its file. Leave data files alone while a sweep runs, since only the next one
    notices a change.

    Each member gets a new copy of the experiment, the modules beside its script, JAX's
    configuration, and the states of `random` and `np.random`, all as they were when the sweep
    began. A pytree class that is no dataclass, Equinox module or `register_pytree_node_class` must
    lie in a module that the workers can import.

    Under SLURM, submitit's `timeout_min` is only 5 by default. A job that runs out of time is
    requeued up to three times. Arrays are split to fit the cluster's limits. On a cluster without
    accounting, the sweep cannot tell that a job has died, and waits until you stop it.

    Args:
        experiment: as for `train`, like `iterations`, `record`, `trajectory` and `allow_edits`.
        out: the folder; by default `runs/<experiment>`.
        grid: a dict with a list of values for each setting, of which every combination is taken;
            or a list of dicts, each with the settings of one point.
        seeds: those to run at each point.
        settings: the settings that all members have in common.
        workers: how many members run at once. On this machine the default is one for each GPU,
            or else for each core, and those are shared out among the workers.
        executor: where else to run them: a Dask `Client`, a submitit executor, or any
            `concurrent.futures.Executor`. Its machines must have `out` at the same path.
        time_limit: the seconds after which a member is stopped, and counts as failed.
        dry_run: list the members, and start and write nothing.
        quiet: print no progress bar and no summary. Warnings are still raised.

    Returns:
        The members' runs, in the order of the grid and then of the seeds, with `.table()`.

    Raises:
        ValueError: a setting or an argument is wrong, there are more than 10,000 members, or the
            experiment has been edited since a run in `out` was made. Nothing has been started.
        OSError: `out` cannot be written.
    """
    packed = Packed(scripts.checked(experiment))
    folder = checked_folder(packed, out)
    order = checked_order(iterations, record, trajectory, allow_edits)
    most, limit = dispatch.at_once(workers, executor), dispatch.checked_limit(time_limit)
    asked = members.expand(packed, folder, grid, seeds, settings or {})
    if not allow_edits:
        stale.require_current(packed, folder)
    # The attempt is read first, so that one which ends in between is not taken for an old one.
    seen = {member.path: dispatch.last_attempt(member) for member in asked}
    missing = [member for member in asked if not members.is_done(packed, member, order)]

    made = {}
    if missing and not dry_run:
        name, done = provenance.name(packed), len(asked) - len(missing)
        with (
            progress.Progress(name, len(asked), done, quiet) as bar,
            dispatch.dispatching(
                packed, folder, executor, min(most, len(missing)), limit, bar
            ) as dispatcher,
        ):
            with suppress(BusyError), sole_writer(plan_path(folder)):  # another sweep's is as good
                write_plan(folder, asked)
            for member in missing:
                dispatcher.add(member, order, seen[member.path])
            try:
                for row in dispatcher:
                    made[row.member.path] = row
                    bar.count(row.status == "failed")
            except (KeyboardInterrupt, SystemExit) as error:
                error.add_note(f"What the members have done so far is saved in {out or folder}")
                raise

    rows = [made.get(member.path) or read_row(member) for member in asked]
    if dry_run and not quiet:
        todo = {member.path for member in missing}
        state = lambda row: f"{row.status}, to run" if row.member.path in todo else row.status
        print("\n".join(listing(rows, [(row, state(row)) for row in rows], len(rows))))
    progress.warn(rows, list(made.values()))
    if not quiet:
        work = f"{len(missing):,} {'to run' if dry_run else 'run now'}"
        print(f"{out or folder}: {tally(rows)}; {work}", file=sys.stderr)
    return Sweep(folder, rows)


def checked_folder(experiment: Callable[..., Any], out: str | os.PathLike[str] | None) -> Path:
    """The sweep's folder, which need not exist yet."""
    stem = naming.default_stem(experiment, {})
    folder = Path(Path("runs", stem) if out is None else out).expanduser().absolute()
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a sweep needs a folder: choose another (--out)")
    return folder


def checked_order(
    iterations: int | None, record: Collection[str], trajectory: int | None, allow_edits: bool
) -> Order:
    """Refuse now what `train` would refuse for every member."""
    request = Request.checked(iterations, record, trajectory, quiet=True)
    stop = None if request.until_converged else request.stop
    return Order(stop, sorted(request.record), request.stride, bool(allow_edits))
