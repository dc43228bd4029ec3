"""A sum of terms, and its energy and forces at given positions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, get_args
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bptt_fit import kernels, parts
from bptt_fit.cell import Box, Cell, Periodic
from bptt_fit.checks import check_count
from bptt_fit.kernels import Backend
from bptt_fit.md import arguments, attributes, long_bonds, planning, rotation, scales, strain
from bptt_fit.md.terms.base import Sum, Term
from bptt_fit.trees import is_traced
from bptt_fit.types import Flags, Params

OVERFLOW = (
    "The particles have more neighbours within the cutoff than the list has room for. If they "
    "have collapsed, give the potential a repulsive core; if not, raise max_neighbors in the term "
    "that has the cutoff."
)
SMALL_BOX = "The box is less than twice the cutoff, so pairs are missed. Enlarge it."


@dataclass(frozen=True)
class Quantity:
    """What to find of an interaction: a kernel's operation, on these sums of each term."""

    operation: Callable[[kernels.Plan], tuple[jax.Array, jax.Array]]
    sums: Callable[[Term, int], list[Sum]]
    shape: tuple[int, ...] = ()
    """Of an energy."""

    def of(
        self, interaction: "Interaction", now: planning.Situation
    ) -> tuple[jax.Array, jax.Array]:
        """Its value, and whether a list overflowed."""
        return self.operation(plan(interaction, now, self))

    def __call__(
        self, interaction: "Interaction", params: Params, coordinates: jax.Array, cell: Cell
    ) -> tuple[jax.Array, Flags]:
        """As a `Job`."""
        now = planning.Situation(lambda _: params, coordinates, cell)
        value, overflowed = self.of(interaction, now)
        flags = {OVERFLOW: overflowed, **faults(interaction, params, coordinates, cell)}
        return spoilt(value, flags), flags


Job: TypeAlias = Callable[..., tuple[Any, Flags]]
"""`(interaction, params, coordinates, cell, *more) -> (a result, its faults)`."""


def strained(how: strain.Strain) -> Quantity:
    """The energy's derivatives in a strain."""
    return Quantity(kernels.energy, how.sums, (how.size,))


ENERGY = Quantity(kernels.energy, lambda term, n: term.sums(n))
SAMPLED_ENERGY = Quantity(kernels.energy, lambda term, n: term.sampled_sums(n))
FORCES = Quantity(kernels.forces, lambda term, n: term.force_sums(n))
VIRIAL = strained(strain.UniformStrain())
VIRIAL_TENSOR = {dimension: strained(strain.UniformStrain(dimension)) for dimension in (2, 3)}

_probed: WeakKeyDictionary[Term, bool] = WeakKeyDictionary()
"""The terms that have passed their probes, and whether with true values rather than stand-ins."""


