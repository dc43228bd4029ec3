"""Coarse-grain hexane into three beads, from a liquid of united atoms that is simulated first."""

from typing import Any

import jax
import numpy as np

import bptt_fit as bf
from bptt_fit import cg, md
from bptt_fit.md import potentials

KT, VOLUME = 2.494, 0.2185  # 300 K; nm³ for a molecule, at 655 kg/m³
BEADS = [("A", "C1 C2"), ("B", "C3 C4"), ("A", "C5 C6")]

# TraPPE's CH3 and CH2 (Martin and Siepmann 1998), with springs for its rigid bonds.
TYPES = np.array(["CH3", *["CH2"] * 4, "CH3"])
MASS, EPSILON, SIGMA = (
    np.where(TYPES == "CH3", *two) for two in ((15.035, 14.027), (0.8148, 0.3825), (0.375, 0.395))
)
BOND, ANGLE = 0.154, np.radians(114)
TORSION = np.array([2.952, -0.567, 6.579]), np.array([0, np.pi, 0])


def united_atoms(molecules: int, frames: int) -> tuple[cg.System, dict[str, Any]]:
    """The atoms, and frames of their positions and forces, as a program of your own would give."""
    box = np.full(3, (molecules * VOLUME) ** (1 / 3))
    start, bonds = md.place_chains(molecules, 6, box=box, bond=BOND, angle=ANGLE, spacing=0.29)
    types, mass, roots, radii = (
        np.tile(x, molecules) for x in (TYPES, MASS, EPSILON**0.5, SIGMA / 2)
    )
    names = [f"C{k}" for k in range(1, 7)] * molecules
    atoms = cg.System(start, types, box=box, kT=KT, mass=mass, bonds=bonds, names=names)
    between = lambda _, r, i, j: potentials.lennard_jones(r, i[0] * j[0], i[1] + j[1])
    model = (
        md.pair(between, cutoff=1.1, per_particle=(roots, radii), exclude=atoms.exclusions)
        + md.bonds(lambda _, r: potentials.harmonic(r, 2e5, BOND), bonds)
        + md.angles(lambda _, theta: potentials.harmonic(theta, 519.65, ANGLE), atoms.angles)
        + md.dihedrals(lambda _, phi: potentials.torsion(phi, *TORSION), atoms.dihedrals)
    )
    dynamics = md.langevin(
        model, n=len(atoms), box=box, kT=KT, dt=0.004, mass=mass, positions=start
    )
    sizes = {"replicas": 4, "frames": frames // 4, "steps": 60, "burn_in": 8000}
    found = md.sample(dynamics, None, jax.random.key(0), **sizes)
    forces = jax.lax.map(lambda x: model.forces(None, x, box=box), found["position"])
    return atoms, found | {"force": np.asarray(forces)}


def experiment(molecules: int = 150, frames: int = 1024, start: str = "inversion") -> bf.Experiment:
    """Fit three pair potentials, a bond and an angle to the curves measured in `frames` frames.

    They `start` from Boltzmann's `inversion`, or from matching the atoms' `forces`.
    """
    if start not in ("inversion", "forces") or molecules < 64 or frames < 64:
        raise ValueError("start must be inversion or forces, with 64 or more molecules and frames.")
    system, beads = cg.map_frames(*united_atoms(molecules, frames), BEADS)
    targets = [cg.rdf(a, b, beads, cutoff=1.1) for a, b in (("A", "A"), ("A", "B"), ("B", "B"))]
    targets += [cg.bond("A", "B", beads), cg.angle("A", "B", "A", beads)]
    return cg.fit(system, targets, dt=0.004, start=beads if start == "forces" else None)
