"""Fits whose true optimum is known, with gradients and rules that do or do not lead there."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit.diagnostics import advice
from bptt_fit.diagnostics.diagnosis import Diagnosis, Slope
from bptt_fit.runs.definition.setup import setup_of
from tests.systems import square, trap


def experiment(loss, start, followed=None, rule=None, noise=0.05, **bounds):
    """Its gradient is that of `followed`, which is `loss` unless it is biased."""
    rule = rule or optax.sgd(0.2)

    def simulation(params, kicks, aux):
        shaken = lambda kick: jax.tree.map(lambda p: p + noise * kick, params)
        values = jax.vmap(lambda kick: loss(shaken(kick)))(kicks)
        grads = jax.vmap(lambda kick: jax.grad(followed or loss)(shaken(kick)))(kicks)
        return SimpleNamespace(
            **jax.tree.map(lambda x: x[:, None], {"loss": values, "grad": grads})
        ), aux

    step = bf.fit_bptt(simulation, rule.update, clipping=None, **bounds)
    init = lambda key, params: jax.random.normal(key)
    return lambda: bf.Experiment(step, start, rule.init, init, replicas=8)


@pytest.fixture
def fit(tmp_path):
    def fit(built, iterations=None, name="run.h5"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = bf.train(built, iterations, tmp_path / name)
        return run, [str(x.message) for x in caught if x.category is bf.GradientWarning]

    return fit


def test_a_true_optimum_passes_with_an_error_bar_though_an_entry_is_unused(fit, capsys):
    run, said = fit(experiment(lambda p: 1 + (p["a"] - 3) ** 2, {"a": 0.0, "unused": 1.0}))
    assert list(run["verdict"][-6:] == "converged") == [False] + [True] * 5 and not said
    assert [audit["iteration"] for audit in run.audits] == [run.iterations - 5]
    assert abs(run.params["a"] - 3) < 3 * run["uncertainty/a"] < 0.1
    assert "±" in capsys.readouterr().err and "best" not in run


def test_a_gradient_that_vanishes_short_of_the_optimum_is_biased(fit, capsys):
    loss = lambda p, b=3: (p["a"] - 1) ** 2 + (p["b"] - b) ** 2
    built = experiment(loss, {"a": 0.0, "b": 1.0}, lambda p: loss(p, 2))
    run, said = fit(built)
    assert run["verdict"][-1] == "biased" and "converged" not in run["verdict"]
    assert len(said) == 1 and " b = 2." in said[0] and np.isinf(run["uncertainty/b"])
    assert "b = 2" in capsys.readouterr().err.splitlines()[-1] and "b = 2 ±" not in str(run)
    assert fit(built)[0].iterations == run.iterations < 60


def test_an_entry_that_the_gradient_never_sees_is_named(fit):
    loss = lambda x: jnp.sum((x[:2] - 2) ** 2)
    run, said = fit(experiment(loss, jnp.ones(3), lambda x: (x[0] - 2) ** 2))
    assert run["verdict"][-1] == "biased" and "gradient of params[1] is exactly zero" in said[0]


def test_an_entry_that_starts_at_its_optimum_is_no_sign_of_bias(fit):
    run, said = fit(experiment(lambda x: jnp.sum((x - 2) ** 2), jnp.array([0.0, 2.0]), noise=0))
    assert run["verdict"][-1] == "converged" and not said


@pytest.mark.extended
def test_a_sharp_step_in_the_energy_is_not_hidden_by_an_equilibrium(fit):
    """Independent draws from a square well's two levels. Its width has no gradient."""
    energy = lambda p, s: -p["depth"] * jnp.sum(s["x"] < p["width"])

    def step(p, state):
        key, place, accept = jax.random.split(state["key"], 3)
        x = jax.random.uniform(place, (16,))
        odds = jnp.exp(p["depth"] * (1.0 * (x < p["width"]) - (state["x"] < p["width"])))
        return {"x": jnp.where(jax.random.uniform(accept, (16,)) < odds, x, state["x"]), "key": key}

    well = bf.Dynamics(lambda key, p: {"x": jnp.ones(16), "key": key}, step, energy=energy, kT=1.0)
    loss = bf.match(inner=(lambda p, s: jnp.mean(s["x"] < 0.2), 0.5))
    simulation, rule = bf.reweighting(well, loss, windows=16, steps_per_window=4), bf.optim.auto()
    built = bf.fit_bptt(simulation, rule.update, lower_bounds=0.1, upper_bounds=3.0)
    start = {"depth": 1.0, "width": 0.6}
    run, said = fit(lambda: bf.Experiment(built, start, rule.init, well.init, replicas=8))
    assert run["verdict"][-1] == "biased"
    assert "width is exactly zero" in said[-1] and "Use evolution" in said[-1]


