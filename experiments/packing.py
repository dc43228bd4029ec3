"""Learn the diameters of jammed discs, so that their packing has a chosen Poisson's ratio.

A low ratio is hard to reach, since the discs rearrange on the way.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection

import bptt_fit as bf
from bptt_fit import md, plot

LARGEST, AREA_SHARE = 1.4, 0.92


def hertz(params: Any, r: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    overlap = 1 - 2 * r / (params["diameter"][i] + params["diameter"][j])
    return jnp.maximum(overlap, 1e-12) ** 2.5  # at zero, its third derivative is infinite


def experiment(ratio: float = 0.6, n: int = 64, packing: int = 0) -> bf.Experiment:
    """`ratio` is how much the discs contract along y as they are stretched along x.

    `packing` chooses the arrangement that the discs relax from. Most start between 0.5 and 1.3.
    """
    if not (-1 < ratio < 1 and n >= 16):
        raise ValueError("ratio must be between -1 and 1, and n at least 16.")
    jax.config.update("jax_enable_x64", True)  # for the check's small strains
    random, start = np.random.default_rng(packing), {"diameter": np.linspace(0.8, 1.2, n)}
    box = np.full(2, np.sqrt(np.pi / 4 * np.sum(start["diameter"] ** 2) / AREA_SHARE))
    discs = md.pair(hertz, cutoff=LARGEST, per_particle=np.arange(n))
    relaxed = lambda params, position, box=box: md.minimize(discs, params, position, box=box)
    jammed = relaxed(start, random.uniform(0, box, (n, 2)))

    def poisson(params: Any, state: md.Particles) -> jax.Array:
        c = md.elastic_constants(discs, params, state)
        return c[1, 0] / c[1, 1]

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        """Stretch along x, and find the strain along y that brings its stress back."""
        rest = relaxed(params, jammed.position).position

        def stress(*strain: float) -> float:
            state = relaxed(params, rest * (1 + np.array(strain)), box * (1 + np.array(strain)))
            return float(md.stress(discs, params, state, kT=0.0)[1, 1])

        pulled, both = stress(1e-5, 0), stress(1e-5, 1e-5)
        found = (pulled - stress(0, 0)) / (both - pulled)
        return {
            "position": rest[None] % box,
            "box": box,
            "ratio": found,
            "passed": abs(found - ratio) < 0.02,
        }

    def picture(run: bf.Run, ax: Axes) -> None:
        size, place = run.params["diameter"], run["evaluation/position"][0]
        where = {"units": "xy", "offsets": place, "offset_transform": ax.transData}
        drawn = EllipseCollection(size, size, 0, cmap="coolwarm", edgecolors="0.2", **where)
        drawn.set_array(change := size - start["diameter"])
        drawn.set_clim(-abs(change).max(), abs(change).max())
        ax.figure.colorbar(ax.add_collection(drawn), label="change in diameter")
        ax.set(xlim=(0, box[0]), ylim=(0, box[1]), aspect="equal")

    quench = bf.Dynamics(
        lambda key, params: jammed, lambda params, state: relaxed(params, state.position)
    )
    rule = bf.optim.kfac()
    simulation = bf.full_bptt(quench, bf.match(ratio=(poisson, ratio, 0.01)), steps=1)
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update, lower_bounds=0.6, upper_bounds=LARGEST),
        start,
        rule.init,
        quench.init,
        replicas=1,
        iterations=40,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, picture),
    )
