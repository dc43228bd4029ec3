"""Audits of a fit that has not moved, on losses of a known shape and with scripted noise."""

import itertools

import numpy as np
import pytest

from bptt_fit.diagnostics.advice import Setup
from bptt_fit.diagnostics.audit import Audit
from bptt_fit.diagnostics.probing import Measured
from bptt_fit.diagnostics.trend import Iterate, Trend
from bptt_fit.diagnostics.vectors import Layout

NOISE = 0.01 * (-1.0) ** np.arange(20)


class Landscape:
    """Straight between its `corners`. The audit's first runs lie at ±1, then at ±3 and ±9."""

    def __init__(self, corners):
        self.places, self.losses = zip(*sorted(corners.items()), strict=True)

    def paired(self, params):
        return Measured(params, 1 + np.interp(params[0], self.places, self.losses), np.zeros(1))

    def fresh(self, params):
        return itertools.repeat(self.paired(params))


def audit(corners, noise=NOISE):
    trend, runner, start = Trend(), Landscape(corners), np.zeros(1)
    for index, shift in enumerate(noise):
        trend.add(Iterate(index, start, np.array([shift + 1e-4]), 1 + shift), np.array([True]))
    layout = Layout(np.array([False]), np.array([0]), lambda _: "x", lambda _: np.array([10.0]))
    return Audit(trend, Setup(), layout, runner, runner.paired(start)).verdict()


def test_a_minimum_is_converged():
    assert audit({-9: 1, 0: 0, 9: 1}).name == "converged"


@pytest.mark.parametrize(
    "corners",
    [
        {-3: -0.1, -1: 0, 1: 0, 3: -0.1},
        {1: 0, 3: -0.1, 6: 0.1},
        {1: 0, 3: -0.05, 9: 0.1},
    ],
    ids=["no slope between two valleys", "a parabola overshoots", "wider runs step over it"],
)
def test_a_run_that_finds_a_valley_beyond_a_plateau_is_followed_up(corners):
    verdict = audit(corners)
    assert verdict.name != "converged" and "The loss is lower" in verdict.advice


def test_a_quiet_spell_does_not_make_a_bump_as_small_as_the_noise_a_minimum():
    quiet_at_last = NOISE * np.where(np.arange(20) < 11, 1, 0.1)
    assert audit({0: 0, 1: 0.02, 3: 0}, quiet_at_last).name == "stalled"
