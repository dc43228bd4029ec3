"""Learn how swimmers should steer by their neighbours, so that they gather.

A wide range of torques gathers them, and the truncated gradient need not find the best one. So the
check can pass though the audit does not call the fit converged.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import bptt_fit as bf
from bptt_fit import analysis, md, plot
from bptt_fit.md import potentials

SIGHT, TOUCH = 5.0, 1.5  # in diameters: how far a swimmer sees, and the gap within a cluster


def turning(params: Any, r: Any) -> jax.Array:
    """The rate of turning towards a neighbour that lies abeam, at the distance `r`."""
    return potentials.spline(r, params["turning"], 1, 1) * potentials.smooth_cutoff(r, 4, SIGHT)


def steering(params: Any, dr: jax.Array, frame_i: jax.Array, frame_j: jax.Array) -> Any:
    """No force, and a torque that the neighbour does not return. A swimmer heads along its x."""
    r = jnp.linalg.norm(dr)
    return 0.0, turning(params, r) * (frame_i[1] @ dr) / r


def experiment(n: int = 64, speed: float = 2.0, replicas: int = 16) -> bf.Experiment:
    """Learn the torque as a function of distance, for `n` discs that swim at `speed`."""
    if n < 24 or not 0 < speed <= 5:
        raise ValueError("n must be at least 24, and speed above 0 and at most 5.")
    crowd = (
        md.pair(lambda _, r: 50 * (1 - r) ** 2, cutoff=1.0, check_cutoff=False)
        + md.force(lambda _, x, frame: (speed * frame[0], 0.0), oriented=True)
        + md.pair_force(steering, cutoff=SIGHT, oriented=True)
    )
    dynamics = md.brownian(crowd, n=n, box=(2.5 * n**0.5,) * 2, kT=0.2, dt=0.004)
    # Six neighbours is the most that a disc can have.
    loss = lambda _, state: 1 - md.coordination(state, TOUCH, width=0.5) / 6

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        frames = md.sample(dynamics, params, key, replicas=32, steps=15_000)
        groups = [analysis.clusters(x, frames["box"], TOUCH) for x in frames["position"]]
        sizes = np.array([len(group.members) for frame in groups for group in frame])
        gathered = sizes[sizes >= 12].sum() / sizes.sum()
        return frames | {"gathered": gathered, "passed": gathered >= 0.9}

    def torque(run: bf.Run, ax: Axes) -> None:
        r = np.linspace(0.8, SIGHT, 100)
        ax.plot(r, turning(run.params, r))
        ax.set(xlabel="r", ylabel="turning towards a neighbour")

    simulation = bf.truncated_bptt(dynamics, loss, burn_in=1000, windows=4)
    rule = bf.optim.auto()
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update, lower_bounds=-3.0, upper_bounds=3.0),
        {"turning": jnp.zeros(4)},
        rule.init,
        dynamics.init,
        replicas=replicas,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, torque, plot.snapshot),
    )
