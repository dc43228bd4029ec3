"""Curves, the splines that they bring, and what is refused before a fit starts."""

import math
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import cg
from bptt_fit.cg import histograms
from bptt_fit.cg.points import StatePoint
from bptt_fit.cg.splines import Spline

R, LENGTH, THETA = np.arange(151) / 100, np.arange(500) / 1000, np.arange(180) + 0.5
G = np.exp(-4 * ((0.35 / R.clip(0.1)) ** 12 - (0.35 / R.clip(0.1)) ** 6))
BOND = LENGTH**2 * np.exp(-0.5 * ((LENGTH - 0.25) / 0.01) ** 2)
ANGLE = np.sin(np.radians(THETA)) * np.exp(-4 * np.cos(np.radians(THETA)))


@pytest.fixture
def trimers():
    corners = np.indices((3, 3, 3)).reshape(3, -1).T[:, None]
    position = (corners + np.outer([0, 0.25, 0.5], [1, 0, 0])).reshape(-1, 3)
    bonds = [(k, k + 1) for k in range(81) if k % 3 < 2]
    return cg.System(position, ["A"] * 81, box=(3, 3, 3), kT=2.5, mass=30.0, bonds=bonds)


@pytest.mark.parametrize(
    ("target", "x", "energy"),
    [
        (
            cg.bond("A", "A", (LENGTH, 7 * BOND)),
            np.linspace(0.22, 0.28),
            lambda r: ((r - 0.25) / 0.01) ** 2 / 2,
        ),
        (cg.angle("A", "A", "A", (THETA, ANGLE)), np.linspace(1.4, 3.1), lambda x: 4 * np.cos(x)),
        (
            cg.dihedral(
                *"AAAA",
                (np.arange(0, 361, 3), np.exp(2 * np.sin(np.radians(np.arange(0, 361, 3))))),
            ),
            np.linspace(-np.pi, np.pi),
            lambda x: -2 * np.sin(x),
        ),
    ],
)
def test_a_start_is_the_boltzmann_inverse_in_any_height_and_in_degrees(target, x, energy):
    assert target.curve.y.sum() * target.curve.spacing == pytest.approx(1, abs=1e-3)
    assert np.ptp(Spline.of(target.key, target.curve).start(x) - energy(x)) < 0.1


@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_core_keeps_rising_whatever_the_fit_adds(noise):
    random = np.random.default_rng(0)
    target = cg.rdf("A", "A", (R, G + noise * random.normal(size=151) * (G + 0.1)), cutoff=1.0)
    spline, r = Spline.of(target.key, target.curve), np.linspace(0, 0.28)
    energy = spline.start(r) + spline.basis(r) @ random.normal(size=spline.size)
    assert (np.diff(energy) < 0).all() and energy[0] > 50
    assert spline.size < 35
    assert not (spline.start(np.ones(1)).any() or spline.basis(np.ones(1)).any())


