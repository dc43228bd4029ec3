import jax.numpy as jnp
import numpy as np
import pytest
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
