import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import bptt_fit as bf
from tests.systems import assert_within_error, replicas, square, trap

STILL = bf.Dynamics(lambda key, params: 0.0, lambda params, x: x)


def test_the_trap_has_its_closed_form():
    params, dynamics = {"k": 2.0}, trap()
    simulation = bf.evolution(dynamics, square, steps=60, sigma=0.05)
    results, _ = simulation(params, replicas(dynamics, params, 20_000), None)
    assert_within_error(results.grad["k"], -1 / 4, 0.1)


def test_a_count_has_the_gradient_of_its_smoothed_mean():
    params, dynamics = {"k": 4.0, "centre": 0.2}, trap()
    beyond = lambda params, state: state.x > 0.5
    sigma = {"k": 0.0, "centre": 0.3}
    simulation = bf.evolution(dynamics, beyond, steps=40, sigma=sigma, windows=2, burn_in=40)
    results, _ = simulation(params, replicas(dynamics, params, 20_000), None)
    assert_within_error(results.grad["centre"], stats.norm(0.2, np.hypot(0.5, 0.3)).pdf(0.5), 0.05)
    assert not results.grad["k"].any()


def test_a_system_without_noise_gets_new_directions_as_it_moves():
    simulation = bf.evolution(STILL, lambda params, x: params[0], steps=1, sigma=0.1)
    first, second = (simulation(jnp.full(2, x), np.zeros(2000), None)[0].grad for x in (1.0, 1.1))
    assert_within_error(first[..., 0], 1, 0.1)
    assert abs(np.corrcoef(first[:, 0, 1], second[:, 0, 1])[0, 1]) < 0.1


def test_a_fault_on_either_side_spoils_the_replica():
    dynamics = bf.Dynamics(None, STILL.step, faults=lambda a, x: {"Negative.": a < 0})
    results, _ = bf.evolution(dynamics, lambda a, x: a, steps=1, sigma=1.0)(
        1.0, np.zeros(4000), None
    )
    assert results.faults["Negative."].mean() == pytest.approx(stats.chi(3).sf(1), abs=0.03)


@pytest.mark.parametrize("sigma", [0, -0.1, np.nan, None, "wide", {"b": 0.1}, {"a": np.ones(3)}])
def test_a_bad_sigma_is_named(sigma):
    with pytest.raises(ValueError, match=r"^sigma must"):
        bf.evolution(STILL, lambda p, x: x, steps=1, sigma=sigma)({"a": 1.0}, np.zeros(2), None)


@pytest.mark.parametrize("sigma", [1.0, "auto"])
def test_no_run_leaves_the_bounds(sigma):
    outside = lambda p, x: {"Outside.": (p["kT"] < 0.02) | (p["kT"] > 1) | (p["held"] != 2)}
    dynamics = bf.Dynamics(None, STILL.step, faults=outside)
    simulation = bf.evolution(dynamics, lambda p, x: p["kT"], steps=1, sigma=sigma)
    params, rule = {"kT": 0.03, "held": 2.0}, optax.sgd(0.0)
    lower, upper = bf.bounds_params(params, kT=(0.02, 1.0))
    step = bf.fit_bptt(
        bf.state_points({"a": simulation}), rule.update, None, None, None, lower, upper
    )
    info = step(params, rule.init(params), {"a": np.zeros(500)}, None)[2].info
    assert info.dropped == 0 and 0 < info.grad["kT"] < 1


def fitted(loss, start, iterations, noise=0.0, **bounds):
    """The path of `auto` with automatic widths, and those widths."""
    dynamics = bf.Dynamics(lambda key, params: jax.random.normal(key), STILL.step)
    noisy = lambda p, x: loss(p) + noise * jnp.sin(1e3 * (x + ravel_pytree(p)[0].sum()))
    rule = bf.optim.auto()
    step = bf.fit_bptt(bf.evolution(dynamics, noisy, steps=1), rule.update, **bounds)
    params, aux = jax.tree.map(jnp.float32, start), None
    state = rule.init(params)
    for seed in range(iterations):
        params, state, results, aux, _ = step(
            params, state, replicas(dynamics, params, 16, seed), aux
        )
    return params, results.metrics["sigma"]


@pytest.mark.extended
def test_automatic_widths_follow_the_units_and_do_not_blur_a_lopsided_optimum():
    """At its first width, 0.5, the smoothed loss has its minimum at 1.75."""
    lopsided = lambda x: jnp.exp(4 * (x - 2)) - 4 * x
    loss = lambda p: lopsided(p["a"]) + lopsided(p["b"] / 1000)
    bounds = {"lower_bounds": 0.0, "upper_bounds": {"a": 5.0, "b": 5000.0}}
    params, _ = fitted(loss, {"a": 1.0, "b": 1000.0}, 80, noise=0.01, **bounds)
    np.testing.assert_allclose([params["a"], params["b"] / 1000], 2, atol=0.03)


def test_automatic_widths_grow_until_they_find_a_slope():
    loss = lambda x: jnp.where(x > 6, (x - 7) ** 2, 1.0)
    params, sigma = fitted(loss, 2.0, 60, lower_bounds=0.0, upper_bounds=10.0)
    assert params == pytest.approx(7, abs=0.1) and sigma < 0.5
