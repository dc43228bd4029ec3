"""Design a patchy sphere whose gas assembles into a sheet of a chosen radius.

The problem is that of Gnidovec and Čopar (arXiv 2502.15668); the model is our own.
"""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import analysis, md, plot
from bptt_fit.md import potentials

BOND = 1.35  # closer than this, in diameters, two particles are bonded


def energy(params: Any, dr: jax.Array, frame_i: jax.Array, frame_j: jax.Array) -> jax.Array:
    """The well is deepest between particles that lie side by side."""
    depth = 12 * jnp.exp(frame_i[2] @ frame_j[2] - 1)
    r = jnp.linalg.norm(dr)
    return potentials.sticky_pattern(r, dr, frame_i, frame_j, params["pattern"], depth)


def gaps(params: Any) -> jax.Array:
    """Zero if the equator is sticky all round. A gas that binds nowhere gives no other gradient."""
    angle = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    equator = np.stack([np.cos(angle), np.sin(angle), 0 * angle], 1)
    grip = potentials.harmonic_pattern(equator, params["pattern"])
    return jnp.mean(jnp.maximum(1 - grip / 0.39, 0))


def experiment(
    radius: float = 3.0,
    n: int = 24,
    start: Literal["belt", "random"] = "belt",
    gamma: float = 1.0,
    replicas: int = 8,
    steps_per_window: int | Literal["auto"] = "auto",
) -> bf.Experiment:
    """Learn a pattern of stickiness such that `n` spheres form a cap of `radius` diameters.

    The pattern starts as a flat sheet's belt, or at random. `gamma` is the friction. Each iteration
    assembles `replicas` fresh gases, and differentiates through windows of `steps_per_window`.
    """
    if radius < 1 or n < 12:
        raise ValueError("radius must be at least 1 particle diameter, and n at least 12.")
    dynamics = md.langevin(
        md.oriented_pair(energy, cutoff=2.0),
        n=n,
        box=(8 * (n / 24) ** (1 / 3),) * 3,
        kT=1.0,
        dt=0.01,
        gamma=gamma,
        rotational_gamma=3 * gamma,
        inertia=0.25,
    )

    def loss(params: Any, state: md.Particles) -> jax.Array:
        bend = md.curvature(state, BOND) * radius - 1
        bonds = md.coordination(state, BOND) / 4.5 - 1
        return bend**2 + 0.1 * bonds**2 + (3 * gaps(params) if start == "random" else 0)

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        steps = round(15_000 * max(gamma, 1))  # diffusion slows with friction
        gases = md.sample(dynamics, params, key, replicas=max(16, 1536 // n), steps=steps)
        sheets = [analysis.clusters(gas, gases["box"], BOND)[0] for gas in gases["position"]]
        radii = np.array([analysis.fit_sphere(sheet.position)[1] for sheet in sheets])
        sizes = np.array([len(sheet.members) for sheet in sheets])
        reached, joined = np.median(radii), np.mean(sizes >= min(20, 5 * n / 6))
        passed = abs(reached / radius - 1) <= 0.12 and joined >= 0.75
        results = {"median_radius": reached, "share_joined": joined, "passed": passed}
        return gases | {"radius": radii, "cluster_size": sizes} | results

    def typical(run: bf.Run, ax: Any) -> None:
        radii = run["evaluation/radius"]
        plot.cluster(
            run, ax, cutoff=BOND, frame=radii.argsort()[len(radii) // 2], source="evaluation"
        )

    unit_norm = partial(bf.normalize_param, param_name="pattern")
    drawn = lambda key: unit_norm({"pattern": jax.random.normal(key, (16,))})
    # The gas assembles undifferentiated; the gradient says how to bend what has formed.
    simulation = bf.truncated_bptt(
        dynamics, loss, burn_in=10_000, windows=8, steps_per_window=steps_per_window
    )
    rule = bf.optim.auto()
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update, param_rescalings=[unit_norm]),
        drawn if start == "random" else {"pattern": potentials.belt()},
        rule.init,
        dynamics.init,
        replicas=replicas,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, plot.pattern, typical),
    )
