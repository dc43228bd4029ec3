"""What the back ends run: passes over groups of particles, and a rule that moves each particle.

A particle has a row in each of these arrays:

- `coordinates`, whose first columns are its position in the cell;
- `momenta`, of the same width, and conjugate to them;
- `attributes`, which a run does not change;
- `densities`, which some passes add up so that the others can read them.

A plan holds only the passes that lead forwards. Each back end derives from them the forces and the
adjoints, by going through the same passes in reverse.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

import jax

from bptt_fit.cell import Cell
from bptt_fit.kernels.groups import Group
from bptt_fit.kernels.traced import Traced

Backend = Literal["auto", "fused", "xla"]

_STATIC = {"static": True}

jax.tree_util.register_dataclass(Cell)


class Gives(Enum):
    """What a pass finds for each item."""

    ENERGY = auto()
    """One number; or, where only their totals are asked for, a vector."""
    BINS = auto()
    """An index and four numbers, which are added to that row of an energy `[bins, 4]`."""
    DENSITIES = auto()
    """A row for each member, which is added to its densities."""
    FORCES = auto()
    """A row for each member, which is added to the force on its coordinates."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pass:
    """A sum of `function(stage, links, rows, densities, number)` over the items of a group.

    `rows` holds each member's coordinates and then its attributes. `densities` holds each member's,
    or nothing in a pass that gives them. `number` is a listed item's place, as a real.
    """

    function: Traced
    group: int = field(metadata=_STATIC)
    """Its place in the plan's groups."""
    gives: Gives = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Plan:
    """A system at one moment, and how to find its energy and forces."""

    groups: tuple[Group, ...]
    passes: tuple[Pass, ...]
    whole: tuple[Traced, ...]
    """Energies `(stage, coordinates, cell)` of all particles at once, which JAX evaluates."""
    coordinates: jax.Array
    attributes: jax.Array
    cell: Cell
    stage: jax.Array
    """The integer that the functions get. It goes up by one with each step of a run."""
    weights: jax.Array
    """Of the shape of an energy. In its adjoint, they are its cotangent."""
    densities: int = field(metadata=_STATIC)
    """How many each particle has."""
    attribute_ranges: tuple[tuple[int, int] | None, ...] = field(metadata=_STATIC)
    """For each column of `attributes`, its least and greatest value, where that is known."""
    backend: Backend = field(metadata=_STATIC)

    @property
    def first_passes(self) -> list[int]:
        """The places of those that give densities."""
        return [k for k, one in enumerate(self.passes) if one.gives is Gives.DENSITIES]

    @property
    def last_passes(self) -> list[int]:
        """The places of the others."""
        return [k for k, one in enumerate(self.passes) if one.gives is not Gives.DENSITIES]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Integration:
    """`length + 1` stages. Each adds a multiple of the force to the momenta; all but the last move.

    `move(stage, coordinates, momenta, attributes, noise)` gives one particle's new coordinates
    and momenta, from `noise_size` standard normal numbers that depend on `key`, `clock + stage`
    and the particle's number. `kicks` are the multiples for the first, a middle and the last stage.
    `length` may be known only when it runs, and `steps` is the most that it can be.
    With `every_step`, it is all of them, and the result is the state after each.
    """

    plan: Plan
    momenta: jax.Array
    move: Traced | None
    kicks: jax.Array
    key: jax.Array
    clock: jax.Array
    length: jax.Array
    steps: int = field(metadata=_STATIC)
    noise_size: int = field(metadata=_STATIC)
    every_step: bool = field(default=False, metadata=_STATIC)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Of its coordinates, and of its momenta."""
        return (self.steps,) * self.every_step + self.momenta.shape

    @property
    def tape_shape(self) -> tuple[int, ...]:
        """All that the adjoint needs: the coordinates and momenta after each stage's kick."""
        return (self.steps + 1, 2, *self.momenta.shape)
