"""Fits on four devices of one process: `python -m ... FOLDER SCENE SETTINGS`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import optax
import pytest

import bptt_fit as bf
from bptt_fit.estimators import over_replicas, replicas
from tests.designing import toys
from tests.devices import fluid, hlo


def matches(folder, pooled=True, **settings):
    """Four devices give the fit of one, and each keeps to its own replicas."""
    if not pooled:  # as for a large network
        replicas._MOST_POOLED = 0
    train = lambda name, **options: bf.train(
        fluid.experiment, 3, folder / name, settings=settings, quiet=True, **options
    )
    with hlo.compiled_programs() as programs:
        run = train("four.h5", mesh=jax.make_mesh((2, 2), ("a", "b")))
    backend = settings.get("backend", "fused")
    assert (run.provenance[0]["backend"], run.provenance[0]["devices"]) == (backend, 4)
    assert not run["rejected"].any() and (run["params/push"][0] != run.params["push"]).any()
    fluid.assert_alike(run, train("one.h5"))

    assert ("devices = dense<4>" in "".join(programs)) == (backend == "fused")
    copies = 2 if settings.get("estimator") == "evolution" else 1
    batches = {shape[0] for text in programs for shape in hlo.kernel_shapes(text)}
    # Each device takes relative entropy's two reference frames, as many as its replicas.
    assert batches == ({copies * fluid.REPLICAS // 4} if backend == "fused" else set())
    sent = [shape for text in programs for call in hlo.collectives(text) for shape in call.shapes]
    assert sent and not any(fluid.PARTICLES in shape for shape in sent)


def resumes(folder):
    """From four devices to two, to one and back, with replicas and frames in the checkpoint."""
    options = {"settings": {"estimator": "reuse", "persistent": True}, "record": ["snapshots"]}
    train = lambda stop, name, mesh: bf.train(
        fluid.experiment, stop, folder / name, mesh=mesh, trajectory=4, **options
    )
    four = jax.make_mesh((4,), ("x",))
    with jax.set_mesh(four):
        train(1, "moved.h5", four)
    train(2, "moved.h5", jax.sharding.Mesh(jax.devices()[2:], "y"))
    train(3, "moved.h5", None)
    run = train(5, "moved.h5", four)
    assert [entry["devices"] for entry in run.provenance] == [4, 2, 1, 4]
    fluid.assert_alike(run, train(5, "one.h5", None))


def designs(folder):
    """Every method of a design, and its trials, go the same way as on one device."""
    built = lambda: toys.trapped(budget=16)
    four = bf.train(built, out=folder / "four.h5", mesh=jax.make_mesh((4,), ("x",)))
    one = bf.train(built, out=folder / "one.h5")
    assert all(count[-1] for count in four["metrics/iterations"].values())
    for name in one.params:
        assert four["params"][name] == pytest.approx(one["params"][name], rel=1e-4)


def by_hand(folder):
    """A hand-written simulation is right under either map, and is told if it is not split."""

    def experiment(split=True):
        base = fluid.experiment()
        step = base.step.simulation.dynamics.step
        loss = lambda params, state: fluid.loss(params, step(params, state))

        def simulation(params, md_state, aux):
            mapped = (over_replicas if split else jax.vmap)(jax.grad(loss), (None, 0))
            grad = jax.tree.map(lambda g: g[:, None], mapped(params, md_state))
            return SimpleNamespace(grad=grad), aux

        rule = optax.sgd(0.1)
        return replace(base, step=bf.fit_bptt(simulation, rule.update), opt_state=rule.init)

    mesh = jax.make_mesh((4,), ("x",))
    with hlo.compiled_programs() as programs:
        run = bf.train(experiment, 2, folder / "split.h5", mesh=mesh)
    assert {shape[0] for text in programs for shape in hlo.kernel_shapes(text)} == {2}
    with hlo.compiled_programs() as programs, pytest.warns(UserWarning, match="over_replicas"):
        whole = bf.train(experiment, 2, folder / "whole.h5", settings={"split": False}, mesh=mesh)
    assert fluid.REPLICAS in {shape[0] for text in programs for shape in hlo.kernel_shapes(text)}
    fluid.assert_alike(run, whole)


if __name__ == "__main__":
    folder, scene, settings = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    globals()[scene](Path(folder), **json.loads(settings))
