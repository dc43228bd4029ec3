"""The stress tensor, tail corrections and the enthalpy."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bptt_fit import md
from bptt_fit.md import potentials
from tests.md.term_cases import CASES
from tests.md.test_backends import assert_close

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "backend"), [("metal", "fused"), ("metal", "xla"), ("molecules", "fused")]
)
def test_the_stress_is_the_energys_slope_in_each_strain(name, backend):
    case = CASES[name]
    interaction = case.interaction(48, backend)
    state = case.dynamics(48, backend).init(jax.random.key(0), case.params)
    found = md.stress(interaction, case.params, state)

    def energy(strain):
        position, box = (x @ (np.eye(3) + strain) for x in (state.position, np.diag(state.box)))
        return interaction.energy(case.params, position, box=box)

    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    slopes = np.reshape([(energy(x) - energy(-x)) / 2e-6 for x in steps], (3, 3))
    assert_allclose(
        found, (state.momentum.T @ state.momentum - slopes) / state.box.prod(), atol=1e-6
    )


@pytest.mark.extended
def test_the_stress_has_the_pressures_trace_and_gradient():
    case = CASES["flat swimmers"]
    interaction = case.interaction(48, "fused")
    state = case.dynamics(48, "fused").init(jax.random.key(0), case.params)
    trace = lambda params: md.stress(interaction, params, state, 0.5).trace() / 2
    pressure = lambda params: md.pressure(interaction, params, state, 0.5)
    assert_close(*(jax.value_and_grad(f)(case.params) for f in (trace, pressure)), 1e-10)


def test_a_whole_energy_of_the_sides_has_no_shear_stress():
    state = SimpleNamespace(position=np.ones((3, 2)), box=(2.0, 5.0))
    with pytest.warns(UserWarning, match="shear stresses are NaN"):
        found = md.stress(md.whole(lambda _, x, box: box[0] ** 2), None, state, 0.0)
    assert_allclose(found, [[-0.8, np.nan], [np.nan, 0]])


@pytest.mark.extended
def test_the_tails_of_a_lennard_jones_mixture_have_their_closed_forms():
    species, depth = np.arange(30) % 3 // 2, np.array([[1.0, 0.5], [0.5, 2.0]])
    pair = lambda sigma, r, a, b: potentials.lennard_jones(r, jnp.asarray(depth)[a, b], sigma)
    terms = [md.pair(pair, cutoff=3.0, per_particle=species, tail=x) for x in (True, False)]
    fluids = [md.langevin(x, n=30, box=(8, 8, 8), kT=1.0, dt=0.005) for x in terms]
    state = fluids[0].init(jax.random.key(0), 1.1)
    gain = lambda function: function(terms[0]) - function(terms[1])
    scale, x = np.pi * depth[species][:, species].sum() * 1.1**3 / 512, 1.1 / 3
    energy = gain(lambda term: term.energy(1.1, state.position, box=state.box))
    assert_allclose(energy, 8 / 3 * scale * (x**9 / 3 - x**3), 1e-10)
    pressure = gain(lambda term: md.pressure(term, 1.1, state))
    assert_allclose(pressure, 16 / 3 * scale / 512 * (2 / 3 * x**9 - x**3), 1e-10)
    assert_allclose(fluids[0].energy(1.1, state) - fluids[1].energy(1.1, state), pressure * 512)


@pytest.mark.parametrize(
    ("fn", "periodic", "cause"),
    [(lambda _, r: 1 / r, True, r"faster than 1/r\^2"), (lambda _, r: r**-6, False, "periodic")],
)
def test_a_tail_that_means_nothing_is_refused(fn, periodic, cause):
    with pytest.raises(ValueError, match=cause):
        md.pair(fn, cutoff=2.0, tail=True).energy(None, np.eye(2), box=(5, 5), periodic=periodic)


def test_the_density_and_the_enthalpy():
    field = md.field(lambda _, x, frame: 2.0, oriented=True)
    options = {"n": 5, "box": [(2, 0, 0), (1, 3, 0), (1, 1, 4)], "kT": 0.7, "dt": 0.1, "mass": 3.0}
    gas = md.langevin(field, **options)
    state = gas.init(jax.random.key(0), None)
    assert md.density(state) == pytest.approx(5 / 24)
    assert md.enthalpy(field, None, state, 0.5, kT=0.7) == pytest.approx(10 + 15 * 0.7 + 12)
    assert md.enthalpy(field, None, state, 0.5) == pytest.approx(
        22 + gas.kinetic_energy(None, state)
    )
