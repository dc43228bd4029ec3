"""Any energy of the whole system."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.typing import ArrayLike

from bptt_fit.cell import Cell
from bptt_fit.kernels import Backend
from bptt_fit.md.interactions import Interaction, terms_of
from bptt_fit.md.terms.base import Sum, System, Term
from bptt_fit.md.terms.functions import BOX, VECTOR, Function
from bptt_fit.trees import reads_first
from bptt_fit.types import Params


def whole(fn: Callable[..., ArrayLike], *, backend: Backend = "auto") -> Interaction:
    """`fn(params, position, box)`: any JAX energy of all the unwrapped positions `[n, d]`.

    It always runs in XLA. `backend` is that of the terms that it is added to, which are then called
    once a step.

    `fn` takes nearest images itself. JAX does not refuse an index past the end, but takes the last
    row.

    The pressure has no meaning if it depends on absolute
    positions, so write a trap as a `field`.
    """
    return Interaction((Whole(name="whole", fn=fn),), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Whole(Term):
    @property
    def function(self) -> Function:
        return Function(self.fn, self.name, {"position": ("n", *VECTOR), "box": BOX})

    def sums(self, n: int) -> list[Sum]:
        def energy(params: Params, system: System) -> Any:
            return self.function.number(params, [system.position, system.cell.box])

        return [Sum(None, energy)]


def reads_sides(interaction: Interaction, params: Params, position: Any, cell: Cell) -> bool:
    """Whether some whole energy depends on a box that is given as its sides."""
    functions = [term.function for term in terms_of(interaction) if isinstance(term, Whole)]
    energies = lambda box: [function.number(params, [position, box]) for function in functions]
    return not cell.is_slanted and any(reads_first(energies, cell.box))
