"""Energies of the angle between two bonds, and of the dihedral between three."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, curves, internal, probes
from bptt_fit.md.interactions import Interaction
from bptt_fit.md.terms.base import Item
from bptt_fit.md.terms.functions import NUMBER, Function
from bptt_fit.md.terms.lists import ListTerm
from bptt_fit.types import Flags, Params, PyTree

_OUT_OF_REACH = 15  # kT
_NOT_PERIODIC = (
    "The function given to md.dihedrals differs between -π and π, so it would drive the molecule "
    "round like a motor. Make it periodic: for a spring, take (phi - phi0 + π) % 2π - π."
)


def angles(
    fn: Callable[..., ArrayLike],
    triples: arguments.Indices,
    per_angle: PyTree = None,
    *,
    backend: Backend = "auto",
) -> Interaction:
    """An energy of the angle at the middle particle of each of `triples` `[m, 3]`.

    `fn(params, theta)`, in radians from 0 to π, where the three are in line. With `per_angle`,
    which has a row for each angle, it is `fn(params, theta, b)`.

    So that gradients stay finite, a straight angle falls short of π by 7e-5 in float32.
    """
    indices = arguments.indices("triples", triples, "angle", 3)
    data = arguments.table("per_angle", per_angle)
    return Interaction((Angles(name="angles", fn=fn, indices=indices, per_item=data),), backend)


def dihedrals(
    fn: Callable[..., ArrayLike],
    quadruples: arguments.Indices,
    per_dihedral: PyTree = None,
    *,
    backend: Backend = "auto",
) -> Interaction:
    """An energy of the twist about the middle bond of each of `quadruples` `[m, 4]`.

    `fn(params, phi)`, in radians above −π and up to π, with IUPAC's sign: cis is 0 and trans is π.
    It must be periodic. With `per_dihedral`, which has a row for each, it is `fn(params, phi, b)`.

    Where three of the particles are in line, it is held at π and gives no force. For a scaled 1-4
    interaction, exclude those pairs and add them back with `bonds`. A row that is listed twice
    counts twice.
    """
    indices = arguments.indices("quadruples", quadruples, "dihedral", 4)
    data = arguments.table("per_dihedral", per_dihedral)
    term = Dihedrals(name="dihedrals", fn=fn, indices=indices, per_item=data)
    return Interaction((term,), backend)


@dataclass(frozen=True, eq=False, kw_only=True)
class Angles(ListTerm):
    words = "angle", "triples", "per_angle"

    @property
    def function(self) -> Function:
        return Function(self.fn, self.name, {"theta": NUMBER}, self.per_item, ["b"])

    def energy(self, params: Params, item: Item, row: PyTree) -> Any:
        return self.function.number(params, [internal.angle(*item.links)], [row])

    def tables(self, params: Params, conditions: curves.Conditions) -> dict[str, Any]:
        table = curves.tabulator(self.function, params)
        return {self.name: table(np.linspace(0, np.pi, curves.POINTS))} if table else {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Dihedrals(ListTerm):
    words = "dihedral", "quadruples", "per_dihedral"

    @property
    def function(self) -> Function:
        return Function(self.fn, self.name, {"phi": NUMBER}, self.per_item, ["b"])

    def energy(self, params: Params, item: Item, row: PyTree) -> Any:
        return self.function.number(params, [internal.dihedral(*item.links)], [row])

    def cautions(self, params: Params, dimension: int, kT: Any, spacing: float) -> Flags:
        (rows,) = probes.some_rows(self.per_item, 1, np.random.default_rng(0))
        energy = lambda phi, row: self.function.number(params, [phi], [row])
        each = jax.vmap(energy, (None, 0), axis_size=probes.ITEMS)
        found = jax.vmap(each, (0, None))(jnp.linspace(-np.pi, np.pi, 37), rows)
        jumps = abs(found[0] - found[-1]) > 0.1 * kT + 1e-4 * abs(found).max(0)
        is_reached = jnp.minimum(found[0], found[-1]) - found.min(0) <= _OUT_OF_REACH * kT
        return {_NOT_PERIODIC: jnp.any(jumps & is_reached)}

    def tables(self, params: Params, conditions: curves.Conditions) -> dict[str, Any]:
        table = curves.tabulator(self.function, params)
        return {self.name: table(curves.up_to(2 * np.pi) - np.pi)} if table else {}
