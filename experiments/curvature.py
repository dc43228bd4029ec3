"""Design a patchy sphere whose gas assembles into a sheet of a chosen radius."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.experiments import _sheet_check
from bptt_fit.md import potentials
from bptt_fit.types import Params

BOND = 1.35  # closer than this, in diameters, two particles are bonded
FLAT = np.array([2, 0, 0, 0, 0, 0, -(5**0.5), *[0] * 9]) / 3  # a sticky belt round the equator


def stickiness(params: Params, direction: jax.Array) -> jax.Array:
    """From 0 to 1, in a direction of the particle's own frame."""
    return jax.nn.sigmoid(14.2 * potentials.harmonic_pattern(direction, params["pattern"]) - 4.8)


def energy(params: Params, dr: jax.Array, frame_i: jax.Array, frame_j: jax.Array) -> jax.Array:
    """A soft core, and a well that needs both particles to be sticky there and side by side."""
    r = jnp.linalg.norm(dr)
    bond = dr / r
    well = potentials.morse(jnp.maximum(r, 1), 12, alpha=4) * potentials.smooth_cutoff(r, 1.5, 2)
    sticky = stickiness(params, frame_i @ bond) * stickiness(params, -(frame_j @ bond))
    return 300 * jnp.maximum(1 - r, 0) ** 2 + well * sticky * jnp.exp(frame_i[2] @ frame_j[2] - 1)


def experiment(
    radius: float = 3.0,
    lr: float = 0.04,
    replicas: int = 8,
    steps_per_window: int | Literal["auto"] = "auto",
    gamma: float = 1.0,
) -> bf.Experiment:
    """Learn a pattern of stickiness such that 24 spheres form a cap of `radius` diameters.

    `lr` is the starting learning rate and `gamma` the friction. Each iteration assembles `replicas`
    fresh gases, and differentiates through windows of `steps_per_window` steps.
    """
    if radius < 1:
        raise ValueError(f"radius must be at least 1 particle diameter; got {radius}.")
    if lr <= 0:
        raise ValueError(f"lr must be above zero; got {lr}.")
    dynamics = md.langevin(
        md.oriented_pair(energy, cutoff=2.0),
        n=24,
        box=(8.0, 8.0, 8.0),
        kT=1.0,
        dt=0.01,
        gamma=gamma,
        rotational_gamma=3 * gamma,
        inertia=0.25,
    )

    def loss(params: Params, state: md.Particles) -> jax.Array:
        bend = md.curvature(state, BOND) * radius - 1
        bonds = md.coordination(state, BOND) / 4.5 - 1
        return bend**2 + 0.1 * bonds**2

    # The gas assembles undifferentiated; the gradient says how to bend what has formed.
    simulation = bf.truncated_bptt(
        dynamics, loss, burn_in=10_000, windows=8, steps_per_window=steps_per_window
    )
    iterations = 30
    rate = optax.cosine_decay_schedule(lr, iterations, alpha=0.05)
    optimizer = optax.chain(optax.ema(0.8), optax.sgd(rate))
    unit_norm = lambda params: bf.normalize_param(params, "pattern")
    step = bf.fit_bptt(simulation, optimizer.update, clipping=1.0, param_rescalings=[unit_norm])
    return bf.Experiment(
        step,
        {"pattern": jnp.asarray(FLAT)},
        optimizer.init,
        dynamics.init,
        replicas=replicas,
        iterations=iterations,
        evaluate=lambda params, key: _sheet_check.assemble(dynamics, params, key),
        summary=_sheet_check.summary,
        figure=lambda run: _sheet_check.figure(run, stickiness),
    )
