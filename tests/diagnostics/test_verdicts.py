"""Each verdict fires on a constructed case, and following its advice clears it."""

import re
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit.diagnostics.verdicts import Judge
from tests.systems import lorenz


@pytest.fixture
def fit(tmp_path):
    def fit(simulation, params, init, *, lr=0.0, replicas=8, iterations=12, **options):
        optimizer, path = optax.sgd(lr), tmp_path / f"{len(list(tmp_path.iterdir()))}.h5"
        step = bf.fit_bptt(simulation, optimizer.update, **options)
        experiment = lambda: bf.Experiment(step, params, optimizer.init, init, replicas=replicas)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = bf.train(experiment, iterations, path)
        return run, [str(warning.message) for warning in caught]

    return fit


def given(gradient):
    """A simulation whose samples are `gradient(params, standard normal numbers)`."""

    def simulation(params, noise, aux):
        return SimpleNamespace(grad=gradient(params, noise)), aux

    return simulation


def normal(key, params):
    return jax.random.normal(key, (1,))


def test_noise_names_the_replicas_that_clear_it(fit, capsys):
    faint = given(lambda a, noise: 0.1 + noise)
    run, said = fit(faint, 1.0, normal)
    assert run["verdict"][-1] == "noise" and said == said[:1] and "is noise" in said[0]
    assert "gradient is noise: use" in capsys.readouterr().err
    replicas = int(re.search(r"About (\d+)", run.advice["noise"])[1])
    run, said = fit(faint, 1.0, normal, replicas=replicas)
    assert run["verdict"][-1] == "sound" and not said


@pytest.mark.extended
def test_too_long_a_window_names_one_that_clears_it(fit):
    system, height = lorenz(), lambda params, state: state[2]
    simulation = bf.truncated_bptt(
        system, height, windows=4, steps_per_window=2000, burn_in=1000, running=True
    )
    run, said = fit(simulation, {"rho": 28.0}, system.init, replicas=16)
    assert set(run["verdict"]) == {"too long"} and len(said) == 1
    steps = int(re.search(r"steps_per_window=(\d+)", said[0])[1])
    run, said = fit(
        simulation.replace(steps_per_window=steps), {"rho": 28.0}, system.init, replicas=16
    )
    assert run["verdict"][-1] == "sound" and not said


def test_clipping_that_turns_the_gradient(fit):
    """Most samples pull one way, and the rare large ones more than make up for them."""
    skewed = given(lambda a, noise: jnp.where(noise > 1.3, 30.0, -1.0))
    run, said = fit(skewed, 1.0, normal, replicas=256, clipping=1.0)
    assert run["verdict"][-1] == "clipped" and len(said) == 1 and "by 180°" in said[0]
    run, said = fit(skewed, 1.0, normal, replicas=256, clipping=None)
    assert run["verdict"][-1] == "sound" and not said


def test_a_flat_loss_gives_no_signal_until_evolution_smooths_it(fit):
    system = bf.Dynamics(lambda key, a: jax.random.normal(key), lambda a, x: x)
    below = lambda a, x: jnp.where(x < a, 1.0, 0.0)
    run, said = fit(bf.full_bptt(system, below, steps=1), 0.0, system.init)
    assert set(run["verdict"]) == {"no signal"} and len(said) == 1
    run, said = fit(bf.evolution(system, below, steps=1, sigma=0.5), 0.0, system.init, replicas=64)
    assert run["verdict"][-1] == "sound" and not said


@pytest.mark.parametrize(("noisy", "replicas"), [(1, 8), (0, 8), (0, 1)])
def test_a_fit_is_seen_to_converge_and_to_determine_its_parameters(fit, capsys, noisy, replicas):
    bowl = given(
        lambda p, noise: {
            "a": p["a"] - 3 + 0.3 * noisy * noise,
            "idle": 0 * noise,
            "low": 1 + 0 * noise,
        }
    )
    params, bounds = {"a": 0.0, "idle": 1.0, "low": 0.5}, {"a": None, "idle": None, "low": 0.0}
    run, said = fit(
        bowl, params, normal, lr=0.3, replicas=replicas, iterations=60, lower_bounds=bounds
    )
    assert (
        "converged" not in run["verdict"][:8] and np.mean(run["verdict"][-20:] == "converged") > 0.8
    )
    assert len(said) == 1 and "The gradient of 'idle' is exactly zero" in said[0]
    assert abs(run.params["a"] - 3) <= 3 * run["uncertainty/a"] + 1e-6 < 0.3
    printed = capsys.readouterr().err
    assert re.search(r"a = \S+ ± ", printed)
    assert "More iterations may give" in printed
    assert "idle = 1, with no error bar" in printed and "low = 0, held at a bound" in printed