def test_a_bound_that_holds_a_gradient_of_the_wrong_sign_is_tested(fit):
    built = experiment(lambda x: (x - 2) ** 2, 1.0, lambda x: x, lower_bounds=1.0)
    assert fit(built)[0]["verdict"][-1] == "biased"


def test_a_noisy_fit_whose_steps_are_long_does_not_converge_early(fit):
    run, _ = fit(experiment(lambda x: (x - 2) ** 2, 0.5, None, optax.sgd(0.1), noise=0.8))
    assert run.audits[0]["iteration"] < 39 and run.audits[0]["brief"] == "settling"
    assert "converged" not in run["verdict"][:39]


def test_a_rate_that_diverges_is_told_to_fall(fit):
    run, said = fit(experiment(lambda x: (x - 2) ** 2, 1.0, None, optax.sgd(1.02), 1e-3))
    assert run["verdict"][-1] == "stalled" and "Lower the learning rate" in said[-1]


@pytest.mark.parametrize("noise", [0.0, 0.001])
def test_a_rule_that_creeps_along_a_valley_has_stalled(fit, noise):
    """The gradient falls ten thousandfold in every entry, with the optimum still far off."""
    valley = lambda x: 1e4 * (x[0] - x[1]) ** 2 + (x.sum() - 6) ** 2 / 10
    run, said = fit(experiment(valley, jnp.array([0.5, 1.5]), None, optax.sgd(1e-5), noise))
    assert run["verdict"][-1] == "stalled" and "steps are too short" in said[-1]
    assert "converged" not in run["verdict"]


def test_a_valley_shows_in_many_gradients_where_a_few_losses_would_hide_it(fit):
    """A misfit's noise is as large as what is left to gain, and the rate suits the steep side."""

    def simulation(x, kicks, aux):
        def misfit(x):
            return 30 * (x[0] - x[1] + kicks[0]) ** 2 + (x.sum() - 60 + 4 * kicks[1]) ** 2

        slope = jax.grad(misfit)(x) + jnp.array([30, -30]) * (kicks - kicks.mean())[:, None] * 6
        return SimpleNamespace(grad=slope[:, None], loss=jnp.full((8, 1), misfit(x))), aux

    built, rule = experiment(None, jnp.array([7.0, 47.0]))(), optax.sgd(lambda t: 0.007 / (1 + t))
    step = bf.fit_bptt(simulation, rule.update, clipping=None)
    run, _ = fit(lambda: replace(built, step=step, opt_state=rule.init))
    assert run.params.sum() < 56 and run["verdict"][-1] == "stalled"


def test_a_loss_that_climbs_is_told_so_and_its_best_iterate_is_kept(fit, capsys):
    built = experiment(lambda x: (x - 2) ** 2, 0.0, lambda x: (x - 5) ** 2, optax.sgd(0.05))
    run, said = fit(built)
    assert "rising" in run["verdict"] and run["verdict"][-1] == "biased"
    assert "has risen" in said[0] and run["best/params"] == pytest.approx(2, abs=0.4)
    assert f"Iteration {run['best/iteration']} was better" in capsys.readouterr().err


def test_a_fit_that_starts_at_its_optimum_settles_and_stops(fit):
    run, _ = fit(experiment(lambda x: (x - 2) ** 2, 2.0))
    assert run["verdict"][-1] == "converged" and run.iterations < 40


