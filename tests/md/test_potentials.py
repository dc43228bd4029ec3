"""Each potential against jax-md, SciPy or its closed form, and on the fused back end."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special
from scipy.interpolate import BSpline
from scipy.spatial.transform import Rotation

from bptt_fit import md
from bptt_fit.md import potentials

# Importing jax-md runs deprecated code in its own dependencies.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from jax_md import energy, space

pytestmark = pytest.mark.usefixtures("x64")

R = np.linspace(0.8, 3.0, 45)


def with_slope(function):
    return jax.jit(jax.vmap(jax.value_and_grad(function)))(R)


# The constants are exact in float32, to which jax-md rounds them.
def wca(r):
    return jnp.where(r < 2 ** (1 / 6) * 1.125, energy.lennard_jones(r, 1.125, 0.75) + 0.75, 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda r: potentials.lennard_jones(r, 0.75, 1.125),
            lambda r: energy.lennard_jones(r, sigma=1.125, epsilon=0.75),
        ),
        (lambda r: potentials.wca(r, 0.75, 1.125), wca),
        (
            lambda r: potentials.morse(r, 2.0, 1.2, 4.0),
            lambda r: energy.morse(r, sigma=1.2, epsilon=2.0, alpha=4.0),
        ),
        (lambda r: potentials.yukawa(r, 3.0, 0.6), lambda r: 3 * jnp.exp(-0.6 * r) / r),
        (
            lambda r: potentials.harmonic(r, 3.0, 1.33),
            lambda r: energy.simple_spring(r, length=1.33, epsilon=3.0),
        ),
        (
            lambda r: potentials.smooth_cutoff(r, 2.0, 2.5),
            energy.multiplicative_isotropic_cutoff(jnp.ones_like, 2.0, 2.5),
        ),
    ],
    ids=["lennard_jones", "wca", "morse", "yukawa", "harmonic", "smooth_cutoff"],
)
def test_radial_potentials_and_their_slopes(ours, theirs):
    np.testing.assert_allclose(with_slope(ours), with_slope(theirs), rtol=1e-11, atol=1e-12)


def test_a_fluids_energy_and_forces_match_jax_md():
    def switched(p, r):
        return potentials.lennard_jones(r) * potentials.smooth_cutoff(r, 2.0, 2.5)

    interaction, box = md.pair(switched, cutoff=2.5, backend="fused"), (6.0,) * 3
    gas = md.nve(interaction, n=100, box=box, kT=0, dt=1.0)
    position = gas.init(jax.random.key(0), None).position
    theirs = energy.lennard_jones_pair(space.periodic(6.0)[0], r_onset=2.0, r_cutoff=2.5)
    ours = lambda x: interaction.energy(None, x, box=box)
    found, expected = (jax.jit(jax.value_and_grad(f))(position) for f in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-10)


def test_the_spline_is_scipys_inside_and_beyond_its_knots():
    coefficients, start, spacing = np.array([3.0, -1.0, 0.5, 2.0, -0.7]), 1.4, 0.21
    knots = start + spacing * np.arange(-8, len(coefficients) + 8)
    theirs = BSpline(knots, np.pad(coefficients, 6), 3)
    ours = lambda r: potentials.spline(r, coefficients, start, spacing)
    np.testing.assert_allclose(with_slope(ours), [theirs(R), theirs(R, 1)], atol=1e-12)
    np.testing.assert_allclose(with_slope(jax.grad(ours))[1], theirs(R, 2), atol=1e-10)
    assert not np.any(ours(np.array([-1e9, 0.0, 1e9])))


def real_harmonics(direction, l_max):
    x, y, z = np.moveaxis(direction, -1, 0)
    columns = []
    for degree in range(l_max + 1):
        for m in range(-degree, degree + 1):
            value = special.sph_harm_y(degree, abs(m), np.arccos(z), np.arctan2(y, x))
            scale = (-1) ** m * 2**0.5 if m else 1
            columns.append(scale * (value.imag if m < 0 else value.real))
    return np.stack(columns, -1)


def test_harmonics_are_scipys_up_to_the_highest_degree():
    direction = np.vstack([np.random.default_rng(0).normal(size=(20, 3)), np.eye(3), -np.eye(3)])
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    found = md.spherical_harmonics(direction, 32)
    np.testing.assert_allclose(found, real_harmonics(direction, 32), atol=1e-10)


@pytest.mark.parametrize("pole", [1.0, -1.0])
def test_a_patterns_gradient_at_a_pole(pole):
    coefficients, at = np.random.default_rng(0).normal(size=16), np.array([0, 0, pole])
    pattern = lambda v: potentials.harmonic_pattern(v / jnp.linalg.norm(v), coefficients)
    theirs = lambda v: real_harmonics(v / np.linalg.norm(v), 3) @ coefficients
    expected = [(theirs(at + step) - theirs(at - step)) / 2e-4 for step in 1e-4 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(pattern))(at), expected, atol=1e-6)


def test_the_network_is_a_tanh_perceptron():
    layers = potentials.network_layers(jax.random.key(0), [4, 3], features=2)
    (w1, b1), (w2, b2), (w3, b3) = jax.tree.map(np.asarray, layers)
    assert [w.shape for w in (w1, w2, w3)] == [(4, 2), (3, 4), (1, 3)]
    x = np.array([0.3, -1.2])
    expected = w3 @ np.tanh(w2 @ np.tanh(w1 @ x + b1) + b2) + b3
    assert potentials.network(x, layers) == pytest.approx(expected.item(), rel=1e-12)


def test_patches_sum_over_pairs_of_sites_and_keep_their_table_symmetric():
    sites, depth = np.array([[0.5, 0, 0], [0, 0.3, 0.4]]), np.array([[1.0, 0.3], [0.3, 2.0]])
    one, other = Rotation.from_rotvec([[0.3, -0.2, 0.5], [1.0, 2.0, -0.4]])
    dr = np.array([0.6, 0.5, 0.1])
    expected = -sum(
        depth[a, b] * np.exp(-np.sum((dr + other.apply(sites[b]) - one.apply(sites[a])) ** 2) / 0.5)
        for a, b in itertools.product(range(2), repeat=2)
    )
    frames = one.inv().as_matrix(), other.inv().as_matrix()
    ours = lambda depth: potentials.patches(dr, *frames, sites, depth, width=0.5)
    value, gradient = jax.jit(jax.value_and_grad(ours))(depth)
    assert value == pytest.approx(expected, rel=1e-12)
    np.testing.assert_array_equal(gradient, gradient.T)


def radial(p, r):
    parts = [
        potentials.lennard_jones(r, *p["lennard_jones"]),
        potentials.wca(r, *p["wca"]),
        potentials.morse(r, *p["morse"]),
        potentials.yukawa(r, *p["yukawa"]),
        potentials.harmonic(r, *p["harmonic"]),
        potentials.spline(r, p["spline"], *p["knots"]),
        potentials.network(r, p["network"]),
    ]
    return sum(parts) * potentials.smooth_cutoff(r, *p["switch"])


def angular(p, dr, frame_i, frame_j):
    u = dr / jnp.linalg.norm(dr)
    own, other = (potentials.harmonic_pattern(v, p["pattern"]) for v in (frame_i @ u, -frame_j @ u))
    return own * other + potentials.patches(
        dr, frame_i, frame_j, p["sites"], p["depth"], p["width"]
    )


RANDOM = np.random.default_rng(0)
RADIAL = {
    "lennard_jones": (0.5, 0.9),
    "wca": (0.7, 1.1),
    "morse": (1.0, 1.2, 3.0),
    "yukawa": (2.0, 0.8),
    "harmonic": (0.3, 1.0),
    "spline": RANDOM.normal(size=6),
    "knots": (1.0, 0.15),
    "network": [(RANDOM.normal(size=s), RANDOM.normal(size=s[0])) for s in [(3, 1), (1, 3)]],
    "switch": (1.3, 1.7),
}
ANGULAR = {
    "pattern": RANDOM.normal(size=9),
    "sites": RANDOM.normal(size=(2, 3)) / 3,
    "depth": np.array([[1.0, 0.3], [0.3, 2.0]]),
    "width": 0.5,
}


@pytest.mark.parametrize(
    ("kind", "fn", "params"),
    [(md.pair, radial, RADIAL), (md.oriented_pair, angular, ANGULAR)],
    ids=["radial", "angular"],
)
@pytest.mark.extended
def test_every_potential_runs_fused_with_the_right_gradient_in_each_parameter(kind, fn, params):
    interaction = kind(fn, cutoff=1.7, backend="fused")
    dynamics = md.nve(interaction, n=20, box=(3.5,) * 3, kT=0.5, dt=0.005)
    state = dynamics.init(jax.random.key(0), params)
    flat, unflatten = ravel_pytree(params)

    @jax.jit
    @jax.value_and_grad
    def loss(flat):
        return jnp.sin(dynamics.advance(unflatten(flat), state, 5).momentum).sum()

    steps = 1e-6 * np.eye(len(flat))
    expected = np.array([(loss(flat + h)[0] - loss(flat - h)[0]) / 2e-6 for h in steps])
    assert np.abs(expected).min() > 1e-6
    np.testing.assert_allclose(loss(flat)[1], expected, rtol=1e-6, atol=1e-7)


def test_a_periodic_spline_is_scipys_and_has_no_seam():
    coefficients, phi = np.array([0.3, -1.0, 2.0, 0.5, 0.1]), np.linspace(-7, 7, 57)
    knots = -np.pi + 2 * np.pi / 5 * np.arange(-3, 9)
    theirs = BSpline(knots, coefficients[np.arange(-1, 7) % 5], 3, extrapolate="periodic")
    ours = jax.vmap(jax.value_and_grad(lambda x: potentials.periodic_spline(x, coefficients)))(phi)
    np.testing.assert_allclose(ours, [theirs(phi), theirs(phi, 1)], atol=1e-12)


def test_a_reaction_field_is_coulombs_in_a_vacuum_and_has_no_force_at_a_conductor():
    vacuum = potentials.reaction_field(R, 2.0, 3.0, dielectric=1.0)
    np.testing.assert_allclose(vacuum, 2 / R - 2 / 3, atol=1e-14)
    np.testing.assert_allclose(
        jax.value_and_grad(potentials.reaction_field)(3.0, 2.0, 3.0), 0, atol=1e-14
    )
    # GROMACS's manual, for a permittivity of 78.
    k, c = 77 / 157 / 27, 3 * 78 / 157 / 3
    np.testing.assert_allclose(
        potentials.reaction_field(R, 1.0, 3.0, 78), 1 / R + k * R**2 - c, atol=1e-14
    )


def test_a_broken_fene_bond_has_no_force():
    assert np.isnan(jax.value_and_grad(potentials.fene)(1.6)).all()
