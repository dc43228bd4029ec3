"""The experiment that made format_1.h5, which every release must open, and go on with.

The file is never made again. It came from

    bptt-fit run format_1.py --record gradients --record snapshots --trajectory 20 --out format_1.h5
"""

import jax
import numpy as np
import optax

import bptt_fit as bf
from bptt_fit import md


def energy(params, r, a, b):
    return md.potentials.morse(r, params["depth"][a + b], params["r0"])


def experiment(neighbours=3.0, label="=$σ/'\"_"):
    pair = md.pair(energy, cutoff=2.5, per_particle=np.arange(12) % 2)
    dynamics = md.langevin(pair, n=12, box=(5.0, 5.0), kT=0.5, dt=0.005)
    loss = lambda params, state: (md.coordination(state, 1.4) - neighbours) ** 2
    simulation = bf.truncated_bptt(dynamics, loss, windows=2, steps_per_window=40)
    optimizer = optax.adam(0.02)
    step = bf.fit_bptt(simulation, optimizer.update, lower_bounds=0.9, upper_bounds=2.0)

    def evaluate(params, key):
        state = dynamics.advance(params, dynamics.init(key, params), 200)
        return {"position": state.position[None], "box": state.box, "loss": loss(params, state)}

    params = {"depth": jax.numpy.array([1.0, 1.5, 1.0]), "r0": 1.3}
    options = {"persistent": True, "warm_up": 100, "evaluate": evaluate, "iterations": 12}
    return bf.Experiment(step, params, optimizer.init, dynamics.init, replicas=4, **options)
