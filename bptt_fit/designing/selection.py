"""Which method works next, which point is the best, and when to stop.

A method's turn is some iterations of work. A trial follows, in which fresh runs are made at the
point that it has reached and at the best one so far, until the goal tells them apart or they have
had enough. All of it is arrays, so that it is compiled with the step and saved with its state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bptt_fit.designing.tally import GOAL, GUIDE, Tally
from bptt_fit.types import Params

NO_METHOD = -1

_CLEAR = 2.0  # standard errors
_MOST_RUNS = 64  # of each point in a trial
_NOTICEABLE = 0.01  # of the whole rise
_FIRST_TURN, _LONGER, _LONGEST_TURN = 5, 2, 11  # iterations
_NEAR = 0.5  # of the way from the worst run to the best point
_WELL_UP, _NEARLY_ALL = 0.75, 0.9  # of the way from the worst run to the best run
_MOST_EFFECT = 10.0  # standard deviations; without noise, any gain has an infinite one

where = optax.tree.where


class Phase(IntEnum):
    """What an iteration's runs are for."""

    WORK = 0
    TRY_CANDIDATE = 1
    TRY_BEST = 2


class Record(NamedTuple):
    """Arrays with an entry for each method.

    Attributes:
        iterations: of its work.
        gain: by how much it has raised the best goal.
        gain_rate: its last turn's gain an iteration, in standard deviations; infinite before any.
        failures: its turns since it last gained.
    """

    iterations: jax.Array
    gain: jax.Array
    gain_rate: jax.Array
    failures: jax.Array


class Status(NamedTuple):
    """Where the selection stands between two iterations.

    Attributes:
        best, best_tally: the best point so far. `finder` is the method that found it.
        candidate, candidate_tally: the point that `method` has reached.
        centre, centre_tally: the point at which the search last ended a turn.
        start: the tally of the starting point.
        reference: the best point's tally at the last clear gain.
        at_reference: whether that point is still the best.
        retried: whether the best point has had fresh runs in this trial.
        streak: the turns in a row that `method` had before this one.
        work: the iterations of this turn so far.
        lowest, highest: the goal in any one run.
        settled: whether the last iteration left no method worth another turn.
    """

    best: Params
    best_tally: Tally
    finder: jax.Array
    candidate: Params
    candidate_tally: Tally
    centre: Params
    centre_tally: Tally
    start: Tally
    reference: Tally
    at_reference: jax.Array
    retried: jax.Array
    phase: jax.Array
    method: jax.Array
    streak: jax.Array
    work: jax.Array
    record: Record
    lowest: jax.Array
    highest: jax.Array
    iteration: jax.Array
    settled: jax.Array

    @property
    def point(self) -> Params:
        """Where the next iteration runs."""
        return where(self.phase == Phase.TRY_BEST, self.best, self.candidate)

    @property
    def is_faint(self) -> jax.Array:
        """Whether the best point's goal is not clearly above the worst run's."""
        return self.best_tally.mean[GOAL] - self.lowest <= _CLEAR * self.best_tally.error[GOAL]

    def is_above(self, tally: Tally, share: float) -> jax.Array:
        """Whether a goal is more than this share of the way from the worst run to the best."""
        return tally.mean[GOAL] - self.lowest > share * (self.highest - self.lowest)


class Batch(NamedTuple):
    """What an iteration found.

    Attributes:
        values: `[run, 2]`, as in a `Tally`.
        moved: where the method went, if it was at work.
        stuck: whether it could not move.
        unfit: whether the point must not win, whatever its goal.
    """

    values: jax.Array
    moved: Params
    stuck: jax.Array
    unfit: jax.Array


