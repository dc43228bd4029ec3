"""What every kind of term declares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bptt_fit.cell import Cell
from bptt_fit.kernels import Gives, Group
from bptt_fit.md import arguments, curves, rotation
from bptt_fit.md.terms.functions import Function
from bptt_fit.types import Flags, Params, PyTree


class Item(NamedTuple):
    """One pair, bond, triplet or particle, as a term sees it. It is a chain of k members.

    Attributes:
        links: the k − 1 vectors from each member to the nearest image of the next. These are the
            lengths that grow with the box, so the virial is a derivative along them.
        turns: each member's quaternion or angle; empty for points.
        data: each member's row of `per_particle`.
        densities: each member's, as the term's sums have given them.
        number: its row in a term's list.
        origin: `() ->` the first member's unwrapped position, in a term over a list.
        extra: each member's attributes that belong to no term.
    """

    links: Sequence[jax.Array]
    turns: Sequence[jax.Array] = ()
    data: Sequence[PyTree] = ()
    densities: Sequence[jax.Array] = ()
    number: Any = 0
    origin: Callable[[], Any] = lambda: 0.0
    extra: Sequence[jax.Array] = ()

    @property
    def frames(self) -> list[jax.Array]:
        return [
            rotation.frame(turn) if rotation.is_quaternion(turn) else rotation.frame(turn[0], 2)
            for turn in self.turns
        ]

    @property
    def reversed(self) -> "Item":
        """The same item, from its other end."""
        members = {name: getattr(self, name)[::-1] for name in ("turns", "data", "densities")}
        return self._replace(links=[-link for link in self.links[::-1]], **members)


class System(NamedTuple):
    """All particles, as a sum over no group sees them. The positions `[n, d]` are unwrapped."""

    position: jax.Array
    cell: Cell


class Sum(NamedTuple):
    """`function(params, item)`, added up over a group. `kernels.Gives` says what it returns."""

    over: Group | None
    """None for the whole system. The function then gets a `System` in place of an `Item`."""
    function: Callable[[Params, Any], Any]
    gives: Gives = Gives.ENERGY
    densities: int = 0
    """How many it gives each member."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Term(ABC):
    """A user's function, with the arguments of the call that made it."""

    name: str
    """That of the call, in `md`."""
    fn: Callable[..., Any]
    oriented: bool = False
    per_particle: PyTree = None
    cutoff: float | None = None

    has_energy: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.oriented, int | np.bool_):
            raise TypeError(f"oriented must be True or False. Pass data to md.{self.name} by name.")
        for function in self.functions.values():
            function.check_callable()

    @property
    @abstractmethod
    def function(self) -> Function:
        """`fn`, and how it is called."""

    @abstractmethod
    def sums(self, n: int) -> list[Sum]:
        """Its energy or its forces among `n` particles."""

    def force_sums(self, n: int) -> list[Sum]:
        """Those that push particles."""
        return self.sums(n)

    def stress_sums(self, n: int) -> list[Sum]:
        """Those that push the box."""
        return self.sums(n)

    def sampled_sums(self, n: int) -> list[Sum]:
        """Those of the energy whose Boltzmann distribution its forces sample."""
        return self.sums(n)

    @cached_property
    def functions(self) -> dict[str, Function]:
        return {"fn": self.function}

    def parts(self) -> dict[str, Any]:
        """What identifies it in a stored run."""
        data = {} if self.per_particle is None else {"per_particle": self.per_particle}
        calls = {name: function.part for name, function in self.functions.items()}
        return {"term": self.name, **calls, **data}

    def check_size(self, n: int) -> None:
        """Refuse a term that does not suit `n` particles."""
        arguments.rows("per_particle", self.per_particle, n, "particles")

    def sized(self, n: int, cell: Cell | None, moves: bool) -> "Term":
        """With settings that suit the system. `cell` is in NumPy, or None if it is traced."""
        return self

    def faults(self, params: Params, cell: Cell) -> Flags:
        """Why its sums would be wrong."""
        return {}

    def probe(self, params: Params, dimension: int) -> None:
        """Try its functions on made-up particles, to find mistakes that a simulation would hide."""
        for function in self.functions.values():
            function.check_indices(params, dimension, self.cutoff or 1)

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        """What these parameters break. `spacing` is the particles', if they filled the box."""
        return {}

    def tables(self, params: Params, conditions: curves.Conditions) -> dict[str, Any]:
        """Its functions of one coordinate, by name, to store under `model/curves`."""
        return {}

    def describe(self, params: Params, dimension: int) -> dict[str, Any]:
        """Further arrays to store under `model/`."""
        return {}


def length(dr: jax.Array) -> jax.Array:
    """|dr|, with a floor far below rounding, so that a soft core's derivatives are right at 0."""
    square = sum(x * x for x in jnp.unstack(dr))  # XLA is slow at reducing so short an axis
    return jnp.sqrt(square + float(jnp.finfo(dr.dtype).tiny) ** 0.6)
