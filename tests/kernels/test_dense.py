"""The accelerator's back end: its numbers, run on the CPU, and its code, compiled for an H100."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import md
from bptt_fit.kernels import backends, dense, operations
from bptt_fit.md import potentials
from tests.kernels import for_h100
from tests.md.term_cases import CASES


@contextmanager
def on_an_accelerator():
    def choose(backend, implementations, platform):
        assert implementations.dense is dense.RUN
        return backends.choose(backend, implementations, platform and "accelerator")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations, "choose", choose)
        yield


def tabled(backend):
    """Rigid bodies with their own masses, tables, exclusions, bonds and a schedule."""
    n, chain = 20, np.array([(k, k + 1) for k in range(0, 20, 2)])

    def well(p, r, a, b):
        return p["k"] * potentials.spline(r, p["splines"][a, b], 0.0, 0.15)

    def aligned(p, dr, frame_i, frame_j):
        return p["k"] * (frame_i[2] @ frame_j[2]) * (1 - dr @ dr / 2.25) ** 2

    interaction = (
        md.pair(well, cutoff=1.5, per_particle=np.arange(n) % 2, exclude=chain, backend=backend)
        + md.oriented_pair(aligned, cutoff=1.5)
        + md.bonds(lambda p, r: 0.1 * p["k"] * jnp.exp(-(r**2)), chain)
    )
    dynamics = md.langevin(
        interaction,
        n=n,
        box=[(3.4, 0, 0), (0.4, 3.4, 0), (0, 0, 3.4)],
        kT=lambda p, time: p["k"] / 2 + time,
        dt=0.02,
        positions=np.indices((3, 3, 3)).reshape(3, -1).T[:n] * 1.1,
        mass=np.linspace(1, 2, n),
        schedule=lambda p, time: {**p, "k": p["k"] * (1 + time)},
    )
    scales = jnp.array([[1.0, 2.0], [2.0, 0.5]])[..., None]
    return dynamics, {"k": 1.2, "splines": scales * jnp.linspace(1, 0, 10)}


def of_case(name):
    return lambda backend: (CASES[name].dynamics(32, backend), CASES[name].params)


def results(make, backend, every_step):
    dynamics, params = make(backend)
    run = dynamics.step.trajectory if every_step else dynamics.advance

    def loss(params, position, mass):
        end = run(params, state.replace(position=position, mass=mass), 5)
        moved = [end.position, end.orientation, end.momentum, end.angular_momentum]
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(moved))

    state = dynamics.init(jax.random.key(0), params)
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(params, state.position, state.mass)


@pytest.mark.parametrize(
    ("make", "every_step"),
    [
        pytest.param(of_case("flat swimmers"), False, id="forces"),
        pytest.param(tabled, False, id="tables", marks=pytest.mark.extended),
        pytest.param(of_case("swimmers"), True, id="every step", marks=pytest.mark.extended),
    ],
)
def test_it_agrees_with_plain_jax(x64, make, every_step):
    with on_an_accelerator():
        found = results(make, "auto", every_step)
    expected = results(make, "xla", every_step)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-8, atol=1e-10)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["curvature", "shape"])
def test_on_an_h100_a_step_takes_few_launches_and_is_exact_and_repeatable(name):
    if not (plugin := os.environ.get("BPTT_FIT_TEST_CUDA_PLUGIN")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("see .ci/run for the CUDA plugin")
    environment = {
        "PYTHONPATH": os.pathsep.join([plugin, str(Path(md.__file__).parents[2])]),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "False",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={plugin}/nvidia/cu13",
    }
    command = [sys.executable, for_h100.__file__, name]
    found = json.loads(subprocess.check_output(command, env=os.environ | environment))
    steps = [loop for loop in found["loops"] if loop["turns"] == for_h100.STEPS + 1]
    forward, reverse = sorted(steps, key=lambda loop: loop["reverse"])
    assert not (forward["nested"] or reverse["nested"] or forward["reverse"])
    assert forward["launches"] <= 6 and reverse["launches"] <= 12
    assert found["products"] and not found["rounded_products"]
    assert not found["unordered_scatters"]
    # XLA's last resort for a scatter is a loop over its indices.
    assert max(loop["turns"] or 0 for loop in found["loops"]) == for_h100.STEPS + 1
