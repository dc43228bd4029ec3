"""A small fluid on the fused kernel, under each estimator and update rule."""

import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit import md, optim

REPLICAS, PARTICLES = 8, 13  # no other axis has 13 entries


def soft(params, r):
    return params["push"][0, 0] * (1 - r / 1.5) ** 2 + params["push"].sum() * (1 - r / 1.5) ** 3


def spread(params, state):
    return jnp.cos(state.position * (2 * jnp.pi / 4)).mean(0)


def loss(params, state):
    return ((spread(params, state) - 0.1) ** 2).sum()


def waves(params, state):
    """Too many observables for a reverse pass each."""
    return jnp.cos(state.position[..., None] * jnp.arange(1, 7) * (2 * jnp.pi / 4)).mean(0)


def simulation(name, dynamics):
    counts = {"windows": 2, "steps_per_window": 6}
    miss = lambda params, mean: ((mean - 0.1) ** 2).sum()
    average, frames = (
        bf.ensemble_loss(spread, miss),
        np.random.default_rng(0).uniform(0, 4, (2, PARTICLES, 2)),
    )
    return {
        "truncated": lambda: bf.truncated_bptt(dynamics, loss, **counts, burn_in=3),
        "automatic": lambda: bf.truncated_bptt(dynamics, loss, windows=2, steps_per_window="auto"),
        "full": lambda: bf.full_bptt(dynamics, loss, steps=12, windows=2),
        "ensemble": lambda: bf.truncated_bptt(dynamics, average, **counts),
        "rerun": lambda: bf.truncated_bptt(dynamics, bf.ensemble_loss(waves, miss), **counts),
        "entropy": lambda: bf.reweighting(dynamics, bf.relative_entropy(frames), **counts),
        "reweighting": lambda: bf.reweighting(dynamics, average, **counts),
        "reuse": lambda: bf.reweighting(dynamics, average, **counts, reuse=0.9),
        "evolution": lambda: bf.evolution(dynamics, loss, steps=12, sigma=0.1),
        "joint": lambda: bf.state_points(
            {name: simulation(name, dynamics) for name in ("truncated", "reuse")}
        ),
    }[name]()


RULES = {
    "adam": lambda: optax.adam(0.02),
    "kfac": lambda: optim.kfac(0.02),
    "gradient_kfac": lambda: optim.gradient_kfac(0.02),
    "lbfgs": lambda: optim.lbfgs(max_trials=3),
    "routed": lambda: optim.route(
        {"push": optim.fp32_master(optax.sgd(0.1))}, default=optax.sgd(1)
    ),
}


def experiment(estimator="truncated", rule="adam", persistent=False, backend="fused"):
    interaction = md.pair(soft, cutoff=1.5, backend=backend)
    dynamics = md.langevin(interaction, n=PARTICLES, box=(4.0, 4.0), kT=0.5, dt=0.02)
    chosen, optimizer = simulation(estimator, dynamics), RULES[rule]()
    return bf.Experiment(
        bf.fit_bptt(chosen, optimizer.update, lower_bounds=0.1, upper_bounds=5.0),
        {"push": np.array([[2.0, 1.0], [0.5, 1.5]])},
        optimizer.init,
        chosen.dynamics.init,
        replicas=REPLICAS,
        persistent=persistent,
        warm_up=4 * persistent,
    )


def assert_alike(run, expected):
    """Every array of two float64 runs agrees to rounding."""
    assert list(run) == list(expected)
    for path in run:
        if expected[path].dtype.kind != "f":
            np.testing.assert_array_equal(run[path], expected[path], path)
        elif not path.startswith("uncertainty"):  # a regression on a few points is ill-posed
            np.testing.assert_allclose(run[path], expected[path], 1e-9, 1e-12, err_msg=path)
