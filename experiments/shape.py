"""Design an ellipsoid, shape and pattern together, for a sheet's radius and its bond length."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit import analysis, md, plot
from bptt_fit.md import potentials

BOND = 1.35  # of the bond length: closer than this, two particles are bonded
LONGEST = 1.8  # the largest square of a diameter


def energy(params: Any, dr: jax.Array, frame_i: jax.Array, frame_j: jax.Array) -> jax.Array:
    """That of `curvature`, with the distance in units of the one at which the bodies touch."""
    bodies = (frame.T * params["eigvals"] / 4 @ frame for frame in (frame_i, frame_j))
    r = jnp.sqrt(md.ellipsoid_contact(dr, *bodies))
    depth = 12 * jnp.exp(frame_i[2] @ frame_j[2] - 1)
    return potentials.sticky_pattern(r, dr, frame_i, frame_j, params["pattern"], depth)


def experiment(
    radius: float = 3.0, bond: float = 1.2, spheres: bool = False, replicas: int = 8
) -> bf.Experiment:
    """Learn both, at a fixed volume, such that 24 bodies form a cap with bonds of length `bond`.

    With `spheres` the shape is frozen, which shows what the pattern can do alone.
    """
    if radius < 1 or not 0.6 <= bond <= 1.35:
        raise ValueError("radius must be at least 1, and bond between 0.6 and 1.35.")
    pair = md.oriented_pair(energy, cutoff=2 * LONGEST**0.5)
    dynamics = md.langevin(
        pair, n=24, box=(8.0,) * 3, kT=1.0, dt=0.01, rotational_gamma=3.0, inertia=0.25
    )

    def loss(params: Any, state: md.Particles) -> jax.Array:
        bend = md.curvature(state, BOND * bond) * radius - 1
        return bend**2 + 10 * (md.bond_length(state, BOND * bond) / bond - 1) ** 2

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        gases = md.sample(dynamics, params, key, replicas=32, steps=15_000)
        frames = [(gas, gases["box"], BOND * bond) for gas in gases["position"]]
        sheets = [analysis.clusters(*frame)[0].position for frame in frames]
        reached = np.median([analysis.fit_sphere(sheet)[1] for sheet in sheets])
        vectors = np.concatenate([analysis.bonds(*frame).vector for frame in frames])
        length = np.linalg.norm(vectors, axis=1).mean()
        passed = abs(reached / radius - 1) <= 0.12 and abs(length / bond - 1) <= 0.03
        return gases | {"median_radius": reached, "bond_length": length, "passed": passed}

    params = {"pattern": potentials.belt(), "eigvals": jnp.ones(3)}
    lower, upper = bf.bounds_params(params, pattern=None, eigvals=(0.3, LONGEST))
    hooks: list[Any] = [partial(bf.normalize_param, param_name="pattern"), md.canonicalize_eigvals]
    simulation = bf.truncated_bptt(dynamics, loss, burn_in=6000, windows=8)
    reshape = optax.set_to_zero() if spheres else bf.optim.auto()
    rule = bf.optim.route({"eigvals": reshape}, default=bf.optim.auto())
    sheet = partial(plot.cluster, cutoff=BOND * bond)
    step = bf.fit_bptt(
        simulation, rule.update, param_rescalings=hooks, lower_bounds=lower, upper_bounds=upper
    )
    return bf.Experiment(
        step,
        params,
        rule.init,
        dynamics.init,
        replicas=replicas,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, plot.pattern, sheet),
    )
