"""Observables against freud, brute force and known shapes, with their gradients."""

import itertools
from functools import partial
from types import SimpleNamespace

import freud
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from bptt_fit import md
from bptt_fit.md import potentials

pytestmark = pytest.mark.usefixtures("x64")

# Over 400 particles, the search uses cells.
GASES = {
    "2D, cells": (450, (19.0, 22.0)),
    "3D, cells": (450, (7.0, 7.5, 8.0)),
    "3D": (60, (4.0,) * 3),
}
SHARP = 1e-9


def state_of(position, box, orientation=None):
    return SimpleNamespace(position=position, box=np.asarray(box), orientation=orientation)


def measure(observable, position, box, orientation=None):
    return jax.jit(lambda x: observable(state_of(x, box, orientation)))(position)


def gas(name):
    """Unwrapped positions, the box, the same for freud, and all distances."""
    n, box = GASES[name]
    box = np.array(box)
    position = np.random.default_rng(0).uniform(-1.5, 1.5, (n, len(box))) * box
    wrap = lambda x: (x + box / 2) % box - box / 2
    distances = np.linalg.norm(wrap(position[:, None] - position), axis=-1) + np.diag([np.inf] * n)
    system = freud.Box.from_box(box), np.pad(wrap(position), ((0, 0), (0, 3 - len(box))))
    return position, box, system, distances


def pointing(normal):
    """Quaternions that turn the body's z axis to `normal`."""
    x, y, z = normal.T
    quaternion = np.stack([1 + z, -y, x, 0 * z], 1)
    return quaternion / np.linalg.norm(quaternion, axis=1, keepdims=True)


def triangular(rows):
    i, j = np.indices((rows, rows)).reshape(2, -1)
    return np.stack([i + j % 2 / 2, j * 3**0.5 / 2], 1)


def sphere(radius):
    """Points about 1 apart, and their normals."""
    n = round(4 * np.pi * radius**2 / (3**0.5 / 2))
    z, angle = 1 - (2 * np.arange(n) + 1) / n, np.arange(n) * np.pi * (3 - 5**0.5)
    normal = np.stack(
        [np.cos(angle) * (1 - z * z) ** 0.5, np.sin(angle) * (1 - z * z) ** 0.5, z], 1
    )
    return radius * normal, normal


@pytest.mark.parametrize("name", GASES)
def test_bond_order_coordination_and_clusters_match_freud(name):
    position, box, system, distances = gas(name)

    def observe(state):
        return (
            md.bond_order(state, 6, 1.4, width=SHARP, per_particle=True),
            md.bond_order(state, 6, 1.4, width=SHARP),
            md.coordination(state, 1.4, width=SHARP, per_particle=True),
            md.cluster_size(state, 0.8, width=SHARP),
        )

    local, overall, counts, size = measure(observe, position, box)
    query = {"r_max": 1.4, "exclude_ii": True}
    if len(box) == 2:
        psi = np.nan_to_num(freud.order.Hexatic(6).compute(system, query).particle_order)
        expected = np.abs(psi), np.abs(psi.mean())
    else:
        steinhardt = freud.order.Steinhardt(6).compute(system, query)
        expected = steinhardt.particle_order, steinhardt.order
    np.testing.assert_allclose(local, expected[0], atol=1e-4)
    assert overall == pytest.approx(expected[1], abs=1e-5)
    np.testing.assert_allclose(counts, (distances < 1.4).sum(1), atol=1e-12)
    labels = freud.cluster.Cluster().compute(system, neighbors={"r_max": 0.8}).cluster_idx
    assert size == pytest.approx(np.sum(np.bincount(labels) ** 2) / len(position))


