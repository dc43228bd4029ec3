"""The programs that a kernel runs: a plan's passes, forwards and in reverse, and the move."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp

from bptt_fit.kernels.arrays import Lanes, tabulate
from bptt_fit.kernels.calculus import directional, gradient
from bptt_fit.kernels.graph import ZERO, Graph, Node, Value
from bptt_fit.kernels.indexing import clamped
from bptt_fit.kernels.plan import Gives, Integration, Plan
from bptt_fit.kernels.translate import Translator
from bptt_fit.kernels.uniforms import Slot, Uniform, Uniforms, laid_out

BLOCK = 4
"""Rows are loaded and stored this many columns at a time."""


class Rows(IntEnum):
    """The runtime's arrays of rows, as in `cpp/routine.h`. A bar is a cotangent."""

    COORDINATES = 0
    MOMENTA = 1
    COORDINATES_BAR = 2
    MOMENTA_BAR = 3
    DENSITIES = 4
    """In the force's adjoint, each row goes on with the densities' rates along `MOMENTA_BAR`."""
    DENSITIES_BAR = 5


class Column(NamedTuple):
    """A number in a member's row; or in a link, the next member's less this one's."""

    rows: Rows
    member: int
    index_in_row: int
    is_link: bool = False


class Noise(NamedTuple):
    number: int
    size: int


ITEM_NUMBER = "number"
WEIGHT = "weight"


class Task(Enum):
    """What a plan's routines add up."""

    ENERGY = auto()
    ENERGY_ADJOINT = auto()
    FORCE = auto()
    """`weight` times the force, to the momenta."""
    FORCE_ADJOINT = auto()
    """The gradient of the force's work along the momenta's cotangent. It needs only the state."""


@dataclass
class Routine:
    """A graph and what becomes of its values.

    A routine over a group's items adds `columns` to the rows; one over particles stores them.
    """

    graph: Graph
    uniforms: Uniforms
    width: int
    group: int | None = None
    members: int = 1
    columns: dict[Column, Value] = field(default_factory=dict)
    uniform_bars: dict[int, Value] = field(default_factory=dict)
    """By the node that reads the uniform number."""
    energy: list[Value] = field(default_factory=list)
    bins: list[tuple[Value, list[Value]]] = field(default_factory=list)
    """Where a row of the energy starts, and what to add to it."""
    squares: list[Value] = field(default_factory=list)
    """Squared lengths. An item is ignored if one of them reaches the square of `cutoff`."""
    cutoff: float = 0.0

    @property
    def results(self) -> list[Value]:
        indices = [arg for number in self.uniform_bars for arg in self.graph.nodes[number].args]
        binned = [x for index, row in self.bins for x in (index, *row)]
        sums = [*self.uniform_bars.values(), *indices, *self.energy, *binned]
        return [*self.columns.values(), *sums]

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that it needs, or finds the cotangent of."""
        needed = {*self.graph.needed_for([*self.results, *self.squares]), *self.uniform_bars}
        return [self.graph.nodes[number] for number in sorted(needed)]

    @cached_property
    def tables(self) -> dict[Uniform, int]:
        """The uniform arrays that it uses, and where each starts."""
        return laid_out(node.tag for node in self.nodes if isinstance(node.tag, Slot))

    @property
    def cotangents(self) -> list[tuple[Slot, Value | None, Value]]:
        """Each uniform number's that it finds, with the index if the number is looked up."""
        nodes: list[Any] = [(self.graph.nodes[k], x) for k, x in self.uniform_bars.items()]
        return [(node.tag, node.args[0] if node.args else None, x) for node, x in nodes]

    def place(self, slot: Slot) -> tuple[int, int]:
        """The kind of vector that holds a uniform number, and where."""
        return slot.table.kind, self.tables[slot.table] + slot.offset

    @property
    def reads(self) -> set[Rows]:
        return {node.tag.rows for node in self.nodes if isinstance(node.tag, Column)}

    @property
    def writes(self) -> set[Rows]:
        return {column.rows for column, value in self.columns.items() if value != ZERO}


