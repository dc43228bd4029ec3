"""Small systems whose gradients are known in closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import bptt_fit as bf


class Trapped(NamedTuple):
    x: jax.Array
    key: jax.Array


def trap(dt=0.05, kT=1.0):
    """An overdamped particle in U = k (x − centre)² / 2, at equilibrium, with γ = 1.

    The propagator is exact, so the time step adds no error.
    """

    def init(key, params):
        key, draw = jax.random.split(key)
        spread = jnp.sqrt(kT / params["k"]) * jax.random.normal(draw)
        return Trapped(params.get("centre", 0) + spread, key)

    def step(params, state):
        key, draw = jax.random.split(state.key)
        centre, decay = params.get("centre", 0), jnp.exp(-params["k"] * dt)
        noise = jnp.sqrt(kT / params["k"] * (1 - decay**2)) * jax.random.normal(draw)
        return Trapped(centre + decay * (state.x - centre) + noise, key)

    energy = lambda params, state: params["k"] * (state.x - params.get("centre", 0)) ** 2 / 2
    return bf.Dynamics(init, step, energy=energy, kT=kT)


def square(params, state):
    return state.x**2


def lorenz(dt=0.01):
    """Lorenz-63 with σ = 10 and β = 8/3, by fourth-order Runge-Kutta."""

    def flow(rho, state):
        x, y, z = state
        return jnp.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])

    def step(params, state):
        k1 = flow(params["rho"], state)
        k2 = flow(params["rho"], state + dt / 2 * k1)
        k3 = flow(params["rho"], state + dt / 2 * k2)
        k4 = flow(params["rho"], state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    init = lambda key, params: jnp.array([0.0, 0.0, 25.0]) + 5 * jax.random.normal(key, (3,))
    return bf.Dynamics(init, step)


def replicas(dynamics, params, count, seed=0):
    keys = jax.random.split(jax.random.key(seed), count)
    return jax.vmap(dynamics.init, (0, None))(keys, params)


def mean_and_error(samples):
    """Of samples `[replica, window, ...]`, with the replicas as the independent units."""
    means = samples.mean(1)
    return means.mean(0), means.std(0, ddof=1) / len(means) ** 0.5


def assert_within_error(samples, expected, precision):
    """Four standard errors cover `expected`, and are less than `precision` of it."""
    mean, error = mean_and_error(samples)
    assert abs(mean - expected) < 4 * error < precision * abs(expected), (mean, error, expected)
