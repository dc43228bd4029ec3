"""`search`: a sweep whose settings Optuna chooses, and whose poor members it gives up."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from bptt_fit.checks import check_count
from bptt_fit.errors import BusyError, InputError
from bptt_fit.runs import Experiment
from bptt_fit.runs.definition import scripts
from bptt_fit.runs.definition.scripts import Packed
from bptt_fit.runs.definition.settings import declared, differing, lookup
from bptt_fit.runs.identity import provenance
from bptt_fit.store.files import sole_writer
from bptt_fit.store.folder import caption
from bptt_fit.store.notes import Member, work_folder
from bptt_fit.store.rows import Row, read_row
from bptt_fit.sweeps import dispatch, members, progress, stale
from bptt_fit.sweeps.jobs import Order, amend
from bptt_fit.sweeps.sweeping import checked_folder, checked_order

_ON_A_CLUSTER = 8  # members at once; a search learns only from trials that have ended
_NEVER_PRUNED = 4  # the first trials, which set the standard


def search(
    experiment: Callable[..., Experiment],
    iterations: int,
    out: str | os.PathLike[str],
    *,
    space: Callable[[Any], Mapping[str, Any]],
    result: str,
    maximize: bool = False,
    trials: int = 20,
    rungs: Iterable[int] | None = None,
    seeds: Iterable[int] = (0,),
    settings: Mapping[str, Any] | None = None,
    sampler: Any = None,
    pruner: Any = None,
    workers: int | None = None,
    executor: Any = None,
    time_limit: float | None = None,
    allow_edits: bool = False,
    quiet: bool = False,
) -> Any:
    """Look for the settings that give the best result of the experiment's check. Needs Optuna.

    A trial is one choice of settings, trained with each seed. At each rung it is checked, and then
    either pruned or resumed. Its score is the mean of `result` over the seeds. The training loss
    plays no part. Repeating the call goes on with the search. The other arguments are `sweep`'s.

    The first four trials to finish are never pruned. Only one search may use a folder at a time.

    Args:
        space: `trial -> dict of settings`, such as
            `lambda trial: {"lr": trial.suggest_float("lr", 1e-3, 1, log=True)}`.
        result: the name of a single number that the experiment's `evaluate` returns.
        maximize: whether more of it is better.
        trials: how many there should be in all, with those that `out` holds.
        rungs: the iterations at which a trial may be pruned; by default, a third of `iterations`.
        sampler: Optuna's; by default, its tree-structured Parzen estimator.
        pruner: Optuna's; by default, a trial that is worse than the median is pruned.

    Returns:
        The `optuna.Study`. The runs are in `out`, for `load`.
    """
    try:
        import optuna
    except ModuleNotFoundError:
        raise InputError('a search needs an extra: pip install "bptt_fit[optuna]"') from None
    packed = Packed(scripts.checked(experiment))
    folder, fixed = checked_folder(packed, out), dict(settings or {})
    seeds, trials = members.checked_seeds(seeds), check_count("trials", trials, 1)
    members.require_few(trials * len(seeds))
    known = declared(packed)
    fixed = {name: lookup(known, name).check(value) for name, value in fixed.items()}
    if not callable(space):
        raise TypeError(f"space must be a function of a trial, not {type(space).__name__}")
    orders = [checked_order(stop, (), None, allow_edits) for stop in _stops(iterations, rungs)]
    most = dispatch.at_once(workers, executor)
    if executor and workers is None:
        most = min(most, _ON_A_CLUSTER)
    limit = dispatch.checked_limit(time_limit)
    if not allow_edits:
        stale.require_current(packed, folder)
    terms: dict[str, Any] = {
        "experiment": provenance.name(packed),
        "iterations": orders[-1].iterations,
    }
    terms |= {"result": result, "maximize": bool(maximize), "seeds": seeds, "settings": fixed}

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        with sole_writer(journal := work_folder(folder) / "study"):
            study, done = _study(journal, terms, sampler, pruner)
            with (
                progress.Progress(provenance.name(packed), trials, done, quiet, "trial") as bar,
                dispatch.dispatching(packed, folder, executor, most, limit, bar) as dispatcher,
            ):
                plan = lambda trial: members.at(packed, folder, space(trial), seeds, fixed)
                searching = _Search(
                    packed, study, plan, orders, result, dispatcher, bar, trials - done
                )
                searching.run(math.ceil(most / len(seeds)))
    finally:
        optuna.logging.set_verbosity(verbosity)
    progress.warn(rows := list(searching.rows.values()), rows)
    if not quiet:
        print(f"{out}: {_summary(study, result)}", file=sys.stderr)
    return study


@dataclass
class _Candidate:
    """One choice of settings, and the trials that have made it."""

    trials: list[Any]
    members: list[Member]
    rung: int = 0
    awaited: set[Path] = field(default_factory=set)


@dataclass
class _Search:
    """Takes each trial from rung to rung, without waiting for the others."""

    experiment: Packed
    study: Any
    plan: Callable[[Any], list[Member]]
    orders: list[Order]
    result: str
    dispatcher: dispatch.Dispatcher
    bar: progress.Progress
    left: int  # trials that are still to start
    candidates: dict[Path, _Candidate] = field(default_factory=dict)
    rows: dict[Path, Row] = field(default_factory=dict)
    running: int = 0

    def run(self, at_once: int) -> None:
        ended = iter(self.dispatcher)
        while self.left > 0 or self.running:
            if self.left > 0 and self.running < at_once:
                self.left -= 1
                self._enter(self.study.ask())
                continue
            row = next(ended)
            self.rows[row.member.path] = row
            candidate = self.candidates[row.member.path]
            candidate.awaited.remove(row.member.path)
            if not candidate.awaited:
                self._judge(candidate)

    def _enter(self, trial: Any) -> None:
        planned = self.plan(trial)
        trial.set_user_attr("files", [member.path.name for member in planned])
        self.running += 1
        if twin := self.candidates.get(planned[0].path):
            twin.trials.append(trial)
        else:
            candidate = _Candidate([trial], planned)
            self.candidates |= {member.path: candidate for member in planned}
            self._climb(candidate)

    def _climb(self, candidate: _Candidate) -> None:
        order = self.orders[candidate.rung]
        for member in candidate.members:
            seen = dispatch.last_attempt(member)
            if members.is_done(self.experiment, member, order):
                self.rows[member.path] = read_row(member)
            else:
                candidate.awaited.add(member.path)
                self.dispatcher.add(member, order, seen)
        if not candidate.awaited:
            self._judge(candidate)

    def _judge(self, candidate: _Candidate) -> None:
        rows, stop = [self.rows[m.path] for m in candidate.members], self.orders[candidate.rung][0]
        if any(row.status not in ("finished", "pruned") for row in rows):
            return self._end(candidate, "FAIL")
        if not math.isfinite(score := fmean(map(self._score, rows))):
            return self._end(candidate, "FAIL")
        if candidate.rung == len(self.orders) - 1:
            return self._end(candidate, "COMPLETE", score)
        # A run that is already past this rung no longer has the check that it had there.
        if all(row.iterations == stop for row in rows):
            for trial in candidate.trials:
                trial.report(score, stop)
            if candidate.trials[0].should_prune():
                for member in candidate.members:
                    with suppress(BusyError):  # a sweep has taken it up
                        amend(member, pruned=True)
                return self._end(candidate, "PRUNED")
        candidate.rung += 1
        return self._climb(candidate)

    def _score(self, row: Row) -> float:
        numbers = {name: x for name, x in row.evaluation.items() if isinstance(x, int | float)}
        if self.result not in numbers:
            raise InputError(
                f"result must name a single number that `evaluate` returns, and {self.result!r} is "
                f"not among {list(numbers)}. The runs so far are kept"
            )
        return float(numbers[self.result])

    def _end(self, candidate: _Candidate, state: str, score: float | None = None) -> None:
        from optuna.trial import TrialState

        for trial in candidate.trials:
            # A sampler that has run out calls `stop`, which raises outside Optuna's own loop.
            self.study.stop = lambda: setattr(self, "left", 0)
            try:
                self.study.tell(trial, score, TrialState[state])
            finally:
                del self.study.stop
            self.running -= 1
            self.bar.count(state == "FAIL")
        for member in candidate.members:
            del self.candidates[member.path]


def _stops(iterations: int, rungs: Iterable[int] | None) -> list[int]:
    iterations = check_count("iterations", iterations, 1)
    if rungs is None:
        rungs = [iterations // 3] if iterations >= 3 else []
    return [*sorted({check_count("a rung", x, 1, iterations - 1) for x in rungs}), iterations]


def _study(journal: Path, terms: dict[str, Any], sampler: Any, pruner: Any) -> tuple[Any, int]:
    """The folder's study, and how many of its trials have ended."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage
    from optuna.trial import TrialState

    terms, storage = json.loads(json.dumps(terms)), JournalStorage(JournalFileBackend(str(journal)))
    direction: Any = "maximize" if terms["maximize"] else "minimize"
    make = lambda: optuna.create_study(
        storage=storage, study_name="search", direction=direction, load_if_exists=True
    )
    study = make()
    if changed := differing(study.user_attrs.get("terms", terms), terms):
        if study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED)):
            raise InputError(
                f"{journal.parents[1]} holds a search with other {' and '.join(changed)}, whose "
                "scores do not compare with this one's: choose another folder"
            )
        optuna.delete_study(study_name="search", storage=storage)
        study = make()
    study.set_user_attr("terms", terms)
    for trial in study.get_trials(states=(TrialState.RUNNING,)):  # the search was stopped
        study.tell(trial.number, state=TrialState.FAIL)
        planned = trial.params if "files" in trial.user_attrs else {}
        study.enqueue_trial(planned, user_attrs={"resumes": trial.number})
    # A seed that stayed the same would propose the first trials again.
    study.sampler = sampler or optuna.samplers.TPESampler(seed=len(study.trials))
    study.pruner = pruner or optuna.pruners.MedianPruner(n_startup_trials=_NEVER_PRUNED)
    return study, sum(trial.state.is_finished() for trial in _counted(study))


def _counted(study: Any) -> list[Any]:
    """The trials, less those that were stopped and that another has taken over."""
    resumed = {trial.user_attrs.get("resumes") for trial in study.trials}
    return [trial for trial in study.trials if trial.number not in resumed]


def _summary(study: Any, result: str) -> str:
    states = [trial.state.name for trial in _counted(study)]
    words = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}
    counts = [f"{states.count(state)} {word}" for state, word in words.items() if state in states]
    text = ", ".join([f"{len(states)} trials", *counts])
    if "COMPLETE" not in states:
        return text
    best = caption(study.best_params, study.best_params)
    return f"{text}. The best {result} is {study.best_value:.4g}, at {best}"
