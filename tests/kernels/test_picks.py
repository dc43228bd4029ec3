"""Rows of a table that depend on the species."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import md
from bptt_fit.kernels import emit
from bptt_fit.md.potentials import spline

N, BOX, KNOTS = 12, (5.0, 5.0), 12
RANDOM = np.random.default_rng(0)
POSITION, SPECIES = RANDOM.uniform(0, 2, (N, 2)), np.arange(N) % 3
curve = lambda r, coefficients: spline(r, coefficients, 0.0, 0.2)

FUNCTIONS = {
    "a pair's row": lambda p, r, a, b: r**-0.5 + curve(r, p[a, b]),
    "one index after the other": lambda p, r, a, b: jnp.where(r < 1, curve(r, p[a][b]), 0),
    "rows mixed": lambda p, r, a, b: curve(r, jax.nn.softplus(p[a, 0] * p[b, 0]) - p[a, b][-1]),
    "a row that meets r": lambda p, r, a, b: jnp.sum(
        jnp.cumsum(p[a, b]) * jnp.cos(r * np.arange(KNOTS))
    ),
    "computed indices": lambda p, r, a, b: curve(r, p[(a + b) // 2, -1 - a * b % 3]),
}


def gradients(fn, table):
    """Of the energy and of a projected force, by the kernel and by brute force."""
    interaction = md.pair(fn, cutoff=2.4, per_particle=SPECIES, backend="fused")
    i, j = np.nonzero(~np.eye(N, dtype=bool))

    def plain(p, x):
        r = jnp.linalg.norm(x[j] - x[i], axis=1)
        each = jax.vmap(fn, (None, 0, 0, 0))(p, r, SPECIES[i], SPECIES[j])
        return jnp.where(r < 2.4, each, 0).sum() / 2

    fused = lambda p, x: (
        interaction.energy(p, x, box=BOX) + jnp.vdot(POSITION, interaction.forces(p, x, box=BOX))
    )
    expected = lambda p, x: plain(p, x) - jnp.vdot(POSITION, jax.grad(plain, 1)(p, x))
    return [jax.jit(jax.value_and_grad(f, (0, 1)))(table, POSITION) for f in (fused, expected)]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.extended] * (k > 0))
        for k, name in enumerate(FUNCTIONS)
    ],
)
def test_values_and_derivatives_are_those_of_plain_jax(x64, name):
    table = RANDOM.normal(size=(3, 3, KNOTS))  # not symmetric, so that both orders count
    found, expected = gradients(FUNCTIONS[name], table)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


@pytest.mark.extended
def test_a_row_that_no_pair_picks_gives_no_nan(x64):
    table = np.ones((4, 4, KNOTS))
    table[3], table[:, 3] = 0, 0  # of a species that is absent
    found, expected = gradients(lambda p, r, a, b: curve(r, jnp.sqrt(p[a, b])), table)
    np.testing.assert_allclose(found[1][0], expected[1][0], rtol=1e-9, equal_nan=False)


def test_a_spline_for_each_pair_of_species_loads_one_row_a_pair(monkeypatch):
    routines, code = [], emit.code
    monkeypatch.setattr(emit, "code", lambda x, **k: routines.append(x) or code(x, **k))
    interaction = md.pair(FUNCTIONS["a pair's row"], cutoff=2.4, per_particle=SPECIES)
    interaction.forces(np.ones((3, 3, KNOTS), np.float32), POSITION.astype(np.float32), box=BOX)
    (routine,) = routines
    assert sum(node.op == "lookup" for node in routine.nodes) == 3  # a cubic's slope
