"""A running loss, whose steps go through one call of a back end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit as bf
from bptt_fit import md
from tests.md.term_cases import CASES

pytestmark = pytest.mark.usefixtures("x64")
extended = lambda *values: pytest.param(*values, marks=pytest.mark.extended)


def loss(params, state):
    moved = [state.position, state.orientation, state.momentum, state.angular_momentum, state.box]
    return params["k"] * state.time * sum(jnp.sin(x).mean() for x in jax.tree.leaves(moved))


def assert_same_as_single_steps(dynamics, params):
    def estimate(dynamics):
        simulation = bf.truncated_bptt(dynamics, loss, windows=1, steps_per_window=6, running=True)
        results, _ = simulation(params, start, None)
        return results.loss, results.grad, results.shorter, results.state.position

    start = jax.vmap(dynamics.init, (0, None))(jax.random.split(jax.random.key(0), 2), params)
    one_by_one = dataclasses.replace(dynamics, step=lambda *args: dynamics.step(*args))
    found, expected = (jax.tree.leaves(estimate(x)) for x in (dynamics, one_by_one))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "n", "backend"),
    [
        ("flat swimmers", 32, "fused"),
        extended("swimmers", 1104, "fused"),  # with momenta, and in several parts
        extended("swimmers", 32, "xla"),
        extended("biased", 32, "fused"),  # whose loop is in JAX
    ],
)
def test_it_is_the_mean_over_single_steps(name, n, backend):
    assert_same_as_single_steps(CASES[name].dynamics(n, backend), CASES[name].params)


@pytest.mark.extended
def test_so_it_is_at_constant_pressure():
    soft = md.pair(lambda p, r: p["k"] * (1 - r) ** 2, cutoff=1.0)
    dynamics = md.langevin(soft, n=30, box=(6, 6), kT=1.0, dt=0.01, pressure=1.0)
    init = lambda key, params: dynamics.init(key, params).replace(clock=47)  # the box moves at 50
    assert_same_as_single_steps(dataclasses.replace(dynamics, init=init), {"k": 5.0})


def test_a_step_that_the_user_has_replaced_is_the_one_that_runs():
    case = CASES["flat swimmers"]
    dynamics = case.dynamics(32, "fused")
    frozen = dataclasses.replace(dynamics, step=lambda params, state: state)
    start = jax.vmap(dynamics.init, (0, None))(jax.random.key(0)[None], case.params)
    results, _ = bf.full_bptt(frozen, loss, steps=4, running=True)(case.params, start, None)
    np.testing.assert_array_equal(results.state.position, start.position)
