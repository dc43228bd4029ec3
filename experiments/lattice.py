"""Design an isotropic potential under which a fluid in 2D freezes into an open lattice.

Each iteration freezes fresh fluids, since a crystal that is kept hides a potential from which none
would nucleate. The wells keep deepening slowly, so the fit has a fixed length.
"""

from types import SimpleNamespace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import bptt_fit as bf
from bptt_fit import md, plot
from bptt_fit.md import potentials

HEIGHT = 3**0.5
LATTICES: dict[str, Any] = {
    # the cell's sides; its sites; cells in the box; bonds of a site; the potential's cutoff
    "square": ((1, 1), [(0, 0)], (12, 12), 4, 2.6),
    "honeycomb": (
        (3, HEIGHT),
        [(0, 0), (1, 0), (1.5, HEIGHT / 2), (2.5, HEIGHT / 2)],
        (5, 8),
        3,
        3,
    ),
}


def energy(params: Any, r: jax.Array) -> jax.Array:
    """A fixed core, and a cubic spline with a knot every 0.1."""
    return potentials.wca(r, sigma=0.7) + potentials.spline(r, params["spline"], 0.5, 0.1)


def on_lattice(position: np.ndarray, box: np.ndarray, bonds: int) -> np.ndarray:
    """For each particle, whether it has the surroundings of the lattice with so many `bonds`."""
    goal = bf.goals.crystal({3: "honeycomb", 4: "square", 6: "hexagonal"}[bonds], 1.2)
    frame = SimpleNamespace(position=position, box=box)
    return np.asarray(goal.structures(None, frame)["structure"] >= 0)


def experiment(
    lattice: Literal["square", "honeycomb"] = "square", replicas: int = 4
) -> bf.Experiment:
    """Minimise the relative entropy from a jittered `lattice` to fluids that have just frozen."""
    cell, basis, counts, _, cutoff = LATTICES[lattice]
    sites = ((np.indices(counts).T * cell).reshape(-1, 1, 2) + basis).reshape(-1, 2)
    box, pair = np.multiply(cell, counts), md.pair(energy, cutoff=cutoff)

    def fluid(kT: Any) -> bf.Dynamics:
        return md.langevin(pair, n=len(sites), box=tuple(box), kT=kT, dt=0.005)

    def cooling(steps: int) -> bf.Dynamics:
        return fluid(lambda params, time: jnp.maximum(3 - 2 * time / (0.005 * steps), 1))

    quench: Any = cooling(8000)

    def frozen(key: jax.Array, params: Any) -> md.Particles:
        """Each replica starts from a fluid: a crystal that is kept would hide a barrier."""
        return quench.advance(params, quench.init(key, params), 8000)

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        frames = md.sample(cooling(80_000), params, key, replicas=16, steps=88_000)
        share = bf.goals.crystal(lattice, 1.2).in_frames(frames).mean()
        return frames | {"share": share, "passed": share >= 0.85}

    target = sites + np.random.default_rng(0).normal(0, 0.055, (64, *sites.shape))
    loss = bf.relative_entropy(target)
    simulation = bf.reweighting(fluid(1.0), loss, windows=25, steps_per_window=40)
    rule = bf.optim.auto()
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update),
        {"spline": jnp.zeros(round(10 * cutoff) - 6)},
        rule.init,
        frozen,
        replicas=replicas,
        iterations=80,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.parameters, plot.potential, plot.snapshot),
    )