def test_a_gradient_that_a_hook_undoes_does_not_hide_convergence(fit):
    uphill = given(lambda p, noise: {"v": jnp.array([-1.0, 0.0]) + 0.1 * noise[..., None]})
    unit = lambda params: bf.normalize_param(params, "v")
    run, _ = fit(
        uphill, {"v": jnp.array([0.0, 1.0])}, normal, lr=0.5, iterations=40, param_rescalings=[unit]
    )
    assert run["grad_norm"][-1] > 0.9 and "converged" in run["verdict"][-5:]


def verdicts(signal, size, seed, iterations=50):
    judge, random = Judge(8), np.random.default_rng(seed)
    for samples in signal + random.normal(size=(iterations, 8, size)) * np.sqrt(8):
        grad, error = samples.mean(0), samples.std(0, ddof=1) / np.sqrt(8)
        snr = np.linalg.norm(grad) / np.linalg.norm(error)
        measures = {"snr": snr, "unclipped_snr": snr, "clip_cosine": 1, "growth": 1, "units": 8}
        row = {
            "params": 1.0,
            "free_grad": grad,
            "grad_error": error,
            "sample_norm": abs(samples),
            "mean_loss": 1.0,
        }
        yield judge(row | measures | {"rejected": False}).name


@pytest.mark.parametrize("size", [1, 20])
def test_signal_raises_no_alarm_and_noise_is_seldom_trusted(size):
    clear, blank = ([list(verdicts(s, size, seed)) for seed in range(50)] for s in (3, 0))
    assert set(np.ravel(clear)) == {"sound", "unclear"}
    assert np.isin(blank, ["sound", "converged"]).mean() < 0.03
    assert all("noise" in names[:15] for names in blank)


def follow(grads, errors=0.0, losses=1.0, growth=1.0, units=8, params=1.0, **options):
    """The verdicts on a made-up history `[iteration, entry]`."""
    judge, names = Judge(units, **options), []
    columns = [np.broadcast_to(errors, np.shape(grads))]
    columns += [np.broadcast_to(each, len(grads)) for each in (losses, params)]
    for grad, error, loss, at in zip(grads, *columns, strict=True):
        snr = np.linalg.norm(grad) / max(np.linalg.norm(error), 1e-30)
        row = {"free_grad": grad, "grad_error": error, "mean_loss": loss, "growth": growth}
        row |= {"snr": snr, "unclipped_snr": snr, "clip_cosine": 1, "units": units}
        names.append(judge(row | {"params": at, "sample_norm": np.ones(1), "rejected": 0}).name)
    return names


FALLING = 0.5 ** np.arange(40)
JITTER = np.random.default_rng(0).normal(size=40)


def test_a_small_entry_that_still_moves_is_not_converged():
    assert follow(np.c_[1e4 * FALLING, FALLING])[-1] == "converged"
    assert follow(np.c_[1e4 * FALLING, np.ones(40)])[-1] == "sound"
    assert follow(np.c_[30 * FALLING + JITTER, np.full(40, 4e-3)], [1, 1e-3])[-1] == "sound"


def test_parameters_that_wander_on_a_flat_loss_have_not_converged():
    grads = np.c_[30 * FALLING + JITTER]
    assert "converged" in follow(grads, 1.0, params=FALLING + 0.01 * JITTER)
    assert "converged" not in follow(grads, 1.0, params=FALLING + 0.5 * (np.arange(40) % 2))


@pytest.mark.parametrize("units", [1, 8])
def test_a_parameter_that_acts_early_is_not_chaos(units):
    grads = np.c_[30 * FALLING + JITTER * (units > 1)]
    assert "too long" not in follow(grads, 1.0, FALLING**2, growth=50.0, units=units)
    assert "too long" in follow(np.c_[JITTER], 1.0, growth=50.0, units=units)[:5]


def test_a_rising_loss_is_named_unless_its_value_means_nothing():
    assert follow(np.ones((40, 1)), 0.1, np.arange(40.0))[-1] == "rising"
    settling = follow(np.c_[30 * FALLING + JITTER], 1.0, -FALLING, loss_is_known=False)
    assert set(settling) == {"sound", "converged"}


def test_parameters_that_bounds_hold_have_converged_whatever_the_loss_does():
    assert set(follow(np.zeros((40, 1)), 0.0, JITTER)) == {"converged"}
