import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bptt_fit.estimators import truncated_bptt
from bptt_fit.estimators.rollout import NON_FINITE_STATE, advance
from bptt_fit.experiments.lennard_jones import experiment
from bptt_fit.md import bond_order, bridge
from bptt_fit.md.bridge import from_jax_md
from bptt_fit.pipeline import fit_bptt
from bptt_fit.runs import train

# Importing jax-md runs deprecated code in its own dependencies.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from jax_md import energy, minimize, partition, rigid_body, simulate, smap, space

# jax-md's own: it sums in float64 where there is none, and mixes integer widths where there is.
pytestmark = [
    pytest.mark.filterwarnings("ignore:Explicitly requested dtype.*float64:UserWarning"),
    pytest.mark.filterwarnings(
        "ignore:scatter inputs have incompatible types.*int64:FutureWarning"
    ),
]

SIDE = 6.0
PARAMS = {"sigma": 1.0, "epsilon": 0.8}
displacement, shift = space.periodic(SIDE)
metric = space.metric(displacement)


def lattice(per_side=5):
    grid = np.indices((per_side, per_side)).reshape(2, -1).T + 0.5
    return jnp.asarray((grid + np.random.default_rng(0).normal(0, 0.03, grid.shape)) * 1.2)


def lennard_jones(params, cutoff=2.0):
    def pair(r):
        safe = energy.lennard_jones(jnp.where(r > 0, r, 1), **params)
        return jnp.where(r > 0, safe, 0)

    return energy.multiplicative_isotropic_cutoff(pair, 0.75 * cutoff, cutoff)


def langevin(energy_fn):
    return simulate.nvt_langevin(energy_fn, shift, 2.0**-8, kT=1.0, gamma=1.0)


def spread(params, state):
    return jnp.cos(state.position).sum()


def start(dynamics, params, replicas=1):
    keys = jax.random.split(jax.random.key(0), replicas)
    return jax.jit(jax.vmap(dynamics.init, (0, None)))(keys, params)


def run(dynamics, params, loss=spread, windows=1, steps=10):
    simulation = truncated_bptt(dynamics, loss, windows=windows, steps_per_window=steps)
    state = start(dynamics, params)
    return lambda params: simulation(params, state, None)[0]


def faults_after(dynamics, steps):
    @jax.jit
    def faults(params):
        state = dynamics.init(jax.random.key(0), params)
        return dynamics.faults(params, advance(dynamics, params, state, steps))

    return raised(faults(PARAMS))


def raised(flags):
    return {sentence for sentence, flag in flags.items() if flag.any()}


def assert_matches_finite_differences(simulate_at, params):
    results = simulate_at(params)
    assert not raised(results.faults) | raised(results.cautions)
    for name, value in params.items():
        h = 1e-5 * value  # near the cube root of the precision, where the difference errs least
        up, down = (simulate_at({**params, name: x}).loss for x in (value + h, value - h))
        assert abs(results.grad[name]) > 1e-4
        np.testing.assert_allclose(results.grad[name], (up - down) / (2 * h), rtol=1e-5)
    floats = [x for x in jax.tree.leaves(results.state) if jnp.issubdtype(x.dtype, jnp.floating)]
    assert {x.dtype for x in floats} == {np.dtype("float64")}


def warm_nve(energy_fn):
    init_fn, apply_fn = simulate.nve(energy_fn, shift, 5e-3)
    return partial(init_fn, kT=1.0, mass=2.0), apply_fn


SIMULATORS = {
    "nve": warm_nve,
    "nvt_langevin": langevin,
    "nvt_nose_hoover": lambda u: simulate.nvt_nose_hoover(u, shift, 5e-3, 1.0, 2, 1, 1),
    "brownian": lambda u: simulate.brownian(u, shift, 2e-4, 1.0, gamma=1.0),
}


@pytest.mark.parametrize(
    "name",
    ["nve", *(pytest.param(name, marks=pytest.mark.extended) for name in list(SIMULATORS)[1:])],
)
def test_gradient_matches_finite_differences(name, x64):
    make = lambda params: SIMULATORS[name](smap.pair(lennard_jones(params), metric))
    assert_matches_finite_differences(run(from_jax_md(make, lattice()), PARAMS), PARAMS)


