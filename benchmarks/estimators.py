"""The estimators side by side, from the same replicas and steps: bias, variance and cost."""

from functools import partial

import jax
import jax.numpy as jnp

import bptt_fit as bf
from benchmarks import measure
from bptt_fit import md

CASES, CORES = ("a trap", "a fluid"), 1
HEADER = "system", "estimator", "mean / true", "one replica's spread", "seconds to ±5%"
REPLICAS, STEPS, WARM_UP = 256, 2400, 2000


def trap():
    """A system, its parameter, a loss, and the true derivative of the loss's mean."""
    bead = md.langevin(
        md.field(lambda k, x: k * x @ x / 2),
        n=1,
        box=(50.0, 50.0),
        kT=1.0,
        dt=0.02,
        gamma=3.0,
        positions=jnp.zeros((1, 2)),
    )
    return bead, 2.0, lambda k, state: jnp.mean(state.position**2), -1 / 4


def lennard_jones():
    pair = md.pair(lambda s, r: md.potentials.lennard_jones(r, 1.0, s), cutoff=2.4)
    fluid = md.langevin(pair, n=64, box=(5.0, 5.0, 5.0), kT=1.5, dt=0.005, gamma=2.0)
    bonds = lambda sigma, state: md.coordination(state, 1.3)
    # Long, independent runs on either side share nothing with the estimators' formulas.
    sample = bf.reweighting(fluid, bonds, windows=500, steps_per_window=40)
    means = [
        sample(sigma, warmed(fluid, sigma, 128, seed), None)[0].loss.mean(1)
        for seed, sigma in enumerate((1.02, 0.98), start=1)
    ]
    return fluid, 1.0, bonds, float((means[0] - means[1]).mean()) / 0.04


def warmed(dynamics, params, count, seed=0):
    replica = lambda key: dynamics.advance(params, dynamics.init(key, params), WARM_UP)
    return jax.jit(jax.vmap(replica))(jax.random.split(jax.random.key(seed), count))


def rows(case, seeds):
    dynamics, params, loss, truth = {"a trap": trap, "a fluid": lennard_jones}[case]()
    windowed = lambda steps: {"windows": STEPS // steps, "steps_per_window": steps}
    simulations = {
        **{
            f"truncated, {steps} steps": bf.truncated_bptt(dynamics, loss, **windowed(steps))
            for steps in (12, 48, 200)
        },
        "full": bf.full_bptt(dynamics, loss, steps=STEPS),
        "reweighting": bf.reweighting(dynamics, loss, **windowed(48)),
        "evolution": bf.evolution(
            dynamics, loss, steps=STEPS - 240, windows=45, burn_in=240, sigma=0.02 * params
        ),
    }
    states = warmed(dynamics, params, REPLICAS)
    calls = [
        partial(jax.jit(lambda p, x, s=s: s(p, x, None)[0].grad.mean(1)), params, states)
        for s in simulations.values()
    ]
    ratios = [jax.device_get(call()).astype(float) / truth for call in calls]
    for name, ratio, seconds in zip(simulations, ratios, measure.medians(calls, 1), strict=True):
        mean = f"{ratio.mean():.2g} ± {ratio.std() / REPLICAS**0.5:.1g}"
        needed = seconds / REPLICAS * (ratio.std() / 0.05) ** 2
        yield case, name, mean, f"{ratio.std():.2g}", f"{needed:.2g}"