@dataclass(frozen=True, eq=False)
class Interaction(parts.Composed):
    """What acts on the particles: energies, and forces. Interactions add with `+`."""

    _terms: tuple[Term, ...]
    backend: Backend

    def __post_init__(self) -> None:
        if self.backend not in get_args(Backend):
            raise ValueError(f"backend must be one of {get_args(Backend)}; got {self.backend!r}.")
        columns = sum(attributes.count(term.per_particle) for term in self._terms)
        if columns > arguments.MAX_COLUMNS:
            raise ValueError(
                f"per_particle holds {columns} numbers a particle, and the limit is "
                f"{arguments.MAX_COLUMNS}. Pass an index, and look the rest up in the function."
            )

    def __add__(self, other: "Interaction") -> "Interaction":
        if not isinstance(other, Interaction):
            return NotImplemented
        chosen = {self.backend, other.backend} - {"auto"}
        if len(chosen) > 1:
            raise ValueError('A sum runs on one back end, but has both "fused" and "xla" terms.')
        return Interaction(self._terms + other._terms, chosen.pop() if chosen else "auto")

    def __radd__(self, other: int) -> "Interaction":
        return self if other == 0 else NotImplemented  # so that `sum` works

    def parts(self) -> dict[str, Any]:
        """Its terms. The back end is none, since both compute the same."""
        return {f"{index}": term.parts() for index, term in enumerate(self._terms)}

    def energy(
        self,
        params: Params,
        position: ArrayLike,
        orientation: ArrayLike | None = None,
        *,
        box: Box,
        periodic: Periodic = True,
    ) -> jax.Array:
        """The total energy: for pairs, over those inside the cutoff, by minimum image, unshifted.

        `position` is `[n, d]`; `orientation` is `[n, 4]` quaternions, or in 2D `[n]` angles. `box`
        and `periodic` are as in `md.langevin`. It can be differentiated in every argument, in
        either mode, to any order. If pairs would be lost, or a bond reaches past half of the box,
        it raises an error, or under a JAX transformation gives NaN.
        """
        if name := term_without_energy(self):
            raise ValueError(
                f"This interaction has no energy, since it has an md.{name} term. Ask for its "
                "forces, or for the energy of the other terms' sum."
            )
        return jnp.asarray(total(ENERGY, self, params, position, orientation, box, periodic))

    def forces(
        self,
        params: Params,
        position: ArrayLike,
        orientation: ArrayLike | None = None,
        *,
        box: Box,
        periodic: Periodic = True,
    ) -> Any:
        """The force `[n, d]` on each particle; for rigid bodies, `(force, torque)`.

        A torque is `[n, 3]` in the lab's frame, or in 2D `[n]`. The arguments and errors are those
        of `energy`. Its gradient in any argument runs on the fused back end too.
        """
        rows = total(FORCES, self, params, position, orientation, box, periodic)
        dimension = np.shape(position)[1]
        force, on_turns = rows[:, :dimension], rows[:, dimension:]
        if not is_oriented(self):
            return force
        if dimension == 2:
            return force, on_turns[:, 0]
        turns = checked_orientation("orientation", orientation, force)
        return force, rotation.lab_torque(turns, on_turns)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[Any, Flags]]:
        return jax.jit(lambda job, *args: job(self, *args), static_argnums=0)

    @cached_property
    def _sized(self) -> dict[tuple[Term, ...], "Interaction"]:
        """What `sized` has made of it, each with its compiled programs."""
        return {}


def terms_of(interaction: Interaction) -> tuple[Term, ...]:
    if not isinstance(interaction, Interaction):
        raise TypeError(
            f"Expected an interaction, but got {type(interaction).__name__}. Wrap an energy "
            "function in md.pair, md.oriented_pair, md.bonds, md.field or another term."
        )
    return interaction._terms


def plan(
    interaction: Interaction, now: planning.Situation, quantity: Quantity = FORCES
) -> kernels.Plan:
    sums = [(term, quantity.sums(term, len(now.coordinates))) for term in terms_of(interaction)]
    return planning.plan(sums, now, interaction.backend, quantity.shape)


def is_oriented(interaction: Interaction) -> bool:
    return any(term.oriented for term in terms_of(interaction))


def term_without_energy(interaction: Interaction) -> str | None:
    """The name of the first."""
    return next((term.name for term in terms_of(interaction) if not term.has_energy), None)


def longest_cutoff(interaction: Interaction) -> float:
    return float(max(term.cutoff or 0 for term in terms_of(interaction)))


def too_small(interaction: Interaction, cell: Cell) -> jax.Array:
    """Whether a cutoff passes half of the box, for a box that is known only at run time."""
    return cell.is_flat | cell.misses_images(longest_cutoff(interaction))


def check_sizes(interaction: Interaction, n: int, box: Box, periodic: Periodic) -> None:
    """Refuse an interaction that does not suit `n` particles in `box`."""
    check_count("The number of particles", n, 1, arguments.MAX_PARTICLES)
    arguments.fits_box("The cutoff", longest_cutoff(interaction), box, periodic)
    for term in terms_of(interaction):
        term.check_size(n)


def probe(interaction: Interaction, params: Params, dimension: int) -> None:
    """Probe each term that has not passed yet."""
    true_values = not is_traced(*jax.tree.leaves(params))
    for term in terms_of(interaction):
        if term not in _probed or (true_values and not _probed[term]):
            term.probe(params, dimension)
            _probed[term] = true_values