@pytest.mark.parametrize("name", ["2D, cells", "3D, cells"])
def test_g_of_r_is_freuds_histogram_smoothed(name):
    position, box, system, _ = gas(name)
    r, width = np.linspace(0.8, 2.5, 12), 0.1
    # In pieces, because freud cannot allocate thousands of bins at once.
    pieces = [freud.density.RDF(100, (k + 1) / 10, k / 10).compute(system) for k in range(32)]
    centres, g = np.hstack([[piece.bin_centers, piece.rdf] for piece in pieces])
    kernel = np.exp(-0.5 * ((r[:, None] - centres) / width) ** 2)
    found = measure(lambda state: md.radial_distribution(state, r, width), position, box)
    np.testing.assert_allclose(found, kernel @ g / kernel.sum(1), rtol=2e-3)


def test_partly_formed_bonds_give_the_mean_cluster_size_over_thresholds():
    position, box, _, distances = gas("3D")
    t = np.clip((0.96 - distances) / 0.32, 0, 1)
    weight = 10 * t**3 - 15 * t**4 + 6 * t**5
    levels = np.unique(np.append(weight, [0, 1]))
    sizes = [np.sum(np.bincount(connected_components(weight > x)[1]) ** 2) for x in levels[:-1]]
    both = lambda state: (md.cluster_size(state, 0.8), md.coordination(state, 0.8))
    expected = np.array([np.diff(levels) @ sizes, weight.sum()]) / len(position)
    np.testing.assert_allclose(measure(both, position, box), expected, rtol=1e-10)


def test_the_default_shell_finds_the_order_of_crystals():
    cells = np.indices((3, 3, 3)).reshape(3, -1).T
    fcc = (cells[:, None] + (np.vstack([np.ones(3), np.eye(3)]) - 1) / 2).reshape(-1, 3)
    both = lambda state: (md.bond_order(state, 4), md.bond_order(state, 6))
    square = np.indices((6, 6)).reshape(2, -1).T
    np.testing.assert_allclose(measure(both, fcc, (3, 3, 3)), [0.190941, 0.574524], atol=1e-6)
    np.testing.assert_allclose(measure(both, triangular(6), (6, 27**0.5)), [0, 1], atol=1e-9)
    np.testing.assert_allclose(measure(both, square, (6, 6)), [1, 0], atol=1e-9)


def test_a_droplet_in_a_large_box_has_the_same_order_as_in_a_small_one():
    order = lambda side: measure(partial(md.bond_order, symmetry=6), triangular(12), (side, side))
    assert order(16.0) == pytest.approx(1)
    assert order(200.0) == pytest.approx(1)


def test_nematic_order_matches_freud_and_its_closed_form_in_2d():
    random = np.random.default_rng(0)
    turns = Rotation.from_rotvec(random.normal(0, 0.5, (50, 3)))
    state = state_of(np.zeros((50, 3)), (9,) * 3, np.roll(turns.as_quat(), 1, 1))
    for axis in (0, -1):
        nematic = freud.order.Nematic()
        nematic.compute(turns.apply(np.eye(3)[axis]))
        assert md.nematic_order(state, axis) == pytest.approx(nematic.order, abs=1e-5)
    angles = random.normal(0, 0.5, 50)
    flat = state_of(np.zeros((50, 2)), (9, 9), angles)
    assert md.nematic_order(flat) == pytest.approx(abs(np.exp(2j * angles).mean()))


@pytest.mark.parametrize("spread", [0.0, 0.5], ids=["aligned", "disordered"])
def test_the_nematic_gradient_is_right_even_at_equal_eigenvalues(spread):
    random = np.random.default_rng(0)
    start, along = [1, 0, 0, 0] + spread * random.normal(size=(9, 4)), random.normal(size=(9, 4))

    @jax.jit
    @jax.value_and_grad
    def order(t):
        q = start + t * along
        q = q / jnp.linalg.norm(q, axis=1, keepdims=True)
        return md.nematic_order(state_of(np.zeros((9, 3)), (9,) * 3, q))

    assert order(0.0)[1] == pytest.approx(float(order(1e-6)[0] - order(-1e-6)[0]) / 2e-6, abs=1e-8)


