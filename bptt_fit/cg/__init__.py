"""Coarse-graining. Units are nm, ps, kJ/mol, radians, bar and kg/m³, with masses in g/mol."""

from bptt_fit.cg.fitting import fit
from bptt_fit.cg.mapping import map_frames
from bptt_fit.cg.reading import read_system
from bptt_fit.cg.system import System
from bptt_fit.cg.targets import angle, bond, density, dihedral, forces, pressure, rdf, term

__all__ = [
    "System",
    "angle",
    "bond",
    "density",
    "dihedral",
    "fit",
    "forces",
    "map_frames",
    "pressure",
    "rdf",
    "read_system",
    "term",
]
