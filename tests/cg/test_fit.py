"""Whole fits to liquids of known potentials, and their models in LAMMPS."""

import subprocess
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bptt_fit as bf
from bptt_fit import cg, md
from bptt_fit.cg import checking
from bptt_fit.md import potentials

KT = 2.5
KNOWN = {
    "pair": lambda r: (
        potentials.lennard_jones(r, 1.0, 0.36) * potentials.smooth_cutoff(r, 0.6, 0.8)
    ),
    "bond": lambda r: potentials.harmonic(r, 6000.0, 0.3),
    "angle": lambda theta: potentials.harmonic(theta, 60.0, 2.0),
    "dihedral": lambda phi: 3 * jnp.sin(phi) + jnp.cos(2 * phi),  # not its own mirror image
}
A, B = "Na+", "$x&/é"  # a name is text, in a path and in a script


def chains(box, count=24):
    position, bonds = md.place_chains(count, 4, box=box, bond=0.3, angle=2.0, spacing=0.33)
    system = cg.System(
        position, [A, B, B, A] * count, box=box, kT=KT, mass={A: 30, B: 40}, bonds=bonds
    )
    of = lambda kind: lambda _, x: KNOWN[kind](x)
    interaction = (
        md.pair(of("pair"), cutoff=0.8, exclude=system.exclusions)
        + md.bonds(of("bond"), bonds)
        + md.angles(of("angle"), system.angles)
        + md.dihedrals(of("dihedral"), system.dihedrals)
    )
    return system, interaction


def sampled(system, interaction, frames=512):
    place = {"n": len(system), "box": system.box, "positions": system.position}
    dynamics = md.langevin(interaction, **place, kT=system.kT, dt=0.01, mass=system.mass)
    sizes = {"replicas": 4, "frames": frames, "steps": 20, "burn_in": 1000}
    found = md.sample(dynamics, None, jax.random.key(1), **sizes)
    forces = lambda x: interaction.forces(None, x, box=system.box)
    return found | {"force": np.asarray(jax.lax.map(forces, found["position"]))}


def miss(run, name, low, high):
    """The RMS error of a potential, in kT, up to a constant."""
    table = run["model/beads/tables"][name]
    x = table["x"][chosen := (table["x"] > low) & (table["x"] < high)]
    return np.std(table["energy"][chosen] - KNOWN[name.split()[0]](x)) / KT