@dataclass(frozen=True)
class Selection:
    """The rules.

    Attributes:
        methods: how many there are. Their first turns come in order.
        search: which of them is the search. It gets more chances, since it needs no gradient.
        budget: the iterations after which the best point should be known.
    """

    methods: int
    search: int
    budget: int

    def start(self, params: Params) -> Status:
        """Before the first iteration, which is a trial of `params`."""
        empty, no, zero = Tally.empty(), jnp.array(False), jnp.zeros((), int)
        zeros = jnp.zeros(self.methods)
        return Status(
            best=params,
            best_tally=empty,
            finder=zero + NO_METHOD,
            candidate=params,
            candidate_tally=empty,
            centre=params,
            centre_tally=empty,
            start=empty,
            reference=empty,
            at_reference=~no,
            retried=no,
            phase=zero + Phase.TRY_BEST,
            method=zero,
            streak=zero,
            work=zero,
            record=Record(zeros.astype(int), zeros, zeros + jnp.inf, zeros.astype(int)),
            lowest=jnp.array(jnp.inf),
            highest=jnp.array(-jnp.inf),
            iteration=zero,
            settled=no,
        )

    def after(self, now: Status, batch: Batch) -> Status:
        """The status after an iteration."""
        goals = batch.values[:, GOAL]
        now = now._replace(
            lowest=jnp.minimum(now.lowest, goals.min()),
            highest=jnp.maximum(now.highest, goals.max()),
            iteration=now.iteration + 1,
            settled=jnp.array(False),
        )
        phases: list[Callable[..., tuple[Status, jax.Array]]] = [self._worked, self._tried]
        now, is_over = jax.lax.switch(jnp.minimum(now.phase, 1), phases, now, batch)
        return jax.lax.cond(is_over, partial(self._next_turn, batch.unfit), lambda now: now, now)

    def _worked(self, now: Status, batch: Batch) -> tuple[Status, jax.Array]:
        """The status after an iteration of work, and whether the turn is over."""
        first = min(_FIRST_TURN, max(2, self.budget // (3 * self.methods)))
        length = jnp.minimum(first + _LONGER * now.streak, _LONGEST_TURN)
        done = (now.work + 1 >= length) | batch.stuck | (now.iteration + 1 == self.budget)
        iterations = now.record.iterations.at[now.method].add(1)
        now = now._replace(
            candidate=batch.moved,
            work=now.work + 1,
            phase=jnp.where(done, Phase.TRY_CANDIDATE, now.phase),
            record=now.record._replace(iterations=iterations),
        )
        return now, batch.stuck & are_equal(now.candidate, now.best)

    def _tried(self, now: Status, batch: Batch) -> tuple[Status, jax.Array]:
        """The same after an iteration of a trial."""
        seen, of_best = Tally.of(batch.values), now.phase == Phase.TRY_BEST
        best = where(of_best, now.best_tally.joined(seen), now.best_tally)
        candidate = where(of_best, now.candidate_tally, now.candidate_tally.joined(seen))
        # A point that won by luck loses its lead as it gets more runs.
        retried, lead = now.retried | of_best, candidate.lead(best)[GOAL]
        enough = retried & (jnp.minimum(best.runs, candidate.runs) >= _MOST_RUNS)
        has_lost = (lead < -_CLEAR) & (retried | (best.runs >= _MOST_RUNS))
        alike = best.scatter[GOAL] + candidate.scatter[GOAL] == 0
        decided = (lead > _CLEAR) | has_lost | alike | enough
        again = jnp.where(
            ~retried | (best.runs < candidate.runs), Phase.TRY_BEST, Phase.TRY_CANDIDATE
        )
        is_first = now.iteration == 1
        now = now._replace(
            best_tally=best,
            candidate_tally=candidate,
            start=where(now.finder == NO_METHOD, best, now.start),
            reference=where(now.at_reference, best, now.reference),
            retried=retried & ~is_first,
            phase=jnp.where(is_first, Phase.WORK, again).astype(int),
        )
        return now, ~is_first & (decided | batch.unfit | (now.iteration == self.budget))

    def _closed(self, unfit: jax.Array, now: Status) -> Status:
        """At the end of a turn, with the best point and the methods' record brought up to date."""
        won = ~unfit & (now.candidate_tally.runs > 0) & self._is_better(now)
        gain_rate = jnp.where(won, _progress(now), 0) / now.work
        gained, own = gain_rate > 0, jnp.arange(self.methods) == now.method
        rise = jnp.where(won, now.candidate_tally.mean[GOAL] - now.best_tally.mean[GOAL], 0)
        searched = (now.method == self.search) & ~unfit
        catches_up = searched & ~won & (now.candidate_tally.lead(now.centre_tally)[GOAL] > _CLEAR)
        now = now._replace(
            best=where(won, now.candidate, now.best),
            best_tally=where(won, now.candidate_tally, now.best_tally),
            finder=jnp.where(won, now.method, now.finder),
            reference=where(gained, now.candidate_tally, now.reference),
            at_reference=gained | (now.at_reference & ~won),
            centre=where(searched, now.candidate, now.centre),
            centre_tally=where(searched, now.candidate_tally, now.centre_tally),
        )
        # From a new point, a method that has failed gets another chance.
        old = now.record
        reduced = jnp.where(own, 0, jnp.minimum(old.failures, self._patience(now) - 1))
        failures = jnp.where(gained, reduced, old.failures + (own & ~catches_up))
        gain_rates = jnp.where(own, gain_rate, old.gain_rate)
        return now._replace(
            record=Record(old.iterations, old.gain + own * rise, gain_rates, failures)
        )

    def _next_turn(self, unfit: jax.Array, now: Status) -> Status:
        """Give it to the method that gains fastest, of those that have a chance left."""
        now = self._closed(unfit, now)
        has_chance = now.record.failures < self._patience(now)
        settled = ~has_chance.any()  # then all start again, in case more iterations are asked for
        ranks = jnp.where(has_chance | settled, now.record.gain_rate, -1)
        method = jnp.where(ranks[now.method] == ranks.max(), now.method, ranks.argmax())
        goes_on = (method == now.method) & ~unfit
        start = where((method == self.search) & self._is_search_near(now), now.centre, now.best)
        return now._replace(
            candidate=where(goes_on, now.candidate, start),
            candidate_tally=Tally.empty(),
            retried=jnp.array(False),
            phase=jnp.zeros_like(now.phase) + Phase.WORK,
            method=method,
            streak=jnp.where(goes_on, now.streak + 1, 0),
            work=jnp.zeros_like(now.work),
            record=now.record._replace(failures=jnp.where(settled, 0, now.record.failures)),
            settled=settled,
        )

    def _is_search_near(self, now: Status) -> jax.Array:
        """If so it keeps to its own way, in case a guide has led the others to a lesser peak."""
        own, best = (x.mean[GOAL] - now.lowest for x in (now.centre_tally, now.best_tally))
        is_near = (now.centre_tally.runs > 0) & (own > _NEAR * best)
        return is_near | (now.finder == self.search) | ((now.finder == NO_METHOD) & now.is_faint)

    def _is_better(self, now: Status) -> jax.Array:
        """By the goal, and by the guide only where the goal has no objection."""
        lead = now.candidate_tally.lead(now.best_tally)
        # A method's later point is likely to be its better one. Another's must show that it is.
        needed = jnp.where(now.finder == now.method, -1, 1)
        needed = jnp.where(now.is_faint | (now.iteration == self.budget), 0, needed)
        by_guide = lead[GUIDE] > jnp.where(lead[GOAL] == 0, 0, _CLEAR)
        return (lead[GOAL] > needed) | ((lead[GOAL] >= 0) & by_guide)

    def _patience(self, now: Status) -> jax.Array:
        """For each method, the failures after which it gets no further turn."""
        each = jnp.arange(self.methods)
        usual = 1 + ((each == now.finder) | now.is_faint)
        # Where single runs do far better than the mean, a gain is slow to show through the noise.
        is_noisy = now.is_faint | ~now.is_above(now.best_tally, _WELL_UP)
        return usual + (each == self.search) * jnp.where(is_noisy, 3, 1)


def _progress(now: Status) -> jax.Array:
    """The candidate's clear gain on the reference, in standard deviations; 0 if it has none."""
    candidate, reference = now.candidate_tally, now.reference
    lead, effect = candidate.lead(reference), jnp.minimum(candidate.effect(reference), _MOST_EFFECT)
    noticeable = candidate.mean - reference.mean > _NOTICEABLE * abs(
        candidate.mean - now.start.mean
    )
    clear = (lead > _CLEAR) & noticeable
    # A guide can mislead, so its gain counts for half, and only if the goal has not fallen.
    has_room = ~now.is_above(candidate, _NEARLY_ALL)
    by_guide = jnp.where(clear[GUIDE] & (lead[GOAL] >= 0) & has_room, effect[GUIDE] / 2, 0)
    return jnp.where(clear[GOAL], effect[GOAL], by_guide)


def are_equal(one: Params, other: Params) -> jax.Array:
    """In every entry."""
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, one, other))).all()
