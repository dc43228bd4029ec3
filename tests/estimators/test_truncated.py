from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bptt_fit.estimators import truncated_bptt
from bptt_fit.estimators.rollout import NON_FINITE_STATE, advance
from bptt_fit.types import Dynamics

DECAY = Dynamics(lambda key, a: 1.0, lambda a, x: a * x)
STARTS = np.array([1.0, 2.0], np.float32)


def position(params, x):
    return x


@pytest.mark.parametrize("burn_in", [0, 4])
@pytest.mark.parametrize("running", [False, True])
def test_each_window_is_differentiated_alone(burn_in, running):
    a, steps = 0.9, np.array([1, 2, 3] if running else [3])
    simulation = truncated_bptt(
        DECAY, position, windows=2, steps_per_window=3, burn_in=burn_in, running=running
    )
    results, aux = simulation(a, STARTS, "aux")
    starts = np.outer(STARTS, a ** (burn_in + np.array([0, 3])))
    assert_allclose(results.loss, starts * np.mean(a**steps), rtol=1e-5)
    assert_allclose(results.grad, starts * np.mean(steps * a ** (steps - 1)), rtol=1e-5)
    assert_allclose(results.state, STARTS * a ** (burn_in + 6), rtol=1e-5)
    assert aux == "aux"


def test_loss_may_depend_on_the_parameters():
    simulation = truncated_bptt(DECAY, lambda a, x: x + a**2, windows=1, steps_per_window=1)
    assert_allclose(simulation(3.0, STARTS, None)[0].grad, [[7], [8]])


class Trapped(NamedTuple):
    x: jax.Array
    key: jax.Array
    steps: jax.Array


@pytest.mark.parametrize("steps", [5, 25, 250])
@pytest.mark.optimised
def test_overdamped_trap_has_its_closed_form(steps):
    k, kT, gamma, dt, replicas = 2.0, 0.7, 1.5, 0.01, 8000

    def init(key, k):
        key, draw = jax.random.split(key)
        return Trapped(jnp.sqrt(kT / k) * jax.random.normal(draw), key, jnp.array(0))

    def step(k, state):
        # The exact propagator, so that the time step adds no error.
        key, draw = jax.random.split(state.key)
        decay = jnp.exp(-k * dt / gamma)
        noise = jnp.sqrt(kT / k * (1 - decay**2)) * jax.random.normal(draw)
        return Trapped(decay * state.x + noise, key, state.steps + 1)

    simulation = truncated_bptt(
        Dynamics(init, step), lambda k, s: s.x**2, windows=4, steps_per_window=steps, burn_in=2
    )
    state = jax.vmap(init, (0, None))(jax.random.split(jax.random.key(0), replicas), k)
    results, _ = simulation(k, state, None)
    expected = -kT / k**2 * (1 - np.exp(-2 * k * steps * dt / gamma))
    error = results.grad.mean(1).std() / np.sqrt(replicas)
    assert abs(results.grad.mean() - expected) < 4 * error < 0.1 * abs(expected)
    assert_array_equal(results.state.steps, 2 + 4 * steps)


@pytest.mark.parametrize(("burn_in", "x", "grad"), [(0, 0.98, -0.005), (1, 0.9208, -0.0049)])
def test_cached_force_is_recomputed(burn_in, x, grad):
    def verlet(k, state):
        x, v, force = state
        x = x + 0.1 * (v + 0.05 * force)
        return x, v + 0.05 * (force - k * x), -k * x

    dynamics = Dynamics(
        lambda key, k: (1.0, 0.0, -k), verlet, refresh=lambda k, s: (s[0], s[1], -k * s[0])
    )
    simulation = truncated_bptt(
        dynamics, lambda k, state: state[0], windows=1, steps_per_window=1, burn_in=burn_in
    )
    results, _ = simulation(4.0, jax.vmap(dynamics.init, (0, None))(jnp.zeros(1), 1.0), None)
    assert_allclose([results.loss[0, 0], results.grad[0, 0]], [x, grad], rtol=1e-5)


def test_fast_path_takes_half_a_window_a_call_and_the_burn_in_is_not_differentiated():
    calls = []

    def fast(a, x, steps):
        @jax.custom_vjp
        def power(a):
            calls.append(("plain", steps))
            return a**steps

        def forward(a):
            calls.append(("forward", steps))
            return a**steps, a

        power.defvjp(forward, lambda a, ct: (ct * steps * a ** (steps - 1),))
        return power(a) * x

    dynamics = Dynamics(DECAY.init, None, advance=fast)
    simulation = truncated_bptt(dynamics, position, windows=1, steps_per_window=4, burn_in=3)
    assert_allclose(simulation(2.0, STARTS, None)[0].grad, [[256], [512]])
    assert {call for call in calls if call != ("plain", 2)} == {("plain", 3), ("forward", 2)}


def test_flags_stay_raised_after_the_state_recovers():
    def step(a, state):
        return {"t": state["t"] + 1, "unseen": jnp.where(state["t"] == 1, jnp.inf, a)}

    dynamics = Dynamics(
        None,
        step,
        faults=lambda a, state: {"At three.": state["t"] == 3},
        cautions=lambda a: {"Large.": a > 1},
    )
    simulation = truncated_bptt(dynamics, lambda a, state: a, windows=4, steps_per_window=1)
    results, _ = simulation(2.0, {"t": jnp.array([0, 2]), "unseen": jnp.zeros(2)}, None)
    assert_array_equal(results.faults[NON_FINITE_STATE], [[0, 1, 1, 1], [0, 0, 0, 0]])
    assert_array_equal(results.faults["At three."], [[0, 0, 1, 1], [1, 1, 1, 1]])
    assert results.cautions["Large."]


def test_reverse_pass_stores_states_only():
    def step(k, x):
        energy = lambda x: jnp.exp(-k * ((x[:, None] - x) ** 2).sum(-1)).sum()
        return x - 1e-3 * jax.grad(energy)(x)

    x = jnp.zeros((32, 3))
    grad = jax.jit(jax.grad(lambda k, x: advance(Dynamics(None, step), k, x, 1000).sum()))
    assert grad.lower(1.0, x).compile().memory_analysis().temp_size_in_bytes < 2 * 1000 * x.nbytes


def test_replace_changes_one_argument():
    simulation = truncated_bptt(DECAY, position, windows=1, steps_per_window=1)
    longer = simulation.replace(steps_per_window=3)
    assert (longer.dynamics, longer.loss) == (DECAY, position)
    assert [s(2.0, STARTS, None)[0].loss[0, 0] for s in (simulation, longer)] == [2, 8]


@pytest.mark.parametrize(
    "change", [{"windows": 0}, {"steps_per_window": 0}, {"steps_per_window": 2.5}, {"burn_in": -1}]
)
def test_bad_counts_are_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        truncated_bptt(DECAY, position, **{"windows": 1, "steps_per_window": 1, **change})


def test_bad_calls_are_explained():
    simulation = truncated_bptt(DECAY, position, windows=1, steps_per_window=1)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        simulation(1.0, 1.0, None)
    with pytest.raises(ValueError, match="one float for one replica"):
        simulation(1.0, jnp.ones((2, 3)), None)
    with pytest.raises(TypeError, match="'rate' has type int"):
        simulation({"rate": 1}, STARTS, None)