@pytest.mark.extended
@pytest.mark.optimised
def test_known_potentials_are_recovered_and_give_lammps_the_same_forces(
    tmp_path, program, monkeypatch
):
    monkeypatch.setattr(checking, "_MOST_FRAMES", 1024)
    system, interaction = chains(np.array([(2.2, 0, 0.3), (1.5, 2.2, 0), (0, 0.2, 2.2)]))
    frames = sampled(system, interaction)
    targets = [cg.rdf(A, other, frames, cutoff=0.8) for other in (A, B)]
    targets += [cg.bond(A, B, frames), cg.angle(A, B, B, frames), cg.dihedral(A, B, B, A, frames)]
    fixed = [cg.term(B, B, energy=KNOWN["pair"], cutoff=0.8), cg.term(B, B, energy=KNOWN["bond"])]
    built = cg.fit(system, targets, dt=0.01, fixed=fixed)
    run = bf.train(lambda: built, 9, tmp_path / "run.h5")
    assert run["evaluation/passed"] and (tmp_path / "run.png").exists()
    assert miss(run, f"pair {B} {A}", 0.35, 0.8) < 0.05
    assert miss(run, f"pair {B} {B}", 0.33, 0.8) < 1e-3
    assert miss(run, f"bond {B} {A}", 0.26, 0.34) < 0.05
    assert miss(run, f"angle {B} {B} {A}", 1.6, 2.4) < 0.05
    assert miss(run, f"dihedral {A} {B} {B} {A}", -4, 4) < 0.15  # it turns slowly, so it is noisy

    page = bf.plot.report(run)
    assert f"pair {B} {A}" in [ax.get_title() for ax in page.subfigs[1].axes]
    assert "passes its check" in str(run)
    labels = bf.plot.potential(run, page.add_subplot()).get_legend().get_texts()
    assert labels[1].get_text() == f"types {B} and {A}"

    bf.export(run, folder := tmp_path / "model")
    with pytest.raises(ValueError, match="exists"):
        bf.export(run, folder)
    lammps = lambda *words, **given: subprocess.run(
        [program("lmp"), *words], cwd=folder, check=True, **given
    )
    lammps("-in", "in.lammps", "-var", "frames", "4")
    assert len(bf.read_frames(folder / "trajectory.dump")) == 5
    model = (folder / "in.lammps").read_text().split("velocity")[0]
    lammps(input=f"{model}dump 1 all custom 1 f.dump id xu yu zu fx fy fz\nrun 0\n".encode())
    theirs = bf.read_frames(folder / "f.dump")
    dynamics = built.step.simulation.dynamics
    state = dynamics.init(jax.random.key(0), run.params)
    at = lambda x: state.replace(position=x, box=theirs.box[0] / 10)
    ours = -jax.grad(lambda x: dynamics.energy(run.params, at(x)))(theirs.position[0] / 10)
    assert_allclose(41.84 * theirs.force[0], ours, atol=0.002 * abs(ours).max())
    energies = [dynamics.energy(run.params, x) for x in (at(theirs.position[0] / 10), state)]
    assert_allclose(*energies, atol=0.05)
    x, energy = bf.read_curve(folder / "votca/pair_Na%2B_Na%2B.pot")
    assert np.interp(0.41, x, energy) == pytest.approx(-1, abs=0.2)


def liquid(kT, count=125):
    position = np.indices((5, 5, 5)).reshape(3, -1).T * 0.42
    system = cg.System(position, ["A"] * count, box=(2.1,) * 3, kT=kT, mass=40.0)
    return system, md.pair(lambda _, r: KNOWN["pair"](r), cutoff=0.8)


@pytest.mark.extended
def test_force_matching_starts_nearer_than_inversion():
    system, interaction = liquid(1.5)
    frames = sampled(system, interaction, 64)

    def error(**options):
        built = cg.fit(system, [cg.rdf("A", "A", frames, cutoff=0.8)], dt=0.01, **options)
        table = built.step.simulation.dynamics.describe(built.params)["beads"]["tables"]["pair A A"]
        r = table["x"][table["x"] > 0.35]
        return abs(table["energy"][table["x"] > 0.35] - KNOWN["pair"](r)).max()

    assert error(start=frames) < 0.05 < 0.2 < error()


@pytest.mark.slow
def test_state_points_with_forces_a_pressure_and_a_density(tmp_path):
    systems, targets = {}, {}
    for name, kT in {"cold": KT, "hot": 4.0}.items():
        systems[name], interaction = liquid(kT)
        frames = sampled(systems[name], interaction)
        at = lambda x: SimpleNamespace(position=x, box=(2.1,) * 3)
        of = lambda x, interaction=interaction, kT=kT, at=at: md.pressure(
            interaction, None, at(x), kT
        )
        bar = 16.6054 * float(jax.lax.map(of, frames["position"]).mean())
        held = (
            cg.density(systems[name].density, pressure=bar) if name == "cold" else cg.pressure(bar)
        )
        targets[name] = [cg.rdf("A", "A", frames, cutoff=0.8), held]
    targets["hot"].append(cg.forces(frames))
    run = bf.train(lambda: cg.fit(systems, targets, dt=0.01), out=tmp_path / "run.h5")
    assert set(run["evaluation/targets"]) == {
        *("cold: pair A A", "cold: density", "hot: pair A A", "hot: pressure")
    }
    assert run["evaluation/passed"]
    assert miss(run, "pair A A", 0.33, 0.8) < 0.02
    bf.export(run, tmp_path / "model")
    assert "fix move all nph iso" in (tmp_path / "model/in.lammps").read_text()
