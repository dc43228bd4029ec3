"""The water experiment's parts, for the comparison of update rules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit.experiments.water import KNOTS, SIDE, WIDTH, N, R, energy, liquid

REPLICAS, FRAMES, SPACING, BURN_IN = 8, 32, 20, 60
START = {"spline": np.zeros(len(KNOTS), np.float32)}
DYNAMICS = liquid(energy)


def smoothing(r):
    """`[len(R), len(r)]`: the Gaussian that both the fit and its target are seen through."""
    return np.exp(-0.5 * ((R[:, None] - r) / WIDTH) ** 2) / (WIDTH * np.sqrt(2 * np.pi))


def g_of_r(params, state):
    """`md.radial_distribution` by way of a fine histogram: faster, and reweighting allows it."""
    bins = 800
    step = SIDE / 2 / bins
    x = state.position.T
    dr = x[:, :, None] - x[:, None]
    r = jnp.sqrt(jnp.square(dr - SIDE * jnp.round(dr / SIDE)).sum(0))[np.triu_indices(N, 1)]
    counts = jnp.zeros(bins).at[(r / step).astype(int)].add(1, mode="drop")
    centres = (np.arange(bins) + 0.5) * step
    return (smoothing(centres) / (4 * np.pi * centres**2) * 2 * SIDE**3 / N**2) @ counts


def simulation(target, dynamics=DYNAMICS, scale=1.0):
    loss = bf.ensemble_loss(g_of_r, lambda params, g: scale * jnp.mean((g - target) ** 2))
    return bf.reweighting(dynamics, loss, windows=FRAMES, steps_per_window=SPACING, burn_in=BURN_IN)


@functools.partial(jax.jit, static_argnums=2)
def replicas(params, seed, dynamics=DYNAMICS):
    start = lambda key: dynamics.advance(params, dynamics.init(key, params), 1000)
    return jax.vmap(start)(jax.random.split(jax.random.key(seed), REPLICAS))


@functools.partial(jax.jit, static_argnums=2)
def sample(params, states, dynamics=DYNAMICS):
    """One iteration's simulation with no gradient: the final replicas, and the mean g(r)."""

    def frame(state, _):
        state = dynamics.advance(params, state, SPACING)
        return state, g_of_r(params, state)

    run = lambda state: jax.lax.scan(frame, dynamics.advance(params, state, BURN_IN), length=FRAMES)
    states, g = jax.vmap(run)(states)
    return states, g.mean((0, 1))


def fresh_g(params, seed, dynamics=DYNAMICS, rounds=8):
    """g(r) from `rounds` × 256 frames of new replicas."""
    states, total = replicas(params, seed, dynamics), 0
    for _ in range(rounds):
        states, g = sample(params, states, dynamics)
        total += np.asarray(g)
    return total / rounds


def error(params, target, seed, dynamics=DYNAMICS):
    """The RMS error of g(r) on 2,048 frames that no fit has seen."""
    return float(np.sqrt(np.mean((fresh_g(params, 10**6 + seed, dynamics) - target) ** 2)))