@pytest.mark.parametrize(("radius", "side"), [(2.5, 12.0), (6.0, 16.0)])
def test_the_curvature_of_a_sphere(radius, side):
    """It also lies across the box's faces. The larger one uses cells."""
    position, normal = sphere(radius)

    @jax.jit
    @jax.value_and_grad
    def curvature(scale, orientation):
        return md.curvature(state_of(scale * position % side, (side,) * 3, orientation), 1.35)

    value, slope = curvature(1.0, pointing(normal))
    assert value == pytest.approx(1 / radius, rel=0.01)
    assert slope == pytest.approx(-1 / radius, rel=0.02)
    assert curvature(1.0, pointing(-normal))[0] == pytest.approx(-float(value))
    tilted = normal + np.random.default_rng(0).normal(0, 0.1, normal.shape)
    tilted /= np.linalg.norm(tilted, axis=1, keepdims=True)
    assert curvature(1.0, pointing(tilted))[0] == pytest.approx(1 / radius, rel=0.01)


def test_a_flat_sheet_has_no_curvature_but_feels_bending_and_a_gas_has_neither():
    sheet, box = np.pad(triangular(5) - 2, ((0, 0), (0, 1))), (40.0,) * 3
    up, bowl = np.tile([1.0, 0, 0, 0], (25, 1)), np.outer(np.sum(sheet**2, 1), [0, 0, -0.5])
    curvature = jax.jit(
        jax.value_and_grad(lambda x, q: md.curvature(state_of(x, box, q), 1.35), (0, 1))
    )
    value, (in_position, in_orientation) = curvature(sheet, up)
    assert value == 0
    assert np.vdot(in_position, bowl) == pytest.approx(1, rel=0.02)
    assert not np.any(in_orientation)
    for dispersed in (6 * sheet, 0 * sheet):
        value, (in_position, _) = curvature(dispersed, up)
        assert value == 0
        assert np.isfinite(in_position).all()


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.extended
def test_gradients_are_right_in_a_liquid_and_finite_at_singular_points(dimension):
    n, box, random = 16, (12.0,) * dimension, np.random.default_rng(0)

    def observe(position):
        state = state_of(position, box)
        return jnp.stack(
            [
                md.bond_order(state, 4),
                md.bond_order(state, 3, 1.2, per_particle=True).sum(),
                md.coordination(state, 1.2),
                md.cluster_size(state, 1.0),
                md.radial_distribution(state, [0.1, 1.0], 0.2).sum(),
            ]
        )

    @jax.jit
    def values_and_gradient(position):
        values, pull = jax.vjp(observe, position)
        return values, pull(1 / np.arange(1.0, 6.0))[0]

    total = lambda x: values_and_gradient(x)[0] @ (1 / np.arange(1.0, 6.0))
    square = np.pad(np.indices((4, 4)).reshape(2, -1).T, ((0, 0), (0, dimension - 2))).astype(float)
    liquid = random.uniform(0, 3, (n, dimension))
    poles = np.outer(np.cumsum(random.uniform(0.5, 0.9, n)), np.eye(dimension)[-1])
    sheet = square + np.pad(random.normal(0, 0.1, (n, 2)), ((0, 0), (0, dimension - 2)))
    for position in (liquid, poles, sheet):
        along = random.normal(size=position.shape)
        expected = float(total(position + 1e-7 * along) - total(position - 1e-7 * along)) / 2e-7
        assert np.vdot(values_and_gradient(position)[1], along) == pytest.approx(expected, rel=1e-5)
    for position in (square, 3 * square, 0 * square, liquid[:8].repeat(2, 0)):
        assert all(np.isfinite(x).all() for x in values_and_gradient(position))
    np.testing.assert_allclose(values_and_gradient(3 * square)[0][1:], [0, 0, 1, 0])


