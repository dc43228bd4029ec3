"""What the terms over particles within a cutoff share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from bptt_fit import parts
from bptt_fit.checks import check_count, check_number
from bptt_fit.kernels import Exclusions, Pairs
from bptt_fit.md import arguments
from bptt_fit.md.terms.base import Term

LOST_SHARE = 0.1
"""Of kT or of a well's depth, that a cutoff may lose. Lennard-Jones cut at 2.5 σ loses 0.015."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NeighborTerm(Term):
    """Its arguments are checked as it is made."""

    cutoff: float
    max_neighbors: int
    check_cutoff: bool = False
    exclude: np.ndarray | None = None

    usual_neighbors: ClassVar[int] = 256
    most_neighbors: ClassVar[int] = arguments.MAX_PARTICLES

    def __post_init__(self) -> None:
        cure = "To learn a range, use md.potentials.smooth_cutoff below it."
        arguments.known("cutoff", self.cutoff, cure)
        check_number("cutoff", self.cutoff, above=0)
        check_count("max_neighbors", self.max_neighbors, 1, self.most_neighbors)
        super().__post_init__()

    def pairs(self, n: int) -> Pairs:
        excluded = None if self.exclude is None else Exclusions.of(self.exclude, n)
        return Pairs(excluded, float(self.cutoff), int(self.max_neighbors))

    def parts(self) -> dict[str, Any]:
        room = int(self.max_neighbors)
        usual = parts.Default(room) if room == self.usual_neighbors else room
        excluded = {} if self.exclude is None else {"exclude": self.exclude}
        return super().parts() | {"cutoff": float(self.cutoff), "max_neighbors": usual} | excluded

    def check_size(self, n: int) -> None:
        super().check_size(n)
        if self.exclude is not None:
            arguments.within("exclusion", self.exclude, n)

    def outgrown(self, what: str) -> str:
        """The caution for a function that the cutoff cuts short."""
        return (
            f"The {what} reaches well beyond its cutoff of {self.cutoff:g}, where it is ignored. "
            "Raise the cutoff, bound the parameter that sets the range, or pass check_cutoff=False "
            "if it is meant."
        )


def just_inside(cutoff: float, dtype: Any) -> float:
    """Where to take a function's value at its cutoff, which it may apply itself."""
    return float(cutoff) * (1 - 8 * float(jnp.finfo(dtype).eps))
