import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bptt_fit
from bptt_fit import md


@pytest.fixture
def derivatives():
    """For an oriented pair function: the energy's gradient, then a step's, by kernel and by JAX.

    The second passes through the force, so it is the kernel's adjoint.
    """

    def compare(fn, params, dtype):
        random = np.random.default_rng(0)
        n, box, dt = 7, (9.0, 9.0, 9.0), 1.0
        position = random.uniform(0, 1.5, (n, 3)).astype(dtype)
        direction = random.normal(size=(n, 3)).astype(dtype)
        params = jax.tree.map(lambda x: np.asarray(x, dtype), params)
        i, j = np.triu_indices(n, 1)

        # Even in dr, as a pair function must be.
        def of_pair(params, dr):
            return fn(params, dr * dr / 3 + 0.1)

        interaction = md.oriented_pair(
            lambda params, dr, *frames: of_pair(params, dr), cutoff=4.0, backend="fused"
        )
        dynamics = md.brownian(interaction, n=n, box=box, kT=0.0, dt=dt, positions=position)
        state = dynamics.init(jax.random.key(0), params)

        def fused_energy(params, x):
            return interaction.energy(params, x, state.orientation, box=box)

        def fused_step(params, x):
            return jnp.vdot(direction, dynamics.step(params, state.replace(position=x)).position)

        def plain_energy(params, x):
            return jax.vmap(of_pair, (None, 0))(params, x[j] - x[i]).sum()

        def plain_step(params, x):
            return jnp.vdot(direction, x - dt * jax.grad(plain_energy, 1)(params, x))

        def both(energy, step):
            first = jax.value_and_grad(energy, (0, 1))(params, position)
            return first, jax.grad(step, (0, 1))(params, position)

        run = jax.jit(both, static_argnums=(0, 1))
        return run(fused_energy, fused_step), run(plain_energy, plain_step)

    return compare


@pytest.fixture
def python():
    """Start a script in another process."""

    def start(script, **environment):
        root = str(Path(bptt_fit.__file__).parent.parent)
        return subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(script)],
            env={**os.environ, "PYTHONPATH": root, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start