def test_a_noisy_fit_that_improves_raises_no_alarm(fit):
    def simulation(x, kicks, aux):
        return SimpleNamespace(grad=(4 * kicks - 1)[:, None], loss=0 * kicks[:, None] - x), aux

    built, rule = experiment(None, 0.0)(), optax.sgd(0.1, momentum=0.9)
    step = bf.fit_bptt(simulation, rule.update, clipping=None)
    run, said = fit(lambda: replace(built, step=step, opt_state=rule.init), 40)
    assert np.median(run["snr"]) < 1.3 and run.params > 10 and not said


def test_a_finding_outlives_a_break_but_an_unaudited_claim_does_not(fit, tmp_path):
    built = experiment(lambda x: 1 + (x - 3) ** 2, 0.0)
    whole, _ = fit(built)
    fit(built, whole.iterations - 2, "cut.h5")
    resumed, _ = fit(built, None, "cut.h5")
    assert resumed.audits == whole.audits and list(resumed["verdict"]) == list(whole["verdict"])

    with h5py.File(whole.path, "r+") as file:
        del file.attrs["audits"]
        file.attrs["status"] = "interrupted"
    assert fit(built)[0].audits[0]["iteration"] >= whole.iterations


TRAP, DRIVEN = trap(), replace(trap(), driven=True)
IN_TIME = bf.ensemble_loss(lambda p, s, origin: s.x, lambda p, x: x.sum(), time_resolved=True)


@pytest.mark.parametrize(
    ("simulation", "entries", "persistent", "advised"),
    [
        (bf.truncated_bptt(TRAP, square, windows=4), 1, False, "evolution"),
        (bf.truncated_bptt(TRAP, square, windows=4), 1, True, "reweighting"),
        (bf.truncated_bptt(TRAP, square, windows=4), 30, False, "reweighting"),
        (bf.truncated_bptt(DRIVEN, square, windows=4), 30, True, "evolution"),
        (bf.full_bptt(TRAP, IN_TIME, steps=40, windows=4), 30, True, "evolution"),
        (bf.truncated_bptt(TRAP, IN_TIME, windows=1, steps_per_window=9), 1, True, "equilibrium"),
        (bf.equilibrium_bptt(TRAP, square, windows=1, steps_per_window=9), 1, True, None),
        (
            bf.reweighting(TRAP, bf.relative_entropy([1.0]), windows=1, steps_per_window=1),
            1,
            True,
            None,
        ),
    ],
)
def test_advice_names_only_an_estimator_that_takes_this_loss(
    simulation, entries, persistent, advised
):
    rule, params = optax.sgd(1.0), {"k": jnp.ones(entries)}
    step = bf.fit_bptt(simulation, rule.update)
    built = bf.Experiment(step, params, rule.init, TRAP.init, replicas=2, persistent=persistent)
    setup = setup_of(built, params)
    said = advice.too_long(100.0, None, setup).advice + setup.against_bias
    named = [x for x in ("evolution", "reweighting", "equilibrium") if f"Use {x}" in said]
    assert named == ([advised] if advised else [])


@pytest.mark.parametrize(
    ("slope", "reference", "words"),
    [
        ((0.000339, 0.00034), (0.276, 0.13), "too noisy to compare"),
        ((7.68, 0.2), (7.0, 0.5), "they agree"),
        ((1.0, 0.01), (3.0, 0.1), "biased, but leads downhill.\nUse another."),
        ((1.0, 0.01), (-3.0, 0.1), "wrong way.\nUse another."),
    ],
)
def test_diagnose_agrees_only_where_it_could_have_disagreed(slope, reference, words):
    arrays = dict.fromkeys(("windows", "slopes", "errors"), np.zeros(0)) | {
        "norms": np.zeros((3, 0))
    }
    choices = {
        "steps_per_window": None,
        "clipping": None,
        "replicas": 8,
        "against": "x",
        "notes": (),
    }
    slopes = {"slope": Slope(*slope), "reference": Slope(*reference)}
    assert words in repr(Diagnosis(**arrays, **choices, **slopes, cure="Use another."))