@pytest.mark.extended
def test_barostat_refreshes_forces_in_its_current_box(x64):
    displace, move = space.periodic_general(SIDE)

    def make(params):
        energy_fn = energy.soft_sphere_pair(displace, sigma=1.5, epsilon=params["epsilon"])
        chain = {"chain_length": 2, "chain_steps": 1, "sy_steps": 1, "tau": 0.1}
        init_fn, apply_fn = simulate.npt_nose_hoover(energy_fn, move, 5e-3, 5.0, 1.0, chain, chain)
        return partial(init_fn, box=SIDE), apply_fn

    dynamics = from_jax_md(make, lattice() / SIDE)
    later = jax.jit(lambda p: advance(dynamics, p, dynamics.init(jax.random.key(0), p), 20))(PARAMS)
    assert later.box[0, 0] < 0.99 * SIDE
    np.testing.assert_allclose(dynamics.refresh(PARAMS, later).force, later.force, atol=1e-12)


@pytest.mark.extended
@pytest.mark.parametrize("dimension", [2, 3])
def test_rigid_bodies(dimension, x64):
    centres = jnp.pad(lattice(2), ((0, 0), (0, dimension - 2)))
    if dimension == 2:
        shape, orientation = rigid_body.square, jnp.arange(4.0)
    else:
        q = jax.random.normal(jax.random.key(1), (4, 4))
        shape = rigid_body.tetrahedron
        orientation = rigid_body.Quaternion(q / jnp.linalg.norm(q, axis=1, keepdims=True))

    def make(params):
        points = energy.soft_sphere_pair(displacement, sigma=1.0, epsilon=params["epsilon"])
        init_fn, apply_fn = simulate.nve(rigid_body.point_energy(points, shape), shift, 2e-2)
        return partial(init_fn, kT=0.1, mass=shape.mass()), apply_fn

    dynamics = from_jax_md(make, rigid_body.RigidBody(centres, orientation), box=SIDE)
    loss = lambda params, state: spread(params, state) + jnp.sin(state.orientation).sum()
    assert_matches_finite_differences(run(dynamics, {"epsilon": 5.0}, loss), {"epsilon": 5.0})


@pytest.mark.extended
def test_cached_force_is_recomputed_inside_the_window():
    make = lambda p: simulate.nve(lambda x: p["k"] * (x**2).sum() / 2, space.free()[1], 0.1)
    simulate_at = run(
        from_jax_md(make, [[1.0]]), {"k": 1.0}, lambda p, state: state.position[0, 0], steps=1
    )
    results = simulate_at({"k": 4.0})
    np.testing.assert_allclose(results.loss, 0.98, rtol=1e-6)
    np.testing.assert_allclose(results.grad["k"], -0.005, rtol=1e-6)


@pytest.mark.extended
@pytest.mark.parametrize("listed", [False, True])
def test_nan_gradient_of_lennard_jones_is_explained(listed):
    def make(params):
        if listed:
            return langevin(energy.lennard_jones_neighbor_list(displacement, SIDE, **params)[1])
        return langevin(energy.lennard_jones_pair(displacement, **params))

    neighbor_fn, _ = energy.lennard_jones_neighbor_list(displacement, SIDE)
    neighbors = neighbor_fn.allocate(lattice()) if listed else None
    dynamics = from_jax_md(make, lattice(), neighbors=neighbors)
    optimizer = optax.sgd(0.1)
    step = fit_bptt(
        truncated_bptt(dynamics, spread, windows=1, steps_per_window=2), optimizer.update
    )
    _, _, results, _, _ = step(PARAMS, optimizer.init(PARAMS), start(dynamics, PARAMS), None)
    assert results.info.rejected
    assert raised(results.cautions) == {bridge.NAN_GRADIENT}
    assert bridge.NAN_GRADIENT in raised(results.info.reasons)


@pytest.mark.extended
def test_nan_coordinate_is_flagged_though_the_energy_is_finite():
    energy_fn = lambda params: energy.soft_sphere_pair(displacement, **params)
    dynamics = from_jax_md(lambda p: langevin(energy_fn(p)), lattice().at[0, 0].set(jnp.nan))
    results = run(dynamics, PARAMS, lambda p, state: energy_fn(p)(state.position))(PARAMS)
    assert jnp.isfinite(results.loss).all()
    assert raised(results.faults) == {NON_FINITE_STATE}


