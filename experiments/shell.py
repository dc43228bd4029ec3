"""Design a patchy sphere, twelve of which close into an icosahedron.

It stops at 25 iterations. A closed shell is rigid, so the truncated gradient keeps a small bias on
the angle, and following that for long lowers the yield.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import md, plot
from bptt_fit.md import potentials

BOND = 1.35  # closer than this, in diameters, two particles are bonded
GOLDEN = (1 + 5**0.5) / 2
CORNERS = [np.roll((0, a, b * GOLDEN), k) / 2 for a in (1, -1) for b in (1, -1) for k in range(3)]
SHELLS = bf.goals.cluster(BOND, positions=CORNERS)


def energy(params: Any, dr: jax.Array, frame_i: jax.Array, frame_j: jax.Array) -> jax.Array:
    """The well is deepest where the cosine between the two axes is `tilt`."""
    twist = frame_i[2] @ frame_j[2] - params["tilt"]
    depth = 12 * jnp.exp(-params.get("sharpness", 4) * twist**2)
    r = jnp.linalg.norm(dr)
    return potentials.sticky_pattern(r, dr, frame_i, frame_j, params["pattern"], depth)


def gas(n: int, kT: Any = 1.0) -> bf.Dynamics:
    """`n` particles, at a density of twelve to a box of side 5."""
    pair, box = md.oriented_pair(energy, cutoff=2.0), (5 * (n / 12) ** (1 / 3),) * 3
    return md.langevin(pair, n=n, box=box, kT=kT, dt=0.01, rotational_gamma=3.0, inertia=0.25)


def shells(frames: dict[str, Any]) -> np.ndarray:
    """How many icosahedra each frame holds."""
    return np.rint(SHELLS.in_frames(frames) * np.shape(frames["position"])[1] / 12).astype(int)


def is_icosahedron(points: np.ndarray) -> bool:
    """Whether these points are one."""
    alone = {"position": [points], "box": np.ptp(points, axis=0) + 4 * BOND}
    return len(points) == 12 and bool(shells(alone)[0])


def loss(params: Any, state: md.Particles) -> jax.Array:
    """Zero at the icosahedron's curvature and number of bonds."""
    bend = md.curvature(state, BOND) * 0.97 - 1
    return bend**2 + (md.coordination(state, BOND) / 5 - 1) ** 2


def experiment(replicas: int = 8) -> bf.Experiment:
    """Learn the pattern of stickiness, and the angle at which two particles bind best."""
    dynamics = gas(12)

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        gases = md.sample(dynamics, params, key, replicas=64, steps=15_000)
        share = shells(gases).mean()
        return gases | {"yield": share, "passed": share >= 0.85}

    simulation = bf.truncated_bptt(dynamics, loss, burn_in=5000, windows=8)
    rule, unit_norm = bf.optim.auto(), partial(bf.normalize_param, param_name="pattern")
    upper = {"pattern": None, "tilt": 1.0}  # a cosine
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update, param_rescalings=[unit_norm], upper_bounds=upper),
        {"pattern": potentials.belt(), "tilt": 1.0},
        rule.init,
        dynamics.init,
        replicas=replicas,
        iterations=25,  # once shells close, what is left of the gradient is mostly its bias
        evaluate=evaluate,
        figure=lambda run: plot.panels(
            run, plot.loss, plot.pattern, partial(plot.cluster, cutoff=BOND)
        ),
    )
