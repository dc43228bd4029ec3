"""Inputs on which differentiable particle codes usually go wrong, or fail silently."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bptt_fit as bf
from bptt_fit import md
from bptt_fit.md import potentials

KEY = jax.random.key(0)
each_backend = pytest.mark.parametrize("backend", ["fused", "xla"])


def lennard_jones(p, r):
    return potentials.lennard_jones(r, p["epsilon"], p["sigma"])


def oscillator(backend, dt=0.1):
    trap = md.field(lambda p, x: p["k"] / 2 * x[0] ** 2, backend=backend)
    return md.nve(trap, n=1, box=(9, 9), kT=0, dt=dt, positions=[[1, 0]])


def raised(flags):
    return " ".join(sentence for sentence, flag in flags.items() if np.any(flag))


def experiment_of(dynamics, loss, params, rate=0.1, **window):
    simulation = bf.truncated_bptt(
        dynamics, loss, **{"windows": 1, "steps_per_window": 1, **window}
    )
    optimizer = optax.adam(rate)
    step = bf.fit_bptt(simulation, optimizer.update)
    return lambda: bf.Experiment(step, params, optimizer.init, dynamics.init, replicas=2)


@each_backend
def test_masked_pairs_leave_the_lennard_jones_gradient_right(x64, backend):
    """One pair is in range, and the rest of the list is padding."""
    position = np.pad(3.0 * np.indices((6, 6)).reshape(2, -1).T, ((0, 1), (0, 0)))
    position[-1] = (1.2, 0)
    interaction = md.pair(lennard_jones, cutoff=1.5, backend=backend)
    energy = lambda p: interaction.energy(p, position, box=(18, 18))
    gradient = jax.jit(jax.grad(energy))({"epsilon": 2.0, "sigma": 1.0})
    sixth = 1.2**-6
    assert gradient["epsilon"] == pytest.approx(4 * (sixth**2 - sixth), rel=1e-12)
    assert gradient["sigma"] == pytest.approx(8 * (12 * sixth**2 - 6 * sixth), rel=1e-12)


@pytest.mark.extended
def test_forward_mode_passes_through_rotation(x64):
    field = md.field(lambda p, x, frame: p * frame[0, 2], oriented=True)
    dynamics = md.langevin(field, n=2, box=(5, 5, 5), kT=1.0, dt=0.05)
    state = dynamics.init(KEY, 2.0)
    turned = lambda p: dynamics.advance(p, state, 10).orientation
    jvp = jax.jit(lambda p: jax.jvp(turned, [p], [1.0]))
    expected = (jvp(2 + 1e-6)[0] - jvp(2 - 1e-6)[0]) / 2e-6
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(jvp(2.0)[1], expected, atol=1e-8)


@each_backend
def test_a_window_starts_with_the_new_force_and_stays_in_float64(x64, backend):
    dynamics = oscillator(backend)
    state = jax.vmap(dynamics.init, (0, None))(KEY[None], {"k": 1.0})
    loss = lambda params, state: state.position[0, 0]
    simulation = bf.truncated_bptt(dynamics, loss, windows=1, steps_per_window=1)
    results, _ = simulation({"k": 4.0}, state, None)
    assert results.loss.item() == pytest.approx(0.98, rel=1e-15, abs=0)
    assert results.grad["k"].item() == pytest.approx(-0.005, rel=1e-15, abs=0)
    assert results.state.time.item() == 0.1


@each_backend
def test_a_nan_coordinate_spoils_its_replica_alone(backend):
    params = {"epsilon": 1.0, "sigma": 1.0}
    interaction = md.pair(lennard_jones, cutoff=2.5, backend=backend)
    dynamics = md.langevin(interaction, n=4, box=(6, 6), kT=1.0, dt=0.005)
    state = jax.vmap(dynamics.init, (0, None))(jax.random.split(KEY), params)
    state = state.replace(position=state.position.at[1, 2, 0].set(np.nan))
    loss = lambda params, state: params["epsilon"]
    simulation = bf.truncated_bptt(dynamics, loss, windows=1, steps_per_window=2)
    faults = simulation(params, state, None)[0].faults
    assert not raised({sentence: flag[0] for sentence, flag in faults.items()})
    assert "NaN" in raised({sentence: flag[1] for sentence, flag in faults.items()})
    assert np.isnan(interaction.energy(params, state.position[1], box=(6, 6)))


def test_a_full_neighbour_list_grows_or_says_so():
    position = np.random.default_rng(0).uniform(0, 1, (100, 2))
    crowded = partial(md.pair, lambda p, r: p + 0 * r, cutoff=2.0, max_neighbors=4)
    assert crowded(backend="fused").energy(1.0, position, box=(9, 9)) == 100 * 99 / 2

    interaction = crowded(backend="xla")
    with pytest.raises(ValueError, match="raise max_neighbors"):
        interaction.energy(1.0, position, box=(9, 9))
    assert np.isnan(jax.jit(lambda x: interaction.energy(1.0, x, box=(9, 9)))(position))
    dynamics = md.nve(interaction, n=100, box=(9, 9), kT=0, dt=0.1, positions=position)
    state = dynamics.step(1.0, dynamics.init(KEY, 1.0))
    assert "raise max_neighbors" in raised(dynamics.faults(1.0, state))
    assert np.isnan(state.position).all()


def test_a_range_that_grows_past_the_cutoff_stops_the_fit(tmp_path):
    pair = md.pair(lambda p, r: potentials.lennard_jones(r, 1.0, p["sigma"]), cutoff=2.5)
    dynamics = md.langevin(pair, n=4, box=(6, 6), kT=1.0, dt=0.005)
    experiment = experiment_of(dynamics, lambda p, _: -p["sigma"], {"sigma": 1.0})
    with pytest.raises(RuntimeError, match=r"beyond its cutoff of 2\.5.*Raise the cutoff"):
        bf.train(experiment, 30, tmp_path / "run.h5", quiet=True)
    assert 1.2 < bf.load(tmp_path / "run.h5")["params/sigma"][-1] < 1.6


def ellipsoids(p, dr, frame_i, frame_j):
    q1, q2 = (frame.T * p["eigvals"] / 4 @ frame for frame in (frame_i, frame_j))
    return 10 * jnp.maximum(1 - md.ellipsoid_contact(dr, q1, q2), 0) ** 2


def rods():
    return md.langevin(md.oriented_pair(ellipsoids, cutoff=2.0), n=2, box=(6,) * 3, kT=1, dt=0.005)


def test_an_ellipsoids_axis_past_the_cutoff_is_a_caution():
    cautions = jax.jit(rods().cautions)
    shape = lambda length, axis: {"eigvals": np.roll([length**2, 0.05, 0.05], axis)}
    for axis in range(3):
        assert not raised(cautions(shape(1.95, axis)))
        assert "beyond its cutoff" in raised(cautions(shape(2.2, axis)))


@pytest.mark.extended
def test_an_ellipsoid_that_grows_past_the_cutoff_stops_the_fit(tmp_path):
    params = {"eigvals": jnp.array([3.0, 0.3, 0.3])}
    experiment = experiment_of(rods(), lambda p, _: -p["eigvals"][0], params)
    with pytest.raises(RuntimeError, match="beyond its cutoff"):
        bf.train(experiment, 30, tmp_path / "run.h5", quiet=True)


def test_a_cutoff_above_half_the_box_is_refused_or_flagged():
    interaction, params = md.pair(lennard_jones, cutoff=2.5), {"epsilon": 1.0, "sigma": 1.0}
    with pytest.raises(ValueError, match="more than half of the box"):
        md.langevin(interaction, n=4, box=(9, 4.9), kT=1.0, dt=0.005)
    dynamics = md.langevin(interaction, n=4, box=(6, 6), kT=1.0, dt=0.005)
    state = dynamics.init(KEY, params).replace(box=(9, 4.9))
    with pytest.raises(ValueError, match="more than half of the box"):
        dynamics.step(params, state)
    assert "less than twice the cutoff" in raised(jax.jit(dynamics.faults)(params, state))
    energy = lambda box: interaction.energy(params, state.position, box=box)
    with pytest.raises(ValueError, match="more than half of the box"):
        energy(state.box)
    assert np.isnan(jax.jit(energy)(state.box))


@each_backend
def test_a_soft_core_and_a_spring_are_smooth_where_particles_coincide(backend):
    interaction = md.pair(lambda p, r: jnp.exp(-r * r), cutoff=2, backend=backend)
    interaction += md.bonds(lambda p, r: potentials.harmonic(r, 5.0), [(0, 1)])
    dynamics = md.brownian(interaction, n=2, box=(5, 5), kT=0, dt=0.1, positions=np.eye(2))
    state = dynamics.init(KEY, None)
    moved = lambda x: dynamics.step(None, state.replace(position=x)).position[0, 0]
    value, gradient = jax.jit(jax.value_and_grad(moved))(jnp.ones((2, 2)))
    assert value == 1
    np.testing.assert_allclose(gradient, [[0.7, 0], [0.3, 0]], atol=1e-6)


def test_cooling_to_zero_keeps_the_gradient_right_and_below_zero_is_a_fault(x64):
    trap, kT = md.field(lambda p, x: x @ x), lambda p, time: p * jnp.maximum(1 - time, 0)
    dynamics = md.langevin(trap, n=2, box=(9, 9), kT=kT, dt=0.1, positions=np.zeros((2, 2)))

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def spread(p):
        state = dynamics.advance(p, dynamics.init(KEY, p), 20)
        return jnp.sum(state.position**2), state

    # The system is linear, so under frozen noise x² is proportional to kT.
    (value, state), gradient = spread(0.5)
    assert gradient == pytest.approx(float(value) / 0.5, rel=1e-12)
    assert "below zero" in raised(dynamics.faults(-0.5, state.replace(time=0.5)))


def test_particles_that_fly_apart_are_a_fault():
    dynamics = oscillator("fused", dt=3.0)
    state = dynamics.init(KEY, {"k": 1.0})
    assert not raised(dynamics.faults({"k": 1.0}, state))
    assert "Lower dt" in raised(dynamics.faults({"k": 1.0}, dynamics.step({"k": 1.0}, state)))


@each_backend
def test_a_long_gradient_stores_only_states(backend):
    params = {"epsilon": 1.0, "sigma": 1.0}
    interaction = md.pair(lennard_jones, cutoff=2.5, backend=backend)
    dynamics = md.langevin(interaction, n=32, box=(5, 5, 5), kT=1.0, dt=0.005)
    loss = lambda params, state: dynamics.advance(params, state, 1000).position.sum()
    state = jax.eval_shape(dynamics.init, KEY, params)
    memory = jax.jit(jax.grad(loss)).lower(params, state).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes <= 2.4e6


def lopsided(p, dr, frame_i, frame_j):
    """The bond as j sees it lacks its minus sign."""
    return p["depth"] * jnp.exp(-4 * dr @ dr) * ((frame_i @ dr)[0] + (frame_j @ dr)[0])


@pytest.mark.parametrize("box", [(5, 5), (5, 5, 5)])
def test_an_asymmetric_function_is_refused_however_it_is_called(box, tmp_path):
    interaction, params = md.oriented_pair(lopsided, cutoff=2.0), {"depth": 1.0}
    dynamics = md.langevin(interaction, n=2, box=box, kT=1.0, dt=0.01)
    turns = np.ones((2, 4) if len(box) == 3 else 2)
    experiment = experiment_of(dynamics, lambda p, state: state.position.sum(), params)
    for call in (
        lambda: interaction.energy(params, np.eye(2, len(box)), turns, box=box),
        lambda: jax.jit(dynamics.init)(KEY, params),
        lambda: bf.train(experiment, 1, tmp_path / "run.h5", quiet=True),
    ):
        with pytest.raises(ValueError, match="not symmetric under exchange"):
            call()


def mixture(species):
    fn = lambda p, r, a, b: p["table"][a, b] * potentials.wca(r)
    interaction = md.pair(fn, cutoff=1.2, per_particle=species)
    return md.langevin(interaction, n=4, box=(5, 5), kT=1.0, dt=0.005)


def test_an_asymmetric_table_is_refused_and_later_is_a_caution(tmp_path):
    dynamics, params = mixture([0, 1, 0, 1]), {"table": np.array([[1.0, 2.0], [3.0, 1.0]])}
    with pytest.raises(ValueError, match="table of species must be symmetric"):
        dynamics.init(KEY, params)
    experiment = experiment_of(dynamics, lambda p, state: p["table"].sum(), params)
    with pytest.raises(ValueError, match="table of species must be symmetric"):
        bf.train(experiment, 1, tmp_path / "run.h5", quiet=True)
    cautions = jax.jit(dynamics.cautions)(params)
    assert any(flag for sentence, flag in cautions.items() if "must be symmetric" in sentence)


def test_a_symmetric_matrix_of_traced_parameters_is_accepted():
    sites = np.array([[0.5, 0], [0, 0.5]])

    def fn(p, dr, frame_i, frame_j):
        return (sites @ frame_i @ dr) @ p @ (sites @ frame_j @ dr)

    dynamics = md.nve(md.oriented_pair(fn, cutoff=2.0), n=2, box=(5, 5), kT=1.0, dt=0.01)
    assert jax.jit(dynamics.init)(KEY, jnp.eye(2)).orientation.shape == (2,)


def test_species_numbered_from_one_are_refused():
    dynamics = mixture([1, 2, 1, 2])
    for init in (dynamics.init, jax.jit(dynamics.init)):
        with pytest.raises(ValueError, match="Number species from 0"):
            init(KEY, {"table": np.ones((2, 2))})
