"""The selection's rules, with methods whose moves are scripted. The goal is the point itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bptt_fit.designing.selection import Batch, Selection
from bptt_fit.designing.tally import Tally

SELECTION = Selection(methods=3, search=0, budget=300)
after = jax.jit(SELECTION.after)


def played(moves, noise=0.1, seed=0):
    """Each method has a function from a point to the next."""
    now, random = SELECTION.start(jnp.float32(1)), np.random.default_rng(seed)
    while not now.settled:
        goals = float(now.point) + noise * random.normal(size=16)
        moved = moves[int(now.method)](float(now.candidate))
        values = np.stack([goals, 0 * goals], 1).astype(np.float32)
        now = after(now, Batch(values, np.float32(moved), False, False))
        assert now.iteration < 300
    return now


def test_the_work_goes_to_the_method_that_gains():
    now = played([lambda x: x - 0.05, lambda x: min(x + 0.1, 6), lambda x: x])
    assert now.best == 6
    assert now.record.iterations.argmax() == now.record.gain.argmax() == 1
    assert abs(now.record.gain.sum() - 5) < 0.2


def test_one_method_goes_on_from_where_another_got_stuck():
    needs_help = lambda x: min(x + 0.2, 5) if x >= 3 else x - 0.1
    now = played([needs_help, lambda x: min(x + 0.2, 3), lambda x: x - 0.1])
    assert now.best == 5
    assert now.finder == 0


def test_a_point_that_is_worse_does_not_win():
    assert all(played([lambda x: x - 0.02] * 3, seed=seed).best == 1 for seed in range(5))


@given(st.integers(1, 19), st.integers(0, 100))
@pytest.mark.extended
def test_joined_tallies_are_the_tally_of_all_the_runs(cut, seed):
    values = np.random.default_rng(seed).normal(100, 1, (20, 2))
    joined = Tally.of(values[:cut]).joined(Tally.of(values[cut:]))
    np.testing.assert_allclose(joined.mean, values.mean(0), rtol=1e-6)
    np.testing.assert_allclose(joined.error, values.std(0, ddof=1) / 20**0.5, rtol=1e-3)