def test_pressure_is_the_virial_of_pairs_and_bonds():
    position, box, _, distances = gas("3D")
    interaction = md.pair(lambda p, r: p * jnp.exp(-r), cutoff=1.9)
    interaction += md.bonds(lambda p, r: potentials.harmonic(r, 3.0, 1.0), [(0, 1)])
    options = {"n": 60, "box": box, "kT": 1.0, "dt": 0.1, "mass": 2.0, "positions": position}
    state = md.nve(interaction, **options).init(jax.random.key(0), 2.0)
    near, bond, volume = distances[distances < 1.9], distances[0, 1], box.prod()
    per_strength = np.sum(near * np.exp(-near)) / 2 / 3 / volume
    excess = 2 * per_strength - 3 * (bond - 1) * bond / 3 / volume
    kinetic = np.sum(np.square(state.momentum)) / 2 / 3 / volume
    assert md.pressure(interaction, 2.0, state) == pytest.approx(float(kinetic + excess), rel=1e-12)
    at_kT = jax.jit(jax.value_and_grad(lambda p: md.pressure(interaction, p, state, kT=0.5)))(2.0)
    np.testing.assert_allclose(at_kT, [30 / volume + excess, per_strength], rtol=1e-12)


def test_lost_neighbours_a_small_box_and_a_nan_are_never_silent():
    position, box, *_ = gas("3D")
    each = partial(md.cluster_size, cutoff=1.5, max_neighbors=4)
    with pytest.raises(ValueError, match="Raise max_neighbors"):
        each(state_of(position, box))
    assert np.isnan(measure(each, position, box))
    with pytest.raises(ValueError, match="half of the box"):
        md.radial_distribution(state_of(position, box), [1.9], 0.1)
    count = jax.jit(lambda x, box: md.coordination(SimpleNamespace(position=x, box=box), 1.5))
    assert np.isfinite(count(position, box))
    assert np.isnan(count(position, box / 2))
    position[3, 1] = np.nan
    assert np.isnan(count(position, box))


def test_replicas_under_vmap_and_a_lone_particle():
    replicas = np.random.default_rng(0).uniform(0, 4, (2, 20, 2))
    size = lambda x: md.cluster_size(state_of(x, (4, 4)), 0.7)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(size))(replicas), list(map(jax.jit(size), replicas))
    )
    alone = lambda state: (md.cluster_size(state, 1), md.bond_order(state, 6))
    assert measure(alone, np.zeros((1, 2)), (4, 4)) == (1, 0)


POINTS = state_of(list(itertools.product([0, 1], repeat=2)), (9, 9))
RODS = state_of(POINTS.position, (9, 9), np.zeros(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: md.bond_order(POINTS, 0), "symmetry must be an integer"),
        (lambda: md.bond_order(POINTS, 6, width=0.1), "width needs a cutoff"),
        (lambda: md.coordination(POINTS, -1.0), "cutoff must be a finite number above 0"),
        (lambda: md.coordination(state_of(np.zeros((2, 4, 2)), (9, 9)), 1.0), "jax.vmap"),
        (lambda: md.radial_distribution(POINTS, 1.0, 0.1), "r must be a vector"),
        (lambda: md.nematic_order(POINTS), "needs oriented particles"),
        (lambda: md.nematic_order(RODS, 2), "axis must be an integer from -2 to 1"),
        (lambda: md.curvature(RODS, 1.0), "sheets in 3D"),
    ],
)
def test_a_wrong_call_says_why(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bond_length_is_the_mean_over_bonds_and_zero_for_a_gas():
    chain = np.array([[9.5, 0], [0.4, 0], [1.5, 0], [5, 5]])
    length = lambda x: md.bond_length(state_of(x, (10, 10)), 1.35, width=0.3)
    weight = float(md.coordination(state_of(chain[1:], (10, 10)), 1.35, width=0.3)) * 3 / 2
    assert length(chain) == pytest.approx((0.9 + 1.1 * weight) / (1 + weight))
    assert jax.grad(length)(chain)[2, 0] == pytest.approx(weight / (1 + weight))
    assert length(chain[2:]) == 0