def row_width(plan: Plan) -> int:
    """All arrays have one width, so that a list's offsets serve for each."""
    needed = max(plan.coordinates.shape[1] + plan.attributes.shape[1], 2 * plan.densities)
    return -(-needed // BLOCK) * BLOCK


def phases(plan: Plan, wanted: Plan, task: Task) -> list[list[Routine]]:
    """The routines for a task. Each phase has to end before the next reads what it has added."""
    visits = lambda passes: (_Visit(plan, wanted, index, task) for index in passes)
    found = [
        [visit.add_densities() for visit in visits(plan.first_passes)],
        [visit.conclude() for visit in visits(plan.last_passes)],
    ]
    if task is not Task.ENERGY:
        found.append([visit.reverse_densities() for visit in visits(plan.first_passes)])
    return [phase for phase in found if phase]


def _row(graph: Graph, rows: Rows, member: int, size: int, *, is_link: bool = False) -> Lanes:
    return tabulate([size], lambda index: graph.input(Column(rows, member, index[0], is_link)))


def _derivatives(
    routine: Routine, seeds: Iterable[tuple[Value, Value]], moves: Callable[[Column], bool]
) -> dict[Column, Value]:
    """The gradient in the columns that `moves`. That in the wanted uniforms goes to `routine`."""
    nodes = routine.graph.nodes

    def is_target(number: int) -> bool:
        tag = nodes[number].tag
        return tag.table.wanted if isinstance(tag, Slot) else isinstance(tag, Column) and moves(tag)

    columns = {}
    for number, value in gradient(routine.graph, seeds, is_target).items():
        if isinstance(tag := nodes[number].tag, Column):
            columns[tag] = value
        else:
            routine.uniform_bars[number] = value
    return columns


class _Visit:
    """One pass's function as a graph, from which one routine is made."""

    def __init__(self, plan: Plan, wanted: Plan, index: int, task: Task) -> None:
        translator = Translator(plan, wanted, plan.coordinates.dtype)
        one, graph = plan.passes[index], translator.graph
        group, moving = plan.groups[one.group], plan.coordinates.shape[1]
        size, members = moving + plan.attributes.shape[1], range(group.members)
        self._graph, self._task, self._gives = graph, task, one.gives
        self._moving, self._densities = moving, plan.densities
        self._bins = plan.weights.size // BLOCK
        self._varied = size if wanted.attributes else moving

        def one_item(plan: Plan, stage: Any, differences: Any, *rest: Any) -> Any:
            links = [plan.cell.nearest(x) for x in differences]
            found = plan.passes[index].function(stage, links, *rest)
            if task is Task.ENERGY_ADJOINT and one.gives is Gives.ENERGY:
                found = [jnp.sum(plan.weights * found[0])]
            if task is Task.ENERGY_ADJOINT and one.gives is Gives.BINS:
                found = [plan.weights.at[found[0].astype(int)].get(mode="clip") @ found[1]]
            return [x @ x for x in links], found

        dimension = plan.cell.dimension
        links = [_row(graph, Rows.COORDINATES, m, dimension, is_link=True) for m in members[:-1]]
        rows = [_row(graph, Rows.COORDINATES, m, size) for m in members]
        readers = () if one.gives is Gives.DENSITIES else members
        densities = [_row(graph, Rows.DENSITIES, m, plan.densities) for m in readers]
        number = tabulate([], lambda _: graph.input(ITEM_NUMBER))
        for row in rows:
            for value, known in zip(row[moving:], plan.attribute_ranges, strict=True):
                translator.ranges.declare(value, known)
        found = translator.apply(one_item, links, rows, densities, number)
        self._outputs = found[len(links) :]
        self._inputs = [x for row in (*links, *rows) for x in row[:moving]]
        self._inputs += [x for row in densities for x in row]
        self._routine = Routine(graph, translator.uniforms, row_width(plan), one.group, len(rows))
        if group.cutoff is not None:
            self._routine.squares = [x[()] for x in found[: len(links)]]
            self._routine.cutoff = group.cutoff

    def add_densities(self) -> Routine:
        self._routine.columns = self._added_densities()
        return self._routine

    def reverse_densities(self) -> Routine:
        bar = lambda column: self._graph.input(column._replace(rows=Rows.DENSITIES_BAR))
        return self._reverse([(x, bar(column)) for column, x in self._added_densities().items()])

    def conclude(self) -> Routine:
        """The routine of a pass that gives an energy or forces."""
        graph, routine = self._graph, self._routine
        if self._gives is Gives.FORCES:
            return self._of_forces(graph.node(WEIGHT))
        if self._task is Task.ENERGY and self._gives is Gives.BINS:
            index, row = self._outputs
            routine.bins = [(graph.scale(BLOCK, clamped(graph, index[()], self._bins - 1)), [*row])]
            return routine
        if self._task is Task.ENERGY:
            routine.energy = list(self._outputs[0].flat)
            return routine
        energy = self._outputs[0][()]
        if self._task is Task.FORCE_ADJOINT:
            energy = self._rate(energy)
        sign = 1.0 if self._task is Task.ENERGY_ADJOINT else -1.0
        return self._reverse([(energy, graph.scale(sign, graph.node(WEIGHT)))])

    def _of_forces(self, weight: Value) -> Routine:
        graph, forces = self._graph, self._by_column(Rows.MOMENTA)
        if self._task is Task.FORCE:
            self._routine.columns = {c: graph.mul(weight, x) for c, x in forces.items()}
            return self._routine
        bar = lambda column: graph.input(column._replace(rows=Rows.MOMENTA_BAR))
        return self._reverse([(x, graph.mul(weight, bar(c))) for c, x in forces.items()])

    def _by_column(self, rows: Rows) -> dict[Column, Value]:
        members = enumerate(self._outputs)
        return {Column(rows, m, k): x for m, row in members for k, x in enumerate(row)}

    def _added_densities(self) -> dict[Column, Value]:
        found = self._by_column(Rows.DENSITIES)
        if self._task is not Task.FORCE_ADJOINT:
            return found
        return found | {self._rate_column(c): self._rate(x) for c, x in found.items()}

    def _rate_column(self, column: Any) -> Any:
        """Where the rate of a coordinate or of a density is kept."""
        if column.rows is Rows.COORDINATES:
            return column._replace(rows=Rows.MOMENTA_BAR)
        return column._replace(index_in_row=column.index_in_row + self._densities)

    def _rate(self, value: Value) -> Value:
        """Its derivative as the coordinates move along the momenta's cotangent."""
        graph = self._graph
        rates = {
            x.node: graph.input(self._rate_column(graph.nodes[x.node].tag)) for x in self._inputs
        }
        return directional(graph, value, rates)

    def _reverse(self, seeds: list[tuple[Value, Value]]) -> Routine:
        """The routine that adds the gradient of Σ value × cotangent to each member's rows."""
        graph, columns = self._graph, self._routine.columns
        targets = {
            Rows.COORDINATES: Rows.MOMENTA if self._task is Task.FORCE else Rows.COORDINATES_BAR,
            Rows.DENSITIES: Rows.DENSITIES_BAR,
        }
        is_fixed = lambda c: c.rows is Rows.COORDINATES and c.index_in_row >= self._varied
        found = _derivatives(self._routine, seeds, lambda c: c.rows in targets and not is_fixed(c))
        for (rows, member, index, is_link), value in sorted(found.items()):
            for step, sign in enumerate((-1.0, 1.0) if is_link else (1.0,)):
                column = Column(targets[rows], member + step, index)
                columns[column] = graph.add(columns.get(column, ZERO), graph.scale(sign, value))
        return self._routine


def move_routine(run: Integration, wanted: Integration, *, adjoint: bool) -> Routine:
    """One pass over the particles, which moves them or takes their cotangents a move back."""
    plan = run.plan
    translator = Translator(run.move, wanted.move, plan.coordinates.dtype)
    graph, moving = translator.graph, plan.coordinates.shape[1]
    sizes = {Rows.COORDINATES: moving + plan.attributes.shape[1], Rows.MOMENTA: moving}
    bars = {Rows.COORDINATES: Rows.COORDINATES_BAR, Rows.MOMENTA: Rows.MOMENTA_BAR}

    def one_particle(move: Any, stage: Any, row: Any, momenta: Any, noise: Any) -> Any:
        coordinates, momenta = move(stage, row[:moving], momenta, row[moving:], noise)
        return jnp.concatenate([coordinates, row[moving:]]), momenta

    inputs = [_row(graph, rows, 0, size) for rows, size in sizes.items()]
    noise = tabulate([run.noise_size], lambda index: graph.input(Noise(index[0], run.noise_size)))
    moved = {
        Column(rows, 0, k): value
        for rows, row in zip(sizes, translator.apply(one_particle, *inputs, noise), strict=True)
        for k, value in enumerate(row)
    }
    routine = Routine(graph, translator.uniforms, row_width(plan), columns=moved)
    if adjoint:
        found = _derivatives(
            routine,
            [(value, graph.input(c._replace(rows=bars[c.rows]))) for c, value in moved.items()],
            lambda c: c.rows in sizes and (c.index_in_row < moving or bool(wanted.plan.attributes)),
        )
        routine.columns = {c._replace(rows=bars[c.rows]): found.get(c, ZERO) for c in moved}
    return routine