def test_histograms_count_as_numpy_does():
    position, types = np.random.default_rng(0).uniform(0, 2.4, (3, 90, 3)), np.array([*"AB"] * 45)
    bonds = np.arange(90).reshape(-1, 2)
    system = cg.System(position[0], types, box=(2.4,) * 3, kT=1, mass=1, bonds=bonds)
    frames = {"position": position, "box": system.box}
    targets = [cg.rdf(*two, frames, cutoff=1.1) for two in ("AA", "BA")]
    found = histograms.measured(system, targets, frames)
    r = np.linalg.norm((position[:, None] - position[:, :, None] + 1.2) % 2.4 - 1.2, axis=-1)
    r[:, np.arange(90)[:, None] // 2 == np.arange(90) // 2] = 9
    for target, others in zip(targets, (slice(0, None, 2), slice(1, None, 2)), strict=True):
        curve = found[target.key]
        ideal = 3 * 45**2 * np.diff(4 / 3 * np.pi * curve.edges**3) / 2.4**3
        assert_allclose(curve.y, np.histogram(r[:, ::2, others], curve.edges)[0] / ideal, 1e-4)


GAS = """
units real
region box block 0 24 0 24 0 24
create_box 2 box
create_atoms 1 random 40 1 box
create_atoms 2 random 60 2 box
mass * 30
pair_style zero 11.5
pair_coeff * *
compute g all rdf 110 1 1 1 2 2 2 cutoff 11
fix g all ave/time 1 1 1 c_g[*] file rdf.out mode vector
dump 1 all custom 1 gas.dump id type x y z
dump_modify 1 format float %.12g
run 0
"""


@pytest.mark.extended
def test_curves_from_lammps_are_those_of_its_frames(tmp_path, program):
    subprocess.run([program("lmp")], input=GAS.encode(), cwd=tmp_path, check=True)
    frames, path = bf.read_frames(tmp_path / "gas.dump"), tmp_path / "rdf.out"
    types = ["1"] * 40 + ["2"] * 60
    system = cg.System(frames.position[0] / 10, types, box=(2.4,) * 3, kT=1, mass=30)
    with pytest.raises(ValueError, match=r"columns=\(1, 2\)"):
        cg.rdf("1", "1", path, cutoff=1.1, units="real")
    for pair, column in {"11": 2, "12": 4, "22": 6}.items():
        targets = (
            cg.rdf(*pair, path, cutoff=1.1, columns=(1, column), units="real"),
            cg.rdf(*pair, frames, cutoff=1.1, units="real"),
        )
        theirs, ours = (StatePoint.of(system, [x], 0.001).curves[x.key] for x in targets)
        assert_allclose(theirs, ours, rtol=1e-4)


def test_forces_from_lammps_are_converted():
    frames = {"position": np.ones((1, 2, 3)), "box": (20, 20, 20), "force": np.ones((1, 2, 3))}
    found = cg.forces(frames, units="real").frames
    assert_allclose([found[name].mean() for name in frames], [0.1, 2, 41.84])


def fit(system, rdf=(R, G), bond=(LENGTH, BOND), cutoff=1.0, name="A", more=(), **options):
    bonds = [cg.bond("A", "A", bond)] if bond else []
    targets = [cg.rdf("A", name, rdf, cutoff=cutoff), *bonds, *more]
    return cg.fit(system, targets, **{"dt": 0.004} | options)


def spring(energy):
    return {"bond": None, "fixed": [cg.term("A", "A", energy=energy)]}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"rdf": (10 * R, G)}, 'units="real" .* in Å'),
        ({"rdf": "beads.LAMMPSTRJ"}, "is a trajectory.* bf.read_frames"),
        ({"bond": {"position": np.ones((2, 81, 3)), "box": (30, 30, 30)}}, 'units="real"'),
        ({"rdf": (10 * R, G), "cutoff": 10}, "in Å"),
        ({"bond": (10 * LENGTH, BOND)}, "in Å"),
        ({"rdf": (R, 1.1 * G)}, "not normalised"),
        ({"rdf": (R, R**2 * G)}, "not normalised"),
        ({"bond": (LENGTH, -np.log(BOND + 1e-9) - 10)}, "must be a distribution"),
        ({"bond": (LENGTH, (LENGTH - 0.25) ** 2)}, "like a potential"),
        (spring(lambda r: 90 * (r - 2.5) ** 2), "fixed term .* around 2.5.* in Å"),
        (spring(lambda r: 9e5 * (r - 0.25) ** 2), "too long .* vibrates in 0.018 ps"),
        (spring(math.exp), "Use NumPy's"),
        (spring(abs) | {"bond": (LENGTH, BOND)}, "give it a cutoff="),
        ({"fixed": [cg.term(*"AAA", energy=lambda x: 0.01 * (x - 150) ** 2)]}, "take radians"),
        ({"fixed": cg.term("A", "A", energy=abs)}, "must be a list"),
        ({"name": "A1"}, "no bead of type 'A1'.* topology: A"),
        ({"cutoff": 1.51}, "past half of the box, 1.5 nm.* 28 molecules"),
        ({"dt": 2}, "in ps"),
        ({"dt": 0.04}, "too long for the bond A A"),
        ({"more": [cg.dihedral(*"AAAA", (2 * THETA, ANGLE))]}, "has no dihedral A A A A"),
        ({"more": [cg.density(0.65)]}, "in kg/m³"),
        ({"more": [cg.pressure(1), cg.density(150)]}, "two targets"),
        ({"more": [cg.term("A", "A", energy=abs)]}, "goes in fixed="),
        ({"bond": {"position": np.ones((2, 7, 3)), "box": (3, 3, 3)}}, "cg.map_frames"),
    ],
)
def test_a_mistake_is_named_before_the_fit(trimers, given, cause):
    with pytest.raises(ValueError, match=cause):
        fit(trimers, **given)


def test_a_pressure_in_pascals_is_refused():
    with pytest.raises(ValueError, match="in bar"):
        cg.pressure(101325)


def test_bonded_pairs_in_a_curve_are_noticed(trimers):
    with pytest.raises(UserWarning, match="peak at the length of their bond"):
        fit(trimers, rdf=(R, G + 5 * np.exp(-(((R - 0.25) / 0.01) ** 2))))


def test_knots_lie_further_apart_than_a_bond_moves_in_a_step():
    target = cg.bond("A", "A", (LENGTH, BOND))
    gaps = [np.diff(Spline.of(target.key, target.curve, stride=x).knots) for x in (0, 0.004)]
    assert gaps[0].max() < 0.004 < 0.007 < gaps[1].min()


def test_a_bond_needs_a_potential(trimers):
    with pytest.raises(ValueError, match="bond A A has no potential"):
        cg.fit(trimers, [cg.rdf("A", "A", (R, G), cutoff=1.0)], dt=0.004)


def test_a_curve_that_ends_before_its_cutoff_says_so():
    with pytest.warns(UserWarning, match="ends at 1.5 nm"):
        cg.rdf("A", "A", (R, G), cutoff=2.0)
