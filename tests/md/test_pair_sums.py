"""The observables that a kernel sums, against the same sums over every pair."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bptt_fit import kernels, md

pytestmark = pytest.mark.usefixtures("x64")

N, SIDE, WIDTH = 70, 5.0, 0.06
R = np.random.default_rng(0).permutation(np.linspace(0, 2.1, 90))
POSITION = np.random.default_rng(0).uniform(-SIDE, SIDE, (N, 3))
FIRST, SECOND = np.arange(N) % 2 == 0, np.arange(N) % 3 == 0
EXCLUDED = np.arange(N).reshape(-1, 2)
state = lambda x: SimpleNamespace(position=x, box=np.full(3, SIDE))


def partial_g(x, width=WIDTH):
    return md.radial_distribution(state(x), R, width, between=(FIRST, SECOND), exclude=EXCLUDED)


def by_brute_force(x):
    i, j = np.nonzero(FIRST[:, None] & SECOND & (np.arange(N)[:, None] // 2 != np.arange(N) // 2))
    r = jnp.linalg.norm((x[j] - x[i] + SIDE / 2) % SIDE - SIDE / 2, axis=1)
    each = jax.scipy.stats.norm.pdf(R[:, None], r, WIDTH) / (4 * np.pi * jnp.maximum(r, WIDTH) ** 2)
    return each.sum(1) * SIDE**3 / (FIRST.sum() * SECOND.sum())


def with_gradient(function):
    values, pull = jax.vjp(function, POSITION)
    return values, pull(jnp.cos(3 * R))[0]


@pytest.mark.parametrize("way", ["fused", "no compiler", "traced width"])
def test_g_of_r_and_its_gradient_are_sums_of_gaussians(monkeypatch, way):
    monkeypatch.setattr(kernels, "can_compile", lambda: way != "no compiler")
    given = lambda width: width if way == "traced width" else WIDTH
    found = jax.jit(lambda width: with_gradient(lambda x: partial_g(x, given(width))))(WIDTH)
    for one, other, error in zip(found, with_gradient(by_brute_force), (1e-5, 1e-4), strict=True):
        np.testing.assert_allclose(one, other, atol=error * abs(other).max())


def test_g_of_r_without_a_width_blurs_a_pair_as_much_as_a_bin_does():
    r, apart = np.arange(0.5, 1.5, 0.05), np.linspace(0.9, 1.1, 400, endpoint=False)
    pairs = np.zeros((400, 2, 3))
    pairs[:, 1, 0] = apart
    at = lambda x: md.radial_distribution(SimpleNamespace(position=x, box=np.full(3, 9.0)), r)
    weights = np.asarray(jax.vmap(at)(pairs)) * apart[:, None] ** 2
    assert np.average((r - apart[:, None]) ** 2, weights=weights) == pytest.approx(
        0.05**2 / 12, 1e-3
    )
    with pytest.raises(ValueError, match="even steps"):
        md.radial_distribution(state(POSITION), [0.5, 0.6, 0.9])


def test_bonds_are_the_same_from_the_kernel_and_from_the_table_of_neighbours():
    measures = md.coordination, md.bond_length, partial(md.bond_order, symmetry=3)

    def both(x, cutoff):
        return jnp.stack([measure(state(x), cutoff=cutoff) for measure in measures])

    traced = jax.jit(lambda x, c: (both(x, c), jax.jacrev(both)(x, c).sum(0)))
    fixed = lambda x: both(x, 1.2)
    known = jax.jit(lambda x: (fixed(x), jax.jacrev(fixed)(x).sum(0)))
    for one, other in zip(known(POSITION), traced(POSITION, 1.2), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-12)


def test_without_a_compiler_too_little_room_is_an_error(monkeypatch):
    monkeypatch.setattr(kernels, "can_compile", lambda: False)
    with pytest.raises(ValueError, match="Raise max_neighbors"):
        md.coordination(state(np.tile(POSITION, (2, 1))), 2.0, max_neighbors=1)


def test_distances_that_are_traced_get_a_warning_with_the_cure():
    state = SimpleNamespace(position=jnp.array([[0.0, 0.0], [1.0, 0.0]]), box=np.full(2, 8.0))
    g = lambda linspace: jax.jit(lambda: md.radial_distribution(state, linspace(1, 2, 3), 0.1))()
    with pytest.warns(UserWarning, match="Make them with NumPy"):
        slow = g(jnp.linspace)
    np.testing.assert_allclose(slow, g(np.linspace), atol=1e-3)
