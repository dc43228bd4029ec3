"""Whole designs, on systems whose best goal is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import cli
from tests.designing.toys import BOUNDS, START, chance, near, scatter, trapped
from tests.systems import trap

extended = pytest.mark.extended


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return bf.train(trapped, out=tmp_path_factory.mktemp("design") / "run.h5", quiet=True)


@pytest.fixture
def train(tmp_path):
    return lambda built, **options: bf.train(lambda: built, out=tmp_path / "a.h5", **options)


def test_a_design_finds_the_best_yield_and_says_how(run, capsys):
    found = run["evaluation"]
    assert chance(run.params) > 0.8
    assert abs(found["goal"] - chance(run.params)) < 3 * found["goal_error"] < 0.1
    assert abs(found["start_goal"] - chance(START)) < 3 * found["start_goal_error"]
    assert run["verdict"][-1] == "settled"
    assert sum(x[-1] for x in run["metrics/iterations"].values()) == run.iterations < 300
    for name in START:
        assert BOUNDS[name][0] <= run["params"][name].min()
        assert run["params"][name].max() <= BOUNDS[name][1]
        assert run.params[name] == run["metrics/best/params"][name][-1]

    assert cli.main(["show", str(run.path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for words in (
        "fresh seeds",
        "At the start",
        "reweighting the goal +",
        "no method could",
        "no derivative",
    ):
        assert words in shown
    assert run.path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@extended
def test_a_design_that_is_cut_short_resumes_bit_for_bit(run, tmp_path):
    for stop in (4, 7, 23, None):  # in a turn and in trials
        again = bf.train(trapped, stop, tmp_path / "run.h5", quiet=True)
    for path in ("params", "loss", "metrics", "evaluation"):
        jax.tree.map(np.testing.assert_array_equal, again[path], run[path])


@extended
@pytest.mark.parametrize(
    ("budget", "verdict", "suspect"),
    [(None, "not reached", "the model"), (10, "out of budget", "the budget")],
)
def test_an_unreachable_goal_ends_and_names_a_suspect(train, budget, verdict, suspect):
    with pytest.warns(bf.GradientWarning, match=f"not reached.*The suspect is {suspect}"):
        run = train(trapped(50.0, budget))
    assert run["verdict"][-1] == verdict
    assert run.iterations <= (budget or 100)
    assert run["evaluation/goal"] == 0


@extended
def test_a_guide_leads_to_a_goal_that_no_search_could_find(train):
    target = jnp.linspace(-2, 2, 30)
    miss = lambda params, state: jnp.mean((state[0] - target) ** 2)
    goal = lambda params, state: miss(params, state) < 0.02
    run = train(
        bf.design(scatter(), goal, {"x": jnp.zeros(30)}, steps=1, bounds=(-3, 3), guide=miss)
    )
    assert run["evaluation/goal"] > 0.9
    assert run["metrics/gain/backpropagation"][-1] > 0.5


@extended
def test_the_goal_overrules_a_guide_that_misleads(train):
    guide = lambda params, state: (state.x - 1) ** 2
    run = train(bf.design(trap(), near(2.0), START, steps=20, bounds=BOUNDS, guide=guide))
    assert chance(run.params) > 0.8


@extended
def test_a_table_stays_symmetric_and_equal_bounds_freeze(train, x64):
    target = jnp.array([[0.0, 1, -1], [0.6, 0, 0], [-1, 0, 0]])
    goal = lambda params, state: -jnp.sum((state[0] - target) ** 2)
    free = 1 - np.eye(3)
    start, bounds = {"x": jnp.eye(3)}, (np.eye(3) - 2 * free, np.eye(3) + 2 * free)
    tables = train(bf.design(scatter(0.01), goal, start, steps=1, bounds=bounds))["params/x"]
    np.testing.assert_array_equal(tables, tables.swapaxes(1, 2))
    assert (tables[:, range(3), range(3)] == 1).all()
    np.testing.assert_allclose(tables[-1], (target + target.T) / 2 + np.eye(3), atol=0.1)


@extended
def test_runs_that_blow_up_count_as_the_worst_and_are_reported(train):
    goal = lambda params, state: jnp.where(state[0] < 1, state[0], jnp.nan)
    with pytest.warns(UserWarning, match="NaN or infinite"):
        run = train(bf.design(scatter(0.01), goal, {"x": 0.0}, steps=1, bounds=(-1, 3)))
    assert 0.8 < run.params["x"] < 1
    assert run["evaluation/goal"] > 0.75


@extended
def test_a_count_is_a_budget_too(train, run):
    assert bf.train(trapped, 250, run.path, quiet=True).iterations == run.iterations
    short = train(trapped(50.0), iterations=30)
    assert "not settled in 30" in str(short) and "The suspect is the model" in str(short)


@extended
def test_neither_the_goals_units_nor_a_broken_guide_cost_yield(train):
    goal = lambda params, state: 1e20 * (abs(state[0] - 2) < 0.3)
    guide = lambda params, state: jnp.sqrt(state[0] - params["x"])
    with pytest.warns(UserWarning) as caught:
        run = train(bf.design(scatter(), goal, {"x": 0.5}, steps=1, bounds=(0, 3), guide=guide))
    assert any("The guide was NaN" in str(each.message) for each in caught)
    assert run["evaluation/goal"] > 0.9e20 and run["evaluation/lost"] == 0


@extended
def test_a_goal_that_is_always_met_is_no_failure(train):
    run = train(bf.design(scatter(), lambda *_: True, {"x": 0.5}, steps=1, bounds=(0, 3)))
    assert run["verdict"][-1] == "settled" and "already meets it" in str(run)


@extended
def test_designs_are_swept_into_a_table(tmp_path):
    grid = {"place": [-1.0, 2.0]}
    table = bf.sweep(trapped, 250, tmp_path, grid=grid, workers=1).table()
    assert (table["goal"] > 0.75).all() and (table["status"] == "finished").all()
