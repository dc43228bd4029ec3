"""Particles: interactions, integrators and observables.

An observable takes the state of one replica; use `jax.vmap` for several. Those of structure read
only `position`, `box` and any `orientation` and `periodic`, so a stored frame in a
`types.SimpleNamespace` will do. Their gradients are finite for perfect lattices, coincident
particles and a gas with no bonds. If their range passes half of the box, or there are more than
`max_neighbors` in it, they raise an error, or under `jit` give NaN.
"""

from bptt_fit.md import potentials
from bptt_fit.md.bridge import from_jax_md
from bptt_fit.md.conformations import distribution, internal_coordinates, radius_of_gyration
from bptt_fit.md.ellipsoids import canonicalize_eigvals, ellipsoid_contact
from bptt_fit.md.harmonics import spherical_harmonics
from bptt_fit.md.integrators import brownian, langevin, nve
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.minima import elastic_constants, minimize
from bptt_fit.md.order import bond_order, nematic_order
from bptt_fit.md.packing import place_chains, place_molecules
from bptt_fit.md.patchy import angular_patches
from bptt_fit.md.rdf import radial_distribution
from bptt_fit.md.sampling import sample
from bptt_fit.md.scattering import structure_factor
from bptt_fit.md.schedules import knots
from bptt_fit.md.sheets import curvature
from bptt_fit.md.state import Particles
from bptt_fit.md.structure import (
    bond_length,
    cluster_size,
    coordination,
    neighbors,
)
from bptt_fit.md.terms.angles import angles, dihedrals
from bptt_fit.md.terms.bonds import bonds
from bptt_fit.md.terms.coulomb import coulomb
from bptt_fit.md.terms.embedded import embedded
from bptt_fit.md.terms.fields import field
from bptt_fit.md.terms.forces import force, pair_force
from bptt_fit.md.terms.listed import listed
from bptt_fit.md.terms.pairs import oriented_pair, pair
from bptt_fit.md.terms.triplets import triplets
from bptt_fit.md.terms.whole import whole
from bptt_fit.md.thermodynamics import density, enthalpy, pressure, stress, temperature
from bptt_fit.md.topology import exclusions, paths

__all__ = [
    "Interaction",
    "Particles",
    "angles",
    "angular_patches",
    "bond_length",
    "bond_order",
    "bonds",
    "brownian",
    "canonicalize_eigvals",
    "cluster_size",
    "coordination",
    "coulomb",
    "curvature",
    "density",
    "dihedrals",
    "distribution",
    "elastic_constants",
    "ellipsoid_contact",
    "embedded",
    "enthalpy",
    "exclusions",
    "field",
    "force",
    "from_jax_md",
    "internal_coordinates",
    "knots",
    "langevin",
    "listed",
    "minimize",
    "neighbors",
    "nematic_order",
    "nve",
    "oriented_pair",
    "pair",
    "pair_force",
    "paths",
    "place_chains",
    "place_molecules",
    "potentials",
    "pressure",
    "radial_distribution",
    "radius_of_gyration",
    "sample",
    "spherical_harmonics",
    "stress",
    "structure_factor",
    "temperature",
    "triplets",
    "whole",
]
