"""One bead a molecule: fit a spline pair potential to a water-like g(r). Units: nm, ps, kJ/mol."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import md

N, SIDE, CUTOFF, KT = 128, 1.5656, 0.76, 2.4623
REPLICAS, FRAMES, SPACING, BURN_IN = 8, 32, 20, 60
R, WIDTH = np.linspace(0.24, 0.74, 51), 0.005
KNOTS = np.linspace(0.22, 0.73, 35)
START = {"theta": np.zeros(len(KNOTS), np.float32)}


def core(r):
    return (0.3165 / r) ** 12


def spline(r, theta):
    return md.potentials.spline(r, theta, KNOTS[0], KNOTS[1] - KNOTS[0])


def fluid(energy):
    pair = md.pair(energy, cutoff=CUTOFF, check_cutoff=False)
    return md.langevin(pair, n=N, box=(SIDE,) * 3, kT=KT, dt=0.008, gamma=2.0, mass=18.015)


DYNAMICS = fluid(lambda params, r: core(r) + KT * spline(r, params["theta"]))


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


def simulated_target(rounds=64):
    """The g(r) of a potential with water's features: a narrow well, a barrier and a second well."""
    bump = lambda centre, width: np.exp(-0.5 * ((KNOTS - centre) / width) ** 2)
    theta = -3.2 * bump(0.25, 0.024) + 0.7 * bump(0.33, 0.045) - 0.17 * bump(0.45, 0.04)
    theta += 0.12 * bump(0.56, 0.04)
    return fresh_g({"theta": theta.astype(np.float32)}, 10**7, rounds=rounds)


def measured_target(path):
    """From a text file whose two columns are r in nm, and g."""
    r, g = np.loadtxt(path).T
    fine = np.arange(0, 0.8, 0.0005)
    return smoothing(fine) @ np.interp(fine, r, g) * 0.0005
