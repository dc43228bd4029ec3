"""A whole fit, from a pair function to a stored run."""

import jax.numpy as jnp
import optax
import pytest

import bptt_fit as bf
from bptt_fit import md


@pytest.mark.slow
def test_a_hexatic_fit_lowers_its_loss(tmp_path):
    def morse(p, r):
        return p["depth"] * ((1 - jnp.exp(-5 * (r - p["r0"]))) ** 2 - 1)

    def experiment(lr=0.02, kT=0.1):
        interaction = md.pair(morse, cutoff=2.5)
        dynamics = md.langevin(interaction, n=256, box=(20.0, 20.0), kT=kT, dt=2e-3)
        loss = lambda params, state: (md.bond_order(state, 6) - 0.9) ** 2
        simulation = bf.truncated_bptt(dynamics, loss, windows=20, steps_per_window=100)
        params, optimizer = {"depth": 1.0, "r0": 1.2}, optax.adam(lr)
        step = bf.fit_bptt(simulation, optimizer.update, clipping=0.1, grad_time_weights="linear")
        return bf.Experiment(step, params, optimizer.init(params), dynamics.init, replicas=16)

    run = bf.train(experiment, 15, tmp_path / "run.h5", quiet=True)
    loss = run["loss"].mean((1, 2))
    assert loss[-3:].mean() < 0.7 * loss[:3].mean()
