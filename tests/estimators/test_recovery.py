"""A known Lennard-Jones fluid is recovered from its g(r) and its pressure."""

import jax
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit import md
from tests.systems import replicas

KT, R = 1.5, np.linspace(0.9, 2.0, 23)
TRUE = {"epsilon": 1.0, "sigma": 1.0}
FLUID = md.pair(
    lambda params, r: md.potentials.lennard_jones(r, **params), cutoff=2.4, check_cutoff=False
)
DYNAMICS = md.langevin(FLUID, n=64, box=(5.0, 5.0, 5.0), kT=KT, dt=0.005, gamma=2.0)


def observe(params, state):
    return md.radial_distribution(state, R, 0.05), md.pressure(FLUID, params, state, KT)


@pytest.fixture(scope="module")
def target():
    def replica(state):
        def frame(state, _):
            return DYNAMICS.advance(TRUE, state, 40), observe(TRUE, state)

        return jax.lax.scan(frame, DYNAMICS.advance(TRUE, state, 2000), length=500)[1]

    seen = jax.jit(jax.vmap(replica))(replicas(DYNAMICS, TRUE, 32, seed=99))
    return jax.tree.map(lambda x: x.mean((0, 1)), seen)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (bf.truncated_bptt, {"steps_per_window": "auto", "windows": 16}),
        (bf.reweighting, {"steps_per_window": 30, "windows": 64, "burn_in": 200}),
    ],
)
def test_epsilon_and_sigma_come_back_within_2_percent(tmp_path, target, estimator, options, seed):
    misfit = lambda params, mean: ((mean[0] - target[0]) ** 2).sum() + (mean[1] - target[1]) ** 2

    def experiment():
        simulation = estimator(DYNAMICS, bf.ensemble_loss(observe, misfit), **options)
        rates = {"epsilon": 0.04, "sigma": 0.005}
        decay = optax.cosine_decay_schedule(1.0, 100, alpha=0.02)
        optimizer = optax.partition(
            {k: optax.adam(lambda t, r=r: r * decay(t), 0.7, 0.9) for k, r in rates.items()},
            {k: k for k in rates},
        )
        step, start = bf.fit_bptt(simulation, optimizer.update), {"epsilon": 0.7, "sigma": 0.93}
        return bf.Experiment(
            step, start, optimizer.init, DYNAMICS.init, replicas=8, persistent=True, warm_up=1000
        )

    run = bf.train(experiment, 100, tmp_path / "fluid.h5", seed=seed, quiet=True)
    assert run.params == pytest.approx(TRUE, rel=0.02)
    assert "converged" in run["verdict"] and run["uncertainty/epsilon"] < 0.02
