"""Energies of one particle's place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend, Listed
from bptt_fit.md import arguments
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum, Term
from bptt_fit.md.terms.functions import FRAME, VECTOR, Function
from bptt_fit.types import Params, PyTree


def field(
    fn: Callable[..., ArrayLike],
    *,
    oriented: bool = False,
    per_particle: PyTree = None,
    backend: Backend = "auto",
) -> Interaction:
    """An external potential: `fn(params, x)` for each particle, at its unwrapped position.

    `fn` also gets the particle's frame if `oriented`, and then its row of `per_particle`.
    """
    data = arguments.table("per_particle", per_particle)
    return Interaction((Field(name="field", fn=fn, oriented=oriented, per_particle=data),), backend)


def each_particle(n: int) -> Listed:
    return Listed(np.arange(n, dtype=np.int32)[:, None])


@dataclass(frozen=True, eq=False, kw_only=True)
class Field(Term):
    @property
    def function(self) -> Function:
        geometry = {"x": VECTOR, "frame": FRAME} if self.oriented else {"x": VECTOR}
        return Function(self.fn, self.name, geometry, self.per_particle, ["a"])

    def geometry(self, item: Item) -> list[Any]:
        return [item.origin(), *(item.frames if self.oriented else ())]

    def sums(self, n: int) -> list[Sum]:
        def energy(params: Params, item: Item) -> Any:
            return self.function.number(params, self.geometry(item), item.data)

        return [Sum(each_particle(n), energy)]
