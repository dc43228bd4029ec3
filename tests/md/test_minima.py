"""Minima and elastic constants, against published values, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import analysis, md
from bptt_fit.md import potentials
from tests.md.test_backends import assert_matches_differences

pytestmark = pytest.mark.usefixtures("x64")

FCC = np.array([(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]) / 2
GIGAPASCAL = 160.21766  # in an eV for each Å³


def crystal(basis, cells, side):
    """Shaken positions, and the box."""
    sites = (np.indices((cells,) * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3) * side
    return sites + np.random.default_rng(0).normal(0, 0.02, sites.shape), np.full(3, cells * side)


def hertz(diameters, r, i, j):
    return jnp.maximum(1 - 2 * r / (diameters[i] + diameters[j]), 1e-30) ** 2.5


N = 40
DIAMETERS = np.linspace(0.8, 1.2, N)
START = np.random.default_rng(1).uniform(0, 6, (N, 2))
DISCS = md.pair(hertz, cutoff=1.3, per_particle=np.arange(N), backend="fused")


@pytest.mark.extended
def test_a_packings_gradient_passes_its_rattlers():
    def loss(point):
        state = md.minimize(DISCS, point[0], packed.position, box=point[1])
        return jnp.sin(state.position[is_held] - state.position[is_held].mean(0)).sum()

    packed = md.minimize(DISCS, DIAMETERS, START, box=(6.0, 6.0))
    i, j, vector = analysis.bonds(packed.position, packed.box, 1.3)
    touches = 2 * np.linalg.norm(vector, axis=1) < DIAMETERS[i] + DIAMETERS[j] - 1e-6
    is_held = np.bincount(i[touches], minlength=N) > 2
    assert N / 2 < is_held.sum() < N
    assert abs(DISCS.forces(DIAMETERS, packed.position, box=packed.box)).max() < 1e-12
    point = DIAMETERS, np.array([6.0, 6.0])
    assert_matches_differences(jax.jit(loss), point, jax.jit(jax.grad(loss))(point))


@pytest.mark.extended
def test_a_zero_mode_does_not_move():
    """A spring of length r0, in the open, and a lone particle."""
    spring = md.bonds(lambda r0, r: (r - r0) ** 2, [(0, 1)])
    start = np.array([(0, 0, 0), (0.6, 0.8, 0), (5.0, 5, 5)])
    place = lambda r0: md.minimize(spring, r0, start, box=(1, 1, 1), periodic=False).position
    for derivative in (jax.jacrev, jax.jacfwd):
        assert_allclose(derivative(place)(2.0), np.outer([-0.5, 0.5, 0], start[1]), atol=1e-9)


@pytest.mark.extended
@pytest.mark.parametrize(("dimension", "slanted"), [(2, True), (3, False)])
def test_bodies_at_a_pressure_have_their_gradient(dimension, slanted):
    def energy(p, dr, frame_i, frame_j):
        r = jnp.linalg.norm(dr)
        reach = 1 + p["length"] * ((frame_i[0] @ dr) ** 2 + (frame_j[0] @ dr) ** 2) / r**2
        return jnp.maximum(reach - r, 0) ** 4

    n, random = 20 if slanted else 64, np.random.default_rng(0)
    side, rods = (0.6 * n) ** (1 / dimension) + 0.5, md.oriented_pair(energy, cutoff=1.4)
    box = side * (np.eye(2) if slanted else np.ones(3))
    start = (
        random.uniform(0, side, (n, dimension)),
        random.normal(size=(n, 4) if dimension == 3 else n),
    )
    params = {"length": np.array(0.15), "pressure": np.array(0.02)}
    found = md.minimize(rods, params, *start, box=box, pressure=params["pressure"])
    stress = md.stress(rods, params, found, kT=0.0)
    assert_allclose(
        stress if slanted else np.diag(np.diag(stress)), 0.02 * np.eye(dimension), atol=1e-11
    )

    def loss(p):
        state = md.minimize(
            rods, p, found.position, found.orientation, box=found.box, pressure=p["pressure"]
        )
        return md.density(state) + md.nematic_order(state, 0) + md.coordination(state, 1.1)

    assert_matches_differences(jax.jit(loss), params, jax.jit(jax.grad(loss))(params))


@pytest.mark.extended
@pytest.mark.parametrize(("shells", "energy"), [(1, -44.326801), (2, -279.248470)])
def test_lennard_jones_icosahedra(shells, energy):
    """From the Cambridge Cluster Database."""
    gold = (1 + 5**0.5) / 2
    corners = np.array(
        [np.roll([0, s, t * gold], k) for s in (1, -1) for t in (1, -1) for k in range(3)]
    )
    i, j = np.nonzero(np.triu(np.isclose(np.linalg.norm(corners - corners[:, None], axis=-1), 2)))
    outer = [2 * corners, corners[i] + corners[j]] * (shells - 1)
    start = 0.6 * np.concatenate([np.zeros((1, 3)), corners, *outer])
    pair = md.pair(lambda _, r: potentials.lennard_jones(r), cutoff=100.0)
    space = {"box": (1.0, 1.0, 1.0), "periodic": False}
    found = md.minimize(pair, None, start, **space)
    assert pair.energy(None, found.position, **space) == pytest.approx(energy, abs=1e-6)


def test_a_triangular_lattice_of_springs_has_its_moduli():
    box = 4 * np.array([(1, 0), (0.5, 3**0.5 / 2)])
    sites = np.indices((4, 4)).reshape(2, -1).T @ box / 4
    springs = md.pair(lambda k, r: potentials.harmonic(r, k, 1.0), cutoff=1.3)
    found = md.elastic_constants(springs, 2.0, md.minimize(springs, 2.0, sites, box=box))
    assert_allclose(found, 3**0.5 / 2 * np.array([(3, 1, 0), (1, 3, 0), (0, 0, 1)]), atol=1e-9)


@pytest.mark.extended
def test_elastic_constants_are_those_of_a_finite_strain_and_have_their_gradient():
    packed = md.minimize(DISCS, DIAMETERS, START, box=5.7 * np.eye(2))

    def tension(strain):
        position, box = (x @ (np.eye(2) + strain) for x in (packed.position, packed.box))
        state = md.minimize(DISCS, DIAMETERS, position, box=box)
        return -np.asarray(md.stress(DISCS, DIAMETERS, state, kT=0.0))[[0, 1, 0], [0, 1, 1]]

    strains = 1e-6 * np.array([[(1, 0), (0, 0)], [(0, 0), (0, 1)], [(0, 0.5), (0.5, 0)]])
    expected = np.transpose([(tension(x) - tension(-x)) / 2e-6 for x in strains])
    assert_allclose(md.elastic_constants(DISCS, DIAMETERS, packed), expected, atol=1e-7)
    loss = lambda x: jnp.sum(md.elastic_constants(DISCS, x, packed) * np.arange(9).reshape(3, 3))
    assert_matches_differences(jax.jit(loss), DIAMETERS, jax.jit(jax.grad(loss))(DIAMETERS))


def silicon():
    two = lambda _, r: potentials.stillinger_weber_pair(r, 2.1683, 2.0951)
    three = lambda _, *geometry: potentials.stillinger_weber_triplet(*geometry, 2.1683, 2.0951)
    interaction = md.pair(two, cutoff=3.78) + md.triplets(three, cutoff=3.78)
    return interaction, 2, crystal(np.concatenate([FCC, FCC + 0.25]), 2, 5.3)


def copper():
    pair = md.pair(lambda _, r: 0.012382 * (3.61 / r) ** 9, cutoff=7.41)
    embedding = lambda _, rho: -0.012382 * 39.432 * jnp.sqrt(rho)
    embedded = md.embedded(lambda _, r: (3.61 / r) ** 6, embedding, cutoff=7.41)
    return pair + embedded, 5, crystal(FCC, 5, 3.6)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("solid", "side", "constants"),
    [(silicon, 5.43095, (151.42, 76.42, 56.45)), (copper, 3.6149, (167.1, 127.4, 57.1))],
)
def test_solids_have_their_published_constants(solid, side, constants):
    interaction, cells, (position, box) = solid()
    state = md.minimize(interaction, None, position, box=box, pressure=0.0)
    assert_allclose(state.box / cells, side, rtol=2e-5)
    c11, c12, c44 = constants
    expected = np.diag([c11 - c12] * 3 + [c44] * 3) + np.pad(np.full((3, 3), c12), (0, 3))
    assert_allclose(
        GIGAPASCAL * md.elastic_constants(interaction, None, state), expected, 1e-3, 1e-6
    )


@pytest.mark.extended
def test_a_loss_on_minima_is_fitted_and_a_lost_one_is_dropped(tmp_path):
    """The minimum of x⁴/4 − a x is at the cube root of a."""
    well = md.field(lambda a, x: jnp.sum(x**4 / 4 - a * x))
    relaxed = lambda a, x: md.minimize(well, a, x, box=(1, 1), periodic=False).position
    starts = lambda key, _: jax.random.normal(key, (3, 2))
    loss = lambda _, x: jnp.mean((x - 2) ** 2)
    rule = optax.sgd(30.0)

    def experiment():
        step = bf.fit_bptt(bf.full_bptt(bf.Dynamics(starts, relaxed), loss, steps=1), rule.update)
        return bf.Experiment(step, 6.0, rule.init, starts, replicas=4)

    assert bf.train(experiment, 30, tmp_path / "run.h5").params == pytest.approx(8, rel=1e-3)
    replicas = jnp.ones((2, 3, 2)).at[0, 0].set(1e9)  # too far to walk
    results, _ = jax.jit(experiment().step.simulation)(6.0, replicas, None)
    assert np.isfinite(results.grad).ravel().tolist() == [False, True]


@pytest.mark.parametrize(
    ("interaction", "options", "cause"),
    [
        (md.field(lambda _, x: x[0]), {}, "No minimum was reached"),
        pytest.param(
            md.pair(lambda _, r: 0.0, cutoff=1.9),
            {"pressure": 1.0},
            "less than twice the cutoff",
            marks=pytest.mark.extended,
        ),
        pytest.param(
            md.field(lambda _, x: 0.0),
            {"pressure": -1.0},
            "more tension",
            marks=pytest.mark.extended,
        ),
        (DISCS, {"pressure": 1.0, "periodic": False}, "axis 0 is open"),
        (md.force(lambda _, x: x), {}, "needs an energy"),
    ],
)
def test_a_minimum_that_cannot_be_had_is_an_error(interaction, options, cause):
    with pytest.raises(ValueError, match=cause):
        md.minimize(interaction, None, np.eye(2), box=(4.0, 4.0), **options)
