"""Constant pressure: the ensemble, the gradient through the volume, and what is refused."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.experiments import mw_water
from bptt_fit.md import potentials
from tests.md.term_cases import CASES
from tests.md.test_backends import assert_close, assert_matches_differences

pytestmark = pytest.mark.usefixtures("x64")

NOTHING = md.field(lambda _, x: 0.0)


def volumes(dynamics, params=None, **options):
    """`[replica, frame]`."""
    box = md.sample(dynamics, params, jax.random.key(0), **options)["box"]
    found = box.prod(1) if box.ndim == 2 else abs(np.linalg.det(box))
    return found.reshape(options["replicas"], -1)


def assert_mean(samples, expected, within):
    """Replicas are independent. `within` keeps a noisy estimate from passing."""
    error = samples.mean(1).std(ddof=1) / np.sqrt(len(samples))
    assert abs(samples.mean() - expected) < 3.5 * error < within * abs(expected)


@pytest.mark.extended
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("integrator", "box", "coupling"),
    [
        (md.langevin, (3, 3, 3), "isotropic"),
        (md.brownian, [(9, 0), (3, 8)], "axes"),
        (md.langevin, (3, 3, 3), "lateral"),
    ],
)
def test_an_ideal_gas_has_its_volumes(integrator, box, coupling):
    """P V / kT has a gamma distribution, whose mean and variance are N + 1."""
    options = {"box": box, "pressure": 0.5, "coupling": coupling}
    gas = integrator(NOTHING, n=24, kT=2.0, dt=1e-4, **options)
    found = volumes(gas, replicas=96, frames=80, steps=1000, burn_in=8000) / 4
    assert_mean(found, 25, within=0.03)
    assert_mean((found - 25) ** 2, 25, within=0.2)


@pytest.mark.extended
@pytest.mark.optimised
def test_molecules_count_as_one_particle_each():
    bonds = np.arange(48).reshape(24, 2)
    start = md.place_molecules([np.eye(3)[:2] * 0.2] * 24, box=(4, 4, 4), spacing=0.3)
    springs = md.bonds(lambda _, r: 2e3 * (r - 0.28) ** 2, bonds)
    gas = md.langevin(springs, n=48, box=(4, 4, 4), kT=2.0, dt=1e-3, pressure=0.5, positions=start)
    found = volumes(gas, replicas=64, frames=60, steps=500, burn_in=4000) / 4
    assert_mean(found, 25, within=0.03)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["molecules", "flat metal", "biased"])
def test_a_window_has_its_gradient_through_the_volume(name):
    pressed = partial(md.langevin, pressure=lambda p, time: 3 * p["k"] + time, coupling="axes")
    dynamics = CASES[name]._replace(integrator=pressed).dynamics(48, "fused")
    params = jax.tree.map(np.asarray, CASES[name].params)
    start = dynamics.init(jax.random.key(0), params).replace(clock=46)

    @jax.jit
    @jax.value_and_grad
    def window(params):
        end = dynamics.advance(params, start, 56)  # so that two axes move
        return jnp.sin(end.position).sum() + 10 * end.box @ np.arange(1, len(end.box) + 1)

    # The stiffness jumps where a pair crosses the cutoff, so the differences must be short.
    assert_matches_differences(lambda x: window(x)[0], params, window(params)[1], h=1e-6)


SOFT = md.pair(lambda k, r: k * (1.5 - r) ** 2, cutoff=1.5)


def test_a_run_can_be_cut_anywhere():
    fluid = md.langevin(SOFT, n=30, box=(5, 6), kT=1.0, dt=0.01, pressure=4.0, coupling="lateral")
    start = state = fluid.init(jax.random.key(0), 2.0)
    for _ in range(15):
        state = fluid.advance(2.0, state, 7)
    whole = fluid.advance(2.0, start, 105)
    assert_close(*((x.position, x.momentum, x.box, x.time) for x in (state, whole)), 1e-10)
    assert (state.box != start.box).all() and state.clock == 105


@pytest.mark.extended
def test_the_back_ends_agree_on_runs_that_are_shorter_than_their_room():
    def gradient(backend):
        soft = md.pair(lambda k, r: k * (1.5 - r) ** 2, cutoff=1.5, backend=backend)
        fluid = md.langevin(soft, n=30, box=(5, 6), kT=1.0, dt=0.01, pressure=4.0)
        start = fluid.init(jax.random.key(0), 2.0).replace(clock=45)
        return jax.value_and_grad(lambda k: jnp.sin(fluid.advance(k, start, 12).position).sum())(
            2.0
        )

    assert_close(gradient("fused"), gradient("xla"), 1e-10)


def test_a_box_that_shrinks_past_the_cutoff_is_a_fault():
    fluid = md.langevin(SOFT, n=4, box=(3.2, 3.2), kT=0.1, dt=0.01, pressure=50.0)
    with pytest.raises(RuntimeError, match="shrunk to less than twice the cutoff"):
        md.sample(fluid, 1.0, jax.random.key(0), replicas=1, steps=500)


@pytest.mark.extended
@pytest.mark.optimised
@pytest.mark.parametrize("name", ["reweighting", "equilibrium_bptt", "truncated_bptt"])
def test_the_estimators_find_an_ideal_gass_response_to_the_pressure(name):
    """⟨V⟩ = (N + 1) kT / P."""
    gas = md.langevin(NOTHING, n=99, box=(10, 10), kT=1.0, dt=1e-3, pressure=lambda p, time: p)
    volume = lambda p, state, *origin: state.box.prod()
    simulation = getattr(bf, name)(gas, volume, windows=8, steps_per_window=3000, burn_in=2000)
    replicas = jax.vmap(gas.init, (0, None))(jax.random.split(jax.random.key(0), 64), 1.0)
    results, _ = jax.jit(simulation)(1.0, replicas, None)
    assert_mean(np.asarray(results.grad), -100, within=0.25)


def test_relative_entropy_wants_each_frames_box():
    fluid = md.langevin(SOFT, n=9, box=(5, 5), kT=1.0, dt=0.01, pressure=2.0)
    like = fluid.init(jax.random.key(0), 1.0)
    frames = {"position": like.position[None], "box": np.array([[4.0, 6.0]])}
    energy = bf.relative_entropy(frames).reference(fluid, 0.0, like)[0]
    assert_allclose(energy, 2.0 * 24)
    with pytest.raises(ValueError, match="each frame needs its own"):
        bf.relative_entropy(frames["position"]).reference(fluid, 0.0, like)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"periodic": (True, False)}, "axis 1 is open"),
        ({"coupling": "semi"}, "coupling must be one of"),
        ({"coupling": "axes", "pressure": None}, "Give pressure= too"),
        ({"pressure": (1.0, 2.0)}, "pressure must be one number"),
        ({"interaction": SOFT + md.force(lambda _, x: x)}, "needs an equilibrium"),
    ],
)
def test_a_barostat_that_cannot_work_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        md.langevin(**{"interaction": SOFT, "pressure": 1.0} | options, n=4, box=(4, 4), kT=1, dt=1)


def assert_published(samples, value, error):
    """From 8 replicas, one after another."""
    means = np.reshape(samples, (8, -1)).mean(1)
    print(f"{means.mean():.5f} ± {(own := means.std(ddof=1) / 8**0.5):.5f}, for {value} ± {error}")
    assert abs(means.mean() - value) < 2.5 * np.hypot(error, own)


def lennard_jones(params, r):
    return potentials.lennard_jones(r, params, 1.0)


@pytest.mark.slow
def test_lennard_jones_has_its_published_density():
    """Cut and shifted at 2.5, at T = 1 and P = 0.99: 0.7501(4), from Allen and Tildesley."""
    options = {"n": 864, "box": (11.0,) * 3, "kT": 1.0, "dt": 0.005, "pressure": 0.99}
    fluid = md.langevin(md.pair(lennard_jones, cutoff=2.5), **options)
    found = 864 / volumes(fluid, 1.0, replicas=8, frames=200, steps=100, burn_in=3000)
    assert_published(found, 0.7501, 4e-4)


@pytest.mark.slow
def test_lennard_jones_with_tails_has_its_published_energy_and_pressure():
    """Cut at 3, at T = 0.85 and a density of 0.776: −5.5121(5) and 0.0068(18), from NIST."""
    tailed, box = md.pair(lennard_jones, cutoff=3.0, tail=True), ((500 / 0.776) ** (1 / 3),) * 3
    fluid = md.langevin(tailed, n=500, box=box, kT=0.85, dt=0.004)
    frames = md.sample(
        fluid, 1.0, jax.random.key(0), replicas=8, frames=200, steps=100, burn_in=3000
    )
    energy = lambda x: tailed.energy(1.0, x, box=box) / 500
    pressure = lambda x: md.pressure(tailed, 1.0, SimpleNamespace(position=x, box=box), 0.85)
    assert_published(jax.lax.map(energy, frames["position"]), -5.5121, 5e-4)
    assert_published(jax.lax.map(pressure, frames["position"]), 0.0068, 1.8e-3)


@pytest.mark.slow
def test_mw_water_has_its_density_and_energy():
    """At 298 K and 1 atm, from 5.6 ns of 216 molecules in LAMMPS, with `pair_style sw`.

    Those ran under `fix nph` and `fix langevin` in steps of 2 fs. The errors are from 40 ps blocks.
    """
    params, box = {"epsilon": 6.189, "sigma": 2.3925}, (19.0,) * 3
    water = md.pair(mw_water.two_body, cutoff=4.31) + md.triplets(mw_water.three_body, cutoff=4.31)
    options = {"kT": mw_water.KT, "mass": mw_water.MASS, "pressure": mw_water.ATMOSPHERE}
    liquid = md.langevin(water, n=216, box=box, dt=0.1, gamma=0.05, **options)
    frames = md.sample(
        liquid, params, jax.random.key(0), replicas=8, frames=200, steps=200, burn_in=3000
    )
    energy = jax.vmap(lambda x, box: water.energy(params, x, box=box) / 216)
    assert_published(216 * mw_water.GRAMS / frames["box"].prod(1), 0.9976, 1.5e-4)
    assert_published(energy(frames["position"], frames["box"]), -10.0781, 1.3e-3)


@pytest.mark.slow
def test_liquid_butane_has_its_density():
    """TraPPE's, at 354 K and 1.1976 MPa: 496.9 kg/m³, from NIST. In K, Å and g/mol."""
    count, is_end = 150, np.tile([1, 0, 0, 1], 150)
    box = (31.5,) * 3
    position, bonds = md.place_chains(
        count, 4, box=box, bond=1.54, angle=np.radians(114), spacing=3.4
    )
    depth, size = jnp.array([46.0, 98.0]), jnp.array([3.95, 3.75])
    pair = lambda _, r, a, b: potentials.lennard_jones(
        r, jnp.sqrt(depth)[a] * jnp.sqrt(depth)[b], (size[a] + size[b]) / 2
    )
    twist = lambda _, phi: potentials.torsion(phi, [355.03, -68.19, 791.32], [0, np.pi, 0])
    butane = (
        md.pair(pair, cutoff=12.0, per_particle=is_end, exclude=md.exclusions(bonds, 3), tail=True)
        + md.bonds(lambda _, r: potentials.harmonic(r, 2e5, 1.54), bonds)
        + md.angles(
            lambda _, x: potentials.harmonic(x, 62_500, np.radians(114)), md.paths(bonds, 3)
        )
        + md.dihedrals(twist, md.paths(bonds, 4))
    )
    options = {"kT": 354.0, "pressure": 1.1976 / 13.80649, "mass": 14.027 + 1.008 * is_end}
    liquid = md.langevin(butane, n=600, box=box, dt=0.003, positions=position, **options)
    found = (
        count
        * 58.124
        / 6.02214e-4
        / volumes(liquid, replicas=8, frames=60, steps=500, burn_in=6000)
    )
    print(f"{found.mean():.1f} ± {found.mean(1).std(ddof=1) / 8**0.5:.1f}")
    assert found.mean() == pytest.approx(496.9, rel=0.01)


@pytest.mark.extended
@pytest.mark.optimised
def test_reweighting_gives_the_densitys_slope():
    fluid = md.langevin(SOFT, n=48, box=(8, 8), kT=1.0, dt=0.02, pressure=2.0)
    density = lambda k, state: md.density(state)
    simulation = bf.reweighting(fluid, density, windows=200, steps_per_window=200, burn_in=2000)
    replicas = jax.vmap(fluid.init, (0, None))(jax.random.split(jax.random.key(0), 32), 4.0)
    below, here, above = (jax.jit(simulation)(k, replicas, None)[0] for k in (3.7, 4.0, 4.3))
    differences = np.asarray(above.loss - below.loss) / 0.6  # with the same noise
    assert_mean(np.asarray(here.grad), differences.mean(), within=0.15)
