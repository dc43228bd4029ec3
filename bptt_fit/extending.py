"""What a new kind of term, an integrator or an estimator is built from.

The manual's page for contributors has a recipe for each.
"""

from bptt_fit.estimators.base import Estimator
from bptt_fit.estimators.rollout import visit
from bptt_fit.md.arguments import indices
from bptt_fit.md.integrators.system import dynamics
from bptt_fit.md.moves import Integrator, coast, half_kicks
from bptt_fit.md.terms.functions import Function
from bptt_fit.md.terms.lists import ListTerm
from bptt_fit.types import Results

__all__ = [
    "Estimator",
    "Function",
    "Integrator",
    "ListTerm",
    "Results",
    "coast",
    "dynamics",
    "half_kicks",
    "indices",
    "visit",
]