def listed_fluid(simulator=langevin, cutoff=2.0, format=partition.Dense):
    neighbor_fn = partition.neighbor_list(displacement, SIDE, cutoff, 0.4, 1.5, format=format)
    neighbors = neighbor_fn.allocate(lattice())
    make = lambda params: simulator(smap.pair_neighbor_list(lennard_jones(params), metric))
    return from_jax_md(make, lattice(), neighbors=neighbors)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "format"), [("nvt_langevin", partition.OrderedSparse), ("brownian", partition.Dense)]
)
def test_neighbour_list_agrees_with_all_pairs(name, format, x64):
    dense = from_jax_md(lambda p: SIMULATORS[name](smap.pair(lennard_jones(p), metric)), lattice())
    expected, actual = (
        run(dynamics, PARAMS, windows=4, steps=50)(PARAMS)
        for dynamics in (dense, listed_fluid(SIMULATORS[name], format=format))
    )
    assert not raised(actual.faults)
    assert (actual.state.neighbors.reference_position != lattice()).any()
    np.testing.assert_allclose(actual.grad["sigma"], expected.grad["sigma"], rtol=1e-8)


@pytest.mark.extended
def test_neighbour_overflow_is_a_fault():
    neighbor_fn = partition.neighbor_list(displacement, SIDE, 1.2, 0.2, 1.0)
    make = lambda p: langevin(smap.pair_neighbor_list(energy.soft_sphere, metric, **p))
    crowded = from_jax_md(make, lattice() / 2, neighbors=neighbor_fn.allocate(lattice()))
    assert faults_after(crowded, 1) == {bridge.LIST_OVERFLOW}


@pytest.mark.extended
def test_potential_that_outreaches_the_list_is_a_fault():
    assert faults_after(listed_fluid(cutoff=1.3), 10) == {bridge.LIST_TOO_SHORT}


def trap(params):
    return langevin(lambda x: params["sigma"] * (x**2).sum())


@pytest.mark.extended
def test_init_fn_that_moves_the_particles_is_a_fault():
    def make(params):
        init_fn, apply_fn = trap(params)
        return lambda key, x: init_fn(key, jax.random.uniform(key, x.shape)), apply_fn

    assert faults_after(from_jax_md(make, lattice()), 0) == {bridge.MOVED_BY_INIT}


@pytest.mark.extended
def test_state_has_its_own_start_the_box_and_the_simulators_fields():
    dynamics = from_jax_md(trap, lambda key: jax.random.uniform(key, (3, 2)), box=SIDE)
    state = start(dynamics, PARAMS, replicas=2)
    assert (state.position[0] != state.position[1]).all()
    np.testing.assert_array_equal(state.box, np.full((2, 2), SIDE))
    np.testing.assert_allclose(state.force, -2 * state.position)


@pytest.mark.extended
def test_observables_read_a_bridged_state():
    square = np.indices((6, 6), float).reshape(2, -1).T
    state = from_jax_md(trap, square, box=SIDE).init(jax.random.key(0), PARAMS)
    assert bond_order(state, 4) > 0.9


def test_errors_name_the_cure():
    key = jax.random.key(0)
    with pytest.raises(AttributeError, match="Pass box="):
        _ = from_jax_md(trap, lattice()).init(key, PARAMS).box
    with pytest.raises(ValueError, match="2 sides"):
        from_jax_md(trap, lattice(), box=(1.0, 2.0, 3.0)).init(key, PARAMS)
    with pytest.raises(ValueError, match=r"floats \[n, d\]"):
        from_jax_md(trap, [[1, 2]]).init(key, PARAMS)
    with pytest.raises(TypeError, match="allocate"):
        from_jax_md(trap, lattice(), neighbors=partition.neighbor_list(displacement, SIDE, 1.0))


@pytest.mark.extended
def test_lennard_jones_experiment_recovers_sigma(tmp_path):
    settings = {"sigma": 1.05, "start": 0.9, "iterations": 25}
    fit = train(experiment, out=tmp_path / "run.h5", settings=settings, quiet=True)
    np.testing.assert_allclose(fit.params["sigma"], 1.05, rtol=0.02)


@pytest.mark.extended
def test_importing_the_bridge_does_not_import_jax_md():
    code = "import sys, bptt_fit.md.bridge; sys.exit('jax_md' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.extended
def test_a_minimiser_takes_no_key():
    bowl = lambda centre: lambda x: jnp.sum((x - centre) ** 2)
    make = lambda centre: minimize.fire_descent(bowl(centre), space.free()[1])
    dynamics = from_jax_md(make, np.zeros((2, 2)))
    settled = jax.jit(lambda c: advance(dynamics, c, dynamics.init(jax.random.key(0), c), 200))
    np.testing.assert_allclose(settled(1.5).position, 1.5, atol=1e-3)