def sized(
    interaction: Interaction, n: int, box: Any, periodic: Periodic, *, moves: bool = False
) -> Interaction:
    """With each term's settings chosen for this system. A box that `moves` gets room to grow."""
    box = jax.tree.map(lambda x: lax.stop_gradient(x) if is_traced(x) else x, box)
    cell = None if is_traced(*jax.tree.leaves(box)) else Cell.checked(box, periodic)
    terms = tuple(term.sized(n, cell, moves) for term in terms_of(interaction))
    if terms == terms_of(interaction):
        return interaction
    return interaction._sized.setdefault(terms, Interaction(terms, interaction.backend))


def term_faults(interaction: Interaction, params: Params, cell: Cell) -> dict[str, Any]:
    return of_any_term(interaction, lambda term: term.faults(params, cell))


def of_any_term(interaction: Interaction, flags: Callable[[Term], Flags]) -> dict[str, Any]:
    """Each of the terms' `flags`, raised if any term raises it."""
    found: dict[str, Any] = {}
    for term in terms_of(interaction):
        found |= {sentence: found.get(sentence, False) | x for sentence, x in flags(term).items()}
    return found


def faults(interaction: Interaction, params: Params, coordinates: Any, cell: Cell) -> Flags:
    """Why sums at these coordinates would be wrong."""
    place = params, coordinates[:, : cell.dimension], cell
    too_long = [
        long_bonds.rests_beyond(x, *place) for x in long_bonds.linked(terms_of(interaction))
    ]
    found = {
        SMALL_BOX: too_small(interaction, cell),
        long_bonds.TOO_LONG: jnp.array(too_long).any(),
    }
    return found | term_faults(interaction, params, cell)


def spoilt(value: jax.Array, flags: Flags) -> jax.Array:
    """`value`, or NaN in it and in its derivatives if a flag is raised."""
    return value * jnp.where(jnp.array(list(flags.values())).any(), jnp.nan, 1).astype(value.dtype)


def total(
    job: Job,
    interaction: Interaction,
    params: Params,
    position: Any,
    orientation: Any,
    box: Any,
    periodic: Periodic,
    *more: Any,
) -> Any:
    """The result of a `job` on all the terms together, after checking the arguments."""
    position = jnp.asarray(position)
    position = position.astype(jnp.result_type(position, float, jnp.float32))
    cell = arguments.cell(box, periodic, position.dtype)
    if position.ndim != 2 or position.shape[1] != len(box):
        raise ValueError(
            f"position must have shape [n, {len(box)}] to match the box, but has "
            f"{list(position.shape)}. Use jax.vmap for several replicas."
        )
    check_sizes(interaction, len(position), box, periodic)
    if not is_traced(*jax.tree.leaves(box)):
        length = longest_cutoff(interaction) or Cell.checked(box).width
        scales.check_length(length, position.dtype)
    coordinates = position
    if is_oriented(interaction):
        turns = checked_orientation("orientation", orientation, position)
        coordinates = jnp.column_stack([position, turns])
    probe(interaction, params, len(box))
    compiled = sized(interaction, len(position), box, periodic)._compiled
    value, flags = compiled(job, params, coordinates, cell, *more)
    if causes := [sentence for sentence, flag in flags.items() if not is_traced(flag) and flag]:
        raise ValueError(" ".join(causes))
    return value


def checked_orientation(name: str, orientation: Any, position: jax.Array) -> jax.Array:
    """`orientation` in the positions' precision, with quaternions normalised."""
    n, dimension = position.shape
    expected = (n, 4) if dimension == 3 else (n,)
    if orientation is None or np.shape(orientation) != expected:
        given = None if orientation is None else list(np.shape(orientation))
        raise ValueError(
            f"{name} must have shape {list(expected)}: quaternions (w, x, y, z) in 3D, angles in "
            f"2D. Got {given}."
        )
    if dimension == 3 and not is_traced(orientation) and not np.asarray(orientation).any(1).all():
        raise ValueError(f"{name} holds a quaternion of zeros. No rotation is (1, 0, 0, 0).")
    turns = jnp.asarray(orientation, position.dtype)
    return rotation.normalized(turns) if dimension == 3 else turns
