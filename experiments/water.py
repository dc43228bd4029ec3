"""Fit a pair potential for one bead a molecule to water's g(r). Units: nm, ps and kJ/mol."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import bptt_fit as bf
from bptt_fit import analysis, md, plot

SIMULATED = Path(__file__).with_name("water_target.csv")
N, SIDE, CUTOFF, KT = 128, 1.5656, 0.76, 2.4623  # 997.87 g/l at 296.15 K
R, WIDTH = np.linspace(0.24, 0.74, 51), 0.005  # where g is fitted, and a Gaussian that smooths it
KNOTS = np.linspace(0.22, 0.73, 35)


def energy(params: Any, r: jax.Array) -> jax.Array:
    """A fixed core, and a cubic spline in units of kT."""
    spline = md.potentials.spline(r, params["spline"], KNOTS[0], KNOTS[1] - KNOTS[0])
    return (0.3165 / r) ** 12 + KT * spline


def liquid(energy: Any) -> bf.Dynamics:
    """The molecules, under a pair `energy`."""
    pair = md.pair(energy, cutoff=CUTOFF, check_cutoff=False)
    return md.langevin(pair, n=N, box=(SIDE,) * 3, kT=KT, dt=0.008, gamma=2.0, mass=18.015)


def smoothed(path: str | Path) -> np.ndarray:
    """A file's g at `R`, through the same Gaussian as the simulation's."""
    r, g = bf.read_curve(path)
    if r[-1] < R[-1] or not 0.2 < r[g.argmax()] < 0.4 or g[r <= max(r[0], 0.2)].max() > 0.5:
        raise ValueError(
            f"{path} runs from r = {r[0]:g} to {r[-1]:g}, and peaks at {r[g.argmax()]:g}. The "
            "target must rise from 0 to a peak near 0.28 nm, and reach 0.74 nm. Give r in nm."
        )
    offsets = np.linspace(-5, 5, 101)
    weights = np.exp(-0.5 * offsets**2)
    return np.asarray(np.interp(R[:, None] + WIDTH * offsets, r, g) @ weights / weights.sum())


def experiment(target: str | None = None, replicas: int = 8) -> bf.Experiment:
    """Fit the oxygen-oxygen g(r) in the file `target`, whose columns are r in nm, and g.

    The default is the g(r) of a simulated liquid with water's features.
    """
    wanted = smoothed(SIMULATED if target is None else target)
    dynamics = liquid(energy)
    loss = bf.ensemble_loss(
        lambda params, state: md.radial_distribution(state, R, WIDTH),
        lambda params, g: jnp.mean((g - wanted) ** 2),
    )

    def evaluate(params: Any, key: jax.Array) -> dict[str, Any]:
        frames = md.sample(dynamics, params, key, replicas=8, frames=256, steps=20, burn_in=1000)
        g = analysis.radial_distribution(frames["position"], frames["box"], R, WIDTH)
        rms, worst = np.sqrt(np.mean((g - wanted) ** 2)), np.abs(g - wanted).max()
        results = {"rms": rms, "worst": worst, "passed": rms <= 0.007 and worst <= 0.025}
        return frames | {"g": g, "target_r": R, "target_g": wanted} | results

    def structure(run: bf.Run, ax: Axes) -> None:
        ax.plot(R, run["evaluation/g"], label="fitted")
        ax.plot(R, wanted, "k--", linewidth=1, label="target")
        ax.set(xlabel="r, nm", ylabel="g(r), smoothed")
        ax.legend()

    simulation = bf.reweighting(dynamics, loss, windows=32, steps_per_window=20, burn_in=60)
    rule = bf.optim.kfac()
    return bf.Experiment(
        bf.fit_bptt(simulation, rule.update),
        {"spline": jnp.zeros(len(KNOTS))},
        rule.init,
        dynamics.init,
        replicas=replicas,
        iterations=40,  # the gradient is noise after 15, and the rest average that out
        persistent=True,
        warm_up=1000,
        evaluate=evaluate,
        figure=lambda run: plot.panels(run, plot.loss, plot.potential, structure),
    )
