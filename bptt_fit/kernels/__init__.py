"""Sums over particles and runs of steps, with adjoints, on two back ends. No physics is here."""

from bptt_fit.kernels.backends import prepare
from bptt_fit.kernels.compiler import can_compile
from bptt_fit.kernels.groups import Exclusions, Group, Listed, Pairs, Triplets
from bptt_fit.kernels.operations import energy, forces, integrate
from bptt_fit.kernels.plan import Backend, Gives, Integration, Pass, Plan
from bptt_fit.kernels.traced import Traced

__all__ = [
    "Backend",
    "Exclusions",
    "Gives",
    "Group",
    "Integration",
    "Listed",
    "Pairs",
    "Pass",
    "Plan",
    "Traced",
    "Triplets",
    "can_compile",
    "energy",
    "forces",
    "integrate",
    "prepare",
]
