"""Recover the diameter σ of a jax-md Lennard-Jones fluid from its pair distances."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit import md

# jax-md asks for float64 in its sums, and JAX warns of that in every float32 run.
warnings.filterwarnings("ignore", "Explicitly requested dtype.*float64", UserWarning)

PER_SIDE, SPACING = 6, 1.3
SIDE = PER_SIDE * SPACING


def experiment(
    sigma: float = 1.0, start: float = 0.8, kT: float = 1.0, lr: float = 0.02, iterations: int = 40
) -> bf.Experiment:
    """Simulate a two-dimensional fluid of diameter `sigma`, then fit it from `start`."""
    for name, value in {"sigma": sigma, "start": start, "kT": kT, "lr": lr}.items():
        if value <= 0:
            raise ValueError(f"{name} must be above zero; got {value}.")
    from jax_md import energy, simulate, smap, space  # seconds to import, so only when needed

    displacement, shift = space.periodic(SIDE)
    distance = space.metric(displacement)

    def make(params: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def pair(r: jax.Array) -> jax.Array:
            # jax-md also evaluates each particle against itself, where σ / 0 has a NaN gradient.
            return jnp.where(r > 0, energy.lennard_jones(jnp.where(r > 0, r, 1), **params), 0)

        energy_fn = smap.pair(energy.multiplicative_isotropic_cutoff(pair, 2.0, 2.5), distance)
        return simulate.nvt_langevin(energy_fn, shift, dt=5e-3, kT=kT, gamma=2.0)

    lattice = SPACING * np.indices((PER_SIDE, PER_SIDE)).reshape(2, -1).T
    dynamics = md.from_jax_md(make, lattice, box=SIDE)

    def neighbours(state: Any) -> jax.Array:
        """The mean number of others within each of several radii, smoothed."""
        i, j = np.triu_indices(len(lattice), 1)
        r = jax.vmap(distance)(state.position[i], state.position[j])
        radii = jnp.linspace(0.7, 1.2, 6)
        return 2 * jax.nn.sigmoid((radii[:, None] - r) / 0.05).sum(1) / len(lattice)

    @jax.jit
    def measure(params: Any, key: jax.Array) -> jax.Array:
        """The equilibrium average of `neighbours`."""

        def frame(state: Any, _: None) -> tuple[Any, jax.Array]:
            state = jax.lax.fori_loop(0, 50, lambda _, s: dynamics.step(params, s), state)
            return state, neighbours(state)

        return jax.lax.scan(frame, dynamics.init(key, params), length=200)[1][20:].mean(0)

    target = measure({"sigma": sigma}, jax.random.key(0))

    def loss(params: Any, state: Any) -> jax.Array:
        return jnp.sum((neighbours(state) - target) ** 2)

    def evaluate(params: Any, key: jax.Array) -> dict[str, jax.Array]:
        passed = jnp.abs(params["sigma"] / sigma - 1) <= 0.02
        return {"neighbours": measure(params, key), "target": target, "passed": passed}

    def summary(run: bf.Run) -> str:
        gap = np.abs(run["evaluation/neighbours"] - run["evaluation/target"]).max()
        return (
            f"sigma {float(run.params['sigma']):.3f}, against a true {sigma:g}; "
            f"on a fresh seed the neighbour counts are within {gap:.3f} of the target's"
        )

    params = {"sigma": float(start)}
    optimizer = optax.adam(optax.cosine_decay_schedule(lr, iterations, 0.05), b1=0.5)
    simulation = bf.truncated_bptt(dynamics, loss, windows=3, steps_per_window=30)
    step = bf.fit_bptt(simulation, optimizer.update, lower_bounds=0.5, upper_bounds=1.3)
    return bf.Experiment(
        step,
        params,
        optimizer.init(params),
        dynamics.init,
        replicas=4,
        iterations=iterations,
        persistent=True,
        warm_up=500,
        evaluate=evaluate,
        summary=summary,
    )
