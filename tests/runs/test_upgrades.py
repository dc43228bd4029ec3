"""An unfinished run goes on under other wording, and from the layouts of earlier releases."""

import dataclasses

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit.store import tree
from tests.optim.problems import simulation_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def trap(sentence="It has run off."):
    def step(params, state):
        key, draw = jax.random.split(state["key"])
        return {"x": jax.random.normal(draw) / jnp.sqrt(params), "key": key}

    dynamics = bf.Dynamics(
        lambda key, params: {"x": jnp.zeros(()), "key": key},
        step,
        energy=lambda params, state: params * state["x"] ** 2 / 2,
        kT=1.0,
    )
    dynamics = dataclasses.replace(
        dynamics,
        faults=lambda params, state: {sentence: abs(state["x"]) > 100},
        cautions=lambda params: {f"Mind: {sentence}": params < 10},
    )
    loss = lambda params, state: (state["x"] ** 2 - 0.5) ** 2
    simulation = bf.reweighting(dynamics, loss, windows=8, steps_per_window=1, reuse=0.5)
    rule = optax.sgd(1e-3)
    step = bf.fit_bptt(simulation, rule.update)
    return lambda: bf.Experiment(step, 1.0, rule.init, dynamics.init, replicas=4)


def test_a_script_may_gain_a_setting_whose_default_changes_nothing(tmp_path):
    built = trap()()
    bf.train(lambda: built, 1, tmp_path / "a.h5")
    later = lambda method="as before": built
    with pytest.raises(ValueError, match="method is absent there"):
        bf.train(later, 1, tmp_path / "a.h5", settings={"method": "new"})
    assert bf.train(later, 1, tmp_path / "a.h5").settings == {}


def test_a_fault_and_a_caution_may_be_reworded(tmp_path):
    bf.train(trap(), 2, tmp_path / "a.h5")
    run = bf.train(trap("It is far away."), 4, tmp_path / "a.h5", allow_edits=True)
    assert run.cautions == ["Mind: It is far away."]
    assert list(run["metrics/sampled"]) == [True, False, False, False]
    np.testing.assert_array_equal(run["params"], bf.train(trap(), 4, tmp_path / "b.h5")["params"])


@pytest.mark.extended
@pytest.mark.parametrize("raised", [False, True])
def test_frames_that_were_stored_with_their_faults(tmp_path, raised):
    bf.train(trap(), 2, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        frames = file["checkpoint/aux/frames"]
        stored = tree.read(frames) | {"faults": {"Old words.": np.full((4, 8), raised)}}
        del file["checkpoint/aux/frames"]
        tree.write(file["checkpoint/aux"], "frames", stored)
    run = bf.train(trap(), 3, tmp_path / "a.h5")
    assert list(run["metrics/sampled"]) == [True, False, raised]


def test_kfac_from_before_its_step_control_and_its_dense_blocks(tmp_path):
    def experiment():
        rule, rows = bf.optim.kfac(update_every=5), jnp.eye(20).reshape(20, 4, 5)
        step = bf.fit_bptt(simulation_of(lambda x: jnp.sum((x - 1) ** 2) / 2, rows), rule.update)
        return bf.Experiment(step, jnp.zeros((4, 5)), rule.init, lambda *_: 0.0, replicas=1)

    bf.train(experiment, 1, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        stored = tree.read(file["checkpoint/opt_state"])
        stored["average"]["factors"] = stored["metric"]["roots"] = ((np.eye(4), np.eye(5)),)
        del stored["control"], file["checkpoint/opt_state"]
        tree.write(file["checkpoint"], "opt_state", stored)
    np.testing.assert_allclose(bf.train(experiment, 4, tmp_path / "a.h5").params, 1, atol=0.01)


def test_auto_from_before_it_had_an_acceleration(tmp_path):
    def experiment():
        rule = bf.optim.auto()
        step = bf.fit_bptt(simulation_of(lambda x: (x - 3) ** 2), rule.update)
        return bf.Experiment(step, 1.0, rule.init, lambda *_: 0.0, replicas=1)

    bf.train(experiment, 2, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        stored = tree.read(file["checkpoint/opt_state/travels"])
        del stored["acceleration"]
        del file["checkpoint/opt_state/travels"]
        tree.write(file["checkpoint/opt_state"], "travels", stored)
    assert bf.train(experiment, 30, tmp_path / "a.h5").params == pytest.approx(3, abs=0.01)
