"""`python -m benchmarks.water_target` simulates the default target of the water experiment anew."""

import jax
import numpy as np

from bptt_fit import analysis, md
from bptt_fit.experiments.water import KNOTS, SIMULATED, energy, liquid


def simulate():
    """The g(r) of a potential with water's features: a narrow well, a barrier and a second well."""
    bump = lambda centre, width: np.exp(-0.5 * ((KNOTS - centre) / width) ** 2)
    spline = -3.2 * bump(0.25, 0.024) + 0.7 * bump(0.33, 0.045) - 0.17 * bump(0.45, 0.04)
    params = {"spline": (spline + 0.12 * bump(0.56, 0.04)).astype(np.float32)}
    sizes = {"replicas": 16, "frames": 2048, "steps": 20, "burn_in": 2000}
    frames = md.sample(liquid(energy), params, jax.random.key(10**7), **sizes)
    r = np.arange(200, 771, 2) / 1e3
    g = analysis.radial_distribution(frames["position"], frames["box"], r, 0.001)
    header = "Simulated by benchmarks/water_target.py; no measurement.\nr (nm),g"
    np.savetxt(SIMULATED, np.c_[r, g], ("%.3f", "%.4f"), ",", header=header)


if __name__ == "__main__":
    simulate()
