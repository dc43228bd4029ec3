"""Anneal the particle of `shell`, so that it closes into icosahedra with 48 to a box.

Its yield leaves out a shell that touches another, by which four perfect shells placed at random
score only 69%. So the check also gives the share that has `closed`. It is the gallery's slowest.
"""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import md, plot
from bptt_fit.experiments.shell import BOND, CORNERS, gas, shells

N = 48
PATTERN = np.zeros(16, np.float32)
PATTERN[[0, 2, 6, 12]] = 0.64, -0.38, -0.41, 0.53  # where `shell` ends, with a tilt of 0.37
START = {"pattern": PATTERN, "tilt": 0.37, "sharpness": 4.0, "kT": np.ones(2)}

# A particle's neighbours in its shell lie below its equator. Those of a shell that touches do not.
SHELLS = bf.goals.cluster((BOND, lambda _, dr, own, other: own[2] @ dr < 0), positions=CORNERS)


def closed(state: md.Particles) -> jax.Array:
    """The share of particles in finished shells, with part credit for nearly finished ones."""
    dr = state.position - state.position[:, None]
    near = jnp.linalg.norm(dr - state.box * jnp.round(dr / state.box), axis=-1) < BOND
    joined = near * 1.0
    for _ in range(4):  # follows paths of up to 16 bonds
        joined = jnp.minimum(joined @ joined, 1)
    size, bonds = joined.sum(1), joined @ (near.sum(1) - 1) / 2
    return jnp.mean((size <= 12) * jnp.minimum(bonds / 30, 1) ** 6)


def annealed(steps: int) -> bf.Dynamics:
    """A gas that is kept warm for most of `steps` steps, and then brought back to kT = 1."""
    times = 0.01 * steps * np.array([0, 0.9, 0.97])
    return gas(N, lambda params, time: jnp.interp(time, times, jnp.append(params["kT"], 1)))


def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
    """The share of the possible shells that form and touch no other, the longer they are given."""
    yields = {}
    for index, steps in enumerate((15_000, 50_000, 100_000)):
        own = jax.random.fold_in(key, index)
        gases = md.sample(annealed(steps), params, own, replicas=64, steps=steps)
        yields[f"yield_in_{steps}"] = share = shells(gases).mean() / (N // 12)
    return gases | yields | {"closed": SHELLS.in_frames(gases).mean(), "passed": share >= 0.6}


def designed() -> bf.Experiment:
    """Learn the pattern too, from the count of shells in runs of 100,000 steps."""
    reach = 0.15 * (PATTERN != 0)  # so that the pattern keeps its axis
    ranges = {"tilt": (0.2, 0.55), "sharpness": (2, 16), "kT": (0.8, 1.8)}
    return bf.design(
        annealed(100_000),
        SHELLS,
        START,
        steps=100_000,
        bounds=ranges | {"pattern": (PATTERN - reach, PATTERN + reach)},
        param_rescalings=[partial(bf.normalize_param, param_name="pattern")],
        iterations=80,
    )


def experiment(
    replicas: int = 32, method: Literal["evolution", "design"] = "evolution"
) -> bf.Experiment:
    """Learn the temperatures, and how fussy a bond is about its angle, on runs of 30,000 steps.

    Half shells that fuse must come apart again. No derivative sees that, so this uses `evolution`.
    With `method="design"` it states the goal alone, and `replicas` has no effect.
    """
    if method == "design":
        return designed()
    dynamics, loss = annealed(30_000), lambda params, state: 1 - closed(state)
    sigma = {"pattern": 0.0, "tilt": 0.02, "sharpness": 1.5, "kT": 0.06}
    simulation = bf.evolution(dynamics, loss, burn_in=27_000, steps=3000, windows=10, sigma=sigma)
    rule = bf.optim.route({"sharpness": bf.optim.auto(0.5)}, default=bf.optim.auto())
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update),
        START,
        rule.init,
        dynamics.init,
        replicas=replicas,
        iterations=20,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, plot.parameters, plot.snapshot),
    )
