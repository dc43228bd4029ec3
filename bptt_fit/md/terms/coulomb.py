"""Point charges, with all their periodic images."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.cell import Cell
from bptt_fit.checks import check_number
from bptt_fit.kernels import Backend, Listed
from bptt_fit.md import arguments, ewald
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item, Sum, System, length
from bptt_fit.md.terms.functions import Function
from bptt_fit.md.terms.neighbors import NeighborTerm
from bptt_fit.trees import is_traced
from bptt_fit.types import Flags, Params

_GROWTH = 1.2  # of each side, that a box which moves is given room for

_CHARGED = (
    "The charges given to md.coulomb do not add up to zero{}, so their energy is infinite. Add "
    "counter-ions, or subtract their mean."
)
_OUTGROWN = (
    "The box has outgrown the waves that md.coulomb chose for it, so its tolerance no longer "
    "holds. Start from a box nearer to the final one."
)


def coulomb(
    charges: ArrayLike | Callable[[Params], ArrayLike],
    *,
    cutoff: float,
    prefactor: float = 1.0,
    tolerance: float = 1e-5,
    exclude: arguments.Indices | None = None,
    backend: Backend = "auto",
    max_neighbors: int = 512,
) -> Interaction:
    """Σ `prefactor` qᵢ qⱼ / r over all pairs and images, by Ewald's method, in a periodic 3D box.

    The boundaries are conducting. A uniform background takes up a net charge of up to 1% of the
    largest. The waves are summed directly or on a mesh, whichever is cheaper. They leave room for
    the sides to grow by 5%, or under a barostat by a quarter; a box that outgrows them is a fault.

    Args:
        charges: `[n]`, or `params -> [n]`. They must add up to zero.
        cutoff: of the part that is summed over pairs. It changes only the speed.
        prefactor: 1/4πε₀ε in your units, such as 138.935 in kJ nm/mol.
        tolerance: of the energy, and of a force against that between neighbouring charges.
        exclude: pairs `[m, 2]` whose nearest images do not feel each other.
        backend: that of the pairs. The waves run in XLA, so the terms are called once a step.
        max_neighbors: as in `pair`.
    """
    check_number("prefactor", prefactor)
    arguments.known("tolerance", tolerance, "Pass a Python number.")
    check_number("tolerance", tolerance, above=0)
    if not 1e-14 <= tolerance <= 0.1:
        raise ValueError(f"tolerance must be from 1e-14 to 0.1; got {tolerance!r}.")
    if is_traced(*jax.tree.leaves(charges)):
        charges = jnp.asarray(charges, float)
    elif not callable(charges):
        charges = np.asarray(charges, float)
        if _is_charged(charges, np.float32) or not np.isfinite(charges).all():
            raise ValueError(_CHARGED.format(f", but to {charges.sum():g}"))
    term = Coulomb(
        name="coulomb",
        fn=charges if callable(charges) else lambda _: charges,
        per_particle=None if callable(charges) else arguments.table("charges", charges),
        cutoff=cutoff,
        prefactor=prefactor,
        tolerance=tolerance,
        is_learned=callable(charges),
        exclude=arguments.exclusions(exclude),
        max_neighbors=max_neighbors,
    )
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Coulomb(NeighborTerm):
    """`per_particle` is the charges; or if they are learned, once it is `sized`, their numbers."""

    prefactor: float
    tolerance: float
    is_learned: bool
    waves: ewald.Waves | None = None
    latest: dict[int, Cell] = field(default_factory=dict)
    """For each number of particles, the last box that was known. It stands in for a traced one."""

    usual_neighbors = 512

    @property
    def function(self) -> Function:
        return Function(self.fn, self.name, {}, name="charges")

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"prefactor": self.prefactor, "tolerance": self.tolerance}

    def check_size(self, n: int) -> None:
        arguments.rows("charges", self.per_particle, n, "particles")
        super().check_size(n)

    def sized(self, n: int, cell: Cell | None, moves: bool) -> Coulomb:
        if self.waves:
            return self
        if cell is not None:
            self._check(cell)
            self.latest[n] = replace(cell, box=cell.box * (_GROWTH if moves else 1))
        elif n not in self.latest:
            raise ValueError(
                "md.coulomb chooses its waves from the box, which JAX is tracing. First use it "
                "with a known box of about that size, in md.langevin or in interaction.energy; or "
                "give a constant box as a tuple or a NumPy array."
            )
        waves = ewald.Waves.cheapest(n, self.latest[n], float(self.cutoff), self.tolerance)
        if (n, waves) not in self._variants:
            data = np.arange(n) if self.is_learned else self.per_particle
            self._variants[n, waves] = replace(self, waves=waves, per_particle=data)
        return self._variants[n, waves]

    def sums(self, n: int) -> list[Sum]:
        found = [Sum(self.pairs(n), self._near), Sum(None, self._far)]
        if self.exclude is None:
            return found
        once = np.unique(np.sort(self.exclude, 1), axis=0).astype(np.int32)
        return [*found, Sum(Listed(once), self._excluded)]

    def faults(self, params: Params, cell: Cell) -> Flags:
        assert self.waves is not None
        return {**self.cautions(params, 3, 0, 0), _OUTGROWN: self.waves.are_too_few(cell)}

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        charges = self._charges(params)
        return {_CHARGED.format(""): _is_charged(charges, charges.dtype)}

    @cached_property
    def _variants(self) -> dict[tuple[int, ewald.Waves], Coulomb]:
        """The same object each time, so that its programs are compiled once."""
        return {}

    @property
    def _alpha(self) -> float:
        assert self.waves is not None
        return self.waves.alpha

    def _check(self, cell: Cell) -> None:
        if cell.dimension != 3:
            raise ValueError("md.coulomb needs three dimensions, but the box has two.")
        arguments.all_periodic("md.coulomb", cell)

    def _charges(self, params: Params) -> jax.Array:
        charges = 1.0 * jnp.asarray(self.function(params, []))
        if charges.shape != (n := len(self.per_particle),):
            raise ValueError(f"charges must have shape [{n}]; got {list(charges.shape)}.")
        return charges

    def _product(self, params: Params, item: Item) -> Any:
        first, second = (self._charges(params)[x] if self.is_learned else x for x in item.data)
        return self.prefactor * first * second

    def _near(self, params: Params, item: Item) -> Any:
        r = length(item.links[0])
        return self._product(params, item) * ewald.screened(self._alpha * r, self.tolerance) / r

    def _far(self, params: Params, system: System) -> Any:
        assert self.waves is not None
        self._check(system.cell)
        charges = self._charges(params).astype(system.position.dtype)
        return self.prefactor * self.waves.energy(charges, *system)

    def _excluded(self, params: Params, item: Item) -> Any:
        """Takes back what the waves give the pair. Its series keeps a core and its shell finite."""
        square = self._alpha**2 * jnp.sum(item.links[0] ** 2)
        is_close = square < 0.01
        x = jnp.sqrt(jnp.where(is_close, 1, square))
        series = sum((-square) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7))
        ratio = jnp.where(is_close, 2 / math.sqrt(math.pi) * series, jax.lax.erf(x) / x)
        return -self._product(params, item) * self._alpha * ratio


def _is_charged(charges: Any, dtype: Any) -> Any:
    """By more than the rounding of a file's digits."""
    rounding = 4 * float(jnp.finfo(dtype).eps) * abs(charges).sum()
    return abs(charges.sum()) > 0.01 * abs(charges).max(initial=0) + rounding
